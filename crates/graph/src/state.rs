//! What a device keeps between steps. Every log is cut into the same numbered pages, so one list of
//! page numbers places a sequence in all of them, on every device. Logs that are read only through a
//! window have a second numbering, whose pages come back early. Folds do not grow, and have slots.

use std::any::Any;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::{Error, Graph};

/// Rows in a page. A page is also the span over which the CPU's attention takes one maximum.
pub const PAGE_ROWS: usize = 64;

/// An index into [`StateLayout::logs`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LogId(pub usize);

/// An entry of a log: `heads` keys and as many values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LogShape {
    pub heads: usize,
    pub key_dim: usize,
    /// 0 in a *latent* log, which has one head, whose keys are its values too.
    pub value_dim: usize,
    /// The rows that make one entry.
    pub stride: usize,
    /// How far back its readers look, if all of them have a window. Such a log uses window pages.
    pub window: Option<usize>,
}

impl LogShape {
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

    fn page_values(self) -> u64 {
        (self.heads * (self.key_dim + self.value_dim) * self.page_entries()) as u64
    }
}

/// An index into [`StateLayout::folds`]. How a fold's values are arranged is a device's own business.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FoldId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KvType {
    F32,
    /// Rounded to nearest, after clamping to the largest finite value.
    F16,
}

impl KvType {
    pub const ALL: [Self; 2] = [Self::F32, Self::F16];

    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 => 2,
        }
    }
}

impl fmt::Display for KvType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
        })
    }
}

impl FromStr for KvType {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|ty| ty.to_string().eq_ignore_ascii_case(name.trim()));
        found.ok_or_else(|| format!("`{name}` is not a type for keys and values; use f16 or f32"))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StateLayout {
    pub logs: Vec<LogShape>,
    pub kv_type: KvType,
    pub pages: usize,
    pub window_pages: usize,
    /// The f32 values in one slot of each fold.
    pub folds: Vec<usize>,
    pub fold_slots: usize,
}

impl StateLayout {
    /// What `graph` keeps, with no room yet for any sequence.
    pub fn empty(graph: &Graph, kv_type: KvType) -> Self {
        let (logs, folds) = (graph.logs().to_vec(), graph.folds().to_vec());
        Self { logs, kv_type, pages: 0, window_pages: 0, folds, fold_slots: 0 }
    }

    /// The pages that a log has.
    pub fn pages_of(&self, log: LogShape) -> usize {
        if log.window.is_some() { self.window_pages } else { self.pages }
    }

    /// The widest window, if any log has one.
    pub fn window(&self) -> Option<usize> {
        self.logs.iter().filter_map(|log| log.window).max()
    }

    /// The size of one page, over all logs that have no window.
    pub fn page_bytes(&self) -> u64 {
        self.bytes_of_a_page(false)
    }

    pub fn bytes(&self) -> u64 {
        let folds = 4 * self.folds.iter().sum::<usize>() as u64 * self.fold_slots as u64;
        self.page_bytes() * self.pages as u64 + self.bytes_of_a_page(true) * self.window_pages as u64 + folds
    }

    fn bytes_of_a_page(&self, windowed: bool) -> u64 {
        let logs = self.logs.iter().filter(|log| log.window.is_some() == windowed);
        logs.map(|log| log.page_values()).sum::<u64>() * self.kv_type.bytes() as u64
    }
}

/// A device's pages. Several plans may be given the same state.
pub trait State: Any + Send + Sync {
    fn layout(&self) -> &StateLayout;
}

/// Gives a device back the state that it made, as its own type.
pub fn own_state<T: State>(state: &Arc<dyn State>) -> Result<Arc<T>, Error> {
    let state: Arc<dyn Any + Send + Sync> = state.clone();
    state.downcast().map_err(|_| Error::ForeignState)
}
