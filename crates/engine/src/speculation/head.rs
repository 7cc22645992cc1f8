//! The drafters that read the model's own states: an MTP head, Gemma's assistant, and DFlash with its relatives.
//! What they write lies past their sequence's end, so nothing has to be taken back.

use std::iter::zip;

use hf2q_graph::{Batch, Mutual, Outcome, Plan, PlanLimits, Tap};
use hf2q_models::drafters::{BlockStyle, DraftStyle, Drafting, LINK_STATE, NEXT_STATE};
use hf2q_state::Sequence;

use super::drafter::{DecodingRequest, DraftEffort, Drafter, MIN_CONFIDENCE, Offer};
use super::links::{Link, Links};
use crate::MAX_BLOCK;
use crate::decode::sampler::SamplerScratch;
use crate::{Error, Runner};

pub(super) struct Head {
    pub plan: Box<dyn Plan>,
    pub batch: Batch,
    pub links: Option<Links>,
    style: DraftStyle,
}

impl Head {
    /// No step of a drafter has more rows than the step that checks it.
    pub const LIMITS: PlanLimits = PlanLimits { rows: MAX_BLOCK, outputs: MAX_BLOCK, sequences: MAX_BLOCK };

    pub fn new(drafting: &Drafting, runner: &Runner, taps: &[Tap]) -> Result<Self, Error> {
        let graph = drafting.draft.with_taps(&[&[NEXT_STATE, LINK_STATE], taps].concat());
        let plan = runner.plan_beside(&graph, Self::LIMITS)?;
        let links =
            drafting.linking().map(|linking| Links::new(linking, runner, Self::LIMITS)).transpose()?;
        Ok(Self { plan, batch: Batch::default(), links, style: drafting.style.clone() })
    }

    /// Adds the rows that yield `drafts` drafts after `token`, which has this position.
    pub fn push_block(&mut self, sequence: &Sequence, token: u32, position: u32, drafts: usize) {
        let DraftStyle::Block(BlockStyle { mask_token, mutual, is_shifted, .. }) = self.style else {
            unreachable!("a chain has links")
        };
        self.batch.begin_with_block_table(sequence.len(), sequence.block_table());
        if mutual {
            self.batch.set_mutual(Mutual::InWindows);
        }
        self.batch.push_token(token, position, is_shifted);
        for ahead in 1..=drafts as u32 - u32::from(is_shifted) {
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
        may_stop_early: bool,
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
        if let Some(links) = &mut self.links {
            links.run_blocks(self.plan.as_mut(), &self.batch)?;
            return follow_links(links, requests, may_stop_early, scratch);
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

/// Takes the first draft of every request, then the second, and so on.
fn follow_links(
    links: &mut Links,
    requests: &mut [&mut DecodingRequest],
    may_stop_early: bool,
    scratch: &mut SamplerScratch,
) -> Result<(), Error> {
    let favoured: Vec<Vec<u32>> = requests.iter().map(|request| request.job.favoured()).collect();
    let mut next = Vec::new();
    let mut row = 0;
    for (request, favoured) in zip(&*requests, &favoured) {
        next.push(Link { row, before: request.last(), favoured });
        row += request.room;
    }
    let mut going: Vec<_> = requests.iter_mut().collect();
    while !going.is_empty() {
        links.rescore(&next)?;
        for (request, link) in zip(std::mem::take(&mut going), std::mem::take(&mut next)) {
            if !request.guess(Outcome::Logits(links.logits(link.row)), false, scratch) {
                continue;
            }
            let link = Link { row: link.row + 1, before: request.last(), ..link };
            if !may_stop_early || links.confidence(&link).is_none_or(|chance| chance >= MIN_CONFIDENCE) {
                going.push(request);
                next.push(link);
            }
        }
    }
    Ok(())
}

impl Drafter for Head {
    fn effort(&self) -> DraftEffort {
        if matches!(self.style, DraftStyle::Block(_)) { DraftEffort::Block } else { DraftEffort::Chain }
    }

    fn offer(&self, request: &DecodingRequest) -> Offer {
        let most = match &self.style {
            DraftStyle::Block(block) => request.room.min(block.most_drafts()),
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
            DraftStyle::Block(_) => self.fill_blocks(requests, may_stop_early, scratch),
            DraftStyle::Chain { .. } => self.chain(requests, may_stop_early, scratch),
        }
    }
}
