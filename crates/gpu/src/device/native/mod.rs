//! What wgpu does not offer, by way of its hardware layer. Each system's file has the same functions, and
//! `None` or `false` from one leaves the matter to wgpu.

#![allow(unsafe_code)]

#[cfg_attr(target_vendor = "apple", path = "metal.rs")]
#[cfg_attr(not(target_vendor = "apple"), path = "vulkan.rs")]
mod system;

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use hf2q_graph::Weight;

pub use system::{budget, can_wrap, heap, host_heap, open, pin, prepare, residency_set, wrap};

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

/// Whose memory a [`Pinned`] buffer is.
#[derive(Clone, Copy)]
pub enum Side {
    Host,
    /// The host writes this quickly, and reads it very slowly.
    Card,
}

/// Coherent memory that the host's threads can use while kernels do. It outlasts the loss of the device,
/// which frees wgpu's own buffers at once.
pub struct Pinned {
    start: NonNull<u8>,
    /// Dropped before the buffer, which keeps the device open.
    _memory: Arc<dyn Send + Sync>,
    buffer: wgpu::Buffer,
}

// SAFETY: the pointer is to plain memory that `self` keeps, and the host writes it only through atomics.
unsafe impl Send for Pinned {}
// SAFETY: as above.
unsafe impl Sync for Pinned {}

impl Pinned {
    pub fn buffer(&self) -> &wgpu::Buffer {
        &self.buffer
    }

    /// For memory that is no longer written.
    pub fn bytes(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: so many bytes are mapped while `self` lives, and any bits are valid.
        let all = unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.buffer.size() as usize) };
        &all[range]
    }

    /// For memory that both sides write.
    pub fn cells(&self) -> &[AtomicU64] {
        // SAFETY: as above, and Vulkan aligns a mapping to at least 64 bytes.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.buffer.size() as usize / 8) }
    }
}
