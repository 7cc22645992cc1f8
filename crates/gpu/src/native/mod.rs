//! What wgpu does not offer, by way of its hardware layer. Each system's file has the same five functions, and
//! `None` or `false` from one leaves the matter to wgpu.

#![allow(unsafe_code)]

#[cfg_attr(target_vendor = "apple", path = "metal.rs")]
#[cfg_attr(not(target_vendor = "apple"), path = "vulkan.rs")]
mod system;

use std::ptr::NonNull;

pub use system::{can_wrap, heap, open, page_bytes, wrap};

/// Whole pages of the host's memory, which stay readable while `owner` lives.
pub struct Pages {
    start: NonNull<u8>,
    bytes: usize,
    owner: hf2q_graph::Weight,
}

impl Pages {
    /// Those that hold these rows of a weight.
    pub fn around(weight: &hf2q_graph::Weight, rows: std::ops::Range<usize>) -> Self {
        let own = &weight.bytes()[rows.start * weight.row_bytes()..rows.end * weight.row_bytes()];
        let before = own.as_ptr().addr() % page_bytes();
        let start =
            NonNull::new(own.as_ptr().wrapping_sub(before).cast_mut()).expect("nothing is on the first page");
        Self { start, bytes: (before + own.len()).next_multiple_of(page_bytes()), owner: weight.clone() }
    }

    fn descriptor(&self) -> wgpu::BufferDescriptor<'static> {
        let usage = wgpu::BufferUsages::STORAGE;
        wgpu::BufferDescriptor { label: None, size: self.bytes as u64, usage, mapped_at_creation: false }
    }
}
