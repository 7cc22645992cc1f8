//! Continuous batching: chooses the rows of each step from the requests in progress.
//! Invariant: a request is set aside only for an older one, and the pool holds a whole context, so every
//! request ends. What a request has computed goes to the cache however it leaves its slot.

mod admit;
mod chunked_prefill;
mod draft;
mod images;
mod step;
#[cfg(test)]
mod tests;
pub(crate) mod worker;

use std::collections::BTreeMap;

use hf2q_graph::{PAGE_ROWS, UnitKind};
use hf2q_state::{Disk, Hit, PrefixCache, Sequence};

use self::chunked_prefill::ChunkedPrefill;
use crate::STEP_ROWS;
use crate::decode::job::Job;
use crate::decode::sampler::SamplerScratch;
use crate::request::events::{Event, Failure};
use crate::speculation::Speculator;
use crate::stepper::Stepper;
use crate::vision::Encoder;

/// A snapshot this soon after the last would not repay the step that it cuts short.
const SNAPSHOT_GAP: usize = 8;
/// A long stretch gets snapshots too, for a prompt that changes inside it.
const SNAPSHOT_INTERVAL: usize = 4096;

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
    /// How often a request has been set aside.
    pub preemptions: u64,
    /// How often the image tower has run.
    pub images_encoded: u64,
}

struct Slot {
    /// Its place in the order of arrival.
    number: u64,
    job: Job,
    sequence: Sequence,
    /// Where it will go on from, until all of that has come from disk.
    restoring: Option<Hit>,
    /// Its rows in the step being made.
    rows: usize,
    /// The last of those rows, if they are guesses.
    drafts: Vec<u32>,
    /// What a drafter reads of the model at its last row.
    state: Vec<f32>,
    /// The rows of its prompt that a step may hold while streams wait.
    pace: usize,
    /// Its length at its last snapshot.
    kept: usize,
}

impl Slot {
    /// Tokens that the model has not read yet: one while it generates.
    fn unread(&self) -> usize {
        self.job.tokens.len() - self.sequence.len()
    }

    fn is_decoding(&self) -> bool {
        self.restoring.is_none() && self.unread() == 1 && self.job.generated() > 0
    }

    /// It waits neither for the disk nor for an image.
    fn can_read(&self) -> bool {
        self.restoring.is_none() && self.job.images.awaited(self.sequence.len()).is_none()
    }

    fn next_snapshot_point(&self) -> Option<usize> {
        let ahead = (self.sequence.len() + 1).max(self.kept + SNAPSHOT_GAP);
        self.job.snapshot_points.iter().copied().filter(|&snapshot_point| snapshot_point >= ahead).min()
    }

    /// The most rows that its next step may have, with room for `outputs` rows of logits.
    fn reach(&self, outputs: usize) -> usize {
        let end = self.job.tokens.len().min(self.job.settled().len() + outputs);
        let end = end.min(self.job.images.horizon(self.sequence.len()));
        self.next_snapshot_point().map_or(end, |snapshot_point| snapshot_point.min(end)) - self.sequence.len()
    }

    fn indivisible(&self) -> Option<usize> {
        self.job.images.indivisible(self.sequence.len())
    }

    fn outputs(&self) -> usize {
        (self.sequence.len() + self.rows).saturating_sub(self.job.settled().len())
    }
}

fn pages_for(job: &Job) -> usize {
    job.tokens.len().div_ceil(PAGE_ROWS)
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
    speculator: Option<Speculator>,
    encoder: Option<Encoder>,
    scratch: SamplerScratch,
}

impl<M: Stepper> Scheduler<M> {
    /// `slots` is at most [`STEP_ROWS`], and at most the model's outputs.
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
        self.retire(|job| job.is_over());
        self.waiting.retain(|_, job| !job.is_over());
        self.admit();
        self.restore();
        self.look()?;
        let lead = self.share_rows();
        self.reserve();
        self.draft();
        let prompt_rows = self.running.iter().filter(|slot| !slot.is_decoding()).map(|slot| slot.rows).sum();
        let has_drafts = self.running.iter().any(|slot| !slot.drafts.is_empty());
        let (snapshot_points, were_decoding): (Vec<_>, Vec<_>) =
            self.running.iter().map(|slot| (slot.next_snapshot_point(), slot.is_decoding())).unzip();

