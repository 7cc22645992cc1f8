//! A repository or a place in one, as people type it or paste its address.

use std::fmt;
use std::str::FromStr;

use hf2q_formats::safetensors::stays_inside;
use percent_encoding::percent_decode_str;

use crate::{Error, Result};

/// The revision that a name means if it gives none.
pub(crate) const MAIN: &str = "main";
const HOSTS: [&str; 4] = ["huggingface.co", "www.huggingface.co", "hf.co", "www.hf.co"];
/// The pages of a repository whose address goes on with a revision and a path.
const FILE_PAGES: [&str; 7] = ["blob", "resolve", "tree", "raw", "blame", "commit", "commits"];
/// A file with one of these endings stands for the checkpoint in its folder.
const CHECKPOINT_ENDINGS: [&str; 6] = [".json", ".safetensors", ".bin", ".md", ".jinja", ".txt"];

/// A repository, or a place in one. It is written `OWNER/NAME@REVISION/PATH`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HubName {
    pub repo: RepoName,
    /// `None` for `main`.
    pub revision: Option<String>,
    /// A GGUF file or a folder. It is empty for the whole repository.
    pub path: String,
}

/// Whether a file's name has this ending, in any letter case.
pub fn has_ending(name: &str, ending: &str) -> bool {
    name.to_ascii_lowercase().ends_with(ending)
}

pub(crate) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(crate) fn is_commit(text: &str) -> bool {
    is_hex(text, 40)
}

/// Whether the text begins with the Hub's host, or its mirror's.
pub fn is_address(text: &str) -> bool {
    after_host(text.trim()).is_some()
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
    /// Reads a name, or the address of any of the model's pages. Also gives the tag after a colon, if there is one.
    pub fn parse(text: &str) -> Result<(HubName, Option<String>)> {
        let text = text.trim();
        let (place, shown_file) = match after_host(text) {
            Some(address) => read_address(address),
            None => (text, None),
        };
        let (place, tag) = place.split_once(':').unwrap_or((place, ""));
        let mut name =
            HubName::of_place(place).ok_or_else(|| Error::BadRepoName { name: text.to_owned() })?;
        if let Some(file) = shown_file.filter(|file| stays_inside(file)) {
            name.path = without_checkpoint_file(&file).to_owned();
        }
        // Ollama writes `latest` for no tag.
        let has_tag = !tag.is_empty() && !tag.eq_ignore_ascii_case("latest");
        Ok((name, has_tag.then(|| tag.to_owned())))
    }

    fn of_place(place: &str) -> Option<HubName> {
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

    pub(crate) fn revision_or_main(&self) -> &str {
        self.revision.as_deref().unwrap_or(MAIN)
    }

    /// The whole repository, at the same revision.
    pub fn top(&self) -> HubName {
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
    /// Its folder's name in the cache.
    pub fn as_folder(&self) -> String {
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
            let (found, found_tag) = HubName::parse(text).unwrap();
            assert_eq!(found.to_string(), place, "{text}");
            assert_eq!(found_tag.as_deref(), tag, "{text}");
            assert_eq!(HubName::of_place(place), Some(found), "{text}");
        }
    }

    proptest::proptest! {
        #[test]
        fn no_name_leads_out_of_its_repository(rest in "(/|\\.\\.|%2[EF]|@|blob|refs|é|a|\\?show_file_info=|:){0,10}") {
            if let Ok((name, _)) = HubName::parse(&format!("hf.co/o/n{rest}")) {
                for text in name.revision.iter().chain([&name.path]) {
                    assert!(text.is_empty() || stays_inside(text), "{text}");
                }
            }
        }
    }
}
