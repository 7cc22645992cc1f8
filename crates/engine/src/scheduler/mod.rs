//! Continuous batching: chooses the rows of each step from the requests in progress.
//! Invariant: the running requests' tokens always fit the pool, so a step never lacks a page. The
//! oldest request is never set aside, so every request ends.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::iter::zip;

use hf2q_graph::PAGE_ROWS;
use hf2q_state::{PagePool, Sequence};

use crate::events::{Event, Failure};
use crate::job::Job;
use crate::sampler::Scratch;
use crate::{Error, Feed, Runner, STEP_ROWS};

/// The most prompt rows in a step that other requests wait on for their next token.
const SHARED_PROMPT_ROWS: usize = 64;

/// What the scheduler needs of a model.
pub(crate) trait Stepper {
    /// It has room for at least one sequence of the whole context.
    fn pool(&self) -> &PagePool;

    /// As [`Runner::step`].
    fn step(&mut self, feeds: &mut [Feed]) -> Result<&[f32], Error>;

    /// As [`Runner::step_greedy`].
    fn step_greedy(
        &mut self,
        feeds: &mut [Feed],
        allowed: &dyn Fn(u32) -> bool,
    ) -> Result<Option<&[u32]>, Error>;
}

impl Stepper for Runner {
    fn pool(&self) -> &PagePool {
        self.pool()
    }

    fn step(&mut self, feeds: &mut [Feed]) -> Result<&[f32], Error> {
        self.step(feeds)
    }

    fn step_greedy(
        &mut self,
        feeds: &mut [Feed],
        allowed: &dyn Fn(u32) -> bool,
    ) -> Result<Option<&[u32]>, Error> {
        self.step_greedy(feeds, allowed)
    }
}

struct Slot {
    job: Job,
    sequence: Sequence,
    /// Its rows in the step being made.
    rows: usize,
}

impl Slot {
    /// Tokens that the model has not read yet: one while it generates.
    fn unread(&self) -> usize {
        self.job.tokens().len() - self.sequence.len()
    }
}

fn pages_for(job: &Job) -> usize {
    job.tokens().len().div_ceil(PAGE_ROWS)
}

pub(crate) struct Scheduler<M> {
    model: M,
    slots: usize,
    /// Both lists are in order of arrival, and all that run arrived before all that wait.
    running: Vec<Slot>,
    waiting: VecDeque<Job>,
    scratch: Scratch,
}

impl<M: Stepper> Scheduler<M> {
    /// `slots` is at most [`STEP_ROWS`].
    pub fn new(model: M, slots: usize) -> Self {
        Self { model, slots, running: Vec::new(), waiting: VecDeque::new(), scratch: Scratch::default() }
    }

    pub fn add(&mut self, job: Job) {
        self.waiting.push_back(job);
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty()
    }

    /// Runs one step of the model, if any request still wants one.
    pub fn step(&mut self) {
        self.running.retain(|slot| !slot.job.is_over());
        self.waiting.retain(|job| !job.is_over());
        self.fit_pool();
        if !self.running.is_empty() {
            self.share_rows();
            if let Err(error) = self.run() {
                for slot in self.running.iter_mut().filter(|slot| slot.rows > 0) {
                    slot.job.end(Event::Failed(Failure::Step(error.to_string())));
                }
            }
        }
    }

    /// Sets the newest requests aside until the rest fit, then starts waiting ones while they fit.
    fn fit_pool(&mut self) {
        let pool = self.model.pool();
        let mut needed: usize = self.running.iter().map(|slot| pages_for(&slot.job)).sum();
        while needed > pool.pages()
            && let Some(Slot { job, .. }) = self.running.pop()
        {
            needed -= pages_for(&job);
            self.waiting.push_front(job);
        }
        // Each running request keeps a spare page, or the newcomer would soon be set aside again.
        while self.running.len() < self.slots
            && let Some(job) =
                self.waiting.pop_front_if(|job| needed + self.running.len() + pages_for(job) <= pool.pages())
        {
            needed += pages_for(&job);
            self.running.push(Slot { job, sequence: pool.sequence(), rows: 0 });
        }
    }

    /// Every generating request gets its row. Prompts share what is left, oldest first.
    fn share_rows(&mut self) {
        let generating = self.running.iter().filter(|slot| slot.unread() == 1).count();
        let mut left =
            if generating == 0 { STEP_ROWS } else { SHARED_PROMPT_ROWS.min(STEP_ROWS - generating) };
        for slot in &mut self.running {
            slot.rows = slot.unread();
            if slot.rows > 1 {
                slot.rows = slot.rows.min(left);
                left -= slot.rows;
            }
        }
    }

    fn run(&mut self) -> Result<(), Error> {
        let mut feeds = Vec::with_capacity(self.running.len());
        let mut choosing = Vec::new();
        for slot in self.running.iter_mut().filter(|slot| slot.rows > 0) {
            let is_read = slot.rows == slot.unread();
            let tokens = &slot.job.tokens()[slot.sequence.len()..][..slot.rows];
            choosing.extend(is_read.then_some(&slot.job));
            feeds.push(Feed { sequence: &mut slot.sequence, tokens, outputs: usize::from(is_read) });
        }
        let outputs = choosing.len();
        let is_read = |slot: &&mut Slot| slot.unread() == 0;
        if let Some(job) = choosing.first()
            && choosing.iter().all(|job| job.is_greedy())
            && let Some(choices) = self.model.step_greedy(&mut feeds, &|id| job.may_choose(id))?
        {
            zip(self.running.iter_mut().filter(is_read), choices).for_each(|(slot, &id)| slot.job.take(id));
            return Ok(());
        }
        let logits = self.model.step(&mut feeds)?;
        let rows = logits.chunks((logits.len() / outputs.max(1)).max(1));
        for (slot, logits) in zip(self.running.iter_mut().filter(is_read), rows) {
            slot.job.advance(logits, &mut self.scratch);
        }
        Ok(())
    }
}
