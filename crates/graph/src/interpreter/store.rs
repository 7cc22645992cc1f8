//! What the interpreter keeps between steps. It holds only what was written, so that a read of anything
//! else is found out.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use crate::{Error, KvCacheId, RecurrentId, State, StateLayout, UnitKind};

/// The keys, and then the values.
pub type Entry = [Vec<f32>; 2];

pub struct InterpreterState {
    pub layout: StateLayout,
    pub kept: Mutex<Kept>,
}

/// Both by slot.
#[derive(Default)]
pub struct Kept {
    pub entries: HashMap<(KvCacheId, usize), Entry>,
    pub recurrent_states: HashMap<(RecurrentId, u32), Vec<f32>>,
}

impl InterpreterState {
    fn entry_slots(&self, kind: UnitKind, unit: u32) -> impl Iterator<Item = (KvCacheId, usize)> {
        let kv_caches =
            self.layout.kv_caches.iter().enumerate().filter(move |(_, cache)| cache.unit_kind() == kind);
        kv_caches.flat_map(move |(id, cache)| {
            (0..cache.page_entries())
                .map(move |nth| (KvCacheId(id), unit as usize * cache.page_entries() + nth))
        })
    }

    fn recurrent_slots(&self, kind: UnitKind, unit: u32) -> impl Iterator<Item = (RecurrentId, u32)> {
        let count = if kind == UnitKind::Recurrent { self.layout.recurrent_states.len() } else { 0 };
        (0..count).map(move |id| (RecurrentId(id), unit))
    }
}

impl State for InterpreterState {
    fn layout(&self) -> &StateLayout {
        &self.layout
    }

    /// Lists of f32, each after its length in bytes. One that was never written is empty.
    fn arrangement(&self) -> &'static str {
        "reference 1"
    }

    fn save(&self, kind: UnitKind, unit: u32) -> Result<Vec<u8>, Error> {
        let kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        let unwritten = Entry::default();
        let entries =
            self.entry_slots(kind, unit).flat_map(|slot| kept.entries.get(&slot).unwrap_or(&unwritten));
        let recurrent_states = self
            .recurrent_slots(kind, unit)
            .map(|slot| kept.recurrent_states.get(&slot).unwrap_or(&unwritten[0]));
        let mut bytes = Vec::new();
        for list in entries.chain(recurrent_states) {
            bytes.extend((4 * list.len() as u32).to_le_bytes());
            bytes.extend(list.iter().flat_map(|x| x.to_le_bytes()));
        }
        Ok(bytes)
    }

    fn load(&self, kind: UnitKind, unit: u32, mut bytes: &[u8]) -> Result<(), Error> {
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        let mut next = || take_list(&mut bytes).ok_or(Error::ForeignState);
        for slot in self.entry_slots(kind, unit) {
            let keys = next()?;
            let values = next()?;
            if keys.is_empty() {
                kept.entries.remove(&slot);
            } else {
                kept.entries.insert(slot, [keys, values]);
            }
        }
        for slot in self.recurrent_slots(kind, unit) {
            kept.recurrent_states.insert(slot, next()?);
        }
        Ok(())
    }
}

/// Reads one saved list from the start of `bytes`.
fn take_list(bytes: &mut &[u8]) -> Option<Vec<f32>> {
    let length = u32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?);
    let (values, _) = bytes.split_off(..length as usize)?.as_chunks();
    Some(values.iter().map(|&value| f32::from_le_bytes(value)).collect())
}
