//! Reads `MODEL`: a file, a folder or a Hub name, with an optional `:preset`.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::{Error, Preset, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelName {
    pub location: Location,
    /// What follows the colon: a preset, or a part of a file's name in a repository of GGUF files.
    pub tag: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    File(PathBuf),
    Folder(PathBuf),
    Hub(RepoName),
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
        let name = split_tag(text).0.to_ascii_lowercase();
        let names_a_file = [".gguf", ".json", ".safetensors"].iter().any(|ending| name.ends_with(ending));
        let on_hub = ModelName::on_hub(text).ok().filter(|_| !names_a_file);
        on_hub.ok_or_else(|| Error::NoSuchModel { model: text.to_owned() })
    }

    /// A Hub name, even if a folder has the same spelling. The address of the model's page will do.
    pub fn on_hub(text: &str) -> Result<ModelName> {
        let bare = text.strip_prefix("https://").unwrap_or(text);
        let bare = ["huggingface.co/", "hf.co/"].iter().find_map(|host| bare.strip_prefix(host));
        let (name, tag) = split_tag(bare.map_or(text, |bare| bare.trim_end_matches('/')));
        Ok(ModelName { location: Location::Hub(name.parse()?), tag })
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

/// `OWNER/NAME` by the Hub's rules, which make it safe in an address and as a folder's name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RepoName {
    owner: String,
    name: String,
}

impl RepoName {
    /// The name without its owner.
    pub(crate) fn short(&self) -> &str {
        &self.name
    }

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
            assert_eq!(name.location, Location::Hub("org/Model-1.7B".parse().unwrap()), "{text}");
            assert_eq!(name.preset().unwrap(), Some(Preset::Q4KM), "{text}");
        }
        for text in [
            "",
            "model",
            "out/model.GGUF",
            "./model",
            "../x",
            "/no/such",
            "a/b/c",
            "a/b?c",
            "a--b/c",
            "C:\\m",
        ] {
            assert!(matches!(ModelName::parse(text), Err(Error::NoSuchModel { .. })), "{text}");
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
