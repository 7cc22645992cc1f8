//! A state of which each device has some KV caches and recurrent states. A unit has the same number on all of them.

use std::iter::zip;
use std::sync::Arc;

use hf2q_graph::{Device, Error, State, StateLayout, UnitKind};

use super::share::Shares;
use super::{CPU, GPU};

pub struct SplitState {
    layout: StateLayout,
    sides: Vec<Arc<dyn State>>,
    kv_caches: Vec<usize>,
    recurrent_states: Vec<usize>,
    arrangement: &'static str,
}

impl SplitState {
    pub fn new(devices: &[Arc<dyn Device>], share: &Shares, layout: &StateLayout) -> Result<Self, Error> {
        let layouts = share.layouts(layout);
        let sides = zip(devices, &layouts).map(|(device, own)| device.state(own));
        let sides: Vec<_> = sides.collect::<Result<_, _>>()?;
        let [kv_caches, recurrent_states] =
            share.sides(layout.kv_caches.len(), layout.recurrent_states.len(), share.divides(layout));
        // The CPU has the first layers, so two counts say which KV caches and recurrent states. The words are part
        // of the fingerprint of saved caches.
        let arrangement = match (layouts[CPU].kv_caches.len(), layouts[CPU].recurrent_states.len()) {
            (0, 0) => sides[GPU].arrangement(),
            (kv_caches, recurrent_states) => format!(
                "{}, with {kv_caches} logs and {recurrent_states} folds as {}",
                sides[GPU].arrangement(),
                sides[CPU].arrangement()
            )
            .leak(),
        };
        Ok(Self { layout: layout.clone(), sides, kv_caches, recurrent_states, arrangement })
    }

    pub fn side(&self, side: usize) -> &Arc<dyn State> {
        &self.sides[side]
    }

    /// The side and the size of each KV cache's or recurrent state's share in a unit, in their order.
    fn pieces(&self, kind: UnitKind) -> impl Iterator<Item = (usize, usize)> {
        let kv_caches =
            zip(&self.kv_caches, &self.layout.kv_caches).filter(move |(_, cache)| cache.unit_kind() == kind);
        let kv_caches = kv_caches
            .map(|(&side, cache)| (side, cache.entry_bytes(self.layout.kv_type) * cache.page_entries()));
        let recurrent_states = zip(&self.recurrent_states, &self.layout.recurrent_states)
            .filter(move |_| kind == UnitKind::Recurrent);
        kv_caches.chain(recurrent_states.map(|(&side, values)| (side, 4 * values)))
    }

    fn holding(&self, kind: UnitKind) -> impl Iterator<Item = (usize, &Arc<dyn State>)> {
        self.sides.iter().enumerate().filter(move |(_, state)| state.layout().unit_bytes(kind) > 0)
    }
}

impl State for SplitState {
    fn layout(&self) -> &StateLayout {
        &self.layout
    }

    fn arrangement(&self) -> &'static str {
        self.arrangement
    }

    fn save(&self, kind: UnitKind, unit: u32) -> Result<Vec<u8>, Error> {
        let mut saved = vec![Vec::new(); self.sides.len()];
        let mut whole = Vec::new();
        for (side, state) in self.holding(kind) {
            saved[side] = state.save(kind, unit)?;
        }
        let mut rests: Vec<&[u8]> = saved.iter().map(Vec::as_slice).collect();
        for (side, bytes) in self.pieces(kind) {
            whole.extend_from_slice(rests[side].split_off(..bytes).ok_or(Error::ForeignState)?);
        }
        Ok(whole)
    }

    fn load(&self, kind: UnitKind, unit: u32, mut bytes: &[u8]) -> Result<(), Error> {
        let mut own = vec![Vec::new(); self.sides.len()];
        for (side, length) in self.pieces(kind) {
            own[side].extend_from_slice(bytes.split_off(..length).ok_or(Error::ForeignState)?);
        }
        if !bytes.is_empty() {
            return Err(Error::ForeignState);
        }
        self.holding(kind).try_for_each(|(side, state)| state.load(kind, unit, &own[side]))
    }

    fn copy(&self, kind: UnitKind, from: u32, to: u32) -> Result<(), Error> {
        self.holding(kind).try_for_each(|(_, state)| state.copy(kind, from, to))
    }
}
