//! The operations that carry a recurrent state from step to step.

pub mod delta;
mod history;
pub mod scan;

use hf2q_graph::Segment;

pub use self::history::{compress, convolve};
use crate::memory::Disjoint;

/// A recurrent state's slots during a step. The batch's rules keep each slot that is written apart from all others in use.
pub struct StateSlots<'a> {
    slots: Disjoint<'a, f32>,
    slot_len: usize,
}

impl<'a> StateSlots<'a> {
    pub fn new(slots: &'a mut [f32], slot_len: usize) -> Self {
        Self { slots: Disjoint::new(slots), slot_len }
    }

    /// The sequence's values before the step.
    #[inline(always)]
    fn before(&self, segment: &Segment) -> &[f32] {
        // SAFETY: the step writes no slot that it reads.
        unsafe { self.slots.read(segment.slots.from as usize * self.slot_len, self.slot_len) }
    }

    /// Some of the sequence's values after the step.
    ///
    /// # Safety
    /// While the result lives, no other call for this segment may overlap it.
    #[inline(always)]
    unsafe fn after(&self, segment: &Segment, start: usize, len: usize) -> &'a mut [f32] {
        assert!(start + len <= self.slot_len, "a part lies inside its slot");
        // SAFETY: no other segment uses the slot, and the caller has this part of it alone.
        unsafe { self.slots.part(segment.slots.to as usize * self.slot_len + start, len) }
    }
}
