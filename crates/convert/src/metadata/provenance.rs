//! The keys that say where a file came from and how it was made.
//!
//! Invariant: of a local file or folder, only its own name is recorded, never the way to it.

use std::path::Path;

use hf2q_formats::gguf::{Metadata, Value};

use crate::recipe::{RECIPE, Recipe};
use crate::source::{Folder, Identity};

/// The Hub name, or the name of the folder or the file.
pub const SOURCE: &str = "hf2q.source";
pub const REVISION: &str = "hf2q.source.revision";
pub(crate) const ADAPTER: &str = "hf2q.adapter";
pub const ADAPTER_REVISION: &str = "hf2q.adapter.revision";
const RANDOM_WEIGHTS: &str = "hf2q.random_weights";
const TENSOR_TYPES: &str = "hf2q.recipe.tensor_types";
/// The name of the text on which it was tuned.
pub(crate) const TUNED_ON: &str = "hf2q.recipe.tuned_on";
/// How the source was already quantized.
const REQUANTIZED_FROM: &str = "hf2q.recipe.requantized_from";
const IMATRIX_FILE: &str = "quantize.imatrix.file";
pub(crate) const IMATRIX_DATASET: &str = "quantize.imatrix.dataset";
const IMATRIX_ENTRIES: &str = "quantize.imatrix.entries_count";
const IMATRIX_CHUNKS: &str = "quantize.imatrix.chunks_count";

/// The keys that say what went into a file, and that are known before any work. Each has its words for a message.
pub(crate) const MAKING: [(&str, &str); 10] = [
    (RANDOM_WEIGHTS, "`--random-weights`"),
    (SOURCE, "source"),
    (REVISION, "commit"),
    (ADAPTER, "adapter"),
    (ADAPTER_REVISION, "adapter's commit"),
    (RECIPE, "preset"),
    (TENSOR_TYPES, "`--tensor-type`"),
    (TUNED_ON, "text for `--tune`"),
    (IMATRIX_FILE, "importance matrix"),
    (IMATRIX_DATASET, "calibration text"),
];

/// What a converted file says of its importance matrix. The paths are not yet cut down to names.
pub(crate) struct ImatrixRecord {
    pub file: Option<String>,
    pub dataset: Option<String>,
    pub entries: u32,
    pub chunks: u32,
}

fn record_identity(identity: &Identity, name_key: &str, revision_key: &str, metadata: &mut Metadata) {
    metadata.set(name_key, identity.name.clone());
    if let Some(commit) = &identity.revision {
        metadata.set(revision_key, commit.clone());
    }
}

/// The last part of a path, which another system may have written.
pub(crate) fn file_name(path: &str) -> String {
    path.rsplit(['/', '\\']).next().unwrap_or_default().to_owned()
}

pub(crate) fn record_folder(folder: &Folder, is_random: bool, metadata: &mut Metadata) {
    record_identity(&folder.identity, SOURCE, REVISION, metadata);
    if let Some(adapter) = &folder.adapter {
        record_identity(&Identity::of_folder(adapter), ADAPTER, ADAPTER_REVISION, metadata);
    }
    if is_random {
        metadata.set(RANDOM_WEIGHTS, true);
    }
}

/// A file that hf2q made keeps naming the checkpoint behind it.
pub(crate) fn record_gguf(path: &Path, metadata: &mut Metadata) {
    if metadata.get(SOURCE).is_none() {
        metadata.set(SOURCE, file_name(&path.to_string_lossy()));
    }
    for key in [IMATRIX_FILE, IMATRIX_DATASET] {
        if let Some(name) = metadata.get(key).and_then(Value::as_str).map(file_name) {
            metadata.set(key, name);
        }
    }
}

/// Replaces what a GGUF source said of its own making.
pub(crate) fn record_recipe(
    recipe: &Recipe,
    requantized: Option<String>,
    imatrix: Option<&ImatrixRecord>,
    metadata: &mut Metadata,
) {
    for key in [TENSOR_TYPES, IMATRIX_FILE, IMATRIX_DATASET, IMATRIX_ENTRIES, IMATRIX_CHUNKS] {
        metadata.remove(key);
    }
    metadata.set(RECIPE, recipe.name());
    if !recipe.overrides.is_empty() {
        metadata.set(TENSOR_TYPES, recipe.overrides.iter().map(ToString::to_string).collect::<Vec<_>>());
    }
    if let Some(source) = requantized {
        metadata.set(REQUANTIZED_FROM, source);
    }
    let Some(ImatrixRecord { file, dataset, entries, chunks }) = imatrix else { return };
    for (key, path) in [(IMATRIX_FILE, file), (IMATRIX_DATASET, dataset)] {
        if let Some(path) = path {
            metadata.set(key, file_name(path));
        }
    }
    metadata.set(IMATRIX_ENTRIES, *entries);
    if *chunks > 0 {
        metadata.set(IMATRIX_CHUNKS, *chunks);
    }
}
