//! Reads `MODEL`: a file, a folder, a Hub name or a pasted address, with an optional `:preset`.

use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use hf2q_formats::safetensors::stays_inside;
use percent_encoding::percent_decode_str;

use crate::{Error, Preset, Result};

/// The revision that a name means if it gives none.
pub(crate) const MAIN: &str = "main";
const HOSTS: [&str; 4] = ["huggingface.co", "www.huggingface.co", "hf.co", "www.hf.co"];
/// The pages of a repository whose address goes on with a revision and a path.
const FILE_PAGES: [&str; 7] = ["blob", "resolve", "tree", "raw", "blame", "commit", "commits"];
/// A file with one of these endings stands for the checkpoint in its folder.
const CHECKPOINT_ENDINGS: [&str; 6] = [".json", ".safetensors", ".bin", ".md", ".jinja", ".txt"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelName {
    pub location: Location,
    /// What follows the colon: a preset, or a file's name or a part of it in a repository of GGUF files.
    pub tag: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    File(PathBuf),
    Folder(PathBuf),
    Hub(HubName),
}

/// A repository, or a place in one. It is written `OWNER/NAME@REVISION/PATH`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubName {
    pub repo: RepoName,
    /// `None` for `main`.
    pub revision: Option<String>,
    /// A GGUF file or a folder. It is empty for the whole repository.
    pub path: String,
}

impl ModelName {
    /// A path that exists wins over a Hub name of the same spelling.
    pub fn parse(text: &str) -> Result<ModelName> {
        for (path, tag) in [(text, None), split_tag(text)] {
            if let Ok(found) = Path::new(path).metadata() {
                let location = if found.is_dir() { Location::Folder } else { Location::File };
                return Ok(ModelName { location: location(path.into()), tag });
            }
        }
        match ModelName::on_hub(text) {
            Ok(name) if !is_meant_as_a_path(split_tag(text).0) => Ok(name),
            _ => Err(Error::NoSuchModel { model: text.to_owned() }),
        }
    }

    /// A Hub name, even if a folder has the same spelling. The address of any of the model's pages will do.
    pub fn on_hub(text: &str) -> Result<ModelName> {
        let text = text.trim();
        let (place, shown_file) = match after_host(text) {
            Some(address) => read_address(address),
            None => (text, None),
        };
        let (place, tag) = match place.split_once(':') {
            Some((place, tag)) => (place, Some(tag)),
            None => (place, None),
        };
        let mut name = HubName::parse(place).ok_or_else(|| Error::BadRepoName { name: text.to_owned() })?;
        if let Some(file) = shown_file.filter(|file| stays_inside(file)) {
            name.path = without_checkpoint_file(&file).to_owned();
        }
        // Ollama writes `latest` for no tag.
        let tag = tag.filter(|tag| !tag.is_empty() && !tag.eq_ignore_ascii_case("latest"));
        Ok(ModelName { location: Location::Hub(name), tag: tag.map(str::to_owned) })
    }

    pub(crate) fn preset(&self) -> Result<Option<Preset>> {
        self.tag.as_deref().map(str::parse).transpose()
    }
}

fn split_tag(text: &str) -> (&str, Option<String>) {
    match text.rsplit_once(':') {
        Some((name, tag)) if !tag.is_empty() && !tag.contains(['/', '\\']) => (name, Some(tag.to_owned())),
        _ => (text, None),
    }
}

pub(crate) fn has_ending(name: &str, ending: &str) -> bool {
    name.to_ascii_lowercase().ends_with(ending)
}

/// Whether it is a local path with a slip in it, which is not worth a request to the Hub.
fn is_meant_as_a_path(text: &str) -> bool {
    if after_host(text.trim()).is_some() || text.contains(':') {
        return false;
    }
    let parts: Vec<Component> = Path::new(text).components().collect();
    match parts[..] {
        [_, _] => [".gguf", ".json", ".safetensors"].iter().any(|ending| has_ending(text, ending)),
        [first, ..] => Path::new(&first).is_dir(),
        [] => false,
    }
}

fn without_scheme(address: &str) -> &str {
    ["https://", "http://"].iter().find_map(|scheme| address.strip_prefix(scheme)).unwrap_or(address)
}

