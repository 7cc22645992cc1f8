//! Runs the rows that were chosen, and gives each request its logits.

use std::borrow::Cow;
use std::cell::RefCell;
use std::iter::zip;
use std::thread;

use hf2q_graph::{Drawn, Outcome};

use super::{Scheduler, Slot};
use crate::decode::job;
use crate::decode::sampler::SamplerScratch;
use crate::request::events::{Event, Failure};
use crate::stepper::Stepper;
use crate::{Error, Feed, cores};

thread_local! {
    static SCRATCH: RefCell<SamplerScratch> = RefCell::default();
}

impl Slot {
    /// Gives its request its rows' outcomes, as far as each row's token was the request's own choice.
    /// Returns how many rows count.
    fn receive(&mut self, drawn: Drawn, outputs: usize, scratch: &mut SamplerScratch) -> usize {
        let Self { job, drafts, rows, .. } = self;
        let (mut outcomes, mut accepted) = (drawn.take(outputs), 0);
        job.drafted += drafts.len();
        outcomes.by_ref().take(outputs - drafts.len()).for_each(|outcome| job.receive(outcome, scratch));
        for (nth, (draft, outcome)) in zip(&*drafts, outcomes).enumerate() {
            if accepted == nth && !job.is_over() && job.tokens.last() == Some(draft) {
                (accepted, job.accepted) = (accepted + 1, job.accepted + 1);
                job.receive(outcome, scratch);
            }
        }
        *rows - (drafts.len() - accepted)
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
        let (tokenizer, mut draws) = (members[0].1.job.tokenizer(), Vec::new());
        let has_drafts = members.iter().any(|(_, slot)| !slot.drafts.is_empty());
        let (mut parts, mut images, mut constraints) =
            (Vec::with_capacity(members.len()), Vec::new(), Vec::new());
        for (outputs, Slot { job, sequence, rows, drafts, .. }) in &mut members {
            draws.extend((0..*outputs).map(|ahead| job.draw(ahead)));
            let known = &job.tokens[sequence.len()..][..*rows - drafts.len()];
            let tokens = if drafts.is_empty() { Cow::from(known) } else { [known, drafts].concat().into() };
            parts.push((sequence, tokens, *outputs));
            images.push(&job.images);
            constraints.extend(
                Some(&mut job.constraint).filter(|constraint| *outputs > 0 && constraint.is_masking()),
            );
        }
        let mut feeds: Vec<_> = parts
            .iter_mut()
            .map(|(sequence, tokens, outputs)| Feed { sequence, tokens, outputs: *outputs })
            .collect();
        let has_cores = self.model.leaves_cores_idle();
        let (model, asked) = (&mut self.model, job::draws(&tokenizer, &draws));
        let drawn = thread::scope(move |scope| {
            if !constraints.is_empty() {
                scope.spawn(move || cores::map(constraints, has_cores, |constraint| constraint.prepare()));
            }
            model.attempt(&mut feeds, &images, asked, has_drafts)
        })?;
        let kept = hand_out(drawn, &mut members, has_cores);
        // The requests have their tokens now, so the step cannot be run again. The next one reads those afresh.
        match keep(&mut self.model, &mut members, &kept) {
            Err(error) if self.model.is_lost() => return Err(error),
            Err(error) => tracing::warn!("a step is not kept: {error}"),
            Ok(()) => {}
        }
        Ok(())
    }
}

/// Gives each member its outcomes, and returns how many of its rows count.
fn hand_out(mut drawn: Drawn, members: &mut [(usize, &mut Slot)], has_cores: bool) -> Vec<usize> {
    let to_sample = drawn.clone().filter(|outcome| matches!(outcome, Outcome::Logits(_))).count();
    let in_parallel = has_cores && to_sample > 1;
    let mut shares = Vec::with_capacity(members.len());
    for (outputs, slot) in members {
        shares.push((drawn.clone(), *outputs, slot));
        drawn.by_ref().take(*outputs).for_each(drop);
    }
    cores::map(shares, in_parallel, |(drawn, outputs, slot)| {
        SCRATCH.with_borrow_mut(|scratch| slot.receive(drawn, outputs, scratch))
    })
}

/// Lets each member's sequence grow by the rows that count.
fn keep(model: &mut impl Stepper, members: &mut [(usize, &mut Slot)], kept: &[usize]) -> Result<(), Error> {
    let (outputs, mut end) = (members.iter().map(|(outputs, _)| outputs).sum::<usize>(), 0);
    let states = if outputs > 0 { model.drafter_states()? } else { &[] };
    let width = states.len() / outputs.max(1);
    for ((outputs, slot), kept) in zip(&mut *members, kept).filter(|((outputs, _), _)| *outputs > 0) {
        end += *outputs;
        states[(end - 1 - (slot.rows - kept)) * width..][..width].clone_into(&mut slot.state);
    }
    if zip(&*members, kept).any(|((_, slot), &kept)| kept < slot.rows) {
        model.rewind(kept)?;
    }
    for ((_, Slot { sequence, .. }), &kept) in zip(members, kept) {
        sequence.commit(kept);
        sequence.truncate(sequence.len());
    }
    Ok(())
}
