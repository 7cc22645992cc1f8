//! What the CPU keeps between steps.

use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use hf2q_graph::{Error, FoldId, LogId, LogShape, Part, State, StateLayout};

use crate::Isa;
use crate::attention::Log;
use crate::memory::Region;
use crate::recurrent::Fold;

pub struct Store {
    layout: StateLayout,
    arrangement: &'static str,
    logs: Vec<RwLock<Log>>,
    folds: Vec<RwLock<Region>>,
}

impl Store {
    pub fn new(layout: &StateLayout, isa: Isa) -> Result<Self, Error> {
        let log =
            |&shape: &LogShape| Log::new(shape, layout.kv_type, layout.pages_of(shape)).map(RwLock::new);
        let fold = |&len: &usize| {
            Region::new::<f32>(len.saturating_mul(layout.fold_slots), "recurrent state").map(RwLock::new)
        };
        Ok(Self {
            layout: layout.clone(),
            // Without a fused multiply-add, the same tokens give other bits.
            arrangement: if isa == Isa::Portable && cfg!(target_arch = "x86_64") {
                "cpu 1 unfused"
            } else {
                "cpu 1"
            },
            logs: layout.logs.iter().map(log).collect::<Result<_, _>>()?,
            folds: layout.folds.iter().map(fold).collect::<Result<_, _>>()?,
        })
    }

    pub fn read(&self, log: LogId) -> RwLockReadGuard<'_, Log> {
        self.logs[log.0].read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self, log: LogId) -> RwLockWriteGuard<'_, Log> {
        self.logs[log.0].write().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn with_fold(&self, fold: FoldId, work: impl FnOnce(&Fold)) {
        let mut slots = self.folds[fold.0].write().unwrap_or_else(PoisonError::into_inner);
        work(&Fold::new(slots.view_mut(), self.layout.folds[fold.0]));
    }

    /// Visits each region that has a share in the units of `part`, with the length of one share.
    fn for_each_plane(&self, part: Part, mut visit: impl FnMut(&mut [u8], usize)) {
        let mut visit = |region: &mut Region| {
            let bytes = region.view_mut();
            let share = bytes.len() / self.layout.units(part);
            visit(bytes, share);
        };
        for id in (0..self.logs.len()).filter(|&id| self.layout.logs[id].part() == part) {
            let log = &mut *self.write(LogId(id));
            visit(&mut log.vectors);
            visit(&mut log.steps);
        }
        for fold in self.folds.iter().filter(|_| part == Part::Fold) {
            visit(&mut fold.write().unwrap_or_else(PoisonError::into_inner));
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

    fn save(&self, part: Part, unit: u32) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::with_capacity(self.layout.unit_bytes(part) as usize);
        self.for_each_plane(part, |plane, share| {
            bytes.extend_from_slice(&plane[unit as usize * share..][..share])
        });
        Ok(bytes)
    }

    fn load(&self, part: Part, unit: u32, mut bytes: &[u8]) -> Result<(), Error> {
        let mut length = 0;
        self.for_each_plane(part, |_, share| length += share);
        if length != bytes.len() {
            return Err(Error::ForeignState);
        }
        self.for_each_plane(part, |plane, share| {
            plane[unit as usize * share..][..share].copy_from_slice(&bytes[..share]);
            bytes = &bytes[share..];
        });
        Ok(())
    }

    fn copy(&self, part: Part, from: u32, to: u32) -> Result<(), Error> {
        let (from, to) = (from as usize, to as usize);
        self.for_each_plane(part, |plane, share| {
            plane.copy_within(from * share..(from + 1) * share, to * share)
        });
        Ok(())
    }
}