/// What follows the host, if that is the Hub or the mirror in `HF_ENDPOINT`.
fn after_host(text: &str) -> Option<&str> {
    if let Some(rest) = text.strip_prefix("hf://") {
        return Some(rest.strip_prefix("models/").unwrap_or(rest));
    }
    let endpoint = std::env::var("HF_ENDPOINT").unwrap_or_default();
    let mirror = without_scheme(endpoint.trim()).trim_end_matches('/');
    let address = without_scheme(text);
    HOSTS.into_iter().chain([mirror]).filter(|host| !host.is_empty()).find_map(|host| {
        let (start, rest) = address.split_at_checked(host.len())?;
        if start.eq_ignore_ascii_case(host) { rest.strip_prefix('/') } else { None }
    })
}

/// The address less its query, and the file that the query has the page show.
fn read_address(address: &str) -> (&str, Option<String>) {
    let address = address.split('#').next().unwrap_or_default();
    let (place, query) = address.split_once('?').unwrap_or((address, ""));
    let shown = query.split('&').find_map(|field| field.strip_prefix("show_file_info="));
    (place, shown.map(|file| decoded(&file.replace('+', " "))))
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn without_checkpoint_file(path: &str) -> &str {
    if CHECKPOINT_ENDINGS.iter().any(|ending| has_ending(path, ending)) {
        path.rsplit_once('/').unwrap_or_default().0
    } else {
        path
    }
}

/// Parts the revision from the path after it. Only one such as `refs/pr/3` has slashes that are not escaped.
fn split_revision<'a, 'b>(segments: &'a [&'b str]) -> (&'a [&'b str], &'a [&'b str]) {
    let length = if matches!(segments, ["refs", _, _, ..]) { 3 } else { 1 };
    segments.split_at(length.min(segments.len()))
}

impl HubName {
    fn parse(place: &str) -> Option<HubName> {
        let mut segments: Vec<&str> = place.trim_end_matches('/').split('/').collect();
        let [owner, name, ..] = segments[..] else { return None };
        let name = match name.split_once('@') {
            Some((name, revision)) => {
                segments.splice(2..2, ["tree", revision]);
                name
            }
            None => name,
        };
        let (revision, path) = match &segments[2..] {
            [page, rest @ ..] if FILE_PAGES.contains(page) => split_revision(rest),
            ["discussions", ..] => Default::default(),
            path => (&[][..], path),
        };
        let revision = decoded(&revision.join("/"));
        let path = decoded(&path.join("/"));
        if ![&revision, &path].iter().all(|text| text.is_empty() || stays_inside(text)) {
            return None;
        }
        Some(HubName {
            // The address of a clone ends in `.git`.
            repo: format!("{owner}/{}", name.strip_suffix(".git").unwrap_or(name)).parse().ok()?,
            revision: Some(revision).filter(|revision| !revision.is_empty() && revision != MAIN),
            path: without_checkpoint_file(&path).to_owned(),
        })
    }

    /// The same place at the revision that a flag gives, if it gives one.
    pub(crate) fn at(&self, revision: Option<&str>) -> Result<HubName> {
        match (self.revision.as_deref(), revision) {
            (Some(own), Some(flagged)) if own != flagged => {
                Err(Error::Usage("the model's name has one revision and `--revision` another. Give only one"))
            }
            (own, flagged) => Ok(HubName { revision: own.or(flagged).map(str::to_owned), ..self.clone() }),
        }
    }

    /// The whole repository, at the same revision.
    pub(crate) fn top(&self) -> HubName {
        HubName { path: String::new(), ..self.clone() }
    }
}

impl From<RepoName> for HubName {
    fn from(repo: RepoName) -> HubName {
        HubName { repo, revision: None, path: String::new() }
    }
}

impl fmt::Display for HubName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.repo)?;
        if let Some(revision) = &self.revision {
            write!(f, "@{}", revision.replace('/', "%2F"))?;
        }
        if !self.path.is_empty() {
            write!(f, "/{}", self.path)?;
        }
        Ok(())
    }
}

/// `OWNER/NAME` by the Hub's rules, which make it safe in an address and as a folder's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepoName {
    owner: String,
    name: String,
}

impl RepoName {
    pub(crate) fn as_folder(&self) -> String {
        format!("models--{}--{}", self.owner, self.name)
    }
}

impl FromStr for RepoName {
    type Err = Error;

    fn from_str(text: &str) -> Result<RepoName> {
        let valid = |part: &str| {
            (1..=96).contains(&part.len())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
                && part.trim_matches(['.', '-']) == part
                && !part.contains("--")
                && !part.contains("..")
        };
        match text.split_once('/') {
            Some((owner, name)) if valid(owner) && valid(name) => {
                Ok(RepoName { owner: owner.into(), name: name.into() })
            }
            _ => Err(Error::BadRepoName { name: text.to_owned() }),
        }
    }
}

