//! Gives waiting requests their slots, each from the longest start of its prompt that the prefix cache has.

use std::collections::HashSet;

use hf2q_graph::{PAGE_ROWS, UnitKind};
use hf2q_state::{Hit, common_length};

use super::Scheduler;
use super::slot::Slot;
use crate::decode::job::Job;
use crate::stepper::Stepper;

/// For fewer tokens than these, waiting for another request costs more than prefilling them twice.
const WORTH_SHARING: usize = 16;

/// A running request that has yet to prefill tokens which a waiting one has too.
struct SharedPrefix {
    index: usize,
    tokens: usize,
}

impl<M: Stepper> Scheduler<M> {
    /// In order of arrival, but past those that wait for a running request to prefill what they share with it.
    pub(super) fn admit(&mut self) {
        let mut next = 0;
        while self.running.len() < self.slots {
            let Some((&number, job)) = self.waiting.range(next..).next() else { return };
            next = number + 1;
            let hit = self.cache.find(job.salt(), job.settled());
            if let Some(shared) = self.prefix_in_progress(job, &hit) {
                self.request_snapshot(&shared);
                continue;
            }
            if !self.has_room(job, &hit) {
                return;
            }
            let Some(job) = self.waiting.remove(&number) else { return };
            let index = self.running.partition_point(|slot| slot.number < number);
            self.running.insert(index, Slot::new(number, job, self.cache.pool().sequence(), hit));
            self.resume(index);
        }
    }

    /// The longest that is worth waiting for.
    fn prefix_in_progress(&self, job: &Job, hit: &Hit) -> Option<SharedPrefix> {
        let mut candidates = Vec::new();
        for (index, slot) in self.running.iter().enumerate() {
            if slot.is_decoding() || slot.job.salt() != job.salt() {
                continue;
            }
            let tokens = common_length(slot.job.keys(), job.settled());
            if tokens > slot.sequence.len() && tokens >= hit.tokens() + WORTH_SHARING {
                candidates.push(SharedPrefix { index, tokens });
            }
        }
        candidates.into_iter().max_by_key(|shared| shared.tokens)
    }

    fn request_snapshot(&mut self, shared: &SharedPrefix) {
        let points = &mut self.running[shared.index].job.snapshot_points;
        if self.cache.pool().needs_snapshots() && !points.contains(&shared.tokens) {
            points.push(shared.tokens);
        }
    }

    /// Pages that requests share count once.
    fn has_room(&self, job: &Job, hit: &Hit) -> bool {
        if self.running.is_empty() {
            return true;
        }
        let hit_pages: Vec<u32> = hit.shared_pages().collect();
        let mut wanted = pages_wanted(job, hit_pages.len());
        let mut held: HashSet<u32> = hit_pages.into_iter().collect();
        for slot in &self.running {
            let pages = slot.held_pages();
            wanted += pages_wanted(&slot.job, pages.len());
            held.extend(pages);
        }
        held.len() + wanted <= self.cache.pool().units(UnitKind::Page)
    }

    /// Reads from disk for as long as decode can wait.
    pub(super) fn restore(&mut self) {
        let Some(index) = self.running.iter().position(|slot| slot.restoring.is_some()) else { return };
        let end = self.model.clock() + self.chunked_prefill.patience(self.is_decoding());
        while let Slot { job, restoring: Some(hit), .. } = &mut self.running[index] {
            if let Err(error) = self.cache.restore(hit, job.salt(), job.settled()) {
                tracing::warn!("the prefix cache is not used: {error}");
                *hit = Hit::default();
            }
            self.resume(index);
            if self.model.clock() >= end {
                return;
            }
        }
    }

    /// Starts a slot's sequence, once its hit is all in memory.
    fn resume(&mut self, index: usize) {
        let slot = &mut self.running[index];
        let Some(hit) = slot.restoring.take_if(|hit| hit.is_in_memory()) else { return };
        // Where one prompt has parted from the cached ones, the next often does too.
        if hit.parting() >= hit.tokens() + WORTH_SHARING {
            slot.job.snapshot_points.push(hit.parting());
        }
        match self.cache.resume(hit) {
            Ok(sequence) => slot.sequence = sequence,
            Err(error) => tracing::warn!("the prefix cache is not used: {error}"),
        }
        slot.snapshot(&mut self.cache);
        let cached = slot.sequence.len();
        slot.job.start(cached);

        // The last token is computed again for its logits, so state after it would serve no repeat of the prompt.
        let last = slot.job.tokens.len() - 1;
        for point in &mut slot.job.snapshot_points {
            *point = last.min(*point);
        }
        for &point in &slot.job.snapshot_points {
            if point < cached {
                self.cache.renew(slot.job.salt(), &slot.job.keys()[..point]);
            }
        }
    }
}

/// The pages that a request needs beyond those it holds. One is a spare, or a newcomer would soon be preempted.
fn pages_wanted(job: &Job, held: usize) -> usize {
    (job.tokens.len().div_ceil(PAGE_ROWS) + 1).saturating_sub(held)
}
