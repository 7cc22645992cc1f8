//! Continuous batching. Each step decodes one token for every running request, then adds prompt tokens (chunked
//! prefill).
//! Invariant: a request is preempted only for an older one, and the pool holds a whole context, so every
//! request ends. What a request has computed goes to the prefix cache however it leaves its slot.

mod admit;
mod batch;
mod chunked_prefill;
mod draft;
mod images;
mod slot;
mod step;
#[cfg(test)]
mod tests;
pub(crate) mod worker;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hf2q_graph::UnitKind;
use hf2q_state::{Disk, PrefixCache};

use self::chunked_prefill::ChunkedPrefill;
use self::slot::Slot;
use crate::decode::job::Job;
use crate::decode::sampler::SamplerScratch;
use crate::request::events::{Event, Failure};
use crate::speculation::Speculator;
use crate::stepper::Stepper;
use crate::vision::Encoder;

/// A long prompt gets snapshots at this interval too, for a later one that changes inside it.
const SNAPSHOT_INTERVAL: usize = 4096;
/// How long a request that runs alone may wait for its grammar within a step. It bounds a newcomer's wait.
const LONE_GRAMMAR_WAIT: Duration = Duration::from_millis(50);
/// Beside other requests, it may wait one part in so many of a decode step.
const GRAMMAR_WAIT_SHARE: u32 = 4;
/// How often the scheduler looks for other work while every request waits for its grammar.
const GRAMMAR_POLL: Duration = Duration::from_millis(1);

/// What an engine is doing, for metrics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Load {
    pub running: usize,
    pub waiting: usize,
    pub pages: usize,
    /// Those that running requests or the cache hold.
    pub pages_held: usize,
    pub pages_running: usize,
    pub disk_bytes: u64,
    /// How often a request has been preempted.
    pub preemptions: u64,
    /// How often the image tower has run.
    pub images_encoded: u64,
}

pub(crate) struct Scheduler<M> {
    model: M,
    cache: PrefixCache,
    slots: usize,
    /// Both are in order of arrival.
    running: Vec<Slot>,
    waiting: BTreeMap<u64, Job>,
    arrivals: u64,
    preemptions: u64,
    chunked_prefill: ChunkedPrefill,
    /// Whether the last step put the shortest prompt first, and not the oldest.
    shortest_first: bool,
    speculator: Option<Speculator>,
    encoder: Option<Encoder>,
    scratch: SamplerScratch,
}

impl<M: Stepper> Scheduler<M> {
    /// `slots` is at most [`STEP_ROWS`](crate::STEP_ROWS), and at most the model's outputs.
    pub fn new(model: M, disk: Option<Disk>, slots: usize) -> Self {
        Self {
            cache: PrefixCache::new(model.pool().clone(), model.state(), disk),
            model,
            slots,
            running: Vec::new(),
            waiting: BTreeMap::new(),
            arrivals: 0,
            preemptions: 0,
            chunked_prefill: ChunkedPrefill::default(),
            shortest_first: true,
            speculator: None,
            encoder: None,
            scratch: SamplerScratch::default(),
        }
    }

    pub fn add(&mut self, job: Job) {
        self.arrivals += 1;
        self.waiting.insert(self.arrivals, job);
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    pub fn save_some(&mut self) -> bool {
        self.cache.save_some()
    }

    pub fn load(&self) -> Load {
        let pages = self.cache.pool().units(UnitKind::Page);
        let pages_held = pages - self.cache.pool().free_units(UnitKind::Page);
        Load {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages,
            pages_held,
            pages_running: pages_held.min(self.running.iter().map(|slot| slot.sequence.pages().len()).sum()),
            disk_bytes: self.cache.disk().map_or(0, Disk::bytes),
            preemptions: self.preemptions,
            images_encoded: self.encoder.as_ref().map_or(0, Encoder::finished),
        }
    }

    /// Runs one step of the model, if any request still wants one. After an error the model is of no more use.
    pub fn step(&mut self) -> Result<(), String> {
        self.collect_masks();
        self.retire(Job::is_over);
        self.waiting.retain(|_, job| !job.is_over());
        self.admit();
        self.restore();
        self.encode_images()?;
        let leader = self.schedule_rows();
        self.reserve_pages();
        self.draft();

        let prefill_rows =
            self.running.iter().filter(|slot| slot.step.is_prefill()).map(|slot| slot.step.rows).sum();
        let has_decode = self.running.iter().any(|slot| slot.step.is_decode);
        let has_drafts = self.running.iter().any(|slot| !slot.step.drafts.is_empty());

        let start = self.model.clock();
        self.run_or_isolate()?;
        self.brief_drafters(self.model.clock() - start);
        if has_decode && !has_drafts {
            self.time_step(self.model.clock() - start, prefill_rows, leader);
        }
        self.end_step();
        self.retire(Job::is_over);
        Ok(())
    }

    fn is_decoding(&self) -> bool {
        self.running.iter().any(Slot::is_decoding)
    }

    /// Samples for the requests whose grammars have caught up with their logits.
    fn collect_masks(&mut self) {
        let has_nothing_else = self.running.iter().all(|slot| slot.job.awaits_mask());
        let wait = if has_nothing_else { GRAMMAR_POLL } else { Duration::ZERO };
        let deadline = Instant::now() + wait;
        for slot in &mut self.running {
            slot.job.retry_sampling(&mut self.scratch, deadline);
        }
    }

    /// How long a step may wait for grammars. A slower one's request sits out until its mask is ready.
    fn grammar_wait(&self) -> Duration {
        if self.running.len() == 1 {
            return LONE_GRAMMAR_WAIT;
        }
        self.chunked_prefill.decode_time() / GRAMMAR_WAIT_SHARE
    }

    /// Learns from a step that decoded. `leader` is the index of the prompt that had the first claim on its rows.
    fn time_step(&mut self, took: Duration, prefill_rows: usize, leader: Option<usize>) {
        if prefill_rows == 0 {
            self.chunked_prefill.record_decode_step(took);
        } else if let Some(slot) = leader.and_then(|index| self.running.get_mut(index)) {
            let depth = slot.sequence.len();
            slot.chunk_size =
                self.chunked_prefill.record_mixed_step(took, prefill_rows, slot.chunk_size, depth);
        }
    }

    /// Tells each request and the prefix cache what the step has computed.
    fn end_step(&mut self) {
        for slot in &mut self.running {
            let step = std::mem::take(&mut slot.step);
            let len = slot.sequence.len();
            if step.is_prefill() {
                slot.job.report_progress(len);
            }
            if step.snapshot_point == Some(len) || len >= slot.last_snapshot + SNAPSHOT_INTERVAL {
                slot.snapshot(&mut self.cache);
            } else if step.is_prefill() {
                self.cache.keep_pages(slot.job.salt(), slot.job.keys(), &mut slot.sequence);
            }
        }
    }

    pub fn retire_all(&mut self) {
        self.retire(|_| true);
    }

    /// Fails the requests of the step that broke the model, and gives back the others, oldest first.
    pub fn abandon(self, fault: &str) -> Vec<Job> {
        let mut jobs = self.waiting;
        for Slot { number, mut job, step, .. } in self.running {
            if step.rows > 0 {
                job.end(Event::Failed(Failure::Step(fault.to_owned())));
            }
            jobs.insert(number, job);
        }
        jobs.into_values().collect()
    }

    fn retire(&mut self, is_done: impl Fn(&Job) -> bool) {
        for mut slot in self.running.extract_if(.., |slot| is_done(&slot.job)) {
            slot.snapshot(&mut self.cache);
        }
    }
}
