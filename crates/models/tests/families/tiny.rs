//! The variants of each family in `FAMILIES`, from the `checks.toml` in its folder. Every test and conformance
//! check that runs on all families takes them from here.

#![allow(dead_code, reason = "the binary's tests and xtask include this file too, and each uses a part")]

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use hf2q_models::{FAMILIES, describe_checkpoint, drafters, towers};
use serde::Deserialize;
use serde_json::{Value as Json, json};

/// A family's `checks.toml`. docs/internals/adding-a-model.md describes it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FamilyChecks {
    /// For the docs' table: the models that people know it by, and those whose real weights conformance runs.
    pub title: Option<String>,
    #[serde(default)]
    pub real_weights: Vec<String>,
    variants: BTreeMap<String, VariantEntry>,
    #[serde(default)]
    pub published: BTreeMap<String, PublishedShape>,
    #[serde(default)]
    pub speculation: BTreeMap<String, SpeculationCase>,
    #[serde(default)]
    pub harmless: HarmlessSettings,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct VariantEntry {
    like: Option<String>,
    config: Option<Json>,
    #[serde(default)]
    large: bool,
    #[serde(default)]
    thorough: Vec<Aspect>,
    #[serde(default)]
    except: BTreeMap<Aspect, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PublishedShape {
    pub config: Json,
    /// The values in transformers' text model, buffers included.
    pub parameters: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SpeculationCase {
    /// The variant that it drafts for.
    pub target: String,
    /// How many stages the reference has.
    pub stages: usize,
    #[serde(default)]
    pub converted_by_peer: bool,
}

/// Each reason, with the settings that the family may ignore for it.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HarmlessSettings {
    pub config: BTreeMap<String, Vec<String>>,
    pub gguf: BTreeMap<String, Vec<String>>,
}

/// What conformance checks of every variant, unless the variant gives a reason not to.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(rename_all = "lowercase")]
pub enum Aspect {
    Reference,
    Gpu,
    Mlx,
    Saved,
    Processor,
    Settings,
    /// Whatever needs llama.cpp to have the architecture.
    Peer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VariantKind {
    Decoder,
    /// A decoder with an image tower.
    Multimodal,
    Encoder,
    Drafter,
}

pub struct Variant {
    pub name: &'static str,
    /// Its family's folder.
    pub family: &'static str,
    pub kind: VariantKind,
    pub architecture: String,
    /// A tiny config. Windows and limits are small enough for a short prompt to reach them.
    pub config: Json,
    entry: &'static VariantEntry,
}

impl Variant {
    /// Without a config of its own, it differs from another variant only in its reference checkpoint.
    pub fn has_own_config(&self) -> bool {
        self.entry.config.is_some()
    }

    /// A drafter has cases of speculation instead.
    pub fn has_reference(&self) -> bool {
        self.kind != VariantKind::Drafter && self.exception(Aspect::Reference).is_none()
    }

    /// Whether its reference checkpoint has a published vocabulary, which makes it several times as large.
    pub fn is_large(&self) -> bool {
        self.entry.large
    }

    pub fn needs_thorough(&self, aspect: Aspect) -> bool {
        self.is_large() || self.entry.thorough.contains(&aspect)
    }

    /// Why this is not checked of it, if it is not.
    pub fn exception(&self, aspect: Aspect) -> Option<&str> {
        self.entry.except.get(&aspect).map(String::as_str)
    }
}

pub fn workspace_root() -> &'static Path {
    let mut folders = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors();
    folders.find(|folder| folder.join("Cargo.lock").exists()).expect("each crate is in the workspace")
}

/// The script that writes a family's reference checkpoints.
pub fn generator(family: &str) -> PathBuf {
    workspace_root().join(format!("conformance/checkpoints/families/{family}.py"))
}

/// Each family's checks, by its folder.
pub static CHECKS: LazyLock<BTreeMap<&str, FamilyChecks>> =
    LazyLock::new(|| FAMILIES.iter().map(|family| (family.folder, read_checks(family.folder))).collect());

pub static VARIANTS: LazyLock<Vec<Variant>> = LazyLock::new(|| {
    let mut variants = Vec::new();
    for (family, checks) in &*CHECKS {
        variants.extend(checks.variants.keys().map(|name| resolve(family, checks, name)));
    }
    variants
});

fn read_checks(family: &str) -> FamilyChecks {
    let path = workspace_root().join(format!("crates/models/src/{family}/checks.toml"));
    let text = std::fs::read_to_string(&path).unwrap_or_else(|error| {
        panic!("{}: {error}. Each family needs one: see docs/internals/adding-a-model.md", path.display())
    });
    toml::from_str(&text).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

fn resolve(family: &'static str, checks: &'static FamilyChecks, name: &'static str) -> Variant {
    let config = config_of(checks, name);
    let description = describe_checkpoint(&config, None, None);
    let keys = description.unwrap_or_else(|error| panic!("the tiny config `{name}`: {error}")).metadata;
    let architecture = keys.get("general.architecture").and_then(|name| name.as_str()).unwrap().to_owned();
    let kind = if drafters::is_drafter_config(&config) {
        VariantKind::Drafter
    } else if towers::is_declared(&config) {
        VariantKind::Multimodal
    } else if keys.get(&format!("{architecture}.attention.causal")) == Some(&false.into()) {
        VariantKind::Encoder
    } else {
        VariantKind::Decoder
    };
    Variant { name, family, kind, architecture, config, entry: &checks.variants[name] }
}

fn config_of(checks: &FamilyChecks, name: &str) -> Json {
    let entry = checks.variants.get(name).unwrap_or_else(|| panic!("the family has no variant `{name}`"));
    let base = match &entry.like {
        Some(other) => config_of(checks, other),
        None => json!({
            "num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 4,
            "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 20, "max_position_embeddings": 256,
        }),
    };
    merged(base, entry.config.clone().unwrap_or(json!({})))
}

pub fn variant(name: &str) -> &'static Variant {
    let found = VARIANTS.iter().find(|variant| variant.name == name);
    found.unwrap_or_else(|| panic!("no family has the variant `{name}`"))
}

/// The variants whose configs differ.
pub fn distinct() -> impl Iterator<Item = &'static Variant> {
    VARIANTS.iter().filter(|variant| variant.has_own_config())
}

/// The names of the tiny configs of these kinds.
pub fn names(kinds: &[VariantKind]) -> Vec<&'static str> {
    distinct().filter(|variant| kinds.contains(&variant.kind)).map(|variant| variant.name).collect()
}

pub fn decoders() -> Vec<&'static str> {
    names(&[VariantKind::Decoder])
}

pub fn tiny(name: &str) -> Json {
    variant(name).config.clone()
}

pub fn merged(mut config: Json, changes: Json) -> Json {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}
