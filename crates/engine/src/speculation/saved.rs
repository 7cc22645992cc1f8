//! Lets runs with different drafters, or with none, share a saved prefix cache.
//!
//! A saved unit is the model's bytes, and then those of the drafter that wrote it. A run takes as many as it has
//! room for, and zeros for the rest. A drafter that gets zeros or another's bytes guesses worse, and changes no token.

use std::sync::{Arc, OnceLock};

use hf2q_graph::{Error, Graph, State, StateLayout, UnitKind};

pub(super) struct Saved {
    whole: Arc<dyn State>,
    /// Without the drafter's KV caches and recurrent states, so that they are no part of the cache's key.
    layout: StateLayout,
    /// Of each part's units as the device arranges them, which may be with padding.
    lengths: [OnceLock<usize>; 3],
}

impl Saved {
    pub fn new(whole: Arc<dyn State>, model: &Graph) -> Self {
        let layout = StateLayout {
            kv_caches: model.kv_caches().to_vec(),
            recurrent_states: model.recurrent_states().to_vec(),
            ..whole.layout().clone()
        };
        Self { whole, layout, lengths: Default::default() }
    }
}

impl State for Saved {
    fn layout(&self) -> &StateLayout {
        &self.layout
    }

    fn arrangement(&self) -> &'static str {
        self.whole.arrangement()
    }

    fn save(&self, kind: UnitKind, unit: u32) -> Result<Vec<u8>, Error> {
        self.whole.save(kind, unit)
    }

    fn load(&self, kind: UnitKind, unit: u32, bytes: &[u8]) -> Result<(), Error> {
        match self.whole.load(kind, unit, bytes) {
            Err(Error::ForeignState) if bytes.len() as u64 >= self.layout.unit_bytes(kind) => {}
            loaded => return loaded,
        }
        let known = &self.lengths[kind as usize];
        let length =
            known.get().map_or_else(|| self.save(kind, unit).map(|own| own.len()), |&length| Ok(length))?;
        let mut fitted = bytes.to_vec();
        fitted.resize(*known.get_or_init(|| length), 0);
        self.whole.load(kind, unit, &fitted)
    }

    fn copy(&self, kind: UnitKind, from: u32, to: u32) -> Result<(), Error> {
        self.whole.copy(kind, from, to)
    }
}
