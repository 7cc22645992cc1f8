//! Drafts with a smaller model that has the same tokens, and a state of its own.

use std::iter::zip;

use hf2q_state::{Sequence, common_length};
use hf2q_text::Tokenizer;

use super::drafter::{DecodingRequest, DraftEffort, Drafter, Offer};
use crate::MAX_BLOCK;
use crate::decode::sampler::SamplerScratch;
use crate::{Error, Feed, Runner, STEP_ROWS};

pub(super) struct SmallModel {
    runner: Runner,
    /// At most one for each slot. One whose request has ended waits for that conversation's next turn.
    sequences: Vec<DraftSequence>,
    slots: usize,
}

struct DraftSequence {
    owner: Option<u64>,
    /// What its sequence has computed, and then what it is about to.
    tokens: Vec<u32>,
    sequence: Sequence,
}

/// Ids that both models use must mean the same bytes. Either may have more, or pad its vocabulary.
pub(super) fn check_tokens(model: &Tokenizer, draft: &Tokenizer) -> Result<(), Error> {
    let differs = |&id: &u32| {
        model.spelling(id) != draft.spelling(id)
            && [model, draft].iter().all(|own| !own.unused_ids().contains(&id))
    };
    let shown = |tokenizer: &Tokenizer, id| String::from_utf8_lossy(tokenizer.spelling(id)).into_owned();
    match (0..model.vocab_size().min(draft.vocab_size()) as u32).find(differs) {
        Some(id) => Err(Error::DraftTokens { id, model: shown(model, id), draft: shown(draft, id) }),
        None => Ok(()),
    }
}

impl SmallModel {
    pub fn new(runner: Runner, slots: usize) -> Self {
        Self { runner, sequences: Vec::new(), slots }
    }

    /// The request's own own, or else the idle one that has most of its tokens, with how many that has.
    fn nearest(&self, number: u64, tokens: &[u32]) -> Option<(usize, usize)> {
        let own = self.sequences.iter().position(|own| own.owner == Some(number));
        let idle = (0..self.sequences.len())
            .filter(|&nth| own.map_or(self.sequences[nth].owner.is_none(), |own| nth == own));
        let shared = |nth: usize| {
            common_length(&self.sequences[nth].tokens, tokens).min(self.sequences[nth].sequence.len())
        };
        idle.map(|nth| (shared(nth), nth)).max()
    }

    /// Readies the request's own for `tokens`, of which it leaves from 1 to `uncomputed` for the next step.
    fn catch_up(&mut self, number: u64, tokens: &[u32], uncomputed: usize) -> Result<usize, Error> {
        let is_worth = |&(shared, nth): &(usize, usize)| {
            let own = &self.sequences[nth];
            own.owner.is_some() || self.sequences.len() >= self.slots || 2 * shared >= own.tokens.len()
        };
        let (shared, nth) =
            self.nearest(number, tokens).filter(is_worth).unwrap_or((0, self.sequences.len()));
        if nth == self.sequences.len() {
            self.sequences.push(DraftSequence {
                owner: None,
                tokens: Vec::new(),
                sequence: self.runner.pool().sequence(),
            });
        }
        let own = &mut self.sequences[nth];
        let vocabulary = self.runner.vocab_size() as u32;
        own.owner = Some(number);
        own.sequence.truncate(shared.min(tokens.len() - 1));
        own.tokens.truncate(own.sequence.len());
        own.tokens.extend(&tokens[own.sequence.len()..]);
        while let first = own.sequence.len()
            && tokens.len() - first > uncomputed
        {
            let chunk = known(
                &tokens[first..tokens.len() - 1][..STEP_ROWS.min(tokens.len() - 1 - first)],
                vocabulary,
            );
            self.runner.step(&mut [Feed { sequence: &mut own.sequence, tokens: &chunk, outputs: 0 }])?;
        }
        Ok(nth)
    }

