//! What a conversion is asked for.

use std::path::{Path, PathBuf};

use hf2q_formats::atomic::{self, Existing};
use hf2q_formats::gguf::Assignment;
use hf2q_quant::Isa;

use crate::progress::Reporter;
use crate::recipe::{Override, Preset};
use crate::source::{FindOptions, Location, ModelSource};
use crate::{Error, Result};

/// The tokens in a chunk of a corpus, as in `llama-imatrix`.
pub const DEFAULT_CHUNK: usize = 512;
/// More would gain nothing, since writing takes its turn, and would break the bound on memory.
const MAX_THREADS: usize = 64;

/// Later releases add fields, so end a literal with `..ConvertOptions::default()`.
#[derive(Clone, Debug, Default)]
pub struct ConvertOptions {
    /// If not given: q8_0, or no more bits than a quantized source has.
    pub preset: Option<Preset>,
    /// The first that matches a matrix gives it its type, in place of the preset.
    pub tensor_types: Vec<Override>,
    pub imatrix: Option<ImatrixSource>,
    /// Its text is `imatrix`, which must then be a corpus, or else the model's own.
    pub tuning: Tuning,
    pub edits: KeyEdits,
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
    pub target: Option<ModelSource>,
    /// Reads the Hub's weights by ranges and keeps none, even if the disk could hold them.
    pub stream: bool,
    /// Writes no projector, even if the model has an image tower.
    pub text_only: bool,
    pub random_weights: bool,
    /// Replaces the config's number of layers, for random weights.
    pub layers: Option<usize>,
    /// Plans the file from the weights' headers, and neither writes it nor downloads them.
    pub dry_run: bool,
    pub overwrite: Overwrite,
    pub workers: Workers,
}

/// Keys that replace those which the source gives.
#[derive(Clone, Debug, Default)]
pub struct KeyEdits {
    /// `general.name`, and the start of the names that hf2q gives the files.
    pub name: Option<String>,
    /// As the Hub spells it, such as `apache-2.0`.
    pub license: Option<String>,
    pub set: Vec<Assignment>,
}

/// Several presets in one run. They take the place of [`ConvertOptions::preset`], and the output is a folder.
#[derive(Clone, Debug, Default)]
pub struct SetOptions {
    pub presets: Vec<Preset>,
    /// Writes only the GGUF files, and measures nothing.
    pub no_card: bool,
    /// The text for the card's divergences, in place of a short built-in one or that which tuning holds out.
    pub eval_text: Option<EvalText>,
}

#[derive(Clone, Debug)]
pub struct EvalText {
    /// What the card calls it.
    pub name: String,
    pub text: String,
}

/// When an output replaces a file that is there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Overwrite {
    Never,
    /// If `output` names it, or if nothing of it would be lost.
    #[default]
    IfMeant,
    /// For a folder that holds nothing of the user's, such as the model cache's.
    Always,
}

#[derive(Clone, Debug)]
pub enum ImatrixSource {
    /// In either of llama.cpp's formats.
    File(PathBuf),
    /// A text that the model runs in chunks of `chunk` tokens. The result is also written to `output`.
    Corpus { text: PathBuf, chunk: usize, output: Option<PathBuf> },
}

/// Later releases add fields, so end a literal with `..Tuning::default()`.
#[derive(Clone, Debug, Default)]
pub struct Tuning {
    /// Rounds with error feedback.
    pub tune: bool,
    pub fit: Option<FitTarget>,
    /// What an earlier `fit` saved. It gives the types, or with `fit` the measurements.
    pub recipe: Option<PathBuf>,
    /// The most tokens to calibrate on.
    pub tokens: Option<usize>,
    /// Where the model runs.
    pub device: hf2q_engine::DeviceKind,
}

#[derive(Clone, Copy, Debug)]
pub enum FitTarget {
    /// The most bytes in the model's file, or in all its parts.
    Within(u64),
    /// What leaves room for a context in some memory, which by default is the device's.
    Auto { context: Option<usize>, memory: Option<u64> },
}

