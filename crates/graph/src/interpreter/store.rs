//! What the interpreter keeps between steps. It holds only what was written, so that a read of anything
//! else is found out.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use super::attention::Entry;
use crate::{Error, KvCacheId, RecurrentId, State, StateLayout, UnitKind};

pub struct Store {
    pub layout: StateLayout,
    pub kept: Mutex<Kept>,
}

/// Both by slot.
#[derive(Default)]
pub struct Kept {
    pub entries: HashMap<(KvCacheId, usize), Entry>,
    pub recurrent_states: HashMap<(RecurrentId, u32), Vec<f32>>,
}

impl Store {
    fn entry_slots(&self, kind: UnitKind, unit: u32) -> impl Iterator<Item = (KvCacheId, usize)> {
        let kv_caches =
            self.layout.kv_caches.iter().enumerate().filter(move |(_, cache)| cache.unit_kind() == kind);
        kv_caches.flat_map(move |(id, cache)| {
            (0..cache.page_entries())
                .map(move |nth| (KvCacheId(id), unit as usize * cache.page_entries() + nth))
        })
    }

    fn recurrent_slots(&self, kind: UnitKind, unit: u32) -> impl Iterator<Item = (RecurrentId, u32)> {
        (0..self.layout.recurrent_states.len())
            .filter(move |_| kind == UnitKind::Recurrent)
            .map(move |id| (RecurrentId(id), unit))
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

    fn save(&self, kind: UnitKind, unit: u32) -> Result<Vec<u8>, Error> {
        let (kept, unwritten) = (self.kept.lock().unwrap_or_else(PoisonError::into_inner), Entry::default());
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
        for slot in self.entry_slots(kind, unit) {
            let (keys, values) = next().zip(next()).ok_or(Error::ForeignState)?;
            if keys.is_empty() {
                kept.entries.remove(&slot)
            } else {
                kept.entries.insert(slot, [keys, values])
            };
        }
        for slot in self.recurrent_slots(kind, unit) {
            kept.recurrent_states.insert(slot, next().ok_or(Error::ForeignState)?);
        }
        Ok(())
    }
}
