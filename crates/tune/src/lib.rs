//! Rounds weights, and chooses their types, by what a model does on a text.
//!
//! A [`Tuner`] runs an unquantized GGUF file layer by layer. [`Tuner::measure`] finds what each type would cost
//! each tensor, [`choose`] spends a number of bytes by that, [`Tuner::round`] makes the tensors' bytes, and
//! [`Tuner::score`] compares the result with the source.
//! Invariant: memory holds one layer, its statistics, and the text's rows between two layers.

mod balance;
mod budget;
mod factor;
mod format;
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
mod store;
mod sweep;
mod tile;
mod weight_rows;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use balance::Scales;
pub use budget::{TypeOffer, choose};
pub use format::TargetFormat;
use hf2q_cpu::Cpu;
use hf2q_formats::gguf;
use hf2q_graph::Weight;
use hf2q_quant::{BlockType, Isa};
pub use layer_rounding::Sparse;
pub use sensitivity::Losses;
pub use store::WorkStore;
pub use sweep::RoundedModel;

use crate::factor::RoundingGuide;
use crate::hessian::Hessian;
use crate::layers::{Carried, Layers};
use crate::round::Rounder;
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
    cpu: Cpu,
    pool: rayon::ThreadPool,
    store: WorkStore,
    options: TunerOptions,
}

fn longest<'a>(chunks: impl IntoIterator<Item = &'a TokenChunk>) -> usize {
    chunks.into_iter().map(Vec::len).max().unwrap_or(1)
}

impl Tuner {
    /// Reads every weight once, so that work on another model is never taken for this one's.
    pub fn open(path: &Path, options: TunerOptions) -> Result<Self> {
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
        Ok(Self {
            layers: Layers::new(&hf2q_models::load(&file)?.graph, &file),
            cpu: Cpu::new(options.isa, Some(options.threads)),
            pool: rayon::ThreadPoolBuilder::new().num_threads(options.threads).build()?,
            store,
            file,
            options,
        })
    }

    /// For work that depends on this model.
    pub fn store(&self) -> &WorkStore {
        &self.store
    }

    fn store_for(&self, chunks: &[TokenChunk], what: &dyn std::fmt::Debug) -> WorkStore {
        let store = self.store.given(format!("{} {what:?}", self.options.feedback).as_bytes());
        chunks.iter().fold(store, |store, chunk| store.given(bytemuck::cast_slice(chunk)))
    }

    fn vectors(&self) -> VectorUnit {
        VectorUnit::within(self.options.isa)
    }

    /// A large matrix of floats in a type that runs twice as fast, and hardly changes the statistics.
    fn quicker(&self, weight: &Weight) -> Option<Weight> {
        let ty = BlockType::Q6K;
        let rows = weight.rows();
        let width = weight.columns();
        let is_large = rows.min(width) >= 1024 && width.is_multiple_of(ty.block_len());
        if !is_large || !weight.ty().is_float() {
            return None;
        }
        let mut bytes = vec![0; ty.row_bytes(rows * width)];
        let unguided = RoundingGuide::default();
        let read = |row, values: &mut [f32]| weight.decode_row(row, values);
        Rounder::new(TargetFormat::Block(ty), &unguided, self.options.isa).round(width, &read, &mut bytes);
        weight.release_rows(0..rows);
        Some(Weight::new(weight.name(), ty, [rows, width], bytes))
    }

    /// Moves the text through a layer, and gives the Hessian of each expert of each of its inputs.
    fn gather(
        &self,
        layer: usize,
        chunks: &[TokenChunk],
        carried: &mut [Carried],
    ) -> Result<Vec<Vec<Hessian>>> {
        let inputs = &self.layers.all[layer].inputs;
        let empty = |input: &layers::SharedInput| {
            (0..input.experts).map(|_| Hessian::new(input.width(), self.options.feedback)).collect()
        };
        let mut hessians: Vec<Vec<Hessian>> = inputs.iter().map(empty).collect();
        let vectors = self.vectors();
        // Each expert sees too few rows to pay for its encoding.
        let dense = || inputs.iter().filter(|input| input.route.is_none()).flat_map(|input| &input.matrices);
        let is_dense = |weight: &Weight| dense().any(|matrix| matrix.weight.identity() == weight.identity());
        let quicker = |weight: &Weight| if is_dense(weight) { self.quicker(weight) } else { None };
        let mut runner = self.layers.plan(layer, &self.cpu, longest(chunks), quicker)?;
        for (chunk, carried) in chunks.iter().zip(carried) {
            let mut add =
                |input: usize, expert: usize, row: &[f32]| hessians[input][expert].add(row, vectors);
            *carried = runner.run(chunk, carried, Some(&mut add))?;
        }
        let is_finite = |each: &Hessian| each.diagonal.iter().all(|sum| sum.is_finite());
        for (input, of_experts) in inputs.iter().zip(&hessians) {
            if !of_experts.iter().all(is_finite) {
                return Err(Error::NotFinite(input.matrices[0].name().to_owned()));
            }
        }
        Ok(hessians)
    }
}
