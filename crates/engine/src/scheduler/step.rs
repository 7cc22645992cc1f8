//! Runs the rows that were chosen, and gives each request its logits.

use std::cell::RefCell;
use std::iter::zip;
use std::time::Instant;

use hf2q_graph::{Drawn, Outcome};

use super::Scheduler;
use super::slot::Slot;
use crate::decode::job;
use crate::decode::sampler::SamplerScratch;
use crate::request::events::{Event, Failure};
use crate::stepper::Stepper;
use crate::{Error, Feed, cores};

thread_local! {
    static SCRATCH: RefCell<SamplerScratch> = RefCell::default();
}

/// A request with rows in the step.
struct StepMember<'a> {
    slot: &'a mut Slot,
    /// Its rows of logits. Sampling changes what [`Slot::outputs`] gives.
    outputs: usize,
}

impl StepMember<'_> {
    /// Gives its request the outcomes of its rows, as far as each row's token was the request's own choice.
    /// Returns how many rows count.
    fn receive(&mut self, drawn: Drawn, scratch: &mut SamplerScratch, deadline: Instant) -> usize {
        let Slot { job, step, .. } = &mut *self.slot;
        let mut outcomes = drawn.take(self.outputs);
        job.drafted += step.drafts.len();
        for outcome in outcomes.by_ref().take(self.outputs - step.drafts.len()) {
            job.receive(outcome, scratch, deadline);
        }
        let mut accepted = 0;
        for (draft, outcome) in zip(&step.drafts, outcomes) {
            if job.is_over() || job.awaits_mask() || job.tokens.last() != Some(draft) {
                break;
            }
            accepted += 1;
            job.accepted += 1;
            job.receive(outcome, scratch, deadline);
        }
        let rejected = step.drafts.len() - accepted;
        step.rows - rejected
    }
}

impl Slot {
    /// The tokens of its scheduled rows.
    fn step_tokens(&self) -> Vec<u32> {
        let drafts = &self.step.drafts;
        let known = &self.job.tokens[self.sequence.len()..][..self.step.rows - drafts.len()];
        [known, drafts].concat()
    }
}

impl<M: Stepper> Scheduler<M> {
    /// If a step fails, each of its requests runs alone, so that only those at fault fail.
    pub(super) fn run_or_isolate(&mut self) -> Result<(), String> {
        let indices = 0..self.running.len();
        let members: Vec<usize> = indices.filter(|&index| self.running[index].step.rows > 0).collect();
        if members.is_empty() {
            return Ok(());
        }
        let Err(error) = self.run(|_| true) else { return Ok(()) };
        if members.len() == 1 || self.model.is_lost() {
            return self.fail(members[0], &error);
        }
        for index in members {
            let number = self.running[index].number;
            if let Err(error) = self.run(|slot| slot.number == number) {
                self.fail(index, &error)?;
            }
        }
        Ok(())
    }

    /// Fails one request, or if the device is lost, the scheduler.
    fn fail(&mut self, index: usize, error: &Error) -> Result<(), String> {
        if self.model.is_lost() {
            return Err(error.to_string());
        }
        self.running[index].job.end(Event::Failed(Failure::Step(error.to_string())));
        Ok(())
    }

    fn run(&mut self, is_member: impl Fn(&Slot) -> bool) -> Result<(), Error> {
        let grammar_wait = self.grammar_wait();
        let has_cores = self.model.leaves_cores_idle();
        let slots = self.running.iter_mut().filter(|slot| slot.step.rows > 0 && is_member(slot));
        let mut members: Vec<_> = slots.map(|slot| StepMember { outputs: slot.outputs(), slot }).collect();

        let drawn = forward(&mut self.model, &mut members)?;
        let kept = sample(drawn, &mut members, has_cores, Instant::now() + grammar_wait);
        // The requests have their tokens now, so the step cannot be run again. The next one computes those afresh.
        match commit(&mut self.model, &mut members, &kept) {
            Err(error) if self.model.is_lost() => return Err(error),
            Err(error) => tracing::warn!("a step is not kept: {error}"),
            Ok(()) => {}
        }
        Ok(())
    }
}

/// Runs the model on the members' rows, while their grammars compute their masks.
fn forward<'m>(model: &'m mut impl Stepper, members: &mut [StepMember]) -> Result<Drawn<'m>, Error> {
    let tokenizer = members[0].slot.job.tokenizer();
    let has_drafts = members.iter().any(|member| !member.slot.step.drafts.is_empty());
    let tokens: Vec<Vec<u32>> = members.iter().map(|member| member.slot.step_tokens()).collect();
    let mut feeds = Vec::with_capacity(members.len());
    let mut images = Vec::with_capacity(members.len());
    let mut draws = Vec::new();
    for (StepMember { slot, outputs }, tokens) in zip(members, &tokens) {
        let Slot { job, sequence, .. } = &mut **slot;
        if *outputs > 0 {
            job.constraint.request_mask();
        }
        draws.extend((0..*outputs).map(|ahead| job.draw(ahead)));
        images.push(&job.images);
        feeds.push(Feed { sequence, tokens, outputs: *outputs });
    }
    model.attempt(&mut feeds, &images, job::draws(&tokenizer, &draws), has_drafts)
}

/// Gives each member its outcomes, and returns how many of its rows count.
fn sample(mut drawn: Drawn, members: &mut [StepMember], has_cores: bool, deadline: Instant) -> Vec<usize> {
    let to_sample = drawn.clone().filter(|outcome| matches!(outcome, Outcome::Logits(_))).count();
    let in_parallel = has_cores && to_sample > 1;
    let mut shares = Vec::with_capacity(members.len());
    for member in members {
        let own = drawn.clone();
        for _ in 0..member.outputs {
            drawn.next();
        }
        shares.push((member, own));
    }
    cores::map(shares, in_parallel, |(member, drawn)| {
        SCRATCH.with_borrow_mut(|scratch| member.receive(drawn, scratch, deadline))
    })
}

/// Lets each member's sequence grow by the rows that count.
fn commit(model: &mut impl Stepper, members: &mut [StepMember], kept: &[usize]) -> Result<(), Error> {
    keep_hidden_states(model, members, kept)?;
    let has_rejected = zip(&*members, kept).any(|(member, &kept)| kept < member.slot.step.rows);
    if has_rejected {
        model.rewind(kept)?;
    }
    for (member, &kept) in zip(members, kept) {
        member.slot.sequence.commit(kept);
        member.slot.sequence.release_reserved_pages();
    }
    Ok(())
}

/// A drafter goes on from the hidden state of each member's last row that counts.
fn keep_hidden_states(
    model: &mut impl Stepper,
    members: &mut [StepMember],
    kept: &[usize],
) -> Result<(), Error> {
    let outputs: usize = members.iter().map(|member| member.outputs).sum();
    if outputs == 0 {
        return Ok(());
    }
    let states = model.drafter_states()?;
    let width = states.len() / outputs;
    let mut end = 0;
    for (member, kept) in zip(members, kept) {
        if member.outputs == 0 {
            continue;
        }
        end += member.outputs;
        let rejected = member.slot.step.rows - kept;
        let row = end - 1 - rejected;
        states[row * width..][..width].clone_into(&mut member.slot.hidden_state);
    }
    Ok(())
}
