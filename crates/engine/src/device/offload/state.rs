//! A state of which the GPU has some logs and folds, and the CPU the others. A unit has the same number on both.

use std::iter::zip;
use std::sync::Arc;

use hf2q_graph::{Device, Error, Part, State, StateLayout};

use super::share::Share;
use super::{CPU, GPU};

pub struct SplitState {
    layout: StateLayout,
    sides: [Arc<dyn State>; 2],
    logs: Vec<usize>,
    folds: Vec<usize>,
    arrangement: &'static str,
}

impl SplitState {
    pub fn new(devices: &[Arc<dyn Device>; 2], share: &Share, layout: &StateLayout) -> Result<Self, Error> {
        let layouts = share.layouts(layout);
        let sides = [devices[GPU].state(&layouts[GPU])?, devices[CPU].state(&layouts[CPU])?];
        let [logs, folds] = share.sides(layout.logs.len(), layout.folds.len(), share.divides(layout));
        // The CPU has the first layers, so two counts say which logs and folds.
        let arrangement = match (layouts[CPU].logs.len(), layouts[CPU].folds.len()) {
            (0, 0) => sides[GPU].arrangement(),
            (logs, folds) => format!(
                "{}, with {logs} logs and {folds} folds as {}",
                sides[GPU].arrangement(),
                sides[CPU].arrangement()
            )
            .leak(),
        };
        Ok(Self { layout: layout.clone(), sides, logs, folds, arrangement })
    }

    pub fn side(&self, side: usize) -> &Arc<dyn State> {
        &self.sides[side]
    }

    /// The side and the size of each log's or fold's share in a unit, in their order.
    fn pieces(&self, part: Part) -> impl Iterator<Item = (usize, usize)> {
        let logs = zip(&self.logs, &self.layout.logs).filter(move |(_, log)| log.part() == part);
        let logs = logs.map(|(&side, log)| (side, log.entry_bytes(self.layout.kv_type) * log.page_entries()));
        let folds = zip(&self.folds, &self.layout.folds).filter(move |_| part == Part::Fold);
        logs.chain(folds.map(|(&side, values)| (side, 4 * values)))
    }

    fn holding(&self, part: Part) -> impl Iterator<Item = (usize, &Arc<dyn State>)> {
        self.sides.iter().enumerate().filter(move |(_, state)| state.layout().unit_bytes(part) > 0)
    }
}

impl State for SplitState {
    fn layout(&self) -> &StateLayout {
        &self.layout
    }

    fn arrangement(&self) -> &'static str {
        self.arrangement
    }

    fn save(&self, part: Part, unit: u32) -> Result<Vec<u8>, Error> {
        let (mut saved, mut whole) = ([Vec::new(), Vec::new()], Vec::new());
        for (side, state) in self.holding(part) {
            saved[side] = state.save(part, unit)?;
        }
        let mut rests = saved.each_ref().map(Vec::as_slice);
        for (side, bytes) in self.pieces(part) {
            whole.extend_from_slice(rests[side].split_off(..bytes).ok_or(Error::ForeignState)?);
        }
        Ok(whole)
    }

    fn load(&self, part: Part, unit: u32, mut bytes: &[u8]) -> Result<(), Error> {
        let mut own = [Vec::new(), Vec::new()];
        for (side, length) in self.pieces(part) {
            own[side].extend_from_slice(bytes.split_off(..length).ok_or(Error::ForeignState)?);
        }
        if !bytes.is_empty() {
            return Err(Error::ForeignState);
        }
        self.holding(part).try_for_each(|(side, state)| state.load(part, unit, &own[side]))
    }

    fn copy(&self, part: Part, from: u32, to: u32) -> Result<(), Error> {
        self.holding(part).try_for_each(|(_, state)| state.copy(part, from, to))
    }
}
