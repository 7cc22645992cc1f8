//! What a device keeps between steps. Every KV cache is cut into the same numbered pages, so one list of
//! page numbers places a sequence in all of them, on every device. KV caches that are read only through a
//! window have a second numbering, whose pages come back early. Recurrent states do not grow, and have slots.

use std::any::Any;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::{Error, Graph};

/// Rows in a page. A page is also the span over which the CPU's attention takes one maximum.
pub const PAGE_ROWS: usize = 64;

/// An index into [`StateLayout::kv_caches`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KvCacheId(pub usize);

/// An entry of a KV cache: `heads` keys and as many values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KvCacheShape {
    pub heads: usize,
    pub key_dim: usize,
    /// 0 in a *latent* KV cache, which has one head, whose keys are its values too.
    pub value_dim: usize,
    /// The rows that make one entry.
    pub stride: usize,
    /// How far back its readers look, if all of them have a window. Such a KV cache uses window pages.
    pub window: Option<usize>,
}

impl KvCacheShape {
    pub fn new(heads: usize, key_dim: usize, value_dim: usize) -> Self {
        Self { heads, key_dim, value_dim, stride: 1, window: None }
    }

    pub fn is_latent(self) -> bool {
        self.value_dim == 0
    }

    /// The most entries in a page. An entry is in the page of its block's last row.
    pub fn page_entries(self) -> usize {
        PAGE_ROWS.div_ceil(self.stride)
    }

    /// The entries whose blocks have ended by the row at `index`.
    pub fn entries_at(self, index: usize) -> usize {
        (index + 1) / self.stride
    }

    /// The entry that the row at `index` writes, if it ends a block.
    pub fn entry_of(self, index: usize) -> Option<usize> {
        (index + 1).is_multiple_of(self.stride).then_some(index / self.stride)
    }

    /// Where an entry is, given its sequence's pages: the page times `page_entries`, plus its place there.
    pub fn slot(self, pages: &[u32], entry: usize) -> usize {
        let last_row = (entry + 1) * self.stride - 1;
        pages[last_row / PAGE_ROWS] as usize * self.page_entries() + last_row % PAGE_ROWS / self.stride
    }

    pub fn entry_bytes(self, kv_type: KvType) -> usize {
        self.heads * (kv_type.head_bytes(self.key_dim) + kv_type.head_bytes(self.value_dim))
    }

    /// The part of a state that holds its entries.
    pub fn unit_kind(self) -> UnitKind {
        if self.window.is_some() { UnitKind::WindowPage } else { UnitKind::Page }
    }
}

/// An index into [`StateLayout::recurrent_states`]. How a recurrent state's values are arranged is a device's own business.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RecurrentId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KvType {
    F32,
    /// Rounded to nearest, after clamping to the largest finite value.
    F16,
    /// Each head of an entry is 8-bit codes and one f32 step, a 127th of its largest magnitude.
    /// Plan a [`Graph::rotated`] on it.
    Q8,
}

impl KvType {
    pub const ALL: [Self; 3] = [Self::F32, Self::F16, Self::Q8];

    /// The size of one head of keys, or of values.
    pub fn head_bytes(self, channels: usize) -> usize {
        match self {
            Self::F32 => 4 * channels,
            Self::F16 => 2 * channels,
            Self::Q8 if channels == 0 => 0,
            Self::Q8 => channels + 4,
        }
    }
}

impl fmt::Display for KvType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Q8 => "q8",
        })
    }
}

impl FromStr for KvType {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let short = name.trim().trim_end_matches("_0");
        let found = Self::ALL.into_iter().find(|ty| ty.to_string().eq_ignore_ascii_case(short));
        found.ok_or_else(|| format!("`{name}` is not a type for keys and values; use f16, q8 or f32"))
    }
}

/// The kinds of numbered unit that a state is made of. A unit spans all the layers that have its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum UnitKind {
    Page,
    WindowPage,
    Recurrent,
}

impl UnitKind {
    pub const ALL: [Self; 3] = [Self::Page, Self::WindowPage, Self::Recurrent];
}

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
        let (kv_caches, recurrent_states) = (graph.kv_caches().to_vec(), graph.recurrent_states().to_vec());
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
        let kv_caches = self.kv_caches.iter().filter(|cache| cache.unit_kind() == kind);
        let recurrent_states =
            self.recurrent_states.iter().filter(|_| kind == UnitKind::Recurrent).map(|values| 4 * values);
        kv_caches
            .map(|cache| cache.entry_bytes(self.kv_type) * cache.page_entries())
            .chain(recurrent_states)
            .sum::<usize>() as u64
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
