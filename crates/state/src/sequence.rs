//! One conversation's place in the state.

use hf2q_graph::{FoldSlots, Mask, PAGE_ROWS, Seat};

use crate::{OutOfPages, PagePool};

#[derive(Debug)]
pub struct Sequence {
    pool: PagePool,
    pages: Vec<u32>,
    /// As long as `pages`, if there is a window. Those before `now.passed` have gone back, unless marked.
    window_pages: Vec<u32>,
    /// Where the next step writes the folds.
    spare_slot: Option<u32>,
    now: Point,
    mark: Point,
}

/// A length from which a sequence can go on. The default is the start.
#[derive(Clone, Copy, Debug, Default)]
struct Point {
    len: usize,
    /// The pages that are behind every window.
    passed: usize,
    fold_slot: Option<u32>,
}

impl Point {
    fn pages(self) -> usize {
        self.len.div_ceil(PAGE_ROWS)
    }
}

impl Sequence {
    pub(crate) fn new(pool: PagePool) -> Self {
        let start = Point::default();
        Self { pool, pages: Vec::new(), window_pages: Vec::new(), spare_slot: None, now: start, mark: start }
    }

    /// The rows that have been committed.
    pub fn len(&self) -> usize {
        self.now.len
    }

    pub fn is_empty(&self) -> bool {
        self.now.len == 0
    }

    pub fn pages(&self) -> &[u32] {
        &self.pages
    }

