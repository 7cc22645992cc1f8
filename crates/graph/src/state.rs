//! What a device keeps between steps. Every log is cut into the same numbered pages, so one list of
//! page numbers places a sequence in all of them, on every device.

use std::any::Any;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::Error;

/// Entries in a page. A page is also the span over which the CPU's attention takes one maximum.
pub const PAGE_ROWS: usize = 64;

/// An index into [`StateLayout::logs`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LogId(pub usize);

/// An entry of a log: `heads` keys and as many values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LogShape {
    pub heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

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
}

impl StateLayout {
    /// The size of one page, over all logs.
    pub fn page_bytes(&self) -> u64 {
        let values = |log: &LogShape| (log.heads * (log.key_dim + log.value_dim) * PAGE_ROWS) as u64;
        self.logs.iter().map(values).sum::<u64>() * self.kv_type.bytes() as u64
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
