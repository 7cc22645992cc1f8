//! What a device keeps between steps. Every KV cache is cut into the same numbered pages, so one list of
//! page numbers places a sequence in all of them, on every device. KV caches that are read only through a
//! window have a second numbering, whose pages come back early. Recurrent states do not grow, and have slots.

use std::any::Any;
use std::sync::Arc;

use crate::{Error, Graph, KvCacheShape, KvType, UnitKind};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateLayout {
    pub kv_caches: Vec<KvCacheShape>,
    pub kv_type: KvType,
    pub pages: usize,
    pub window_pages: usize,
    /// The f32 values in one slot of each recurrent state.
    pub recurrent_states: Vec<usize>,
    pub recurrent_slots: usize,
}

impl StateLayout {
    /// What `graph` keeps, with no room yet for any sequence.
    pub fn empty(graph: &Graph, kv_type: KvType) -> Self {
        let kv_caches = graph.kv_caches().to_vec();
        let recurrent_states = graph.recurrent_states().to_vec();
        Self { kv_caches, kv_type, pages: 0, window_pages: 0, recurrent_states, recurrent_slots: 0 }
    }

    /// The pages that a KV cache has.
    pub fn pages_of(&self, cache: KvCacheShape) -> usize {
        if cache.window.is_some() { self.window_pages } else { self.pages }
    }

    /// The widest window, if any KV cache has one.
    pub fn window(&self) -> Option<usize> {
        self.kv_caches.iter().filter_map(|cache| cache.window).max()
    }

    pub fn units(&self, kind: UnitKind) -> usize {
        [self.pages, self.window_pages, self.recurrent_slots][kind as usize]
    }

    pub fn unit_bytes(&self, kind: UnitKind) -> u64 {
        let bytes: usize = if kind == UnitKind::Recurrent {
            self.recurrent_states.iter().map(|values| 4 * values).sum()
        } else {
            let kv_caches = self.kv_caches.iter().filter(|cache| cache.unit_kind() == kind);
            kv_caches.map(|cache| cache.entry_bytes(self.kv_type) * cache.page_entries()).sum()
        };
        bytes as u64
    }

    pub fn bytes(&self) -> u64 {
        UnitKind::ALL.into_iter().map(|kind| self.unit_bytes(kind) * self.units(kind) as u64).sum()
    }
}

/// A device's pages and recurrent slots. Several plans may be given the same state.
/// The numbers of units must be within the layout's.
pub trait State: Any + Send + Sync {
    fn layout(&self) -> &StateLayout;

    /// Names how [`State::save`] arranges bytes. It is part of a stored format, and changes if they do.
    fn arrangement(&self) -> &'static str;

    fn save(&self, kind: UnitKind, unit: u32) -> Result<Vec<u8>, Error>;

    /// Takes what a state with the same arrangement, KV caches and recurrent states has saved.
    fn load(&self, kind: UnitKind, unit: u32, bytes: &[u8]) -> Result<(), Error>;

    fn copy(&self, kind: UnitKind, from: u32, to: u32) -> Result<(), Error> {
        self.load(kind, to, &self.save(kind, from)?)
    }
}

/// Gives a device back the state that it made, as its own type.
pub fn own_state<T: State>(state: &Arc<dyn State>) -> Result<Arc<T>, Error> {
    let state: Arc<dyn Any + Send + Sync> = state.clone();
    state.downcast().map_err(|_| Error::ForeignState)
}
