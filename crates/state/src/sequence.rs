//! One conversation's place in the state.

use std::collections::VecDeque;

use hf2q_graph::{BlockTable, PAGE_ROWS, RecurrentSlots, UnitKind};

use crate::pool::Lease;
use crate::{OutOfPages, PagePool};

#[derive(Debug)]
pub struct Sequence {
    pool: PagePool,
    pub(crate) leases: Vec<Lease>,
    pages: Vec<u32>,
    /// As long as `pages`, if there is a window. Those before `now.passed` may have gone to others.
    window_pages: Vec<u32>,
    /// Where the next step writes the recurrent states.
    spare_slot: Option<Lease>,
    pub(crate) now: Point,
    mark: Point,
    /// The rows that the prefix cache may hold too.
    pub(crate) shared: usize,
    /// The token of each row, and perhaps of some that were not kept.
    pub(crate) tokens: Vec<u32>,
}

/// A length from which a sequence can go on. The default is the start.
#[derive(Clone, Debug, Default)]
pub(crate) struct Point {
    pub len: usize,
    /// The pages that are behind every window.
    pub passed: usize,
    /// The window pages after those.
    pub window: VecDeque<Lease>,
    pub recurrent: Option<Lease>,
}

impl Point {
    fn pages(&self) -> usize {
        self.len.div_ceil(PAGE_ROWS)
    }

    fn drop_reserved(&mut self) {
        self.window.truncate(self.pages() - self.passed);
    }
}

fn numbers<'a>(leases: impl IntoIterator<Item = &'a Lease>) -> impl Iterator<Item = u32> {
    leases.into_iter().map(|lease| lease.number)
}

impl PagePool {
    /// An empty sequence, which takes its pages from this pool.
    pub fn sequence(&self) -> Sequence {
        Sequence::at(self.clone(), Vec::new(), Point::default())
    }
}

impl Sequence {
    /// A sequence whose rows are already in these pages. One that is part full must be its own.
    pub(crate) fn at(pool: PagePool, leases: Vec<Lease>, now: Point) -> Self {
        let window_pages = std::iter::repeat_n(0, now.passed).chain(numbers(&now.window)).collect();
        let pages = numbers(&leases).collect();
        let shared = now.len;
        let mark = Point::default();
        Self { pool, leases, pages, window_pages, spare_slot: None, now, mark, shared, tokens: Vec::new() }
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

    /// Records the tokens of the rows to come, and returns those of the rows before them.
    pub fn continue_with(&mut self, tokens: &[u32]) -> &[u32] {
        self.tokens.resize(self.now.len, 0);
        self.tokens.extend_from_slice(tokens);
        &self.tokens[..self.now.len]
    }

    /// Where the rows that were just reserved will go.
    pub fn block_table(&self) -> BlockTable<'_> {
        let to = numbers(&self.spare_slot).next().unwrap_or(0);
        let slots = RecurrentSlots { from: numbers(&self.now.recurrent).next().unwrap_or(to), to };
        BlockTable { pages: &self.pages, window_pages: &self.window_pages, slots }
    }

    /// Makes room for `rows` more rows. On failure nothing changes.
    pub fn reserve(&mut self, rows: usize) -> Result<(), OutOfPages> {
        let count = self.now.len.saturating_add(rows).div_ceil(PAGE_ROWS).saturating_sub(self.pages.len());
        let pages = self.pool.take(UnitKind::Page, count)?;
        let window =
            self.pool.take(UnitKind::WindowPage, if self.pool.window.is_some() { count } else { 0 })?;
        if self.pool.is_recurrent && self.spare_slot.is_none() {
            self.spare_slot = self.pool.take(UnitKind::Recurrent, 1)?.pop();
        }
        self.pages.extend(numbers(&pages));
        self.window_pages.extend(numbers(&window));
        self.leases.extend(pages);
        self.now.window.extend(window);
        Ok(())
    }

    /// Counts `rows` reserved rows as written. Call it only after their step has succeeded.
    pub fn commit(&mut self, rows: usize) {
        self.now.len += rows;
        assert!(self.now.pages() <= self.pages.len(), "rows are reserved before they are committed");
        let passed = self.pool.passed_at(self.now.len);
        self.now.window.drain(..passed - self.now.passed);
        self.now.passed = passed;
        self.now.recurrent = self.spare_slot.take();
    }

    /// Keeps what [`Sequence::truncate`] needs to come back to this length, in place of an earlier mark.
    pub fn mark(&mut self) {
        self.mark = self.now.clone();
        self.mark.drop_reserved();
    }

    /// Frees the pages that were reserved and not committed.
    pub fn release_reserved_pages(&mut self) {
        self.truncate(self.now.len);
    }

