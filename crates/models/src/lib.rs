//! The model families: config, tensor description and forward graph.
//!
//! Invariant: conversion and loading run the same two functions of a family, one for its keys and
//! one for its tensors, so they cannot disagree. What a family would compute wrongly is refused by
//! name before any graph is built.

mod error;
mod family;
mod heads;
mod keys;
mod llama;
mod origin;
mod outline;
mod read;
mod rope;
mod row;
mod setting;
mod stores;
mod tensors;

use std::path::Path;
use std::sync::Arc;

use hf2q_formats::checkpoint::Checkpoint;
use hf2q_formats::gguf::{self, Metadata};
use hf2q_formats::safetensors;
use hf2q_graph::Graph;
use serde_json::Value as Json;

pub use error::Error;
use family::Entry;
use keys::Keys;
pub use origin::{Assembly, Origin, Transform};
pub use outline::{Pooling, TokenizerHints};
pub use row::{Role, Row, SourceTensor, Typical};
use stores::{ConfigAlone, GgufStore, Store};

/// Every family. A new one is a folder and a line here.
#[rustfmt::skip]
const FAMILIES: &[Entry] = &[
    Entry::of::<llama::Llama>(),
];

const ARCHITECTURE: &str = "general.architecture";

/// A model that a device can plan.
pub struct Loaded {
    pub graph: Graph,
    pub trained_context: usize,
    pub vocab_size: usize,
    /// An encoder has one, and a decoder none.
    pub pooling: Option<Pooling>,
}

/// What a checkpoint becomes as a GGUF file, apart from its tokenizer and its tensors' types.
#[derive(Debug)]
pub struct Description {
    /// The architecture's name and keys.
    pub metadata: Metadata,
    pub rows: Vec<Row>,
    pub vocab_size: usize,
    /// Whether the model is so large, and its value matrices so small, that these get more bits.
    pub favours_values: bool,
    /// Whether the publisher chose each tensor's type, so that a preset of floats does not change it.
    pub keeps_stored_types: bool,
    pub tokenizer: TokenizerHints,
}

/// Builds the forward graph of a GGUF file. The weights stay in the file's mapping.
pub fn load(file: &Arc<gguf::File>) -> Result<Loaded, Error> {
    (family_of(file)?.load)(file)
}

/// Describes a GGUF file. Its rows are read by their own names, whatever their origins say.
pub fn describe_gguf(file: &Arc<gguf::File>) -> Result<Description, Error> {
    let family = family_of(file)?;
    (family.describe_gguf)(Keys::of_gguf(family.architecture, file), &GgufStore(file))
}

/// Describes the checkpoint with this `config.json`, and checks `weights` against the description.
/// Without `weights`, the config alone decides which tensors there are. Other settings are read from `folder`.
pub fn describe_checkpoint(
    config: &Json,
    folder: Option<&Path>,
    weights: Option<&Checkpoint>,
) -> Result<Description, Error> {
    describe_in(config, folder, weights.map_or(&ConfigAlone, |weights| weights))
}

/// As [`describe_checkpoint`], for plain safetensors.
pub fn describe(config: &Json, weights: Option<&safetensors::Checkpoint>) -> Result<Description, Error> {
    describe_in(config, None, weights.map_or(&ConfigAlone, |weights| weights))
}

fn describe_in(
    config: &Json,
    folder: Option<&Path>,
    store: &dyn Store<Weight = ()>,
) -> Result<Description, Error> {
    let (class, model_type) = (config["architectures"][0].as_str(), config["model_type"].as_str());
    let name = class.or(model_type);
    let name = name.ok_or_else(|| Error::MissingKey { file: keys::CONFIG, key: "architectures".into() })?;
    let classes =
        || FAMILIES.iter().flat_map(|family| family.classes.iter().map(move |class| (family, class)));
    let (family, class) = classes()
        .find(|(_, class)| name == class.name || name == class.model_type)
        .ok_or_else(|| unknown(name, classes().map(|(_, class)| class.name)))?;
    (family.describe)(
        Keys::of_config(family.architecture, config, class.model_type, folder, store.names()),
        store,
    )
}

fn family_of(file: &gguf::File) -> Result<&'static Entry, Error> {
    let name = file.metadata().get(ARCHITECTURE).and_then(gguf::Value::as_str);
    let name = name.ok_or_else(|| Error::MissingKey { file: "the GGUF file", key: ARCHITECTURE.into() })?;
    let family = FAMILIES.iter().find(|family| family.architecture == name);
    family.ok_or_else(|| unknown(name, FAMILIES.iter().map(|family| family.architecture)))
}

fn unknown(name: &str, known: impl Iterator<Item = &'static str>) -> Error {
    Error::UnknownArchitecture { name: name.to_owned(), known: known.collect() }
}
