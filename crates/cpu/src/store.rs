//! What the CPU keeps between steps.

use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use hf2q_graph::{Error, KvCacheId, KvCacheShape, RecurrentId, State, StateLayout, UnitKind};

use crate::Isa;
use crate::attention::PagedCache;
use crate::memory::Region;
use crate::recurrent::StateSlots;

pub struct Store {
    layout: StateLayout,
    arrangement: &'static str,
    kv_caches: Vec<RwLock<PagedCache>>,
    recurrent_states: Vec<RwLock<Region>>,
}

impl Store {
    pub fn new(layout: &StateLayout, isa: Isa) -> Result<Self, Error> {
        let cache = |&shape: &KvCacheShape| {
            PagedCache::new(shape, layout.kv_type, layout.pages_of(shape)).map(RwLock::new)
        };
        let state = |&len: &usize| {
            Region::new::<f32>(len.saturating_mul(layout.recurrent_slots), "recurrent state").map(RwLock::new)
        };
        Ok(Self {
            layout: layout.clone(),
            // Without a fused multiply-add, the same tokens give other bits.
            arrangement: if isa == Isa::Portable && cfg!(target_arch = "x86_64") {
                "cpu 1 unfused"
            } else {
                "cpu 1"
            },
            kv_caches: layout.kv_caches.iter().map(cache).collect::<Result<_, _>>()?,
            recurrent_states: layout.recurrent_states.iter().map(state).collect::<Result<_, _>>()?,
        })
    }

    pub fn read(&self, cache: KvCacheId) -> RwLockReadGuard<'_, PagedCache> {
        self.kv_caches[cache.0].read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self, cache: KvCacheId) -> RwLockWriteGuard<'_, PagedCache> {
        self.kv_caches[cache.0].write().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn with_recurrent_state(&self, state: RecurrentId, work: impl FnOnce(&StateSlots)) {
        let mut slots = self.recurrent_states[state.0].write().unwrap_or_else(PoisonError::into_inner);
        work(&StateSlots::new(slots.view_mut(), self.layout.recurrent_states[state.0]));
    }

    /// Visits each region that has a share in the units of `part`, with the length of one share.
    fn for_each_plane(&self, kind: UnitKind, mut visit: impl FnMut(&mut [u8], usize)) {
        let mut visit = |region: &mut Region| {
            let bytes = region.view_mut();
            let share = bytes.len() / self.layout.units(kind);
            visit(bytes, share);
        };
        for id in (0..self.kv_caches.len()).filter(|&id| self.layout.kv_caches[id].unit_kind() == kind) {
            let cache = &mut *self.write(KvCacheId(id));
            visit(&mut cache.vectors);
            visit(&mut cache.scales);
        }
        if kind == UnitKind::Recurrent {
            for state in &self.recurrent_states {
                visit(&mut state.write().unwrap_or_else(PoisonError::into_inner));
            }
        }
    }
}

impl State for Store {
    fn layout(&self) -> &StateLayout {
        &self.layout
    }

    fn arrangement(&self) -> &'static str {
        self.arrangement
    }

    fn save(&self, kind: UnitKind, unit: u32) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::with_capacity(self.layout.unit_bytes(kind) as usize);
        self.for_each_plane(kind, |plane, share| {
            bytes.extend_from_slice(&plane[unit as usize * share..][..share])
        });
        Ok(bytes)
    }

    fn load(&self, kind: UnitKind, unit: u32, mut bytes: &[u8]) -> Result<(), Error> {
        let mut length = 0;
        self.for_each_plane(kind, |_, share| length += share);
        if length != bytes.len() {
            return Err(Error::ForeignState);
        }
        self.for_each_plane(kind, |plane, share| {
            plane[unit as usize * share..][..share].copy_from_slice(&bytes[..share]);
            bytes = &bytes[share..];
        });
        Ok(())
    }

    fn copy(&self, kind: UnitKind, from: u32, to: u32) -> Result<(), Error> {
        let from = from as usize;
        let to = to as usize;
        self.for_each_plane(kind, |plane, share| {
            plane.copy_within(from * share..(from + 1) * share, to * share)
        });
        Ok(())
    }
}
