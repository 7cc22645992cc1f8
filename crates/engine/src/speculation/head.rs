//! The drafters that read the model's own states: an MTP head, Gemma's assistant, and DFlash.
//! What they write lies past their sequence's end, so nothing has to be taken back.

use std::iter::zip;

use hf2q_graph::{Batch, Plan, PlanLimits, Tap};
use hf2q_models::drafters::{DraftStyle, Drafting, NEXT_STATE};
use hf2q_state::Sequence;

use super::MAX_BLOCK;
use super::drafter::{Drafter, Effort, Offer, Stream};
use crate::decode::sampler::Scratch;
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
        (1..=drafts as u32).for_each(|ahead| self.batch.push_token(mask_token, position + ahead, true));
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

    fn fill_blocks(&mut self, streams: &mut [&mut Stream], scratch: &mut Scratch) -> Result<(), Error> {
        self.batch.clear();
        let (mut draws, first) = (Vec::new(), streams[0].job);
        for stream in streams.iter() {
            self.push_block(
                stream.sequence,
                stream.last(),
                stream.job.position(stream.sequence.len()),
                stream.room,
            );
            draws.extend((0..stream.room).map(|ahead| stream.job.draw(ahead)));
        }
        let mut drawn = self.plan.run_drawing(&self.batch, first.draws(&draws))?;
        for stream in streams {
            let mut goes_on = true;
            for outcome in drawn.by_ref().take(stream.room) {
                goes_on = goes_on && stream.guess(outcome, false, scratch);
            }
        }
        Ok(())
    }

    fn chain(
        &mut self,
        streams: &mut [&mut Stream],
        may_doubt: bool,
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        let first = streams[0].job;
        let mut going: Vec<_> = streams.iter_mut().map(|stream| (stream.state.to_vec(), stream)).collect();
        while !going.is_empty() {
            self.batch.clear();
            let mut draws = Vec::new();
            for (state, stream) in &going {
                let (nth, position) = (stream.drafts.len(), stream.job.position(stream.sequence.len()));
                self.push_link(stream.sequence, nth, stream.last(), position, state);
                draws.push(stream.job.draw(nth));
            }
            let drawn = self.plan.run_drawing(&self.batch, first.draws(&draws))?;
            let goes_on: Vec<bool> = zip(&mut going, drawn)
                .map(|((_, stream), outcome)| stream.guess(outcome, may_doubt, scratch))
                .collect();
            if goes_on.contains(&true) {
                let states = self.plan.tap(NEXT_STATE)?;
                zip(&mut going, states.chunks(states.len() / goes_on.len()))
                    .for_each(|((state, _), next)| state.copy_from_slice(next));
            }
            let mut goes_on = goes_on.into_iter();
            going.retain(|_| goes_on.next() == Some(true));
        }
        Ok(())
    }
}

impl Drafter for Head {
    fn effort(&self) -> Effort {
        if matches!(self.style, DraftStyle::Block { .. }) { Effort::Block } else { Effort::Chain }
    }

    fn offer(&self, stream: &Stream) -> Offer {
        let most = match self.style {
            DraftStyle::Block { rows, .. } => stream.room.min(rows - 1),
            // A request that was set aside has no state until its next step.
            DraftStyle::Chain { .. } if stream.state.is_empty() => 0,
            DraftStyle::Chain { .. } => stream.room,
        };
        Offer { most, backlog: 0 }
    }

    fn draft(
        &mut self,
        streams: &mut [&mut Stream],
        may_doubt: bool,
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        match self.style {
            DraftStyle::Block { .. } => self.fill_blocks(streams, scratch),
            DraftStyle::Chain { .. } => self.chain(streams, may_doubt, scratch),
        }
    }
}
