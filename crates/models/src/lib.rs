//! The model families: config, tensor description and forward graph.
//!
//! Invariant: conversion and loading run the same two functions of a family, one for its keys and
//! one for its tensors, so they cannot disagree. What a family would compute wrongly is refused by
//! name before any graph is built.

mod bert;
mod blocks;
mod class;
mod deepseek2;
mod deepseek4;
mod dflash;
pub mod drafters;
mod drafting;
mod embedding;
mod embedding_gemma;
mod error;
mod family;
mod folded;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod gpt_oss;
mod granite;
mod heads;
mod keys;
mod lfm2;
mod linking;
mod llama;
mod minimax;
mod mistral3;
mod mlx;
mod modern_bert;
mod mpnet;
mod muse_glimmer;
mod nemotron_h;
mod nomic_bert;
mod origin;
mod outline;
mod phi3;
mod qwen3;
mod qwen35;
mod qwen4_exp;
mod read;
mod registration;
mod rope;
mod setting;
mod smollm3;
mod spec;
mod stores;
mod tensors;
pub mod towers;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use hf2q_formats::checkpoint::{Adapter, Checkpoint};
use hf2q_formats::gguf::{self, Metadata};
use hf2q_graph::Graph;
use serde_json::Value as Json;

use blocks::MtpHead;
pub use class::Class;
pub use embedding::{ChatEnding, Embedding};
pub use error::Error;
use keys::Keys;
pub use mlx::{MlxLayout, MlxTensor};
pub use origin::{Assembly, Origin, Transform};
pub use outline::Pooling;
pub use registration::Registration;
pub use spec::{SourceTensor, TensorRole, Typical, WeightSpec};
use stores::{ConfigAlone, GgufStore, TensorStore};

/// Every family. A new one is a folder and a line here. The tests and the conformance checks run what this lists.
pub const FAMILIES: &[Registration] = &[
    Registration::of::<llama::Llama>("llama"),
    Registration::of::<qwen3::Qwen3>("qwen3"),
    Registration::of::<qwen35::Qwen35>("qwen35").with_head::<MtpHead<qwen35::Qwen35>>(),
    Registration::of::<qwen4_exp::FlashNext>("qwen4_exp").with_head::<qwen4_exp::DraftHead>(),
    Registration::of::<gemma4::Gemma4>("gemma4"),
    Registration::of::<minimax::MiniMax>("minimax"),
    Registration::of::<deepseek4::DeepSeek4>("deepseek4"),
    Registration::of::<gemma3::Gemma3>("gemma3"),
    Registration::of::<mistral3::Mistral3>("mistral3"),
    Registration::of::<glm4_moe::Glm4Moe>("glm4_moe").with_head::<MtpHead<glm4_moe::Glm4Moe>>(),
    Registration::of::<phi3::Phi3>("phi3"),
    Registration::of::<granite::Granite>("granite"),
    Registration::of::<granite::Granite4>("granite"),
    Registration::of::<nemotron_h::NemotronH>("nemotron_h"),
    Registration::of::<deepseek2::DeepSeek2>("deepseek2").with_head::<MtpHead<deepseek2::DeepSeek2>>(),
    Registration::of::<smollm3::SmolLm3>("smollm3"),
    Registration::of::<muse_glimmer::MuseGlimmer>("muse_glimmer"),
    Registration::of::<lfm2::Lfm2>("lfm2"),
    Registration::of::<gpt_oss::GptOss>("gpt_oss"),
    Registration::of::<bert::Bert>("bert"),
    Registration::of::<nomic_bert::NomicBert>("nomic_bert"),
    Registration::of::<mpnet::MpNet>("mpnet"),
    Registration::of::<modern_bert::ModernBert>("modern_bert"),
    Registration::of::<embedding_gemma::EmbeddingGemma>("embedding_gemma"),
    Registration::of_drafter::<dflash::DFlash>("dflash"),
    Registration::of_drafter::<gemma4::Assistant>("gemma4"),
    Registration::of_drafter::<deepseek4::DraftHead>("deepseek4"),
];

const ARCHITECTURE: &str = "general.architecture";

/// A model that a device can plan.
#[derive(Clone)]
pub struct Loaded {
    pub graph: Graph,
    pub trained_context: usize,
    pub vocab_size: usize,
    /// An encoder has one, and a decoder none.
    pub pooling: Option<Pooling>,
    /// How an encoder's inputs and results are treated.
    pub embedding: Embedding,
    /// It takes each input's pooled vector as a ready row.
    pub after_pooling: Option<Graph>,
}

/// What a checkpoint becomes as a GGUF file, apart from its tokenizer and its tensors' types.
#[derive(Debug)]
pub struct Description {
    /// The architecture's name and keys.
    pub metadata: Metadata,
    pub specs: Vec<WeightSpec>,
    pub vocab_size: usize,
    /// Whether the model is so large, and its value matrices so small, that these get more bits.
    pub favours_values: bool,
    /// Whether the publisher chose each tensor's type, so that a preset of floats does not change it.
    pub keeps_stored_types: bool,
}

/// Builds the forward graph of a GGUF file. The weights stay in the file's mapping.
pub fn load(file: &Arc<gguf::File>) -> Result<Loaded, Error> {
    let (family, keys) = family_of(file)?;
    if drafters::is_head_alone(file) {
        return Err(Error::Drafter);
    }
    (family.load)(keys, &GgufStore::new(file)?)
}