impl fmt::Display for RepoName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.owner, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hub_names_are_told_from_missing_paths() {
        for text in [
            "org/Model-1.7B:Q4_K",
            "https://huggingface.co/org/Model-1.7B:q4-k-m",
            "hf.co/org/Model-1.7B:q4_k_m",
        ] {
            let name = ModelName::parse(text).unwrap();
            assert_eq!(
                name.location,
                Location::Hub("org/Model-1.7B".parse::<RepoName>().unwrap().into()),
                "{text}"
            );
            assert_eq!(name.preset().unwrap(), Some(Preset::Q4KM), "{text}");
        }
        for text in [
            "",
            "model",
            "out/model.GGUF",
            "./model",
            "../x",
            "/no/such",
            "src/no/model.gguf",
            "a/b/../c",
            "hf.co/a/b/blob/main/%2E%2E/c.gguf",
            "https://example.test/a/b",
            "a/b?c",
            "a--b/c",
            "C:\\m",
        ] {
            assert!(matches!(ModelName::parse(text), Err(Error::NoSuchModel { .. })), "{text}");
        }
    }

    #[test]
    fn an_address_gives_its_repository_its_revision_and_its_path() {
        for (text, place, tag) in [
            ("o/n:latest", "o/n", None),
            ("o/n:sub/m.gguf", "o/n", Some("sub/m.gguf")),
            ("o/n/sub/m.gguf", "o/n/sub/m.gguf", None),
            ("o/n/sub/:Q8_0", "o/n/sub", Some("Q8_0")),
            ("o/n@v2:Q8_0", "o/n@v2", Some("Q8_0")),
            ("hf.co/o/n.gguf", "o/n.gguf", None),
            ("hf://models/o/n@refs/pr/3/m.gguf", "o/n@refs%2Fpr%2F3/m.gguf", None),
            (" https://www.HuggingFace.co/o/n/\n", "o/n", None),
            ("https://huggingface.co/o/n.git", "o/n", None),
            ("https://huggingface.co/o/n#usage", "o/n", None),
            ("https://huggingface.co/o/n/discussions/4", "o/n", None),
            ("https://huggingface.co/o/n?library=llama-cpp-python", "o/n", None),
            ("https://huggingface.co/o/n/tree/main", "o/n", None),
            ("https://huggingface.co/o/n/tree/v2/Q8_0", "o/n@v2/Q8_0", None),
            ("https://huggingface.co/o/n/blob/main/config.json", "o/n", None),
            ("https://huggingface.co/o/n/blob/main/sub/model.safetensors", "o/n/sub", None),
            ("https://huggingface.co/o/n/blob/refs%2Fpr%2F3/a%20b.gguf", "o/n@refs%2Fpr%2F3/a b.gguf", None),
            ("http://hf.co/o/n/resolve/main/sub/m.gguf?download=true", "o/n/sub/m.gguf", None),
            ("https://huggingface.co/o/n/tree/main/sub?show_file_info=sub%2Fm.gguf", "o/n/sub/m.gguf", None),
        ] {
            let name = ModelName::parse(text).unwrap();
            let Location::Hub(found) = &name.location else { panic!("{text}") };
            assert_eq!((found.to_string().as_str(), name.tag.as_deref()), (place, tag), "{text}");
            assert_eq!(HubName::parse(place).as_ref(), Some(found), "{text}");
        }
    }

    proptest::proptest! {
        #[test]
        fn no_name_leads_out_of_its_repository(rest in "(/|\\.\\.|%2[EF]|@|blob|refs|é|a|\\?show_file_info=|:){0,10}") {
            if let Ok(ModelName { location: Location::Hub(name), .. }) = ModelName::on_hub(&format!("hf.co/o/n{rest}")) {
                for text in name.revision.iter().chain([&name.path]) {
                    assert!(text.is_empty() || stays_inside(text), "{text}");
                }
            }
        }
    }

    #[test]
    fn a_folder_takes_a_preset_too() {
        let folder = tempfile::tempdir().unwrap();
        let name = ModelName::parse(&format!("{}:BF16", folder.path().display())).unwrap();
        assert_eq!(name.location, Location::Folder(folder.path().into()));
        assert_eq!(name.preset().unwrap(), Some(Preset::BF16));
    }
}
