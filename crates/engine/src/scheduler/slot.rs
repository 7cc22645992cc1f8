//! A running request, and its part in the step that is being made.

use hf2q_state::{Hit, PrefixCache, Sequence};

use super::chunked_prefill::FIRST_CHUNK;
use crate::decode::job::Job;

/// A snapshot this soon after the last would not repay the step that it cuts short.
const SNAPSHOT_GAP: usize = 8;

pub(super) struct Slot {
    /// Its place in the order of arrival.
    pub number: u64,
    pub job: Job,
    pub sequence: Sequence,
    /// Where it will go on from, until all of that has come from disk.
    pub restoring: Option<Hit>,
    pub step: ScheduledRows,
    /// The model's hidden state at its last row, for a drafter.
    pub hidden_state: Vec<f32>,
    /// The tokens of its prompt that a step may hold while other requests decode.
    pub chunk_size: usize,
    /// Its length at its last snapshot.
    pub last_snapshot: usize,
}

/// The default takes no part in the step.
#[derive(Default)]
pub(super) struct ScheduledRows {
    pub rows: usize,
    /// The last of those rows, if they are guesses.
    pub drafts: Vec<u32>,
    pub is_decode: bool,
    /// The length at which its next snapshot is due.
    pub snapshot_point: Option<usize>,
}

impl ScheduledRows {
    pub fn is_prefill(&self) -> bool {
        self.rows > 0 && !self.is_decode
    }
}

impl Slot {
    /// `sequence` is empty, and stands in until `hit` is in memory.
    pub fn new(number: u64, job: Job, sequence: Sequence, hit: Hit) -> Self {
        Self {
            number,
            job,
            sequence,
            restoring: Some(hit),
            step: ScheduledRows::default(),
            hidden_state: Vec::new(),
            chunk_size: FIRST_CHUNK,
            last_snapshot: 0,
        }
    }

    /// Tokens that the model has not computed yet: one during decode.
    pub fn uncomputed(&self) -> usize {
        self.job.tokens.len() - self.sequence.len()
    }

    /// It waits neither for the disk nor for its grammar.
    fn is_ready(&self) -> bool {
        self.restoring.is_none() && !self.job.awaits_mask()
    }

    pub fn is_decoding(&self) -> bool {
        self.is_ready() && self.uncomputed() == 1 && self.job.generated() > 0
    }

    pub fn can_prefill(&self) -> bool {
        let awaits_image = self.job.images.awaited(self.sequence.len()).is_some();
        self.is_ready() && !self.is_decoding() && !awaits_image
    }

    pub fn next_snapshot_point(&self) -> Option<usize> {
        let earliest = (self.sequence.len() + 1).max(self.last_snapshot + SNAPSHOT_GAP);
        self.job.snapshot_points.iter().copied().filter(|&point| point >= earliest).min()
    }

    /// The longest chunk that it can prefill next, with room for `outputs` rows of logits.
    pub fn longest_chunk(&self, outputs: usize) -> usize {
        let len = self.sequence.len();
        let mut end = self.job.tokens.len();
        end = end.min(self.job.settled().len() + outputs);
        end = end.min(self.job.images.horizon(len));
        if let Some(point) = self.next_snapshot_point() {
            end = end.min(point);
        }
        end - len
    }

    /// The rows of the image that it has reached, if they must all be in one step.
    pub fn indivisible_rows(&self) -> Option<usize> {
        self.job.images.indivisible(self.sequence.len())
    }

    /// How many of its scheduled rows need logits.
    pub fn outputs(&self) -> usize {
        (self.sequence.len() + self.step.rows).saturating_sub(self.job.settled().len())
    }

    /// The pages that it holds, or will once it is restored.
    pub fn held_pages(&self) -> Vec<u32> {
        match &self.restoring {
            Some(hit) => hit.shared_pages().collect(),
            None => self.sequence.pages().to_vec(),
        }
    }

    /// Shares all of its state with the prefix cache, so that another request can go on from exactly here.
    pub fn snapshot(&mut self, cache: &mut PrefixCache) {
        cache.keep(self.job.salt(), self.job.keys(), &mut self.sequence);
        self.last_snapshot = self.sequence.len();
    }
}
