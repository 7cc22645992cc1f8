//! Zeroed, aligned memory that costs nothing until it is touched, and shared access to parts of it.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use hf2q_graph::Error;
use memmap2::MmapMut;

pub struct Region {
    map: MmapMut,
    used: Range<usize>,
}

impl Region {
    pub fn new<T>(len: usize, what: &str) -> Result<Self, Error> {
        let bytes = len.saturating_mul(size_of::<T>());
        Ok(Self { map: map(bytes, what)?, used: 0..bytes })
    }

    /// For memory that is written whole and then streamed: huge pages save a TLB miss every 4 KiB.
    pub fn for_streaming<T>(len: usize, what: &str) -> Result<Self, Error> {
        const HUGE_PAGE: usize = 2 << 20;
        let bytes = len.saturating_mul(size_of::<T>());
        let map = map(bytes.saturating_add(HUGE_PAGE), what)?;
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        // Only whole huge pages, so that none is part empty. A refusal costs only speed.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, start, bytes / HUGE_PAGE * HUGE_PAGE);
        Ok(Self { map, used: start..start + bytes })
    }

    pub fn view<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.map[self.used.clone()])
    }

    pub fn view_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.map[self.used.clone()])
    }
}

fn map(bytes: usize, what: &str) -> Result<MmapMut, Error> {
    MmapMut::map_anon(bytes.max(1))
        .map_err(|_| Error::OutOfMemory { what: what.to_owned(), bytes: bytes as u64 })
}

/// Takes the first `len` values of a scratch buffer that the plan made large enough.
#[inline(always)]
pub fn carve<'a, T>(scratch: &mut &'a mut [T], len: usize) -> &'a mut [T] {
    scratch.split_off_mut(..len).expect("the plan made room")
}

/// A slice that several threads write at once, each in parts of its own.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it stands for a `&mut [T]`, and `part` makes its callers keep their parts apart.
unsafe impl<T: Send + Sync> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// While the result lives, no [`part`](Self::part) may overlap it.
    #[inline(always)]
    pub unsafe fn read(&self, start: usize, len: usize) -> &'a [T] {
        assert!(start <= self.len && len <= self.len - start, "a part lies inside the slice");
        // SAFETY: the range is inside the borrowed slice, and nothing writes it.
        unsafe { std::slice::from_raw_parts(self.start.add(start), len) }
    }

    /// # Safety
    /// While the result lives, no other part may overlap it.
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &'a mut [T] {
        assert!(start <= self.len && len <= self.len - start, "a part lies inside the slice");
        // SAFETY: the range is inside the borrowed slice, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}
