//! The keys that say where a file came from and how it was made.
//!
//! Invariant: of a local file or folder, only its own name is recorded, never the way to it.

use std::path::Path;

use hf2q_formats::gguf::{Metadata, Value};

use crate::folder::Folder;
use crate::importance::Summary;
use crate::recipe::Recipe;

pub const FILE_TYPE: &str = "general.file_type";
/// The Hub name, or the name of the folder or the file.
pub const SOURCE: &str = "hf2q.source";
pub const REVISION: &str = "hf2q.source.revision";
const ADAPTER: &str = "hf2q.adapter";
pub const ADAPTER_REVISION: &str = "hf2q.adapter.revision";
const RANDOM_WEIGHTS: &str = "hf2q.random_weights";
/// The preset's name, or `fit`.
pub const RECIPE: &str = "hf2q.recipe";
const TENSOR_TYPES: &str = "hf2q.recipe.tensor_types";
/// The name of the text on which it was tuned.
pub const TUNED_ON: &str = "hf2q.recipe.tuned_on";
/// How the source was already quantized.
const REQUANTIZED_FROM: &str = "hf2q.recipe.requantized_from";
const IMATRIX_FILE: &str = "quantize.imatrix.file";
const IMATRIX_DATASET: &str = "quantize.imatrix.dataset";
const IMATRIX_ENTRIES: &str = "quantize.imatrix.entries_count";
const IMATRIX_CHUNKS: &str = "quantize.imatrix.chunks_count";

/// The keys that say what went into a file, and that are known before any work. Each has its words for a message.
pub const MAKING: [(&str, &str); 10] = [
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

/// What a checkpoint or an adapter is known as.
#[derive(Clone, Debug)]
pub struct Identity {
    pub name: String,
    /// The commit on the Hub.
    pub revision: Option<String>,
}

impl Identity {
    /// A folder of the Hub's cache, `models--OWNER--NAME/snapshots/COMMIT`, is known by its repository,
    /// and one below that by its path there too.
    pub fn of_folder(path: &Path) -> Identity {
        // `.` has no name of its own.
        let whole = std::path::absolute(path).ok().filter(|whole| whole.file_name().is_some());
        let whole = whole.or_else(|| path.canonicalize().ok()).unwrap_or_default();
        let names: Vec<_> = whole.iter().map(|name| name.to_string_lossy()).collect();
        for start in (0..names.len()).rev() {
            if let [repo, snapshots, commit, folders @ ..] = &names[start..]
                && snapshots == "snapshots"
                && let Some(repo) = repo.strip_prefix("models--")
            {
                let name =
                    folders.iter().fold(repo.replace("--", "/"), |name, folder| format!("{name}/{folder}"));
                return Identity { name, revision: Some(commit.to_string()) };
            }
        }
        Identity {
            name: whole.file_name().map_or("model".into(), |name| name.to_string_lossy().into()),
            revision: None,
        }
    }

    /// The name without its owner, as a file's name can hold it.
    pub fn short(&self) -> String {
        self.name.split_once('/').map_or(self.name.as_str(), |(_, rest)| rest).replace('/', "-")
    }

    fn record(&self, [name, revision]: [&str; 2], metadata: &mut Metadata) {
        metadata.set(name, self.name.clone());
        self.revision.iter().for_each(|commit| metadata.set(revision, commit.clone()));
    }
}

/// The last part of a path, which another system may have written.
pub fn file_name(path: &str) -> String {
    path.rsplit(['/', '\\']).next().unwrap_or_default().to_owned()
}

pub fn record_folder(folder: &Folder, is_random: bool, metadata: &mut Metadata) {
    folder.identity.record([SOURCE, REVISION], metadata);
    if let Some(adapter) = &folder.adapter {
        Identity::of_folder(adapter).record([ADAPTER, ADAPTER_REVISION], metadata);
    }
    if is_random {
        metadata.set(RANDOM_WEIGHTS, true);
    }
}

/// A file that hf2q made keeps naming the checkpoint behind it.
pub fn record_gguf(path: &Path, metadata: &mut Metadata) {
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
pub fn record_recipe(
    recipe: &Recipe,
    requantized: Option<String>,
    imatrix: Option<&Summary>,
    metadata: &mut Metadata,
) {
    for key in [TENSOR_TYPES, IMATRIX_FILE, IMATRIX_DATASET, IMATRIX_ENTRIES, IMATRIX_CHUNKS] {
        metadata.remove(key);
    }
    metadata.set(RECIPE, recipe.name());
    if !recipe.overrides.is_empty() {
        metadata.set(TENSOR_TYPES, recipe.overrides.iter().map(ToString::to_string).collect::<Vec<_>>());
    }
    requantized.into_iter().for_each(|source| metadata.set(REQUANTIZED_FROM, source));
    let Some(Summary { file, dataset, entries, chunks }) = imatrix else { return };
    for (key, path) in [(IMATRIX_FILE, file), (IMATRIX_DATASET, dataset)] {
        path.iter().for_each(|path| metadata.set(key, file_name(path)));
    }
    metadata.set(IMATRIX_ENTRIES, *entries);
    if *chunks > 0 {
        metadata.set(IMATRIX_CHUNKS, *chunks);
    }
}