    fn chain(
        &mut self,
        requests: &mut [&mut DecodingRequest],
        may_stop_early: bool,
        scratch: &mut SamplerScratch,
    ) -> Result<(), Error> {
        let first = requests[0].job;
        let vocabulary = self.runner.vocab_size() as u32;
        let mut going = Vec::new();
        for request in requests {
            going.push((self.catch_up(request.number, &request.job.tokens, MAX_BLOCK + 1)?, request));
        }
        going.sort_by_key(|(nth, _)| *nth);
        while !going.is_empty() {
            let is_going = |nth: usize| going.iter().any(|(own, _)| *own == nth);
            let mut sequences: Vec<_> = self
                .sequences
                .iter_mut()
                .enumerate()
                .filter(|(nth, _)| is_going(*nth))
                .map(|(_, own)| own)
                .collect();
            let uncomputed: Vec<_> =
                sequences.iter().map(|own| known(&own.tokens[own.sequence.len()..], vocabulary)).collect();
            let mut feeds: Vec<_> = zip(&mut sequences, &uncomputed)
                .map(|(own, tokens)| Feed { sequence: &mut own.sequence, tokens, outputs: 1 })
                .collect();
            let draws: Vec<_> =
                going.iter().map(|(_, request)| request.job.draw(request.drafts.len())).collect();
            let (plan, batch) = self.runner.prepare(&mut feeds)?;
            let mut rows = zip(sequences, plan.run_drawing(batch, first.draws(&draws))?);
            going.retain_mut(|(_, request)| {
                let Some((own, outcome)) = rows.next() else { return false };
                own.sequence.commit(own.tokens.len() - own.sequence.len());
                if request.drafts.is_empty() {
                    own.sequence.mark();
                }
                let goes_on = request.guess(outcome, may_stop_early, scratch);
                own.tokens.push(request.last());
                goes_on
            });
        }
        Ok(())
    }

    /// Its pool is small, so after a fault it starts afresh.
    fn or_clear(&mut self, outcome: Result<(), Error>) -> Result<(), Error> {
        outcome.inspect_err(|_| self.sequences.clear())
    }
}

/// Any token will do in place of one that only the target has.
fn known(tokens: &[u32], vocabulary: u32) -> Vec<u32> {
    tokens.iter().map(|&token| if token < vocabulary { token } else { 0 }).collect()
}

impl Drafter for SmallModel {
    fn effort(&self) -> DraftEffort {
        DraftEffort::Chain
    }

    fn offer(&self, request: &DecodingRequest) -> Offer {
        let tokens = &request.job.tokens;
        let shared = self.nearest(request.number, tokens).map_or(0, |(shared, _)| shared);
        Offer {
            most: request.room.min(self.runner.context().saturating_sub(tokens.len())),
            backlog: tokens.len() - shared,
        }
    }

    fn draft(
        &mut self,
        requests: &mut [&mut DecodingRequest],
        may_stop_early: bool,
        scratch: &mut SamplerScratch,
    ) -> Result<(), Error> {
        let outcome = self.chain(requests, may_stop_early, scratch);
        self.or_clear(outcome)
    }

    fn follow(&mut self, number: u64, tokens: &[u32]) -> Result<usize, Error> {
        // After a hit in the model's cache it may be far behind, and other requests wait for it.
        let shared = self.nearest(number, tokens).map_or(0, |(shared, _)| shared);
        let tokens = &tokens[..tokens.len().min(self.runner.context()).min(shared + 2 * STEP_ROWS)];
        let outcome = if tokens.len() > shared { self.catch_up(number, tokens, 1).map(drop) } else { Ok(()) };
        self.or_clear(outcome).map(|()| tokens.len().saturating_sub(shared))
    }

    fn retain(&mut self, numbers: &[u64]) {
        for own in &mut self.sequences {
            own.owner = own.owner.filter(|owner| numbers.contains(owner));
        }
    }
}
