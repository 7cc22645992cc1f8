//! What every drafter does.

use hf2q_graph::Outcome;
use hf2q_state::Sequence;

use crate::Error;
use crate::decode::job::Job;
use crate::decode::sampler::SamplerScratch;

/// A chain that only guesses stops after a draft that it gives less than this.
pub(super) const MIN_CONFIDENCE: f32 = 0.4;

/// A request that is decoding. The model has computed all of its tokens but the last.
pub(crate) struct DecodingRequest<'a> {
    /// No other request has it.
    pub number: u64,
    pub job: &'a Job,
    /// It has pages for `room` rows after its next.
    pub sequence: &'a Sequence,
    /// What a chain starts from: the model's hidden state at the last row that it has computed.
    pub state: &'a [f32],
    /// The most drafts that it can take.
    pub room: usize,
    pub drafts: &'a mut Vec<u32>,
}

/// How a drafter's work grows with its drafts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DraftEffort {
    Free,
    /// A pass for each draft.
    Chain,
    /// One pass, with a row for each.
    Block,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Offer {
    pub most: usize,
    /// The tokens that it has to prefill first.
    pub backlog: usize,
}

pub(crate) trait Drafter: Send {
    fn effort(&self) -> DraftEffort;

    fn offer(&self, request: &DecodingRequest) -> Offer;

    /// For how many tokens its guess has already been right. A long run is likely to go on.
    fn run(&self, _stream: &DecodingRequest) -> usize {
        0
    }

    /// Gives each request up to `room` drafts, within its offer. If it `may_stop_early`, it can stop sooner.
    fn draft(
        &mut self,
        requests: &mut [&mut DecodingRequest],
        may_stop_early: bool,
        scratch: &mut SamplerScratch,
    ) -> Result<(), Error>;

    /// The model has prefilled this much of a prompt. Returns how many tokens the drafter then prefilled.
    fn follow(&mut self, _number: u64, _tokens: &[u32]) -> Result<usize, Error> {
        Ok(0)
    }

    /// Only these requests are still running.
    fn retain(&mut self, _numbers: &[u64]) {}
}

impl DecodingRequest<'_> {
    /// Adds a draft from a drafter's row, with the noise that the model's own choice will have. Returns whether
    /// another is worth making.
    pub fn guess(&mut self, outcome: Outcome, may_stop_early: bool, scratch: &mut SamplerScratch) -> bool {
        let (id, is_sure) = match outcome {
            Outcome::Token(id) => (Some(id), true),
            Outcome::Logits(logits) => {
                let id = self.job.guess(logits, self.drafts.len(), scratch);
                // Under shared noise, two flat distributions agree as often as two sharp ones.
                let doubts =
                    |id| may_stop_early && self.job.is_greedy() && probability(logits, id) < MIN_CONFIDENCE;
                (id, !id.is_some_and(doubts))
            }
        };
        self.drafts.extend(id);
        id.is_some() && is_sure && self.drafts.len() < self.room
    }

    /// The token that the next draft follows.
    pub fn last(&self) -> u32 {
        *self.drafts.last().unwrap_or(&self.job.tokens[self.sequence.len()])
    }
}

fn probability(logits: &[f32], id: u32) -> f32 {
    const NEGLIGIBLE: f32 = 12.0;
    let own = logits[id as usize];
    let near = logits.iter().filter(|&&logit| logit > own - NEGLIGIBLE);
    near.map(|logit| (logit - own).exp()).sum::<f32>().recip()
}
