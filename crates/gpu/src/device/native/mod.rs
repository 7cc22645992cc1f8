//! What wgpu does not offer, by way of its hardware layer. Each system's file has the same functions, and
//! `None` or `false` from one leaves the matter to wgpu.

#![allow(unsafe_code)]

#[cfg_attr(target_vendor = "apple", path = "metal.rs")]
#[cfg_attr(not(target_vendor = "apple"), path = "vulkan.rs")]
mod system;

use std::ops::Range;
use std::ptr::NonNull;

use hf2q_graph::Weight;

pub use system::{budget, can_wrap, heap, host_heap, open, prepare, residency_set, wrap};

pub fn page_bytes() -> usize {
    #[cfg(unix)]
    return rustix::param::page_size();
    #[cfg(not(unix))]
    return 4096;
}

/// Where these bytes start in their first page.
pub fn start_in_page(bytes: &[u8]) -> usize {
    bytes.as_ptr().addr() % page_bytes()
}

/// Whole pages of the host's memory, which stay readable while `owner` lives.
pub struct Pages {
    start: NonNull<u8>,
    bytes: usize,
    owner: Weight,
}

impl Pages {
    /// Those that hold these rows of a weight.
    pub fn around(weight: &Weight, rows: Range<usize>) -> Self {
        let own = weight.bytes_of(rows);
        let before = start_in_page(own);
        let start =
            NonNull::new(own.as_ptr().wrapping_sub(before).cast_mut()).expect("nothing is on the first page");
        Self { start, bytes: (before + own.len()).next_multiple_of(page_bytes()), owner: weight.clone() }
    }

    fn descriptor(&self) -> wgpu::BufferDescriptor<'static> {
        let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC;
        wgpu::BufferDescriptor { label: None, size: self.bytes as u64, usage, mapped_at_creation: false }
    }
}
