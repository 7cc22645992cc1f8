//! Finds a checkpoint's chat templates, in any of the files that hold them.

use std::collections::BTreeMap;

use hf2q_formats::gguf::Metadata;
use serde_json::Value as Json;

use super::checkpoint::TokenizerFolder;
use super::{files, keys};
use crate::Result;

const DEFAULT: &str = "default";

/// By name.
type Templates = BTreeMap<String, String>;

/// The value of a `chat_template` key: one template, a list of named ones, or a map from their names.
fn in_json(value: &Json) -> Templates {
    let named = |name: Option<&str>, template: &Json| Some((name?.to_owned(), template.as_str()?.to_owned()));
    match value {
        Json::Array(list) => {
            list.iter().filter_map(|entry| named(entry["name"].as_str(), &entry["template"])).collect()
        }
        Json::Object(map) => map.iter().filter_map(|(name, template)| named(Some(name), template)).collect(),
        _ => named(Some(DEFAULT), value).into_iter().collect(),
    }
}

fn in_jinja_files(checkpoint: &TokenizerFolder) -> Result<Templates> {
    let mut paths = BTreeMap::new();
    let named = std::fs::read_dir(checkpoint.folder.join("additional_chat_templates"));
    paths.insert(DEFAULT.to_owned(), checkpoint.folder.join("chat_template.jinja"));
    for path in named.into_iter().flatten().flatten().map(|entry| entry.path()) {
        let name = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".jinja"));
        // A Mac leaves a hidden `._NAME` beside each file that it copies to another system's disk.
        if let Some(name) = name.filter(|name| !name.starts_with('.')) {
            paths.insert(name.to_owned(), path.clone());
        }
    }
    let mut templates = Templates::new();
    for (name, path) in paths {
        if let Some(template) = files::text(&path)? {
            templates.insert(name, template);
        }
    }
    Ok(templates)
}

/// As in transformers, Jinja files replace all the templates of the JSON files, which may be stale.
fn templates(checkpoint: &TokenizerFolder) -> Result<Templates> {
    let mut in_files = in_jinja_files(checkpoint)?;
    if in_files.contains_key(DEFAULT) {
        return Ok(in_files);
    }
    let mut templates = in_json(&checkpoint.own_json("processor_config.json")?["chat_template"]);
    templates.extend(in_json(&checkpoint.settings["chat_template"]));
    templates.extend(in_json(&checkpoint.own_json("chat_template.json")?["chat_template"]));
    if in_files.is_empty() {
        return Ok(templates);
    }
    in_files.extend(templates.remove_entry(DEFAULT));
    Ok(in_files)
}

pub(super) fn write(checkpoint: &TokenizerFolder, metadata: &mut Metadata) -> Result<()> {
    let mut templates = templates(checkpoint)?;
    let embeds = matches!(keys::text(metadata, keys::MODEL), Some("bert" | "t5")) || checkpoint.has_modules();
    match templates.remove(DEFAULT) {
        Some(template) => metadata.set(keys::TEMPLATE, template),
        // The family brought its own, or the model does not chat.
        None if metadata.get(keys::TEMPLATE).is_some() || embeds => {}
        None => tracing::warn!(
            "{} has no chat template, so the model can only continue text. To chat with it, pass \
             `--chat-template FILE`",
            checkpoint.folder.display(),
        ),
    }
    let mut names = Vec::new();
    for (name, template) in templates {
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        metadata.set(format!("{}.{name}", keys::TEMPLATE), template);
        if !names.contains(&name) {
            names.push(name);
        }
    }
    if !names.is_empty() {
        metadata.set(keys::TEMPLATE_NAMES, names);
    }
    Ok(())
}
