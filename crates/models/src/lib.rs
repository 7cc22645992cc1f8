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
mod rope;
mod stores;
mod tensors;

use std::sync::Arc;

use hf2q_formats::gguf::{self, Metadata};
use hf2q_formats::safetensors::Checkpoint;
use hf2q_graph::Graph;
use serde_json::Value as Json;

pub use error::Error;
use family::Entry;
pub use tensors::{Origin, Role, Row, Transform};

/// Every family. A new one is a folder and a line here.
const FAMILIES: [Entry; 1] = [Entry::of::<llama::Llama>()];

const ARCHITECTURE: &str = "general.architecture";

/// A model that a device can plan.
pub struct Loaded {
    pub graph: Graph,
    pub trained_context: usize,
    pub vocab_size: usize,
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
}

/// Builds the forward graph of a GGUF file. The weights stay in the file's mapping.
pub fn load(file: &Arc<gguf::File>) -> Result<Loaded, Error> {
    let name = file.metadata().get(ARCHITECTURE).and_then(gguf::Value::as_str);
    let name = name.ok_or_else(|| Error::MissingKey { file: "the GGUF file", key: ARCHITECTURE.into() })?;
    let family = FAMILIES.iter().find(|family| family.architecture == name);
    (family.ok_or_else(|| unknown(name, FAMILIES.iter().map(|family| family.architecture)))?.load)(file)
}

/// Describes the checkpoint with this `config.json`, and checks `weights` against the description.
/// Without `weights`, the config alone decides which tensors there are.
pub fn describe(config: &Json, weights: Option<&Checkpoint>) -> Result<Description, Error> {
    let (class, model_type) = (config["architectures"][0].as_str(), config["model_type"].as_str());
    let name = class.or(model_type);
    let name = name.ok_or_else(|| Error::MissingKey { file: keys::CONFIG, key: "architectures".into() })?;
    let classes =
        || FAMILIES.iter().flat_map(|family| family.classes.iter().map(move |class| (family, class)));
    let (family, class) = classes()
        .find(|(_, class)| name == class.name || name == class.model_type)
        .ok_or_else(|| unknown(name, classes().map(|(_, class)| class.name)))?;
    (family.describe)(config, class.model_type, weights)
}

fn unknown(name: &str, known: impl Iterator<Item = &'static str>) -> Error {
    Error::UnknownArchitecture { name: name.to_owned(), known: known.collect() }
}
