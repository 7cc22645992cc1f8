//! The `general.*` keys that say what a model is, and how its makers would have it sampled.
//!
//! Invariant: a card or a config may name a model by its author's local path, and that never gets into a key.

use std::path::PathBuf;

use hf2q_formats::gguf::Metadata;
use hf2q_formats::json;
use hf2q_formats::text::read_start;
use hf2q_hub::RepoName;
use hf2q_models::WeightSpec;
use serde_json::Value as Json;

use super::front_matter::FrontMatter;
use super::model_id::{self, ModelId};
use crate::Result;
use crate::recipe::experts_in;
use crate::source::folder::{CARD, Folder, GENERATION_CONFIG};

/// How much of a card is read. Front matter with hundreds of benchmark results takes a tenth of this.
const CARD_BYTES: u64 = 4 << 20;

/// Each key that a card gives as one text, and the card's names for it, the preferred one first.
const CARD_TEXTS: [(&str, &[&str]); 15] = [
    ("name", &["name", "model_name"]),
    ("author", &["author", "model_author", "model_creator"]),
    ("version", &["version", "model_version"]),
    ("organization", &["organization", "model_organization"]),
    ("finetune", &["finetune", "model_finetune"]),
    ("basename", &["basename", "model_basename", "model_type"]),
    ("description", &["description", "model_description"]),
    ("size_label", &["size_label", "model_size_label"]),
    ("license", &["license"]),
    ("license.name", &["license_name"]),
    ("license.link", &["license_link"]),
    ("source.url", &["url", "model_url"]),
    ("source.doi", &["doi", "model_doi"]),
    ("source.uuid", &["uuid", "model_uuid"]),
    ("source.repo_url", &["repo_url", "model_repo_url"]),
];

pub fn describe(folder: &Folder, specs: &[WeightSpec], metadata: &mut Metadata) -> Result<()> {
    metadata.set("general.type", "model");
    if let Some(path) = folder.file(GENERATION_CONFIG) {
        sampling(&json::read(&path)?, metadata);
    }
    let parameters = specs.iter().map(|spec| (spec.height() * spec.width()) as u64).sum();
    let card = card_at(folder.file(CARD));
    // An adapter's card seldom names a licence, and the merged weights are bound by the base's.
    let is_inherited = folder.adapter.is_some() && license_of(&card).is_none();
    let base_card = is_inherited.then(|| card_at(folder.base_file(CARD)));
    for (key, names) in CARD_TEXTS {
        let card = if key.starts_with("license") { base_card.as_ref().unwrap_or(&card) } else { &card };
        fill(metadata, key, card.first_of(names).unwrap_or_default().join(","));
    }
    let trained_as = folder.config["_name_or_path"].as_str().filter(|name| is_public(name));
    for id in trained_as.into_iter().chain([folder.name.as_str()]).map(|id| ModelId::parse(id, parameters)) {
        let ModelId { organization, name, basename, size_label, finetune, version } = id;
        let keys = ["name", "version", "organization", "finetune", "basename", "size_label"];
        for (key, part) in keys.into_iter().zip([name, version, organization, finetune, basename, size_label])
        {
            fill(metadata, key, part);
        }
    }
    fill(metadata, "size_label", measured_size(specs));

    let lineage = [
        ("base_model", ["base_model", "base_models", "base_model_sources"]),
        ("dataset", ["datasets", "dataset", "dataset_sources"]),
    ];
    for (key, names) in lineage {
        if let Some(ids) = card.first_of(&names) {
            list_sources(key, ids, parameters, metadata);
        }
    }
    for (key, names) in [("tags", ["tags", "pipeline_tag"]), ("languages", ["languages", "language"])] {
        let mut texts = card.all_of(&names);
        // PEFT tags an adapter with `base_model:adapter:` and the base's path.
        texts.retain(|text| text.strip_prefix("base_model:adapter:").is_none_or(is_public));
        if !texts.is_empty() {
            metadata.set(format!("general.{key}"), texts);
        }
    }
    Ok(())
}

/// Sets `general.KEY`, unless the text is empty or a better source has set it.
fn fill(metadata: &mut Metadata, key: &str, text: String) {
    let key = format!("general.{key}");
    if !text.is_empty() && metadata.get(&key).is_none() {
        metadata.set(key, text);
    }
}

