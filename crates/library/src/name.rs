//! Reads `MODEL`: a file, a folder, a Hub name or a pasted address, with an optional `:preset`.

use std::path::{Component, Path};

use hf2q_convert::Preset;
use hf2q_convert::source::Location;
use hf2q_hub::{HubName, has_ending, is_address};

use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelName {
    pub location: Location,
    /// What follows the colon: a preset, or a file's name or a part of it in a repository of GGUF files.
    pub tag: Option<String>,
}

/// A model, and the id that users and clients know it by.
pub struct Named<M> {
    /// The Hub name, the folder's name, or the file's stem.
    pub id: String,
    pub model: M,
}

impl ModelName {
    /// A path that exists wins over a Hub name of the same spelling.
    pub fn parse(text: &str) -> Result<ModelName> {
        let (untagged, tag) = split_tag(text);
        for (path, tag) in [(text, None), (untagged, tag)] {
            if let Ok(found) = Path::new(path).metadata() {
                let location = if found.is_dir() { Location::Folder } else { Location::File };
                return Ok(ModelName { location: location(path.into()), tag: tag.map(str::to_owned) });
            }
        }
        match ModelName::on_hub(text) {
            Ok(name) if !is_meant_as_a_path(untagged) => Ok(name),
            _ => Err(Error::NoSuchModel { model: text.to_owned() }),
        }
    }

    /// A Hub name, even if a folder has the same spelling. The address of any of the model's pages will do.
    pub fn on_hub(text: &str) -> Result<ModelName> {
        let (name, tag) = HubName::parse(text)?;
        Ok(ModelName { location: Location::Hub(name), tag })
    }

    pub(crate) fn preset(&self) -> Result<Option<Preset>> {
        Ok(self.tag.as_deref().map(str::parse).transpose()?)
    }
}

pub(crate) fn split_tag(text: &str) -> (&str, Option<&str>) {
    match text.rsplit_once(':') {
        Some((name, tag)) if !tag.is_empty() && !tag.contains(['/', '\\']) => (name, Some(tag)),
        _ => (text, None),
    }
}

/// Whether it is a local path with a slip in it, which is not worth a request to the Hub.
fn is_meant_as_a_path(text: &str) -> bool {
    if is_address(text) || text.contains(':') {
        return false;
    }
    let parts: Vec<Component> = Path::new(text).components().collect();
    match parts[..] {
        [_, _] => [".gguf", ".json", ".safetensors"].iter().any(|ending| has_ending(text, ending)),
        [first, ..] => Path::new(&first).is_dir(),
        [] => false,
    }
}

#[cfg(test)]
mod tests {
    use hf2q_hub::RepoName;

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
    fn a_folder_takes_a_preset_too() {
        let folder = tempfile::tempdir().unwrap();
        let name = ModelName::parse(&format!("{}:BF16", folder.path().display())).unwrap();
        assert_eq!(name.location, Location::Folder(folder.path().into()));
        assert_eq!(name.preset().unwrap(), Some(Preset::BF16));
    }
}