    /// Where the rows that were just reserved will go.
    pub fn seat(&self) -> Seat<'_> {
        let to = self.spare_slot.unwrap_or(0);
        let folds = FoldSlots { from: self.now.fold_slot.unwrap_or(to), to };
        Seat { pages: &self.pages, window_pages: &self.window_pages, folds }
    }

    /// Makes room for `rows` more rows. On failure nothing changes.
    pub fn reserve(&mut self, rows: usize) -> Result<(), OutOfPages> {
        let pages = self.now.len.saturating_add(rows).div_ceil(PAGE_ROWS).saturating_sub(self.pages.len());
        let window_pages = if self.pool.window.is_some() { pages } else { 0 };
        let slots = usize::from(self.pool.has_folds && self.spare_slot.is_none());
        let free = &mut *self.pool.lock();
        let rest = |free: &[u32], needed| {
            free.len().checked_sub(needed).ok_or(OutOfPages { needed, free: free.len() })
        };
        let (pages, window_pages) = (rest(&free.pages, pages)?, rest(&free.window_pages, window_pages)?);
        let slots = rest(&free.fold_slots, slots)?;
        self.pages.extend(free.pages.drain(pages..).rev());
        self.window_pages.extend(free.window_pages.drain(window_pages..).rev());
        self.spare_slot = free.fold_slots.drain(slots..).next().or(self.spare_slot);
        Ok(())
    }

    /// Counts `rows` reserved rows as written. Call it only after their step has succeeded.
    pub fn commit(&mut self, rows: usize) {
        let len = self.now.len + rows;
        assert!(len <= self.pages.len() * PAGE_ROWS, "rows are reserved before they are committed");
        let next = Point { len, passed: self.passed_at(len), fold_slot: self.spare_slot.take() };
        let left = std::mem::replace(&mut self.now, next);
        let mut free = self.pool.lock();
        let passed = self.window_pages.iter().take(next.passed).skip(left.passed.max(self.mark.pages()));
        free.window_pages.extend(passed);
        free.fold_slots.extend(left.fold_slot.filter(|_| left.fold_slot != self.mark.fold_slot));
    }

    /// Keeps what [`Sequence::truncate`] needs to come back to this length, in place of an earlier mark.
    pub fn mark(&mut self) {
        self.replace_mark(self.now);
    }

    /// Rolls back to at most `len` rows, and frees all after them, reserved pages too. A fold cannot be
    /// cut, and a window may have moved on: then it goes back to the mark, or else to the start.
    pub fn truncate(&mut self, len: usize) {
        let len = len.min(self.now.len);
        if len < self.mark.len {
            self.replace_mark(Point::default());
        }
        let can_cut = (len == self.now.len || !self.pool.has_folds) && self.passed_at(len) == self.now.passed;
        let next = if can_cut { Point { len, ..self.now } } else { self.mark };
        let left = std::mem::replace(&mut self.now, next);
        let mut free = self.pool.lock();
        free.pages.extend(self.pages.drain(next.pages()..).rev());
        free.window_pages.extend(self.window_pages.iter().skip(left.passed.max(next.pages())).rev());
        self.window_pages.truncate(next.pages());
        free.fold_slots.extend(self.spare_slot.take());
        free.fold_slots.extend(left.fold_slot.filter(|_| left.fold_slot != next.fold_slot));
    }

    fn replace_mark(&mut self, mark: Point) {
        let old = std::mem::replace(&mut self.mark, mark);
        let mut free = self.pool.lock();
        free.window_pages
            .extend(self.window_pages.iter().take(old.pages().min(self.now.passed)).skip(old.passed));
        free.fold_slots.extend(old.fold_slot.filter(|_| old.fold_slot != self.now.fold_slot));
    }

    fn passed_at(&self, len: usize) -> usize {
        self.pool.window.map_or(0, |window| Mask::Window(window).first_seen(len) / PAGE_ROWS)
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        self.truncate(0);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::Room;

    const ROOM: Room = Room { sequences: 3, step_rows: 200, marks: true };

    /// What a device would hold: the sequence and index that last wrote each place.
    #[derive(Default)]
    struct Written {
        entries: [HashMap<usize, (usize, usize)>; 2],
        folds: HashMap<u32, (usize, usize)>,
    }

    impl Written {
        /// Checks that all that a step reads is still its sequence's own, and then writes its rows.
        fn step(&mut self, owner: usize, sequence: &Sequence, rows: usize) {
            let (seat, len, pool) = (sequence.seat(), sequence.len(), &sequence.pool);
            let masks = [Some(Mask::Causal), pool.window.map(Mask::Window)];
            for ((entries, pages), mask) in
                self.entries.iter_mut().zip([seat.pages, seat.window_pages]).zip(masks)
            {
                let Some(mask) = mask else { continue };
                let slot = |index: usize| pages[index / PAGE_ROWS] as usize * PAGE_ROWS + index % PAGE_ROWS;
                entries.extend((len..len + rows).map(|index| (slot(index), (owner, index))));
                assert!(
                    (mask.first_seen(len)..len + rows).all(|index| entries[&slot(index)] == (owner, index))
                );
            }
            if pool.has_folds {
                self.folds.insert(seat.folds.to, (owner, len + rows));
                assert!(len == 0 || self.folds[&seat.folds.from] == (owner, len));
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn what_a_step_reads_is_its_own_and_all_comes_back(
            window in prop::option::of(1..150usize),
            has_folds in any::<bool>(),
            actions in prop::collection::vec((0..3usize, 0..9u8, 1..200usize), 0..60),
        ) {
            let counts = [16, window.map_or(0, |window| ROOM.window_pages(window)), ROOM.fold_slots()];
            let pool = PagePool::with(counts, window, has_folds);
            let mut sequences = [pool.sequence(), pool.sequence(), pool.sequence()];
            let mut written = Written::default();
            for (which, action, rows) in actions {
                let sequence = &mut sequences[which];
                let (len, pages, marked) = (sequence.len(), sequence.pages().to_vec(), sequence.mark.len);
                match action {
                    0 => *sequence = pool.sequence(),
                    1 => sequence.mark(),
                    2 => {
                        sequence.truncate(marked);
                        prop_assert_eq!(sequence.len(), marked);
                    }
                    3 => {
                        sequence.truncate(len.saturating_sub(rows / 2));
                        prop_assert!(sequence.len() <= len.saturating_sub(rows / 2));
                        prop_assert!(has_folds || window.is_some() || sequence.len() == len.saturating_sub(rows / 2));
                    }
                    _ if sequence.reserve(rows).is_err() => {
                        // Only the pages that grow can run out.
                        prop_assert!((len + rows).div_ceil(PAGE_ROWS) > pages.len() + pool.free_pages());
                        prop_assert_eq!((sequence.len(), sequence.pages()), (len, &pages[..]));
                    }
                    _ => {
                        written.step(which, sequence, rows);
                        // The first stands for a step that failed.
                        if action == 4 { sequence.truncate(len) } else { sequence.commit(rows) }
                    }
                }
            }
            drop(sequences);
            let free = pool.lock();
            for (list, count) in [&free.pages, &free.window_pages, &free.fold_slots].into_iter().zip(counts) {
                let mut list = list.clone();
                list.sort_unstable();
                prop_assert_eq!(list, (0..count as u32).collect::<Vec<u32>>());
            }
        }
    }

    #[test]
    fn a_window_holds_a_few_pages_however_long_its_sequence() {
        let pool = PagePool::with([1000, 3, 0], Some(100), false);
        let mut sequence = pool.sequence();
        for _ in 0..1000 * PAGE_ROWS {
            sequence.reserve(1).unwrap();
            sequence.commit(1);
        }
        assert_eq!(pool.free_pages(), 0);
    }
}
