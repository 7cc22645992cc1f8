//! How many pages and snapshots a workload needs, and how many a number of bytes holds.

use hf2q_graph::{Device, PAGE_ROWS, PlanLimits, StateLayout, UnitKind};
use hf2q_state::Room;

use crate::{Cache, MAX_CONTEXT, Workload};

/// One turn keeps about four.
const LEAST_SNAPSHOTS: usize = 4;
const SNAPSHOTS_A_CONTEXT: usize = 8;
/// The conversations that a cache holds beside those which are running, each at its longest.
const IDLE_CONTEXTS: usize = 8;
/// A cache that is not ample takes one part in so many of what is spare.
const MODEST_SHARE: u64 = 4;

pub(super) struct StateSizing<'a> {
    pub device: &'a dyn Device,
    pub workload: &'a Workload,
    /// The model's state, with no pages.
    pub empty: StateLayout,
    pub limits: PlanLimits,
    /// No window is longer than this.
    pub reach: usize,
    /// What the device can address.
    pub most_pages: usize,
}

impl StateSizing<'_> {
    pub fn layout(&self, pages: usize, snapshots: usize) -> StateLayout {
        let room = Room { sequences: self.limits.sequences, step_rows: self.limits.rows, snapshots };
        let window_pages = self.empty.window().map_or(0, |window| room.window_pages(window.min(self.reach)));
        StateLayout { pages, window_pages, recurrent_slots: room.recurrent_slots(), ..self.empty.clone() }
    }

    /// The units that the host holds on their way to the disk.
    pub fn spare_unit_bytes(&self) -> u64 {
        let largest = UnitKind::ALL.into_iter().map(|kind| self.empty.unit_bytes(kind)).max();
        self.workload.spare_units as u64 * largest.unwrap_or(0)
    }

    pub fn snapshot_bytes(&self) -> u64 {
        self.layout(0, 1).bytes() - self.layout(0, 0).bytes()
    }

    pub fn longest_context(&self, bytes: u64) -> usize {
        let pages = self.pages_within(bytes, self.least_snapshots()).min(self.most_pages);
        pages.saturating_sub(self.copied_pages()) * PAGE_ROWS
    }

    pub fn least_pages(&self, context: usize) -> usize {
        // A workload of known length needs all of its sequences in memory at once.
        let sequences = if self.workload.length.is_some() { self.limits.sequences } else { 1 };
        context.div_ceil(PAGE_ROWS) * sequences + self.copied_pages()
    }

    pub fn least_bytes(&self, context: usize) -> u64 {
        self.bytes(self.least_pages(context), self.least_snapshots())
    }

    /// How much of the spare bytes the state may take.
    pub fn share_for_cache(&self, spare: u64) -> u64 {
        match self.workload.cache {
            Cache::Leftover | Cache::Modest => spare / MODEST_SHARE,
            Cache::Ample | Cache::Within(_) => spare,
        }
    }

    /// Those beyond the least may take half of `spare`.
    pub fn snapshots(&self, spare: u64) -> usize {
        if !self.has_cache() {
            return self.least_snapshots();
        }
        let fitting = (spare / 2).checked_div(self.snapshot_bytes()).unwrap_or(0) as usize;
        let useful = SNAPSHOTS_A_CONTEXT * (self.limits.sequences + IDLE_CONTEXTS);
        self.least_snapshots() + fitting.min(useful)
    }

    /// The pages of a state that may take `bytes`, with its snapshots.
    pub fn pages(&self, context: usize, bytes: u64, snapshots: usize) -> usize {
        let contexts = match self.workload.cache {
            Cache::Leftover => self.limits.sequences,
            Cache::Modest | Cache::Ample => self.limits.sequences + IDLE_CONTEXTS,
            Cache::Within(_) => usize::MAX,
        };
        let useful = contexts.saturating_mul(context.div_ceil(PAGE_ROWS)).min(self.most_pages);
        // Past this a GPU splits a KV cache over several buffers, which is slower, so only a context may need that.
        let fast = self.device.max_pages(&self.empty.kv_caches, self.empty.kv_type);
        self.pages_within(bytes, snapshots).min(useful).min(fast).max(self.least_pages(context))
    }

    fn has_cache(&self) -> bool {
        self.workload.cache != Cache::Leftover
    }

    /// A cached page that is part full is copied, so it takes one more.
    fn copied_pages(&self) -> usize {
        usize::from(self.has_cache())
    }

    fn least_snapshots(&self) -> usize {
        if self.workload.length.is_some() {
            // Each sequence may have a mark.
            self.limits.sequences
        } else if self.has_cache() {
            LEAST_SNAPSHOTS
        } else {
            0
        }
    }

    fn bytes(&self, pages: usize, snapshots: usize) -> u64 {
        self.device.state_bytes(&self.layout(pages, snapshots))
    }

    fn pages_within(&self, bytes: u64, snapshots: usize) -> usize {
        let left = bytes.saturating_sub(self.bytes(0, snapshots));
        let page_bytes = self.bytes(1, 0) - self.bytes(0, 0);
        left.checked_div(page_bytes).unwrap_or(u64::MAX).min(MAX_CONTEXT as u64) as usize
    }
}