    /// Rolls back to at most `len` rows, and frees all after them, reserved pages too. A recurrent state cannot be
    /// cut, a window may have moved on, and the cache's rows must stay: then it goes back to the mark, or
    /// else to the start.
    pub fn truncate(&mut self, len: usize) {
        let len = len.min(self.now.len);
        if !(self.shared..=len).contains(&self.mark.len) {
            self.mark = Point::default();
        }
        let keeps_recurrent_state = len == self.now.len || !self.pool.is_recurrent;
        if keeps_recurrent_state && len >= self.shared && self.pool.passed_at(len) == self.now.passed {
            self.now.len = len;
            self.now.drop_reserved();
        } else {
            self.now = self.mark.clone();
        }
        self.shared = self.shared.min(self.now.len);
        self.leases.truncate(self.now.pages());
        self.pages.truncate(self.now.pages());
        self.window_pages.truncate(self.now.pages());
        self.spare_slot = None;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use hf2q_graph::{KvCacheShape, KvType, Mask, StateLayout};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::Room;

    const ROOM: Room = Room { sequences: 3, step_rows: 200, snapshots: 3 };

    fn pool(
        [pages, window_pages, recurrent_slots]: [usize; 3],
        window: Option<usize>,
        is_recurrent: bool,
    ) -> PagePool {
        let kv_caches = vec![KvCacheShape { window, ..KvCacheShape::new(1, 1, 1) }];
        let recurrent_states = vec![1; usize::from(is_recurrent)];
        PagePool::of(&StateLayout {
            kv_caches,
            kv_type: KvType::F32,
            pages,
            window_pages,
            recurrent_states,
            recurrent_slots,
        })
    }

    /// What a device would hold: the sequence and index that last wrote each place.
    #[derive(Default)]
    struct Written {
        entries: [HashMap<usize, (usize, usize)>; 2],
        recurrent_states: HashMap<u32, (usize, usize)>,
    }

    impl Written {
        /// Checks that all that a step reads is still its sequence's own, and then writes its rows.
        fn step(&mut self, owner: usize, sequence: &Sequence, rows: usize) {
            let block_table = sequence.block_table();
            let len = sequence.len();
            let pool = &sequence.pool;
            let masks = [Some(Mask::Causal), pool.window.map(Mask::Window)];
            for ((entries, pages), mask) in
                self.entries.iter_mut().zip([block_table.pages, block_table.window_pages]).zip(masks)
            {
                let Some(mask) = mask else { continue };
                let slot = |index: usize| pages[index / PAGE_ROWS] as usize * PAGE_ROWS + index % PAGE_ROWS;
                entries.extend((len..len + rows).map(|index| (slot(index), (owner, index))));
                assert!(
                    (mask.first_seen(len)..len + rows).all(|index| entries[&slot(index)] == (owner, index))
                );
            }
            if pool.is_recurrent {
                self.recurrent_states.insert(block_table.slots.to, (owner, len + rows));
                assert!(len == 0 || self.recurrent_states[&block_table.slots.from] == (owner, len));
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn what_a_step_reads_is_its_own_and_all_comes_back(
            window in prop::option::of(1..150usize),
            is_recurrent in any::<bool>(),
            actions in prop::collection::vec((0..3usize, 0..9u8, 1..200usize), 0..60),
        ) {
            let counts = [16, window.map_or(0, |window| ROOM.window_pages(window)), ROOM.recurrent_slots()];
            let pool = pool(counts, window, is_recurrent);
            let mut sequences = [pool.sequence(), pool.sequence(), pool.sequence()];
            let mut written = Written::default();
            for (which, action, rows) in actions {
                let sequence = &mut sequences[which];
                let len = sequence.len();
                let pages = sequence.pages().to_vec();
                let marked = sequence.mark.len;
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
                        prop_assert!(is_recurrent || window.is_some() || sequence.len() == len.saturating_sub(rows / 2));
                    }
                    _ if sequence.reserve(rows).is_err() => {
                        // Only the pages that grow can run out.
                        prop_assert!((len + rows).div_ceil(PAGE_ROWS) > pages.len() + pool.free_units(UnitKind::Page));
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
            prop_assert_eq!(UnitKind::ALL.map(|kind| pool.free_units(kind)), counts);
        }
    }

    #[test]
    fn a_window_holds_a_few_pages_however_long_its_sequence() {
        let pool = pool([1000, 3, 0], Some(100), false);
        let mut sequence = pool.sequence();
        for _ in 0..1000 * PAGE_ROWS {
            sequence.reserve(1).unwrap();
            sequence.commit(1);
        }
        assert_eq!(pool.free_units(UnitKind::Page), 0);
    }
}
