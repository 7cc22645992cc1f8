//! A conversion's result, before and after it is put in place.

use std::path::PathBuf;

use hf2q_formats::gguf::{Metadata, Output, TensorSpec};

use crate::Result;
use crate::calibrate::{FittedRecipe, TuneResult, Tuned, Unreached};
use crate::pass::Checked;
use crate::recipe::Preset;

/// The file that was written, or that a dry run would write.
#[derive(Debug)]
pub struct ConvertedGguf {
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

/// A projector that was written, or that a dry run would write.
#[derive(Debug)]
pub struct ProjectorFile {
    pub path: PathBuf,
    pub bytes: u64,
}

/// Files that are written and checked, and do not have their names yet. A dry run has none.
pub struct StagedGguf {
    pub(super) converted: ConvertedGguf,
    /// The model comes last, so that a new one is never without the files beside it.
    pub(super) outputs: Vec<Output>,
    pub(super) fitted: Option<FittedRecipe>,
    pub(super) tune_result: Option<TuneResult>,
}

impl StagedGguf {
    /// Adds a file that is put in place before the model.
    pub fn add_companion(&mut self, output: Output) {
        self.outputs.insert(0, output);
    }

    pub fn commit(self) -> Result<ConvertedGguf> {
        if let Some(fitted) = &self.fitted
            && let Some(path) = &self.converted.recipe
        {
            fitted.write(path)?;
        }
        for output in self.outputs {
            output.commit()?;
        }
        if let Some(result) = self.tune_result {
            result.tidy();
        }
        Ok(self.converted)
    }
}
