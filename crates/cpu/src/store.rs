//! What the CPU keeps between steps.

use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use hf2q_graph::{Error, FoldId, LogId, LogShape, State, StateLayout};

use crate::attention::Log;
use crate::memory::Region;
use crate::recurrent::Fold;

pub struct Store {
    layout: StateLayout,
    logs: Vec<RwLock<Log>>,
    folds: Vec<RwLock<Region>>,
}

impl Store {
    pub fn new(layout: &StateLayout) -> Result<Self, Error> {
        let log =
            |&shape: &LogShape| Log::new(shape, layout.kv_type, layout.pages_of(shape)).map(RwLock::new);
        let fold = |&len: &usize| {
            Region::new::<f32>(len.saturating_mul(layout.fold_slots), "recurrent state").map(RwLock::new)
        };
        Ok(Self {
            layout: layout.clone(),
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
}

impl State for Store {
    fn layout(&self) -> &StateLayout {
        &self.layout
    }
}
