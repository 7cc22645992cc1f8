//! Runs the rows that were chosen, and gives each request its logits.

use std::iter::zip;
use std::sync::{Arc, LazyLock};
use std::thread;
use std::time::{Duration, Instant};

use hf2q_graph::State;
use hf2q_state::PagePool;

use super::{Scheduler, Slot};
use crate::events::{Event, Failure};
use crate::{Error, Feed, Runner};

/// What the scheduler needs of a model.
pub(crate) trait Stepper {
    /// It has room for at least one sequence of the whole context.
    fn pool(&self) -> &PagePool;

    fn state(&self) -> Arc<dyn State>;

    /// The most rows of logits from a step.
    fn outputs(&self) -> usize;

    fn is_lost(&self) -> bool;

    /// The time since some fixed moment.
    fn clock(&self) -> Duration;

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

    fn state(&self) -> Arc<dyn State> {
        self.state().clone()
    }

    fn outputs(&self) -> usize {
        self.limits().outputs
    }

    fn is_lost(&self) -> bool {
        self.device().is_lost()
    }

    fn clock(&self) -> Duration {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        START.elapsed()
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

impl<M: Stepper> Scheduler<M> {
    /// If a step fails, each of its requests runs alone, so that only those at fault fail.
    pub(super) fn run_or_isolate(&mut self) -> Result<(), String> {
        let members: Vec<usize> =
            (0..self.running.len()).filter(|&index| self.running[index].rows > 0).collect();
        let mut outcome = if members.is_empty() { Ok(()) } else { self.run(|_| true) };
        let is_shared = members.len() > 1 && outcome.is_err();
        for index in members {
            if is_shared && !self.model.is_lost() {
                let number = self.running[index].number;
                outcome = self.run(|slot| slot.number == number);
            }
            match &outcome {
                Err(error) if self.model.is_lost() => return Err(error.to_string()),
                Err(error) => self.running[index].job.end(Event::Failed(Failure::Step(error.to_string()))),
                Ok(()) => {}
            }
        }
        Ok(())
    }

    fn run(&mut self, is_member: impl Fn(&Slot) -> bool) -> Result<(), Error> {
        let members = self.running.iter_mut().filter(|slot| slot.rows > 0 && is_member(slot));
        let mut members: Vec<(usize, &mut Slot)> = members.map(|slot| (slot.outputs(), slot)).collect();
        let choosing = || members.iter().filter(|(outputs, _)| *outputs > 0);
        let total: usize = choosing().map(|(outputs, _)| outputs).sum();
        let greedy = choosing().all(|(_, slot)| slot.job.is_greedy());
        let choosable = choosing().next().filter(|_| greedy).map(|(_, slot)| slot.job.choosable());

        let (mut feeds, mut steerings) = (Vec::with_capacity(members.len()), Vec::new());
        for (outputs, Slot { job, sequence, rows, .. }) in &mut members {
            feeds.push(Feed { tokens: &job.tokens[sequence.len()..][..*rows], sequence, outputs: *outputs });
            steerings
                .extend(Some(&mut job.steering).filter(|steering| *outputs > 0 && steering.is_masking()));
        }
        if let Some(choosable) = choosable
            && let Some(choices) = self.model.step_greedy(&mut feeds, &choosable)?
        {
            let choosing = members.into_iter().filter(|(outputs, _)| *outputs > 0);
            zip(choosing, choices).for_each(|((_, slot), &id)| slot.job.take(id, None));
            return Ok(());
        }
        let model = &mut self.model;
        let logits = thread::scope(move |scope| {
            if !steerings.is_empty() {
                scope.spawn(move || steerings.into_iter().for_each(|steering| steering.prepare()));
            }
            model.step(&mut feeds)
        })?;
        let mut rows = logits.chunks((logits.len() / total.max(1)).max(1));
        for (outputs, slot) in members {
            rows.by_ref().take(outputs).for_each(|logits| slot.job.advance(logits, &mut self.scratch));
        }
        Ok(())
    }
}
