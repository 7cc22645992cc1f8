//! How a KV cache lies in buffers. Its keys and its values are apart, and each is cut into *pieces* of whole pages
//! if one buffer cannot hold it.

use hf2q_graph::{KvCacheShape, KvType};

/// Each piece takes a binding, and a branch in each load.
const MOST_PIECES: u64 = 4;
/// Kernels number the channels of all the pieces with 32 bits, and a channel may be one byte.
const MOST_BYTES: u64 = 1 << 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KvSide {
    Keys,
    Values,
}

impl KvSide {
    pub const BOTH: [Self; 2] = [Self::Keys, Self::Values];

    pub fn dim(self, shape: KvCacheShape) -> usize {
        match self {
            Self::Keys => shape.key_dim,
            Self::Values => shape.value_dim,
        }
    }

    pub fn page_bytes(self, shape: KvCacheShape, kv_type: KvType) -> u64 {
        (shape.heads * shape.page_entries() * kv_type.head_bytes(self.dim(shape))) as u64
    }
}

/// The pages in each piece but the last.
pub fn piece_pages(binding_bytes: u64, page_bytes: u64) -> usize {
    binding_bytes.checked_div(page_bytes).map_or(usize::MAX, |pages| pages as usize)
}

/// The pages that all the pieces can hold.
pub fn most_pages(binding_bytes: u64, page_bytes: u64) -> usize {
    if page_bytes == 0 {
        return usize::MAX;
    }
    (binding_bytes / page_bytes * MOST_PIECES).min(MOST_BYTES / page_bytes) as usize
}
