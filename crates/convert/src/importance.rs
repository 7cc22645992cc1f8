//! A conversion's importance matrix: where it comes from, and whether it fits the plan.

use std::path::{Path, PathBuf};

use hf2q_formats::imatrix::{Entry, Imatrix};
use hf2q_models::Role;

use crate::calibrate::Corpus;
use crate::plan::{Plan, Planned};
use crate::recipe::is_routed;
use crate::{Error, Result};

/// The tokens in a chunk of a corpus, as in `llama-imatrix`.
pub const DEFAULT_CHUNK: usize = 512;

#[derive(Clone, Debug)]
pub enum ImatrixSource {
    /// In either of llama.cpp's formats.
    File(PathBuf),
    /// A text that the model runs in chunks of `chunk` tokens. The result is also written to `output`.
    Corpus { text: PathBuf, chunk: usize, output: Option<PathBuf> },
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

/// An [`ImatrixSource`] that has been read.
pub enum Importance {
    Read(Imatrix, PathBuf),
    ToCollect(Corpus),
}

/// What a converted file says of its importance matrix. The paths are not yet cut down to names.
pub struct Summary {
    pub file: Option<String>,
    pub dataset: Option<String>,
    pub entries: u32,
    pub chunks: u32,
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
    pub fn summary(&self, collected: Option<&Imatrix>) -> Summary {
        let text = |path: &Path| path.to_string_lossy().into_owned();
        let (imatrix, file, dataset) = match self {
            Importance::Read(imatrix, path) => {
                (Some(imatrix), Some(text(path)), imatrix.datasets.first().cloned())
            }
            Importance::ToCollect(corpus) => {
                (collected, corpus.output.as_deref().map(text), Some(corpus.name.clone()))
            }
        };
        let (entries, chunks) =
            imatrix.map_or((0, 1), |imatrix| (imatrix.entries.len() as u32, imatrix.chunks));
        Summary { file, dataset, entries, chunks }
    }
}

fn expected_size(tensor: &Planned) -> usize {
    tensor.experts() * tensor.spec.width()
}

/// The tensor's importances, if its type takes any.
pub fn entry_for<'m>(imatrix: &'m Imatrix, tensor: &Planned) -> Option<&'m Entry> {
    let entry = imatrix.entries.get(&tensor.spec.name).filter(|_| tensor.ty.uses_imatrix());
    entry.filter(|entry| entry.sums.len() == expected_size(tensor))
}

/// Refuses an importance matrix of another model, or one that lacks an entry which the plan needs.
pub fn check(imatrix: &Imatrix, plan: &Plan) -> Result<()> {
    let mut lacking = Vec::new();
    for tensor @ Planned { spec, ty, .. } in plan.encoded() {
        let expected = expected_size(tensor);
        match imatrix.entries.get(&spec.name).map(|entry| entry.sums.len()) {
            Some(found) if found != expected && spec.role != Role::Embedding => {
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

pub fn unreached(imatrix: &Imatrix, plan: &Plan) -> Vec<Unreached> {
    let of_tensor = |tensor: &Planned| {
        let counts = &imatrix.entries.get(&tensor.spec.name).filter(|_| is_routed(&tensor.spec))?.counts;
        let experts: Vec<_> = (0..counts.len()).filter(|expert| counts[*expert] == 0).collect();
        (!experts.is_empty()).then(|| Unreached {
            tensor: tensor.spec.name.clone(),
            experts,
            of: counts.len(),
        })
    };
    plan.tensors.iter().filter_map(of_tensor).collect()
}