/// What a conversion may use of the processor.
#[derive(Clone, Copy, Debug, Default)]
pub struct Workers {
    /// One for each core, if not given.
    pub threads: Option<usize>,
    /// A cap on the instruction set.
    pub isa: Option<Isa>,
}

impl ConvertOptions {
    pub(crate) fn find_options<'a>(&'a self, report: Reporter<'a>) -> FindOptions<'a> {
        FindOptions {
            revision: self.revision.as_deref(),
            base: self.base.as_ref(),
            prefers_cached: false,
            report,
        }
    }

    /// A dry run only warns of a refusal. It still shows the plan, which is what helps to choose another.
    pub(crate) fn excuse_in_dry_run<T: Default>(&self, result: Result<T>) -> Result<T> {
        match result {
            Err(error) if self.dry_run => {
                tracing::warn!("{error}");
                Ok(T::default())
            }
            result => result,
        }
    }

    pub(crate) fn check_free_space(&self, path: &Path, needed: u64) -> Result<()> {
        match atomic::free_space(path) {
            Some(free) if free < needed => self.excuse_in_dry_run(Err(Error::DiskTooSmall {
                path: path.to_owned(),
                needed,
                free,
                flag: "-o",
            })),
            _ => Ok(()),
        }
    }
}

impl KeyEdits {
    pub(crate) fn is_empty(&self) -> bool {
        self.name.is_none() && self.license.is_none() && self.set.is_empty()
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.license.as_ref().is_some_and(|license| license.trim().is_empty()) {
            return Err(Error::Usage("`--license` is empty. Name one, such as apache-2.0"));
        }
        match self.file_stem() {
            Some(stem) if stem.is_empty() => Err(Error::Usage("`--name` needs a letter or a digit")),
            _ => Ok(()),
        }
    }

    /// The name, in characters that every system takes in a file's name.
    pub(crate) fn file_stem(&self) -> Option<String> {
        let words = self.name.as_ref()?.split(|c: char| !c.is_alphanumeric() && !"._+".contains(c));
        let stem = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join("-");
        Some(stem.trim_start_matches(['.', '-']).to_owned())
    }
}

impl SetOptions {
    pub(crate) fn check(&self, options: &ConvertOptions) -> Result<()> {
        let SetOptions { presets, .. } = self;
        let is_file = |path: &PathBuf| {
            path.is_file()
                || !path.is_dir() && path.extension().is_some_and(|end| end.eq_ignore_ascii_case("gguf"))
        };
        let refusal = if presets.is_empty() {
            "`--quant` names no preset"
        } else if (1..presets.len()).any(|nth| presets[..nth].contains(&presets[nth])) {
            "`--quant` names one preset twice, perhaps by an alias such as q4_k for q4_k_m"
        } else if options.tuning.fit.is_some() || options.tuning.recipe.is_some() {
            "`--fit` and `--recipe` choose the types of one file. Leave them out, or leave out `--quant`"
        } else if options.output.as_ref().is_some_and(is_file) {
            "several presets make several files. Name a folder with `-o`"
        } else {
            return Ok(());
        };
        Err(Error::Usage(refusal))
    }
}

impl Overwrite {
    pub(crate) fn existing(self) -> Existing {
        if self == Overwrite::Never { Existing::Keep } else { Existing::Replace }
    }
}

impl ImatrixSource {
    pub(crate) fn input(&self) -> &Path {
        let (ImatrixSource::File(path) | ImatrixSource::Corpus { text: path, .. }) = self;
        path
    }

    pub(crate) fn output(&self) -> Option<&Path> {
        if let ImatrixSource::Corpus { output, .. } = self { output.as_deref() } else { None }
    }
}

impl Workers {
    pub(crate) fn count(self) -> usize {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        self.threads.unwrap_or_else(cores).clamp(1, MAX_THREADS)
    }
}