/// Describes a GGUF file. Its tensors are read by their own names, whatever their origins say.
pub fn describe_gguf(file: &Arc<gguf::File>) -> Result<Description, Error> {
    let (family, keys) = family_of(file)?;
    (family.describe_gguf)(keys, &GgufStore::new(file)?)
}

/// The keys that a GGUF file hands on to one that hf2q makes of it, so that both compute the same.
pub fn inherited_keys(file: &gguf::File) -> Metadata {
    let mut metadata = file.metadata().clone();
    if !is_own(&metadata) {
        let architecture = metadata.get(ARCHITECTURE).and_then(gguf::Value::as_str).unwrap_or_default();
        metadata.remove(&format!("{architecture}.{}", rope::YARN_GAIN));
    }
    metadata
}

/// Whether hf2q wrote the file with these keys.
fn is_own(metadata: &Metadata) -> bool {
    ["hf2q.source", "hf2q.recipe"].iter().any(|key| metadata.get(key).is_some())
}

/// Describes the checkpoint with this `config.json`, and checks `weights` against the description.
/// Without `weights`, the config alone decides which tensors there are. Other settings are read from `folder`.
pub fn describe_checkpoint(
    config: &Json,
    folder: Option<&Path>,
    weights: Option<&Checkpoint>,
) -> Result<Description, Error> {
    let (family, class) = class_of(config)?;
    let store: &dyn TensorStore<Weight = ()> = weights.map_or(&ConfigAlone, |weights| weights);
    (family.describe)(Keys::of_config(class, config, folder, store.names()), store)
}

/// The checkpoint's `model_type` and its family's layout in MLX, if hf2q writes one.
pub fn mlx_layout(config: &Json) -> Result<Option<(&'static str, MlxLayout)>, Error> {
    class_of(config).map(|(family, class)| Some((class.model_type, family.mlx?)))
}

/// A checkpoint in its publisher's layout, whichever tool saved it, with any adapter merged into it.
pub fn as_published(
    config: &Json,
    checkpoint: Checkpoint,
    adapter: Option<&Adapter>,
) -> Result<Checkpoint, Error> {
    let layout = class_of(config)?.0.mlx.unwrap_or(MlxLayout::PLAIN);
    let checkpoint = qwen3::with_usual_experts(config, layout.undo(checkpoint)?);
    let mut checkpoint = gpt_oss::with_usual_experts(config, checkpoint);
    // A PEFT adapter names the matrices before they are split, and one of mlx-lm's after.
    let split =
        |checkpoint| granite::with_split_mlp(config, deepseek2::with_split_heads(config, checkpoint)?);
    match adapter {
        None => split(checkpoint),
        Some(Adapter::Mlx(adapter)) => {
            // mlx-lm drops a tied head, which then follows the embedding.
            if keys::gathered(config)["tie_word_embeddings"] == true {
                checkpoint = checkpoint.with_tensors(|tensors| drop(tensors.remove("lm_head.weight")));
            }
            layout.merge(adapter, split(checkpoint)?)
        }
        Some(adapter) => split(checkpoint.with_adapter(adapter)?),
    }
}

fn class_of(config: &Json) -> Result<(&'static Registration, &'static Class), Error> {
    let class = config["architectures"][0].as_str();
    let model_type = config["model_type"].as_str();
    let name = embedding_gemma::class_name(config).or(class).or(model_type);
    let name = name.ok_or_else(|| Error::MissingKey { file: keys::CONFIG, key: "architectures".into() })?;
    let answers = |class: &Class| name == class.name || name == class.model_type;
    let named = classes().find(|(_, class)| answers(class));
    let named = named.or_else(|| classes().find(|(_, class)| class.is_headless_as(name)));
    let (family, class) = named.ok_or_else(|| unknown(name, classes().map(|(_, class)| class.name)))?;
    // transformers goes by the model type, where the two disagree.
    let mut siblings = family.classes.iter().filter(|other| other.architecture == class.architecture);
    let typed = siblings.find(|other| Some(other.model_type) == model_type);
    let is_settled = Some(class.model_type) == model_type || class.model_type.ends_with("_text");
    Ok((family, if is_settled { class } else { typed.unwrap_or(class) }))
}

fn family_of(file: &gguf::File) -> Result<(&'static Registration, Keys<'_>), Error> {
    let name = file.metadata().get(ARCHITECTURE).and_then(gguf::Value::as_str);
    let name = name.ok_or_else(|| Error::MissingKey { file: "the GGUF file", key: ARCHITECTURE.into() })?;
    keys::refuse_foreign_keys(file.metadata())?;
    // A draft block's own file has its model's architecture.
    let is_head = drafters::is_head_alone(file);
    let (family, class) = classes()
        .filter(|(_, class)| class.architecture == name)
        .min_by_key(|(family, _)| family.is_drafter != is_head)
        .ok_or_else(|| unknown(name, classes().map(|(_, class)| class.architecture)))?;
    Ok((family, Keys::of_gguf(class.architecture, file)))
}

fn classes() -> impl Iterator<Item = (&'static Registration, &'static Class)> {
    FAMILIES.iter().flat_map(|family| family.classes.iter().map(move |class| (family, class)))
}

fn unknown(name: &str, known: impl Iterator<Item = &'static str>) -> Error {
    let mut seen = HashSet::new();
    let known = known.filter(|name| seen.insert(*name)).collect();
    Error::UnknownArchitecture { name: name.to_owned(), known }
}
