//! What `convert` is asked for, and what it reports.

use std::path::PathBuf;

use hf2q_formats::gguf::{Metadata, TensorSpec};

use crate::{
    Checked, ImatrixSource, Location, ModelName, Override, Preset, ProjectorFile, Tuned, Tuning, Unreached,
    Workers,
};

/// Later releases add fields, so end a literal with `..ConvertOptions::default()`.
#[derive(Clone, Debug, Default)]
pub struct ConvertOptions {
    /// If neither this nor the model's name gives one: q8_0, or no more bits than a quantized source has.
    pub preset: Option<Preset>,
    /// The first that matches a matrix gives it its type, in place of the preset.
    pub tensor_types: Vec<Override>,
    pub imatrix: Option<ImatrixSource>,
    /// Its text is `imatrix`, which must then be a corpus, or else the model's own.
    pub tuning: Tuning,
    /// A file, or a folder for `NAME-PRESET.gguf`. The current folder, if not given.
    /// A name that hf2q chooses replaces only a file of which nothing would be lost.
    pub output: Option<PathBuf>,
    /// The most bytes in one file. A larger model is written in parts.
    pub split_size: Option<u64>,
    /// A branch, tag or commit on the Hub.
    pub revision: Option<String>,
    /// The checkpoint that a LoRA adapter is merged into, in place of the one that it names.
    pub base: Option<Location>,
    /// The model that a drafter serves, whose tokenizer its file gets.
    pub target: Option<ModelName>,
    /// Reads the Hub's weights by ranges and keeps none, even if the disk could hold them.
    pub stream: bool,
    /// Writes no projector, even if the model has an image tower.
    pub text_only: bool,
    pub random_weights: bool,
    /// Replaces the config's number of layers, for random weights.
    pub layers: Option<usize>,
    /// Plans the file from the weights' headers, and neither writes it nor downloads them.
    pub dry_run: bool,
    pub no_clobber: bool,
    pub workers: Workers,
}

/// The file that was written, or that a dry run would write.
#[derive(Debug)]
pub struct Converted {
    /// The one to name when running the model: the first of the `parts`.
    pub path: PathBuf,
    pub parts: Vec<PathBuf>,
    pub projector: Option<ProjectorFile>,
    /// The file beside it that holds its MTP head, if its family keeps that apart.
    pub draft_head: Option<PathBuf>,
    pub preset: Preset,
    pub metadata: Metadata,
    pub tensors: Vec<TensorSpec>,
    /// The size of all the parts together.
    pub bytes: u64,
    /// The bytes of weights that were still to be fetched at the start.
    pub download_bytes: u64,
    /// The most disk that the conversion takes at once: the output or a larger scratch file, and what is
    /// downloaded and kept.
    pub disk_bytes: u64,
    /// The experts for which the importance matrix saw no row.
    pub unreached: Vec<Unreached>,
    pub tuned: Option<Tuned>,
    /// The recipe that `fit` has saved.
    pub recipe: Option<PathBuf>,
    /// A dry run has none.
    pub checked: Option<Checked>,
}
