//! What is free, and how much a state needs so that no step lacks any.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hf2q_graph::{Mask, PAGE_ROWS, StateLayout, UnitKind};

/// The numbers of a state's free units. Clones share them.
#[derive(Clone, Debug)]
pub struct PagePool {
    /// Stacks, so that what was never used, and so takes no memory, is handed out last.
    free: Arc<Mutex<[Vec<u32>; 3]>>,
    counts: [usize; 3],
    pub(crate) window: Option<usize>,
    pub(crate) is_recurrent: bool,
}

/// A share in a unit, which goes back to its pool with the last one.
pub(crate) type Lease = Arc<Unit>;

#[derive(Debug)]
pub(crate) struct Unit {
    pool: PagePool,
    kind: UnitKind,
    pub number: u32,
}

impl Drop for Unit {
    fn drop(&mut self) {
        self.pool.lock()[self.kind as usize].push(self.number);
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{needed} more pages of state are needed and {free} are free: run fewer sequences, or raise --memory"
)]
pub struct OutOfPages {
    pub kind: UnitKind,
    pub needed: usize,
    pub free: usize,
}

/// What sizes the parts of a state that do not grow with the context.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// The most that are alive at once.
    pub sequences: usize,
    pub step_rows: usize,
    /// How many points in the past may be kept: by a sequence's mark, or by the prefix cache.
    pub snapshots: usize,
}

impl Room {
    /// A window, and a sequence's rows in a step, can each start and end inside a page.
    pub fn window_pages(self, window: usize) -> usize {
        (self.sequences + self.snapshots) * (window.div_ceil(PAGE_ROWS) + 2)
            + self.step_rows.div_ceil(PAGE_ROWS)
    }

    /// A sequence has one slot to read and one to write.
    pub fn recurrent_slots(self) -> usize {
        2 * self.sequences + self.snapshots
    }
}

impl PagePool {
    pub fn of(layout: &StateLayout) -> Self {
        let counts = UnitKind::ALL.map(|kind| layout.units(kind));
        let free = Arc::new(Mutex::new(counts.map(|count| (0..count as u32).rev().collect())));
        Self { free, counts, window: layout.window(), is_recurrent: !layout.recurrent_states.is_empty() }
    }

    pub fn units(&self, kind: UnitKind) -> usize {
        self.counts[kind as usize]
    }

    pub fn free_units(&self, kind: UnitKind) -> usize {
        self.lock()[kind as usize].len()
    }

    /// Whether a sequence can go on only from points that were kept when it passed them.
    pub fn needs_snapshots(&self) -> bool {
        self.is_recurrent || self.window.is_some()
    }

    pub(crate) fn take(&self, kind: UnitKind, needed: usize) -> Result<Vec<Lease>, OutOfPages> {
        let free = &mut self.lock()[kind as usize];
        let rest = free.len().checked_sub(needed).ok_or(OutOfPages { kind, needed, free: free.len() })?;
        Ok(free
            .drain(rest..)
            .rev()
            .map(|number| Arc::new(Unit { pool: self.clone(), kind, number }))
            .collect())
    }

    /// The pages that are behind every window of a sequence of this length.
    pub(crate) fn passed_at(&self, len: usize) -> usize {
        self.window.map_or(0, |window| Mask::Window(window).first_seen(len) / PAGE_ROWS)
    }

    fn lock(&self) -> MutexGuard<'_, [Vec<u32>; 3]> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
