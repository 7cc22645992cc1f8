//! Rounds weights, and chooses their types, by what a model does on a text.
//!
//! A [`Tuner`] runs an unquantized GGUF file layer by layer. [`Tuner::measure`] finds what each type would cost
//! each tensor, [`choose`] spends a number of bytes by that, [`Tuner::round`] makes the tensors' bytes, and
//! [`Tuner::score`] compares the result with the source.
//! Invariant: memory holds one layer, its statistics, and the text's rows and gradients between two layers.

mod balance;
mod budget;
mod codebook;
mod estimate;
mod factor;
mod feedback;
mod format;
mod gradient;
mod grid;
mod hessian;
mod layer_rounding;
mod layers;
mod origin;
mod probes;
mod resume;
mod round;
mod sample;
mod score;
mod search;
mod sensitivity;
mod statistics;
mod store;
mod sweep;
mod tile;
mod two_sided;
mod weight_rows;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use balance::Scales;
pub use budget::{TypeOffer, choose};
pub use estimate::Workload;
pub use format::TargetFormat;
use hf2q_engine::{Compute, DeviceKind, Size};
use hf2q_formats::gguf;
use hf2q_graph::Device;
use hf2q_quant::Isa;
pub use layer_rounding::Sparse;
pub use sensitivity::Losses;
pub use store::WorkStore;
pub use sweep::RoundedModel;

use crate::layers::{LayerStage, Layers};
use crate::tile::VectorUnit;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the model gives `{0}` an input that is not finite. Check that the source model runs")]
    NotFinite(String),
    #[error("`{0}` has values that its type cannot hold. Give it a wider one with `--tensor-type`")]
    Overflow(String),
    #[error("cannot start threads: {0}. Lower `--threads`")]
    Threads(#[from] rayon::ThreadPoolBuildError),
    #[error(transparent)]
    File(#[from] hf2q_formats::Error),
    #[error(transparent)]
    Device(#[from] hf2q_graph::Error),
    #[error(transparent)]
    Model(#[from] hf2q_models::Error),
    #[error(transparent)]
    Engine(#[from] hf2q_engine::Error),
    #[error(transparent)]
    Measure(#[from] hf2q_measure::Error),
}

/// Tokens that are read from an empty state.
pub type TokenChunk = Vec<u32>;

/// The format of each tensor that is to be rounded, by its name in the file.
pub type TargetFormats = BTreeMap<String, TargetFormat>;

/// Is told the layers done, and their total.
pub type LayerProgress<'a> = &'a (dyn Fn(usize, usize) + Sync);

#[derive(Clone, Debug)]
pub struct TunerOptions {
    /// Without error feedback, the text gives only importances.
    pub feedback: bool,
    pub threads: usize,
    pub isa: Option<Isa>,
    /// Where finished work is kept.
    pub folder: PathBuf,
}

pub struct Tuner {
    file: Arc<gguf::File>,
    layers: Layers,
    device: Arc<dyn Device>,
    pool: rayon::ThreadPool,
    store: WorkStore,
    options: TunerOptions,
}

fn longest<'a>(chunks: impl IntoIterator<Item = &'a TokenChunk>) -> usize {
    chunks.into_iter().map(Vec::len).max().unwrap_or(1)
}

impl Tuner {
    /// Reads every weight once, so that work on another model is never taken for this one's.
    pub fn open(path: &Path, compute: &Compute, options: TunerOptions) -> Result<Self> {
        const PIECE: usize = 8 << 20;
        let file = Arc::new(gguf::File::open(path)?);
        let mut store = WorkStore::new(options.folder.clone());
        for (key, value) in file.metadata().iter() {
            store = store.given(key.as_bytes()).given(&value.to_bytes());
        }
        for tensor in file.tensors() {
            for (at, piece) in (0..).step_by(PIECE).zip(file.data(tensor).chunks(PIECE)) {
                store = store.given(piece);
                file.release(tensor, at..at + piece.len());
            }
        }
        let layers = Layers::new(&hf2q_models::load(&file)?.graph, &file, gradient::values_read);
        Ok(Self {
            device: device_for(&layers, compute)?,
            layers,
            pool: rayon::ThreadPoolBuilder::new().num_threads(options.threads).build()?,
            store,
            file,
            options,
        })
    }

    pub fn device(&self) -> &dyn Device {
        &*self.device
    }

    /// For work that depends on this model.
    pub fn store(&self) -> &WorkStore {
        &self.store
    }

    /// How many of each tensor's weights multiply a token: none of a table's, and few of a stack of experts'.
    pub fn active_weights(&self) -> BTreeMap<&str, usize> {
        let mut counts = BTreeMap::new();
        for input in self.layers.all.iter().flat_map(|layer| &layer.inputs) {
            for (matrix, count) in input.matrices.iter().zip(input.active_weights()) {
                *counts.entry(matrix.name()).or_default() += count;
            }
        }
        counts
    }

    fn store_for(&self, chunks: &[TokenChunk], what: &dyn std::fmt::Debug) -> WorkStore {
        let store = self.store.given(format!("{} {what:?}", self.options.feedback).as_bytes());
        chunks.iter().fold(store, |store, chunk| store.given(bytemuck::cast_slice(chunk)))
    }

    fn vectors(&self) -> VectorUnit {
        VectorUnit::within(self.options.isa)
    }
}

/// The device, unless a layer is too large for it. Measuring holds a layer in three forms.
fn device_for(layers: &Layers, compute: &Compute) -> Result<Arc<dyn Device>> {
    let bytes =
        |layer: &LayerStage| layer.weights().map(|part| part.weight.bytes().len() as u64).sum::<u64>();
    let needed = 3 * layers.all.iter().map(bytes).max().unwrap_or(0);
    if compute.has_gpu() && compute.memory() < needed {
        tracing::info!("tuning on the CPU, since a layer takes {} and {compute} has less", Size(needed));
        return Ok(compute.moved_to(DeviceKind::Cpu)?.first_device());
    }
    Ok(compute.first_device())
}