        let start = self.model.clock();
        self.run_or_isolate()?;
        self.brief_drafters(&were_decoding, self.model.clock() - start);
        if were_decoding.contains(&true) && !has_drafts {
            let lead = self.running.get_mut(lead).map(|slot| (&mut slot.pace, slot.sequence.len()));
            self.chunked_prefill.record(self.model.clock() - start, prompt_rows, lead);
        }
        for (slot, (snapshot_point, was_decoding)) in
            self.running.iter_mut().zip(snapshot_points.into_iter().zip(were_decoding))
        {
            let (len, has_run) = (slot.sequence.len(), std::mem::take(&mut slot.rows) > 0);
            slot.drafts.clear();
            if snapshot_point == Some(len) || len >= slot.kept + SNAPSHOT_INTERVAL {
                self.cache.keep(slot.job.salt(), slot.job.keys(), &mut slot.sequence);
                slot.kept = len;
            } else if has_run && !was_decoding {
                self.cache.keep_pages(slot.job.salt(), slot.job.keys(), &mut slot.sequence);
            }
        }
        self.retire(|job| job.is_over());
        Ok(())
    }

    pub fn retire_all(&mut self) {
        self.retire(|_| true);
    }

    /// Fails the requests of the step that broke the model, and gives back the others, oldest first.
    pub fn abandon(self, fault: &str) -> Vec<Job> {
        let mut jobs = self.waiting;
        for Slot { number, mut job, rows, .. } in self.running {
            if rows > 0 {
                job.end(Event::Failed(Failure::Step(fault.to_owned())));
            }
            jobs.insert(number, job);
        }
        jobs.into_values().collect()
    }

    fn retire(&mut self, is_done: impl Fn(&Job) -> bool) {
        for mut slot in self.running.extract_if(.., |slot| is_done(&slot.job)) {
            self.cache.keep(slot.job.salt(), slot.job.keys(), &mut slot.sequence);
        }
    }

    /// Every stream gets its row, and prompts share what is left. They are led in turn by the oldest and by the
    /// shortest, so that neither starves. Returns the leader's index.
    fn share_rows(&mut self) -> usize {
        self.running.iter_mut().for_each(|slot| slot.rows = usize::from(slot.is_decoding()));
        let streams: usize = self.running.iter().map(|slot| slot.rows).sum();
        let is_reading = |&index: &usize| self.running[index].rows == 0 && self.running[index].can_read();
        let mut readers: Vec<usize> = (0..self.running.len()).filter(is_reading).collect();
        if self.chunked_prefill.take_turn() {
            readers.sort_by_key(|&index| self.running[index].unread());
        }
        let Some(&lead) = readers.first() else { return usize::MAX };
        let mut rows = match streams {
            0 => self.model.rows(),
            _ => self
                .chunked_prefill
                .allow(self.running[lead].pace, self.running[lead].sequence.len())
                .min(STEP_ROWS - streams),
        };
        let mut outputs = self.model.outputs() - streams;
        if let Some(whole) = self.running[lead].indivisible().filter(|&whole| (1..whole).contains(&rows)) {
            // It cannot keep to its pace. Streams that leave it no room sit this step out.
            self.running
                .iter_mut()
                .filter(|slot| slot.rows > 0)
                .skip(STEP_ROWS - whole)
                .for_each(|slot| slot.rows = 0);
            rows = whole;
        }
        for index in readers {
            let slot = &mut self.running[index];
            slot.rows = match slot.indivisible() {
                Some(whole) => whole * usize::from(whole <= rows),
                None => slot.reach(outputs).min(rows),
            };
            (rows, outputs) = (rows - slot.rows, outputs - slot.outputs());
        }
        lead
    }

    /// Finds pages for the step: free ones, then the cache's, then those of the newest requests.
    fn reserve(&mut self) {
        let mut index = 0;
        while let Some(slot) = self.running.get_mut(index) {
            let reserved =
                if slot.rows == 0 { Ok(()) } else { self.cache.reserve(&mut slot.sequence, slot.rows) };
            let (Err(lack), Some(mut newest)) = (&reserved, self.running.pop_if(|_| reserved.is_err()))
            else {
                index += 1;
                continue;
            };
            self.cache.keep(newest.job.salt(), newest.job.keys(), &mut newest.sequence);
            if self.running.is_empty() {
                newest.job.end(Event::Failed(Failure::Step(lack.to_string())));
            }
            self.waiting.insert(newest.number, newest.job);
            self.preemptions += 1;
        }
    }
}
