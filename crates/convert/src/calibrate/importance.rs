//! A conversion's importance matrix: where it comes from, and whether it fits the plan.

use std::path::{Path, PathBuf};

use hf2q_formats::imatrix::Imatrix;
use hf2q_models::TensorRole;

use super::corpus::Corpus;
use crate::gguf::{GgufPlan, PlannedTensor};
use crate::metadata::provenance::ImatrixRecord;
use crate::options::ImatrixSource;
use crate::recipe::is_routed;
use crate::{Error, Result};

/// An [`ImatrixSource`] that has been read.
pub enum Importance {
    Read(Imatrix, PathBuf),
    ToCollect(Corpus),
}

/// The experts of one tensor to which the text sent no row. All their columns count alike.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Unreached {
    pub tensor: String,
    pub experts: Vec<usize>,
    /// How many experts the tensor has.
    pub of: usize,
}

impl Importance {
    pub fn read(source: &ImatrixSource) -> Result<Importance> {
        Ok(match source {
            ImatrixSource::File(path) => Importance::Read(Imatrix::read(path)?, path.clone()),
            ImatrixSource::Corpus { text, chunk, output } => {
                Importance::ToCollect(Corpus::read(text, *chunk, output.clone())?)
            }
        })
    }

    /// The matrix, unless it has yet to be collected.
    pub fn ready(&self) -> Option<&Imatrix> {
        if let Importance::Read(imatrix, _) = self { Some(imatrix) } else { None }
    }

    /// Before a corpus has been run its counts are stand-ins, which take as many bytes as the true ones.
    pub fn record(&self, collected: Option<&Imatrix>) -> ImatrixRecord {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        match self {
            Importance::Read(imatrix, path) => ImatrixRecord {
                file: Some(text(path)),
                dataset: imatrix.datasets.first().cloned(),
                entries: imatrix.entries.len() as u32,
                chunks: imatrix.chunks,
            },
            Importance::ToCollect(corpus) => ImatrixRecord {
                file: corpus.output.as_deref().map(text),
                dataset: Some(corpus.name.clone()),
                entries: collected.map_or(0, |imatrix| imatrix.entries.len() as u32),
                chunks: collected.map_or(1, |imatrix| imatrix.chunks),
            },
        }
    }
}

/// Refuses an importance matrix of another model, or one that lacks an entry which the plan needs.
pub fn check(imatrix: &Imatrix, plan: &GgufPlan) -> Result<()> {
    let mut lacking = Vec::new();
    for tensor @ PlannedTensor { spec, ty, .. } in plan.encoded() {
        let expected = tensor.importance_count();
        match imatrix.entries.get(&spec.name).map(|entry| entry.sums.len()) {
            Some(found) if found != expected && spec.role != TensorRole::Embedding => {
                return Err(Error::ImportanceSize { tensor: spec.name.clone(), found, expected });
            }
            None if plan.recipe.needs_importance(spec, *ty) => {
                return Err(Error::NoImportance { tensor: spec.name.clone(), ty: *ty });
            }
            None if spec.layer.is_some() && ty.uses_imatrix() => lacking.push(&spec.name),
            _ => {}
        }
    }
    if let Some(first) = lacking.first() {
        let count = lacking.len();
        tracing::warn!("the importance matrix has no entry for {count} of the matrices, such as `{first}`");
    }
    Ok(())
}

pub fn unreached(imatrix: &Imatrix, plan: &GgufPlan) -> Vec<Unreached> {
    let mut stacks = Vec::new();
    for tensor in plan.tensors.iter().filter(|tensor| is_routed(&tensor.spec)) {
        let Some(entry) = imatrix.entries.get(&tensor.spec.name) else { continue };
        let experts: Vec<_> = (0..entry.counts.len()).filter(|expert| entry.counts[*expert] == 0).collect();
        if !experts.is_empty() {
            stacks.push(Unreached { tensor: tensor.spec.name.clone(), experts, of: entry.counts.len() });
        }
    }
    stacks
}
