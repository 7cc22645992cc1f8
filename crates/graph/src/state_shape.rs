//! The shapes of KV caches and recurrent states, as a graph names them.

use std::fmt;
use std::str::FromStr;

/// Rows in a page. A page is also the span over which the CPU's attention takes one maximum.
pub const PAGE_ROWS: usize = 64;

/// An index into [`StateLayout::kv_caches`](crate::StateLayout::kv_caches).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KvCacheId(pub usize);

/// An entry of a KV cache: `heads` keys and as many values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KvCacheShape {
    pub heads: usize,
    pub key_dim: usize,
    /// 0 in a *latent* KV cache, which has one head, whose keys are its values too.
    pub value_dim: usize,
    /// How many of a latent cache's first channels are its values. It is 0 in any other.
    pub latent_values: usize,
    /// The rows that make one entry.
    pub stride: usize,
    /// How far back its readers look, if all of them have a window. Such a KV cache uses window pages.
    pub window: Option<usize>,
}

impl KvCacheShape {
    pub fn new(heads: usize, key_dim: usize, value_dim: usize) -> Self {
        Self { heads, key_dim, value_dim, latent_values: 0, stride: 1, window: None }
    }

    pub fn is_latent(self) -> bool {
        self.value_dim == 0
    }

    /// The channels that attention gives for each query head.
    pub fn result_dim(self) -> usize {
        if self.is_latent() { self.latent_values } else { self.value_dim }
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

    /// The kind of unit that holds its entries.
    pub fn unit_kind(self) -> UnitKind {
        if self.window.is_some() { UnitKind::WindowPage } else { UnitKind::Page }
    }
}

/// An index into [`StateLayout::recurrent_states`](crate::StateLayout::recurrent_states).
/// How a recurrent state's values are arranged is a device's own business.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RecurrentId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KvType {
    F32,
    /// Rounded to nearest, after clamping to the largest finite value.
    F16,
    /// Each head of an entry is 8-bit codes and one f32 step, a 127th of its largest magnitude.
    /// Plan a [`Graph::rotated`](crate::Graph::rotated) on it.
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
