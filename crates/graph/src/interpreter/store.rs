//! What the interpreter keeps between steps. It holds only what was written, so that a read of anything
//! else is found out.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use super::attention::Entry;
use crate::{Error, FoldId, LogId, Part, State, StateLayout};

pub struct Store {
    pub layout: StateLayout,
    pub kept: Mutex<Kept>,
}

/// Both by slot.
#[derive(Default)]
pub struct Kept {
    pub entries: HashMap<(LogId, usize), Entry>,
    pub folds: HashMap<(FoldId, u32), Vec<f32>>,
}

impl Store {
    fn entry_slots(&self, part: Part, unit: u32) -> impl Iterator<Item = (LogId, usize)> {
        let logs = self.layout.logs.iter().enumerate().filter(move |(_, log)| log.part() == part);
        logs.flat_map(move |(id, log)| {
            (0..log.page_entries()).map(move |nth| (LogId(id), unit as usize * log.page_entries() + nth))
        })
    }

    fn fold_slots(&self, part: Part, unit: u32) -> impl Iterator<Item = (FoldId, u32)> {
        (0..self.layout.folds.len()).filter(move |_| part == Part::Fold).map(move |id| (FoldId(id), unit))
    }
}

impl State for Store {
    fn layout(&self) -> &StateLayout {
        &self.layout
    }

    /// Lists of f32, each after its length in bytes. One that was never written is empty.
    fn arrangement(&self) -> &'static str {
        "reference 1"
    }

    fn save(&self, part: Part, unit: u32) -> Result<Vec<u8>, Error> {
        let (kept, unwritten) = (self.kept.lock().unwrap_or_else(PoisonError::into_inner), Entry::default());
        let entries =
            self.entry_slots(part, unit).flat_map(|slot| kept.entries.get(&slot).unwrap_or(&unwritten));
        let folds = self.fold_slots(part, unit).map(|slot| kept.folds.get(&slot).unwrap_or(&unwritten[0]));
        let mut bytes = Vec::new();
        for list in entries.chain(folds) {
            bytes.extend((4 * list.len() as u32).to_le_bytes());
            bytes.extend(list.iter().flat_map(|x| x.to_le_bytes()));
        }
        Ok(bytes)
    }

    fn load(&self, part: Part, unit: u32, mut bytes: &[u8]) -> Result<(), Error> {
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        let mut next = || -> Option<Vec<f32>> {
            let length = u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?);
            Some(
                bytes
                    .split_off(..length as usize)?
                    .as_chunks()
                    .0
                    .iter()
                    .map(|&x| f32::from_le_bytes(x))
                    .collect(),
            )
        };
        for slot in self.entry_slots(part, unit) {
            let (keys, values) = next().zip(next()).ok_or(Error::ForeignState)?;
            if keys.is_empty() {
                kept.entries.remove(&slot)
            } else {
                kept.entries.insert(slot, [keys, values])
            };
        }
        for slot in self.fold_slots(part, unit) {
            kept.folds.insert(slot, next().ok_or(Error::ForeignState)?);
        }
        Ok(())
    }
}