/// Whether this is a Hub name or a bare one, and not a path.
fn is_public(name: &str) -> bool {
    name.parse::<RepoName>().is_ok() || !name.contains(['/', '\\']) && !name.starts_with(['.', '~'])
}

/// The licence that the checkpoint's own card names, whatever an adapter's says.
pub fn base_license(folder: &Folder) -> Option<String> {
    license_of(&card_at(folder.base_file(CARD)))
}

fn license_of(card: &FrontMatter) -> Option<String> {
    ["license_name", "license"]
        .into_iter()
        .map(|key| card.all_of(&[key]).join(","))
        .find(|name| !name.is_empty())
}

/// A card says nothing that the model needs, so a broken one does not stop a conversion.
fn card_at(path: Option<PathBuf>) -> FrontMatter {
    let Some(path) = path.filter(|path| path.is_file()) else { return FrontMatter::default() };
    let read = || -> Result<_, Box<dyn std::error::Error>> {
        let bytes = read_start(&path, CARD_BYTES)?;
        Ok(FrontMatter::parse(&String::from_utf8_lossy(&bytes))?)
    };
    read().unwrap_or_else(|error| {
        tracing::warn!(
            "leaving out the licence and the tags, since {} is unreadable: {error}",
            path.display()
        );
        FrontMatter::default()
    })
}

/// The models or the data sets that this one was made from, each named as on the Hub or by its address.
fn list_sources(key: &str, ids: &[String], parameters: u64, metadata: &mut Metadata) {
    let is_address = |id: &str| ["http://", "https://", "ssh://"].iter().any(|start| id.starts_with(start));
    let ids: Vec<_> = ids.iter().filter(|id| is_address(id) || is_public(id)).collect();
    metadata.set(format!("general.{key}.count"), ids.len() as u32);
    for (index, id) in ids.into_iter().enumerate() {
        let (name, address) = if is_address(id) {
            let on_hub = id.split_once("://huggingface.co/").map(|(_, name)| name);
            (on_hub.filter(|name| is_public(name)).unwrap_or_default(), id.clone())
        } else {
            (id.as_str(), id.parse().map(|repo| page_of(&repo)).unwrap_or_default())
        };
        let ModelId { name, version, organization, .. } = ModelId::parse(name, parameters);
        let parts =
            [("name", name), ("version", version), ("organization", organization), ("repo_url", address)];
        for (part, text) in parts {
            fill(metadata, &format!("{key}.{index}.{part}"), text);
        }
    }
}

fn page_of(repo: &RepoName) -> String {
    format!("https://huggingface.co/{repo}")
}

/// Such as `1.7B`. A mixture counts one expert, and says how many there are, as in `8x7.2B`.
fn measured_size(specs: &[WeightSpec]) -> String {
    let size = model_id::size_label(
        specs.iter().map(|spec| (spec.height() * spec.width() / experts_in(spec)) as u64).sum(),
    );
    match specs.iter().map(experts_in).max() {
        Some(experts @ 2..) => format!("{experts}x{size}"),
        _ => size,
    }
}

fn sampling(generation: &Json, metadata: &mut Metadata) {
    let key = |name: &str| format!("general.sampling.{name}");
    if let Some(sequence) = generation["sequence"].as_str() {
        metadata.set(key("sequence"), sequence);
    }
    for name in ["top_k", "penalty_last_n", "mirostat"] {
        if let Some(count) =
            json::number(&generation[name]).filter(|count| f64::from(*count as i32) == *count)
        {
            metadata.set(key(name), count as i32);
        }
    }
    let renamed = [("temperature", "temp"), ("repetition_penalty", "penalty_repeat")];
    let same = [
        "top_p",
        "min_p",
        "xtc_probability",
        "xtc_threshold",
        "penalty_repeat",
        "mirostat_tau",
        "mirostat_eta",
    ];
    for (source, name) in renamed.into_iter().chain(same.map(|name| (name, name))) {
        if let Some(value) = json::number(&generation[source]) {
            metadata.set(key(name), value as f32);
        }
    }
    // GGUF has no other way to say that the model is meant to be greedy.
    if json::flag(&generation["do_sample"]) == Some(false) {
        metadata.set(key("temp"), 0.0_f32);
    }
}
