//! What is free, and how much a state needs so that no step lacks any.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hf2q_graph::{PAGE_ROWS, StateLayout};

use crate::Sequence;

/// The numbers of a state's free pages and slots. Clones share them.
#[derive(Clone, Debug)]
pub struct PagePool {
    free: Arc<Mutex<Free>>,
    pages: usize,
    pub(crate) window: Option<usize>,
    pub(crate) has_folds: bool,
}

/// Stacks, so that what was never used, and so takes no memory, is handed out last.
#[derive(Debug)]
pub(crate) struct Free {
    pub pages: Vec<u32>,
    pub window_pages: Vec<u32>,
    pub fold_slots: Vec<u32>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{needed} more pages of state are needed and {free} are free: run fewer sequences, or raise --memory"
)]
pub struct OutOfPages {
    pub needed: usize,
    pub free: usize,
}

/// What sizes the parts of a state that do not grow with the context.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// The most that are alive at once.
    pub sequences: usize,
    pub step_rows: usize,
    /// Whether each sequence may hold a [`Sequence::mark`].
    pub marks: bool,
}

impl Room {
    /// A window, and a sequence's rows in a step, can each start and end inside a page.
    pub fn window_pages(self, window: usize) -> usize {
        let each = window.div_ceil(PAGE_ROWS) + 2;
        self.sequences * each * (1 + usize::from(self.marks)) + self.step_rows.div_ceil(PAGE_ROWS)
    }

    /// One slot to read and one to write.
    pub fn fold_slots(self) -> usize {
        self.sequences * (2 + usize::from(self.marks))
    }
}

impl PagePool {
    /// For a state with neither windows nor folds.
    pub fn new(pages: u32) -> Self {
        Self::with([pages as usize, 0, 0], None, false)
    }

    pub fn of(layout: &StateLayout) -> Self {
        Self::with(
            [layout.pages, layout.window_pages, layout.fold_slots],
            layout.window(),
            !layout.folds.is_empty(),
        )
    }

    pub(crate) fn with(counts: [usize; 3], window: Option<usize>, has_folds: bool) -> Self {
        let [pages, window_pages, fold_slots] = counts.map(|count| (0..count as u32).rev().collect());
        let free = Arc::new(Mutex::new(Free { pages, window_pages, fold_slots }));
        Self { free, pages: counts[0], window, has_folds }
    }

    pub fn pages(&self) -> usize {
        self.pages
    }

    pub fn free_pages(&self) -> usize {
        self.lock().pages.len()
    }

    pub fn sequence(&self) -> Sequence {
        Sequence::new(self.clone())
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Free> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
