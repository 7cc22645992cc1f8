//! Rounds a whole model. The text goes forward through the layers, and its rows before each are kept on the disk.
//! A gradient then comes back from the head, and each layer is rounded as it passes.

use std::collections::BTreeMap;
use std::iter::zip;
use std::time::Instant;

use crate::balance::{Balance, Scales};
use crate::layer_rounding::{DueFormats, Sparse};
use crate::layers::{Carried, Pass};
use crate::resume::{SweepState, keep_rows, load_rows};
use crate::{Error, LayerProgress, Result, TargetFormat, TargetFormats, TokenChunk, Tuner, WorkStore};

/// A layer takes about this many times longer on the way back.
const BACKWARD_COST: usize = 6;

/// The tensors' bytes, which are in the store.
pub struct RoundedModel {
    store: WorkStore,
    pub formats: TargetFormats,
    balance: Balance,
    pub sparse: Vec<Sparse>,
}

fn stored_name(tensor: &str, format: TargetFormat) -> String {
    format!("{tensor} as {format:?}")
}

fn rows_name(layer: usize) -> String {
    format!("the rows before layer {layer}")
}

impl RoundedModel {
    /// How a tensor differs from the source's on purpose. One that was not rounded here has yet to be scaled.
    pub fn scales(&self, tensor: &str) -> Option<&Scales> {
        self.balance.get(tensor)
    }

    /// Fills `bytes` from a tensor, and says whether it has been rounded here.
    pub fn read(&self, tensor: &str, offset: usize, bytes: &mut [u8]) -> Result<bool> {
        let Some(&format) = self.formats.get(tensor) else { return Ok(false) };
        self.store.read_at(&stored_name(tensor, format), offset, bytes)?;
        Ok(true)
    }
}

impl Tuner {
    /// Rounds those of the tensors that the model computes with, once for each set of formats. A set gets the
    /// bytes that it would get alone. It goes on from where an equal call stopped.
    pub fn round(
        &self,
        sets: &[TargetFormats],
        chunks: &[TokenChunk],
        progress: LayerProgress,
    ) -> Result<Vec<RoundedModel>> {
        let mut models = Vec::new();
        // Which inputs are balanced depends on which tensors are rounded, so only such sets share their Hessians.
        for sets in sets.chunk_by(|a, b| a.keys().eq(b.keys())) {
            models.extend(self.pool.install(|| self.sweep(sets, chunks, progress))?);
        }
        Ok(models)
    }

    fn sweep(
        &self,
        sets: &[TargetFormats],
        chunks: &[TokenChunk],
        progress: LayerProgress,
    ) -> Result<Vec<RoundedModel>> {
        let store = self.store_for(chunks, &sets);
        let rows_store = self.store_for(chunks, &());
        let count = self.layers.all.len();
        let last_uses = self.last_uses(&sets[0]);
        let has_its_tensors = |state: &SweepState| {
            let is_kept = |name: &str| sets.iter().all(|set| store.has(&stored_name(name, set[name])));
            last_uses.iter().all(|(name, &layer)| layer < state.layers_left || is_kept(name))
        };
        let kept = SweepState::load(&store, count).filter(has_its_tensors);
        let mut state = kept.unwrap_or_else(|| SweepState::new(count, chunks.len()));
        let steps = (1 + BACKWARD_COST) * count;
        if state.layers_left < count {
            let done = count - state.layers_left;
            tracing::info!("going on after {done} of {count} layers, which an earlier run rounded");
        } else if let Some(done) = (1..count).rfind(|&layer| rows_store.has(&rows_name(layer))) {
            tracing::info!(
                "going on after {done} of {count} layers, through which an earlier run read the text"
            );
        }
        for layer in (0..state.layers_left).rev() {
            let carried = self.rows_before(layer, chunks, &rows_store, &|done| progress(done, steps))?;
            progress(steps - BACKWARD_COST * (layer + 1), steps);
            let mut due = DueFormats::new();
            for (&name, _) in last_uses.iter().filter(|(_, last)| **last == layer) {
                let formats = due.entry(name).or_default();
                for set in sets {
                    if !formats.contains(&set[name]) {
                        formats.push(set[name]);
                    }
                }
            }
            let started = Instant::now();
            let hessians = self.gather_both_sides(layer, chunks, carried, &mut state.gradients)?;
            let gathering = started.elapsed();
            let rounded = self.round_layer(layer, &due, hessians)?;
            for (name, format, bytes) in rounded.tensors {
                if !format.is_finite(&bytes) {
                    return Err(Error::Overflow(name));
                }
                store.keep(&stored_name(&name, format), &bytes)?;
            }
            state.finish_layer(rounded.balance, rounded.sparse, &store)?;
            rows_store.remove(&rows_name(layer));
            tracing::debug!(
                "layer {layer} took {:.1?}, {gathering:.1?} of it for the Hessians",
                started.elapsed()
            );
        }
        progress(steps, steps);
        let model = |set: &TargetFormats| RoundedModel {
            store: store.clone(),
            formats: last_uses.keys().map(|&name| (name.to_owned(), set[name])).collect(),
            balance: state.balance.clone(),
            sparse: state.sparse.clone(),
        };
        Ok(sets.iter().map(model).collect())
    }

    /// Goes forward from the latest rows that are kept, and keeps those that it passes.
    fn rows_before(
        &self,
        wanted: usize,
        chunks: &[TokenChunk],
        store: &WorkStore,
        progress: &dyn Fn(usize),
    ) -> Result<Vec<Carried>> {
        let kept = (1..=wanted).rev().find_map(|layer| load_rows(store, &rows_name(layer)));
        let (first, mut carried) = kept.unwrap_or_else(|| (0, vec![Carried::new(); chunks.len()]));
        for layer in first..wanted {
            progress(layer);
            let mut runner = self.plan_quickly(layer, Pass::Forward, chunks)?;
            for (chunk, carried) in zip(chunks, &mut carried) {
                *carried = runner.run(chunk, carried, None)?;
            }
            keep_rows(store, &rows_name(layer + 1), layer + 1, &carried)?;
        }
        Ok(carried)
    }

    /// The layer in which each tensor is rounded: the last that uses it.
    fn last_uses(&self, formats: &TargetFormats) -> BTreeMap<&str, usize> {
        let mut last_uses = BTreeMap::new();
        for (nth, layer) in self.layers.all.iter().enumerate() {
            for weight in layer.weights().filter(|weight| formats.contains_key(weight.name())) {
                last_uses.insert(weight.name(), nth);
            }
        }
        last_uses
    }
}
