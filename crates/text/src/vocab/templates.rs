//! Finds a checkpoint's chat templates, in any of the files that hold them.

use std::collections::BTreeMap;

use hf2q_formats::gguf::Metadata;
use serde_json::Value as Json;

use super::checkpoint::{Checkpoint, optional_json};
use super::{files, keys};
use crate::Result;

impl Checkpoint<'_> {
    /// The templates by name. A file of their own outranks `tokenizer_config.json`.
    fn templates(&self) -> Result<BTreeMap<String, String>> {
        let mut templates = BTreeMap::new();
        if let Some(template) = files::text(&self.folder.join("chat_template.jinja"))? {
            let others = std::fs::read_dir(self.folder.join("additional_chat_templates"));
            for path in others.into_iter().flatten().flatten().map(|entry| entry.path()) {
                if let Some(name) = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".jinja")) {
                    templates.extend(files::text(&path)?.map(|text| (name.to_owned(), text)));
                }
            }
            templates.insert("default".to_owned(), template);
            return Ok(templates);
        }
        let own_file = optional_json(self.folder, "chat_template.json")?;
        match own_file.get("chat_template").unwrap_or(&self.tokenizer_config["chat_template"]) {
            Json::String(template) => templates.extend([("default".to_owned(), template.clone())]),
            Json::Array(list) => templates.extend(list.iter().filter_map(|entry| {
                Some((entry["name"].as_str()?.to_owned(), entry["template"].as_str()?.to_owned()))
            })),
            _ => {}
        }
        Ok(templates)
    }

    fn embeds(&self, metadata: &Metadata) -> bool {
        keys::text(metadata, keys::MODEL) == Some("bert") || self.folder.join("modules.json").exists()
    }

    pub fn write_templates(&self, metadata: &mut Metadata) -> Result<()> {
        let mut templates = self.templates()?;
        match templates.remove("default") {
            Some(template) => metadata.set(keys::TEMPLATE, template),
            // The family brought its own, or the model does not chat.
            None if metadata.get(keys::TEMPLATE).is_some() || self.embeds(metadata) => {}
            None => tracing::warn!(
                "{} has no chat template, so the model can only continue text. To chat with it, pass \
                 `--chat-template FILE`",
                self.folder.display(),
            ),
        }
        let mut names = Vec::new();
        for (name, template) in templates {
            let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            metadata.set(format!("{}.{name}", keys::TEMPLATE), template);
            names.push(name);
        }
        if !names.is_empty() {
            metadata.set(keys::TEMPLATE_NAMES, names);
        }
        Ok(())
    }
}
