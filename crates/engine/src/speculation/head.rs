//! The drafters that read the model's own states: an MTP head, Gemma's assistant, and DFlash.
//! What they write lies past their sequence's end, so nothing has to be taken back.

use std::iter::zip;

use hf2q_graph::{Batch, Plan, PlanLimits, Tap};
use hf2q_models::drafters::{DraftStyle, Drafting, NEXT_STATE};
use hf2q_state::Sequence;

use super::drafter::{DecodingRequest, DraftEffort, Drafter, Offer};
use crate::MAX_BLOCK;
use crate::decode::sampler::SamplerScratch;
use crate::{Error, Runner};

pub(super) struct Head {
    pub plan: Box<dyn Plan>,
    pub batch: Batch,
    style: DraftStyle,
}

impl Head {
    /// No step of a drafter has more rows than the step that checks it.
    pub const LIMITS: PlanLimits = PlanLimits { rows: MAX_BLOCK, outputs: MAX_BLOCK, sequences: MAX_BLOCK };

    pub fn new(drafting: &Drafting, runner: &Runner, taps: &[Tap]) -> Result<Self, Error> {
        let plan =
            runner.plan_beside(&drafting.draft.with_taps(&[&[NEXT_STATE], taps].concat()), Self::LIMITS)?;
        Ok(Self { plan, batch: Batch::default(), style: drafting.style })
    }

    /// Adds the rows that yield `drafts` drafts after `token`, which has this position.
    pub fn push_block(&mut self, sequence: &Sequence, token: u32, position: u32, drafts: usize) {
        let DraftStyle::Block { mask_token, mutual, .. } = self.style else {
            unreachable!("a chain has links")
        };
        self.batch.begin_with_block_table(sequence.len(), sequence.block_table());
        if mutual {
            self.batch.make_mutual();
        }
        self.batch.push_token(token, position, false);
        for ahead in 1..=drafts as u32 {
            self.batch.push_token(mask_token, position + ahead, true);
        }
    }

    /// Adds a chain's `nth` link. `position` is that of the token in its first.
    pub fn push_link(&mut self, sequence: &Sequence, nth: usize, token: u32, position: u32, state: &[f32]) {
        let (index, position) = match self.style {
            DraftStyle::Chain { advances: true, .. } => (sequence.len() + nth, position + nth as u32),
            _ => (sequence.len() - 1, position),
        };
        self.batch.begin_with_block_table(index, sequence.block_table());
        self.batch.push_ready(state, position, true);
        self.batch.set_token(token);
    }

    fn fill_blocks(
        &mut self,
        requests: &mut [&mut DecodingRequest],
        scratch: &mut SamplerScratch,
    ) -> Result<(), Error> {
        self.batch.clear();
        let mut draws = Vec::new();
        let first = requests[0].job;
        for request in requests.iter() {
            self.push_block(
                request.sequence,
                request.last(),
                request.job.position(request.sequence.len()),
                request.room,
            );
            draws.extend((0..request.room).map(|ahead| request.job.draw(ahead)));
        }
        let mut drawn = self.plan.run_drawing(&self.batch, first.draws(&draws))?;
        for request in requests {
            let mut goes_on = true;
            for outcome in drawn.by_ref().take(request.room) {
                goes_on = goes_on && request.guess(outcome, false, scratch);
            }
        }
        Ok(())
    }

    fn chain(
        &mut self,
        requests: &mut [&mut DecodingRequest],
        may_stop_early: bool,
        scratch: &mut SamplerScratch,
    ) -> Result<(), Error> {
        let first = requests[0].job;
        let mut going: Vec<_> =
            requests.iter_mut().map(|request| (request.state.to_vec(), request)).collect();
        while !going.is_empty() {
            self.batch.clear();
            let mut draws = Vec::new();
            for (state, request) in &going {
                let nth = request.drafts.len();
                let position = request.job.position(request.sequence.len());
                self.push_link(request.sequence, nth, request.last(), position, state);
                draws.push(request.job.draw(nth));
            }
            let drawn = self.plan.run_drawing(&self.batch, first.draws(&draws))?;
            let goes_on: Vec<bool> = zip(&mut going, drawn)
                .map(|((_, request), outcome)| request.guess(outcome, may_stop_early, scratch))
                .collect();
            if goes_on.contains(&true) {
                let states = self.plan.tap(NEXT_STATE)?;
                for ((state, _), next) in zip(&mut going, states.chunks(states.len() / goes_on.len())) {
                    state.copy_from_slice(next);
                }
            }
            let mut goes_on = goes_on.into_iter();
            going.retain(|_| goes_on.next() == Some(true));
        }
        Ok(())
    }
}

impl Drafter for Head {
    fn effort(&self) -> DraftEffort {
        if matches!(self.style, DraftStyle::Block { .. }) { DraftEffort::Block } else { DraftEffort::Chain }
    }

    fn offer(&self, request: &DecodingRequest) -> Offer {
        let most = match self.style {
            DraftStyle::Block { rows, .. } => request.room.min(rows - 1),
            // A request that was preempted has no state until its next step.
            DraftStyle::Chain { .. } if request.state.is_empty() => 0,
            DraftStyle::Chain { .. } => request.room,
        };
        Offer { most, backlog: 0 }
    }

    fn draft(
        &mut self,
        requests: &mut [&mut DecodingRequest],
        may_stop_early: bool,
        scratch: &mut SamplerScratch,
    ) -> Result<(), Error> {
        match self.style {
            DraftStyle::Block { .. } => self.fill_blocks(requests, scratch),
            DraftStyle::Chain { .. } => self.chain(requests, may_stop_early, scratch),
        }
    }
}
