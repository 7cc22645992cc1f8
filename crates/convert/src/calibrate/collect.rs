//! Collects an importance matrix during a conversion, by running a scratch copy of the model on a text.

use std::path::{Path, PathBuf};

use hf2q_engine::{Compute, Settings};
use hf2q_formats::folders::create_parent;
use hf2q_formats::gguf::Metadata;
use hf2q_formats::imatrix::{Imatrix, ImatrixEntry};

use super::corpus::Corpus;
use super::scratch::{ScratchModel, widest_that_fits};
use crate::gguf::GgufPlan;
use crate::options::Workers;
use crate::progress::{Activity, ProgressUpdate, Reporter};
use crate::recipe::Preset;
use crate::source::{ModelInput, SourceModel};
use crate::{Error, Result};

/// A run of a corpus that has been planned.
pub struct Calibration<'a> {
    corpus: &'a Corpus,
    compute: Compute,
    /// The form of the model that runs.
    runner: GgufPlan<'a>,
    /// Its scratch file goes beside this.
    output: PathBuf,
    workers: Workers,
}

impl<'a> Calibration<'a> {
    /// Takes the unquantized model if the memory and the disk of `output` hold it, or else the best that they do.
    pub fn new(
        corpus: &'a Corpus,
        model: &'a SourceModel<'a>,
        output: &Path,
        workers: Workers,
    ) -> Result<Self> {
        if model.embeds() {
            let remedy = "`--imatrix-corpus` cannot run an embedding model. Give `--imatrix` a file, or use a preset \
                          that needs none";
            return Err(Error::Usage(remedy));
        }
        let settings = Settings { threads: workers.threads, isa: workers.isa, ..Settings::default() };
        let compute = Compute::open(settings).map_err(|error| Error::Calibration(error.into()))?;
        let runner = widest_that_fits(model, &compute, output, None)?;
        Ok(Calibration { corpus, compute, runner, output: output.to_owned(), workers })
    }

    /// A GGUF source runs as it is.
    fn ready_made(&self) -> Option<&Path> {
        let ModelInput::Gguf(file) = self.runner.model.input else { return None };
        (self.runner.recipe.preset == Preset::Copy).then(|| file.path())
    }

    /// The disk that the run takes, and gives back before the output is written.
    pub fn scratch_bytes(&self) -> u64 {
        if self.ready_made().is_some() { 0 } else { self.runner.bytes() }
    }

    /// Runs the text, and saves the result if the corpus names an output. Gives the matrix for each plan.
    pub fn run(self, metadata: &Metadata, plans: &[&GgufPlan], report: Reporter) -> Result<Vec<Imatrix>> {
        let Corpus { name, text, chunk, output } = self.corpus;
        match self.runner.recipe.preset {
            Preset::Copy => tracing::info!("collecting the importance matrix from {name}"),
            preset => tracing::warn!(
                "collecting the importance matrix on a {preset} model, since no wider one fits"
            ),
        }
        let scratch;
        let path = match self.ready_made() {
            Some(path) => path,
            None => {
                scratch = ScratchModel::write(&self.runner, metadata, &self.output, self.workers, report)?;
                scratch.path()
            }
        };
        let total = text.len() as u64;
        let progress = |done: usize, chunks: usize| {
            report(ProgressUpdate {
                activity: Activity::Calibrate,
                name,
                done: total * done as u64 / chunks as u64,
                total,
            });
        };
        let mut imatrix = hf2q_engine::Model::open(path)
            .map_err(hf2q_measure::Error::from)
            .and_then(|model| hf2q_measure::imatrix::collect(&model, &self.compute, text, *chunk, progress))
            .map_err(Error::Calibration)?;
        imatrix.datasets.push(name.clone());
        let mut each = vec![imatrix; plans.len()];
        for (imatrix, plan) in std::iter::zip(&mut each, plans) {
            complete(imatrix, plan);
        }
        if let Some(path) = output {
            let entries = each.iter().flat_map(|imatrix| imatrix.entries.clone()).collect();
            create_parent(path)?;
            Imatrix { entries, datasets: vec![name.clone()], ..each[0] }.write(path)?;
        }
        Ok(each)
    }
}

/// Gives each entry the shape of its tensor, and adds those that the plan needs and no text can fill.
fn complete(imatrix: &mut Imatrix, plan: &GgufPlan) {
    let mut idle = Vec::new();
    for tensor in &plan.tensors {
        let name = &tensor.spec.name;
        let width = tensor.spec.width();
        match imatrix.entries.get_mut(name) {
            // The graph multiplies groups of one matrix's rows as it does experts.
            Some(ImatrixEntry { sums, counts }) if tensor.experts() == 1 && counts.len() > 1 => {
                *sums = (0..width).map(|column| sums[column..].iter().step_by(width).sum()).collect();
                *counts = vec![counts.iter().sum()];
            }
            None if !tensor.is_copied() && plan.recipe.needs_importance(&tensor.spec, tensor.ty) => {
                imatrix.entries.insert(name.clone(), ImatrixEntry::empty(tensor.experts(), width));
                idle.push(name);
            }
            _ => {}
        }
    }
    if let Some(first) = idle.first() {
        let count = idle.len();
        tracing::warn!(
            "{count} of the matrices, such as `{first}`, multiply no text, so their columns count alike"
        );
    }
}
