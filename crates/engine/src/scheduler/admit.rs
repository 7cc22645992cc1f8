//! Gives waiting requests their slots, each from the longest start of its prompt that the cache has.

use std::collections::HashSet;

use hf2q_graph::UnitKind;
use hf2q_state::{Hit, common_length};

use super::chunked_prefill::FIRST_PACE;
use super::{Scheduler, Slot, Stepper, pages_for};
use crate::decode::job::Job;

/// For fewer tokens than these, waiting for another request costs more than reading them twice.
const WORTH_SHARING: usize = 16;

impl<M: Stepper> Scheduler<M> {
    /// In order of arrival, but past those that wait for a running request to read what they share with it.
    pub(super) fn admit(&mut self) {
        let mut next = 0;
        while self.running.len() < self.slots
            && let Some((&number, job)) = self.waiting.range(next..).next()
        {
            next = number + 1;
            let hit = self.cache.find(job.salt(), job.settled());
            if follows(&mut self.running, job, &hit, self.cache.pool().needs_snapshots()) {
                continue;
            } else if !self.has_room(job, &hit) {
                return;
            }
            let Some(job) = self.waiting.remove(&number) else { return };
            let (sequence, at) =
                (self.cache.pool().sequence(), self.running.partition_point(|slot| slot.number < number));
            let slot = Slot {
                number,
                job,
                sequence,
                restoring: Some(hit),
                rows: 0,
                drafts: Vec::new(),
                state: Vec::new(),
                pace: FIRST_PACE,
                kept: 0,
            };
            self.running.insert(at, slot);
            self.resume(at);
        }
    }

    /// Pages that requests share count once. Each keeps a spare, or the newcomer would soon be set aside.
    fn has_room(&self, job: &Job, hit: &Hit) -> bool {
        let held = |slot: &Slot| -> Vec<u32> {
            slot.restoring
                .as_ref()
                .map_or_else(|| slot.sequence.pages().to_vec(), |hit| hit.shared_pages().collect())
        };
        let claims = self.running.iter().map(|slot| (&slot.job, held(slot)));
        let (mut shared, mut wanted) = (HashSet::new(), 0);
        for (job, pages) in claims.chain([(job, hit.shared_pages().collect())]) {
            wanted += (pages_for(job) + 1).saturating_sub(pages.len());
            shared.extend(pages);
        }
        self.running.is_empty() || shared.len() + wanted <= self.cache.pool().units(UnitKind::Page)
    }

    /// Reads from disk for as long as the streams can wait.
    pub(super) fn restore(&mut self) {
        let Some(index) = self.running.iter().position(|slot| slot.restoring.is_some()) else { return };
        let end =
            self.model.clock() + self.chunked_prefill.patience(self.running.iter().any(Slot::is_decoding));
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
        let parting = (hit.parting() >= hit.tokens() + WORTH_SHARING).then_some(hit.parting());
        match self.cache.resume(hit) {
            Ok(sequence) => slot.sequence = sequence,
            Err(error) => tracing::warn!("the prefix cache is not used: {error}"),
        }
        slot.kept = slot.sequence.len();
        self.cache.keep(slot.job.salt(), slot.job.keys(), &mut slot.sequence);
        slot.job.start(slot.kept);
        // The last token is read again for its logits, so state after it would serve no repeat of the prompt.
        let last = slot.job.tokens.len() - 1;
        slot.job.snapshot_points.extend(parting);
        slot.job
            .snapshot_points
            .iter_mut()
            .for_each(|snapshot_point| *snapshot_point = last.min(*snapshot_point));
        for &snapshot_point in
            slot.job.snapshot_points.iter().filter(|&&snapshot_point| snapshot_point < slot.kept)
        {
            self.cache.renew(slot.job.salt(), &slot.job.keys()[..snapshot_point]);
        }
    }
}

/// Whether a running request has yet to read much that `job` shares with it.
fn follows(running: &mut [Slot], job: &Job, hit: &Hit, needs_snapshots: bool) -> bool {
    let readers = running.iter_mut().filter(|slot| !slot.is_decoding() && slot.job.salt() == job.salt());
    let shares = readers.map(|slot| (common_length(slot.job.keys(), job.settled()), slot));
    let leaders = shares
        .filter(|(common, slot)| *common > slot.sequence.len() && *common >= hit.tokens() + WORTH_SHARING);
    let Some((common, leader)) = leaders.max_by_key(|(common, _)| *common) else { return false };
    if needs_snapshots && !leader.job.snapshot_points.contains(&common) {
        leader.job.snapshot_points.push(common);
    }
    true
}
