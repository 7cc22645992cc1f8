//! Rounds a whole model: the text goes through a layer, its matrices are rounded by what they saw, and
//! they are kept together with the text's rows before the next layer starts.

use std::collections::BTreeMap;

use crate::balance::{Balance, Scales};
use crate::layer_rounding::Sparse;
use crate::resume::SweepState;
use crate::{Error, LayerProgress, Result, TargetFormats, TokenChunk, Tuner, WorkStore};

/// The tensors' bytes, which are in the store.
pub struct RoundedModel {
    store: WorkStore,
    pub formats: TargetFormats,
    balance: Balance,
    pub sparse: Vec<Sparse>,
}

impl RoundedModel {
    /// How a tensor differs from the source's on purpose. One that was not rounded here has yet to be scaled.
    pub fn scales(&self, tensor: &str) -> Option<&Scales> {
        self.balance.get(tensor)
    }

    /// Fills `bytes` from a tensor, and says whether it has been rounded here.
    pub fn read(&self, tensor: &str, offset: usize, bytes: &mut [u8]) -> Result<bool> {
        if !self.formats.contains_key(tensor) {
            return Ok(false);
        }
        self.store.read_at(tensor, offset, bytes)?;
        Ok(true)
    }
}

impl Tuner {
    /// Rounds those of the tensors that the model computes with. It goes on from where an equal call stopped.
    pub fn round(
        &self,
        formats: &TargetFormats,
        chunks: &[TokenChunk],
        progress: LayerProgress,
    ) -> Result<RoundedModel> {
        let store = self.store_for(chunks, formats);
        let count = self.layers.all.len();
        let last_uses = self.last_uses(formats);
        let has_its_tensors = |state: &SweepState| {
            last_uses.iter().all(|(name, &layer)| layer >= state.layers_done || store.has(name))
        };
        let mut state =
            SweepState::load(&store).filter(has_its_tensors).unwrap_or_else(|| SweepState::new(chunks.len()));
        if state.layers_done > 0 {
            tracing::info!(
                "going on after {} of {count} layers, which an earlier run finished",
                state.layers_done
            );
        }
        for layer in state.layers_done..count {
            progress(layer, count);
            let started = std::time::Instant::now();
            let due = last_uses.iter().filter(|(_, last)| **last == layer);
            let due: TargetFormats = due.map(|(name, _)| (name.to_string(), formats[*name])).collect();
            let rounded = self.pool.install(|| self.round_layer(layer, &due, chunks, &mut state.carried))?;
            for (name, bytes) in rounded.tensors {
                if !due[&name].is_finite(&bytes) {
                    return Err(Error::Overflow(name));
                }
                store.keep(&name, &bytes)?;
            }
            tracing::debug!("rounded layer {layer} in {:.1?}", started.elapsed());
            state.finish_layer(rounded.balance, rounded.sparse, &store)?;
        }
        progress(count, count);
        let formats = last_uses.into_keys().map(|name| (name.to_owned(), formats[name])).collect();
        Ok(RoundedModel { store, formats, balance: state.balance, sparse: state.sparse })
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
