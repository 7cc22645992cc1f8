//! Pages of state, and the sequences that hold them.
//!
//! The bytes are on a device; this crate decides which page belongs to whom.
//! Invariant: a page is either free or in exactly one sequence, and comes back when that is dropped.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hf2q_graph::PAGE_ROWS;

/// The numbers of a state's free pages. Clones share them.
#[derive(Clone, Debug)]
pub struct PagePool {
    /// A stack, so that pages which were never used, and so take no memory, are handed out last.
    free: Arc<Mutex<Vec<u32>>>,
    pages: usize,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{needed} more pages of state are needed and {free} are free: run fewer sequences, or raise --memory"
)]
pub struct OutOfPages {
    pub needed: usize,
    pub free: usize,
}

impl PagePool {
    pub fn new(pages: u32) -> Self {
        Self { free: Arc::new(Mutex::new((0..pages).rev().collect())), pages: pages as usize }
    }

    pub fn pages(&self) -> usize {
        self.pages
    }

    pub fn free_pages(&self) -> usize {
        self.lock().len()
    }

    pub fn sequence(&self) -> Sequence {
        Sequence { pool: self.clone(), pages: Vec::new(), len: 0 }
    }

    fn lock(&self) -> MutexGuard<'_, Vec<u32>> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One conversation's place in the state.
#[derive(Debug)]
pub struct Sequence {
    pool: PagePool,
    pages: Vec<u32>,
    len: usize,
}

impl Sequence {
    /// The entries that have been committed.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn pages(&self) -> &[u32] {
        &self.pages
    }

    /// Makes room for `rows` more entries. On failure nothing changes.
    pub fn reserve(&mut self, rows: usize) -> Result<(), OutOfPages> {
        let needed = self.len.saturating_add(rows).div_ceil(PAGE_ROWS).saturating_sub(self.pages.len());
        let mut free = self.pool.lock();
        let rest = free.len().checked_sub(needed).ok_or(OutOfPages { needed, free: free.len() })?;
        self.pages.extend(free.drain(rest..).rev());
        Ok(())
    }

    /// Counts `rows` reserved entries as written. Call it only after their step has succeeded.
    pub fn commit(&mut self, rows: usize) {
        assert!(
            self.len + rows <= self.pages.len() * PAGE_ROWS,
            "rows are reserved before they are committed"
        );
        self.len += rows;
    }

    /// Rolls back to at most `len` entries, and frees every page after them, reserved ones too.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
        self.pool.lock().extend(self.pages.drain(self.len.div_ceil(PAGE_ROWS)..).rev());
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        self.truncate(0);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn every_page_has_one_owner(actions in prop::collection::vec((0..3usize, 0..4u8, 0..200usize), 0..60)) {
            let pool = PagePool::new(8);
            let mut sequences = [pool.sequence(), pool.sequence(), pool.sequence()];
            for (which, action, rows) in actions {
                let sequence = &mut sequences[which];
                let before = (sequence.len(), sequence.pages().to_vec());
                match action {
                    0 => *sequence = pool.sequence(),
                    1 => sequence.truncate(rows),
                    _ if sequence.reserve(rows).is_err() => {
                        prop_assert_eq!((sequence.len(), sequence.pages().to_vec()), before);
                    }
                    2 => prop_assert!(sequence.pages().starts_with(&before.1)),
                    _ => sequence.commit(rows),
                }
                prop_assert!(sequence.len() <= sequence.pages().len() * PAGE_ROWS);

                let mut pages = pool.lock().clone();
                pages.extend(sequences.iter().flat_map(Sequence::pages));
                pages.sort_unstable();
                prop_assert_eq!(pages, (0..8).collect::<Vec<u32>>());
            }
            drop(sequences);
            prop_assert_eq!(pool.free_pages(), 8);
        }
    }
}
