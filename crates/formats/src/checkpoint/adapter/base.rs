//! Finds the tensor of a base that an adapter means, whatever wraps the model in either.

use std::collections::HashMap;
use std::path::Path;

use crate::Error;
use crate::checkpoint::{Checkpoint, Tensor};

pub const EMBEDDING: &str = "embed_tokens.weight";

/// A name without the wrappers that transformers adds and drops around a model.
pub fn bare(name: &str) -> String {
    let parts = name.split('.').filter(|part| !["model", "language_model", "bert"].contains(part));
    parts.collect::<Vec<_>>().join(".")
}

pub fn refused(folder: &Path, reason: String) -> Error {
    Error::wrong_format(folder, "an adapter that hf2q can merge", reason)
}

/// `base` is the one that the adapter names.
pub fn misfit(folder: &Path, base: Option<&str>, cause: String) -> Error {
    let base = base.map_or(String::new(), |base| format!(", {base}"));
    refused(folder, format!("{cause}. Use the base that it was trained on{base}"))
}

pub struct Base {
    checkpoint: Checkpoint,
    by_bare_name: HashMap<String, String>,
}

impl Base {
    pub fn new(checkpoint: Checkpoint) -> Base {
        let by_bare_name = checkpoint.tensors.keys().map(|name| (bare(name), name.clone())).collect();
        Base { checkpoint, by_bare_name }
    }

    pub fn find(&mut self, name: &str) -> Option<&mut Tensor> {
        let tensors = &mut self.checkpoint.tensors;
        let own = if tensors.contains_key(name) { name } else { self.by_bare_name.get(&bare(name))? };
        tensors.get_mut(own)
    }

    pub fn insert(&mut self, name: &str, tensor: Tensor) {
        self.by_bare_name.insert(bare(name), name.to_owned());
        self.checkpoint.tensors.insert(name.to_owned(), tensor);
    }

    /// The merged checkpoint, which also reads the adapter's `file`.
    pub fn finish(mut self, file: &Path) -> Checkpoint {
        self.checkpoint.paths.push(file.to_owned());
        self.checkpoint
    }
}
