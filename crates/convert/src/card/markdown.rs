//! The words of a set's model card.

use hf2q_engine::Size;
use hf2q_formats::gguf::{Array, Metadata, Value};
use hf2q_hub::{RepoName, checksums};
use serde_json::json;

use super::divergence::Measured;
use crate::metadata::edits::{LICENSE, LICENSE_LINK, LICENSE_NAME};
use crate::metadata::provenance;
use crate::recipe::Preset;

pub const PLOT: &str = "divergence.svg";

/// One preset's files, by their names in the folder.
pub struct ListedModel {
    pub preset: Preset,
    pub parts: Vec<String>,
    /// Of all the parts.
    pub bytes: u64,
    /// Its projector and its MTP head.
    pub companions: Vec<String>,
}

pub struct CardText<'a> {
    pub keys: &'a Metadata,
    pub models: &'a [ListedModel],
    pub measured: Option<&'a Measured>,
    /// What the source's own card says, or its base's if it is an adapter.
    pub base_license: Option<&'a str>,
    pub license_files: Vec<&'a str>,
}

/// A name from a checkpoint, as a span of code that cannot end early or break a table.
fn code(name: &str) -> String {
    format!("`{}`", name.replace(|c: char| c.is_control() || "`|".contains(c), " "))
}

fn listed<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    names.into_iter().map(code).collect::<Vec<_>>().join(", ")
}

impl CardText<'_> {
    pub fn render(&self) -> String {
        [self.front_matter(), self.origin(), self.table(), self.license(), self.usage()].join("\n")
    }

    fn text(&self, key: &str) -> Option<&str> {
        self.keys.get(key)?.as_str()
    }

    /// Each value is JSON, which is YAML too.
    fn front_matter(&self) -> String {
        let mut fields = Vec::new();
        for (field, key) in
            [("license", LICENSE), ("license_name", LICENSE_NAME), ("license_link", LICENSE_LINK)]
        {
            fields.extend(self.text(key).map(|text| (field, json!(text))));
        }
        let sources = [provenance::SOURCE, provenance::ADAPTER].map(|key| self.text(key));
        let on_hub: Vec<_> =
            sources.iter().flatten().filter(|name| name.parse::<RepoName>().is_ok()).collect();
        if !on_hub.is_empty() {
            fields.push(("base_model", json!(on_hub)));
            fields.push((
                "base_model_relation",
                json!(if sources[1].is_some() { "merge" } else { "quantized" }),
            ));
        }
        if let Some(Value::Array(Array::String(languages))) = self.keys.get("general.languages") {
            fields.push(("language", json!(Vec::from_iter(languages.iter()))));
        }
        fields.push(("tags", json!(["gguf"])));
        let lines: String = fields.iter().map(|(field, value)| format!("{field}: {value}\n")).collect();
        format!("---\n{lines}---\n")
    }

    fn origin(&self) -> String {
        let named = |key, revision| {
            let commit = self.text(revision).map(|commit| format!(" at {}", code(commit)));
            Some(code(self.text(key)?) + &commit.unwrap_or_default())
        };
        let source = named(provenance::SOURCE, provenance::REVISION).unwrap_or_default();
        let name = self.text("general.name").unwrap_or("Model").replace(char::is_control, " ");
        let version = env!("CARGO_PKG_VERSION");
        let mut text = format!("# {name} in GGUF\n\nConverted from {source} by hf2q {version}.");
        if let Some(adapter) = named(provenance::ADAPTER, provenance::ADAPTER_REVISION) {
            text += &format!(" The LoRA adapter {adapter} is merged in.");
        }
        if let Some(corpus) = self.text(provenance::TUNED_ON) {
            text += &format!(" The rounding is tuned on {}.", code(corpus));
        } else if let Some(corpus) = self.text(provenance::IMATRIX_DATASET) {
            text += &format!(" The importance matrix is from {}.", code(corpus));
        }
        text + "\n"
    }

    fn table(&self) -> String {
        let mut text = String::from(match self.measured {
            Some(_) => {
                "| file | preset | size | mean KL | 99% KL | same top token | perplexity |\n\
                 | --- | --- | --- | --- | --- | --- | --- |\n"
            }
            None => "| file | preset | size |\n| --- | --- | --- |\n",
        });
        for (nth, ListedModel { preset, parts, bytes, .. }) in self.models.iter().enumerate() {
            let more = if parts.len() > 1 { format!(", in {} parts", parts.len()) } else { String::new() };
            text += &format!("| {}{more} | {preset} | {} |", code(&parts[0]), Size(*bytes));
            if let Some(report) = self.measured.map(|measured| &measured.reports[nth])
                && let Some(own) = &report.divergence
            {
                let agreement = 100.0 * own.top1_agreement;
                text += &format!(
                    " {:.6} | {:.6} | {agreement:.1}% | {:.3} |",
                    own.kl_mean, own.kl_p99, report.perplexity
                );
            }
            text += "\n";
        }
        text += &match self.measured {
            Some(Measured { reports, base, text }) => format!(
                "\nKL is the divergence from {base}, in nats, and less is better. It is measured on {} tokens of \
                 {text}.\n\n![Size against divergence]({PLOT})\n",
                reports[0].scored_tokens
            ),
            None => "\nThe divergence from the source has not been measured.\n".into(),
        };
        let companions = listed(self.models.iter().flat_map(|model| &model.companions).map(String::as_str));
        if !companions.is_empty() {
            text += &format!("\nEach of these goes beside the model of its name: {companions}.\n");
        }
        text
    }

    fn license(&self) -> String {
        let own = self.text(LICENSE_NAME).or(self.text(LICENSE));
        let mut text = match own {
            Some(name) => format!("## Licence\n\nThese files are under {}.", code(name)),
            None => "## Licence\n\nThe source names no licence.".into(),
        };
        if let Some(base) = self.base_license.filter(|base| Some(*base) != own) {
            text += &format!(" The base model is under {}.", code(base));
        }
        if !self.license_files.is_empty() {
            text +=
                &format!(" The base model's terms are in {}.", listed(self.license_files.iter().copied()));
        }
        text + "\n"
    }

    fn usage(&self) -> String {
        format!(
            "## Checking a download\n\n```sh\nsha256sum --check --ignore-missing {}\n```\n",
            checksums::FILE
        )
    }
}
