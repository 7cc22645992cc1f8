//! One request in progress: it turns each row of logits into a token and its events.
//! Invariant: `tokens` and its images alone determine the model's state, so that state can be dropped and recomputed.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use hf2q_graph::{Draw, Draws, Outcome};
use hf2q_state::Salt;
use hf2q_text::Tokenizer;

use crate::Scores;
use crate::decode::answer::ReplyBuilder;
use crate::decode::constraint::TokenConstraint;
use crate::decode::sampler::{Sampler, SamplerScratch};
use crate::request::events::{Event, Failure, FinishReason, Sender, Summary};
use crate::vision::PromptImages;

/// What a request has settled, which its choices share.
pub(crate) struct Terms {
    pub tokenizer: Arc<Tokenizer>,
    pub arrived: Instant,
    pub prompt: usize,
    /// How many tokens may be generated, and what sets that number.
    pub limit: (usize, FinishReason),
    pub min_tokens: usize,
    /// Tokens that end the reply, with their spellings. A control token has no text to search.
    pub stop_ids: Vec<(u32, String)>,
    pub logit_bias: Vec<(u32, f32)>,
    pub logprobs: Option<usize>,
    pub scores_prompt: bool,
    pub salt: Salt,
}

/// A place in a slot or in the queue, held until it is dropped.
pub(crate) struct Place(pub Arc<AtomicUsize>);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

pub(crate) struct Job {
    /// The prompt, then what was generated.
    pub tokens: Vec<u32>,
    pub images: PromptImages,
    /// See [`Job::keys`]. `None` while they are the tokens.
    keys: Option<Vec<u32>>,
    /// Lengths at which its state is worth keeping.
    pub snapshot_points: Vec<usize>,
    pub constraint: TokenConstraint,
    pub drafted: usize,
    pub accepted: usize,
    terms: Arc<Terms>,
    sampler: Sampler,
    answer: ReplyBuilder,
    /// The first row whose logits it has not seen and needs to.
    awaited_row: usize,
    cached: Option<usize>,
    /// Of the first token and of the latest.
    times: Option<[Instant; 2]>,
    place: Option<Place>,
    sender: Sender,
}

pub(crate) fn draws<'a>(tokenizer: &'a Tokenizer, rows: &'a [Option<Draw>]) -> Draws<'a> {
    Draws { rows, vocabulary: tokenizer.vocab_size(), banned: tokenizer.banned_ids() }
}

impl Job {
    pub fn new(
        tokens: Vec<u32>,
        terms: Arc<Terms>,
        sampler: Sampler,
        constraint: TokenConstraint,
        answer: ReplyBuilder,
        place: Place,
        sender: Sender,
    ) -> Self {
        let awaited_row = if terms.scores_prompt { 0 } else { tokens.len() - 1 };
        let (snapshot_points, place) = (Vec::new(), Some(place));
        Self {
            tokens,
            images: PromptImages::default(),
            keys: None,
            snapshot_points,
            constraint,
            drafted: 0,
            accepted: 0,
            terms,
            sampler,
            answer,
            awaited_row,
            cached: None,
            times: None,
            place,
            sender,
        }
    }

    /// Gives its prompt's placeholders their images.
    pub fn show(&mut self, images: PromptImages) {
        (self.keys, self.images) = (images.keys(&self.tokens), images);
    }

    /// Its tokens as the prefix cache knows them: an image's are a hash of its content.
    pub fn keys(&self) -> &[u32] {
        self.keys.as_ref().unwrap_or(&self.tokens)
    }

    pub fn salt(&self) -> Salt {
        self.terms.salt
    }

    /// The keys of the tokens that need no logits, and so may come from the cache.
    pub fn settled(&self) -> &[u32] {
        &self.keys()[..self.awaited_row]
    }

    pub fn generated(&self) -> usize {
        self.tokens.len() - self.terms.prompt
    }

    /// Whether it has ended, or its reader has left.
    pub fn is_over(&self) -> bool {
        self.place.is_none() || self.sender.is_abandoned()
    }

    /// Its sequence is ready, with this many tokens from the cache. Only the first time counts.
    pub fn start(&mut self, cached: usize) {
        if self.cached.is_none() {
            self.cached = Some(cached);
            self.sender.send(Event::Started { cached });
            if self.terms.scores_prompt {
                self.sender.send(Event::PromptToken(self.scores(&[], self.tokens[0])));
            }
        }
    }

    fn advance(&mut self, logits: &[f32], scratch: &mut SamplerScratch) {
        let Terms { tokenizer, logit_bias, min_tokens, limit, .. } = &*self.terms;
        let logits = &logits[..logits.len().min(tokenizer.vocab_size())];
        if let Some(&next) = self.tokens.get(self.awaited_row + 1) {
            self.awaited_row += 1;
            return self.sender.send(Event::PromptToken(self.scores(logits, next)));
        } else if limit.0 == 0 {
            self.times = Some([Instant::now(); 2]);
            return self.finish(limit.1.clone());
        }
        self.constraint.prepare();
        if let Some(fault) = self.constraint.fault() {
            return self.end(Event::Failed(fault));
        }
        let adjust = |scores: &mut [f32]| {
            logit_bias.iter().for_each(|&(id, bias)| scores[id as usize] += bias);
            tokenizer.banned_ids().iter().for_each(|&id| scores[id as usize] = f32::NEG_INFINITY);
            self.constraint.restrict(scores, tokenizer.end_ids(), self.generated() >= *min_tokens);
        };
        match self
            .constraint
            .forced()
            .or_else(|| self.sampler.sample(logits, adjust, self.tokens.len(), scratch))
        {
            Some(id) => self.take(id, self.terms.logprobs.map(|_| self.scores(logits, id))),
            None if self.constraint.is_masking() && logits.iter().all(|logit| logit.is_finite()) => {
                self.end(Event::Failed(Failure::Grammar(
                    "the model has no token that the format allows here".to_owned(),
                )))
            }
            None => self.end(Event::Failed(Failure::NoToken)),
        }
    }

    /// Takes what a step gave for its awaited row.
    pub fn receive(&mut self, outcome: Outcome, scratch: &mut SamplerScratch) {
        match outcome {
            // A budget for reasoning can run out among the rows of one step.
            Outcome::Token(id) => self.take(self.constraint.forced().unwrap_or(id), None),
            Outcome::Logits(logits) => self.advance(logits, scratch),
        }
    }

    /// How a device may choose the token that comes `ahead` places after its next, if it needs no logits.
    pub fn draw(&self, ahead: usize) -> Option<Draw> {
        let Terms { logit_bias, logprobs, scores_prompt, min_tokens, limit, .. } = &*self.terms;
        let is_plain = logit_bias.is_empty() && logprobs.is_none() && !scores_prompt && limit.0 > 0;
        let is_free = self.generated() >= *min_tokens && self.constraint.is_free();
        self.sampler.draw(self.tokens.len() + ahead).filter(|_| is_plain && is_free)
    }

    pub fn draws<'a>(&'a self, rows: &'a [Option<Draw>]) -> Draws<'a> {
        draws(&self.terms.tokenizer, rows)
    }

    pub fn tokenizer(&self) -> Arc<Tokenizer> {
        self.terms.tokenizer.clone()
    }

    pub fn is_greedy(&self) -> bool {
        self.sampler.is_greedy()
    }

    /// The token that a drafter's logits give for the place `ahead` after its next, under the noise of that place.
    pub fn guess(&self, logits: &[f32], ahead: usize, scratch: &mut SamplerScratch) -> Option<u32> {
        let Terms { tokenizer, logit_bias, .. } = &*self.terms;
        let adjust = |scores: &mut [f32]| {
            let banned = tokenizer.banned_ids().iter().map(|&id| (id, f32::NEG_INFINITY));
            for (id, bias) in logit_bias.iter().copied().chain(banned) {
                scores.get_mut(id as usize).into_iter().for_each(|score| *score += bias);
            }
        };
        self.sampler.sample(
            &logits[..logits.len().min(tokenizer.vocab_size())],
            adjust,
            self.tokens.len() + ahead,
            scratch,
        )
    }

    /// The drafts that its next step could use: each takes the place of a token before its last.
    pub fn room_for_drafts(&self) -> usize {
        self.terms.limit.0.saturating_sub(self.generated() + 1)
    }

    /// The rope's position for the row at `index`.
    pub fn position(&self, index: usize) -> u32 {
        self.images.position(index)
    }

    fn take(&mut self, id: u32, scores: Option<Scores>) {
        self.sampler.accept(id);
        self.tokens.push(id);
        self.keys.iter_mut().for_each(|keys| keys.push(id));
        self.awaited_row += 1;
        let Terms { tokenizer, arrived, stop_ids, limit, .. } = &*self.terms;
        let now = Instant::now();
        let [first, latest] = self.times.unwrap_or([now, *arrived]);
        self.times = Some([first, now]);

        let stop = stop_ids
            .iter()
            .find(|(stop, _)| *stop == id)
            .map(|(_, spelling)| FinishReason::Stop(spelling.clone()));
        let stop = stop.or(tokenizer.end_ids().contains(&id).then_some(FinishReason::End));
        let shown = stop.is_none().then_some(id);
        let ending = stop.or((self.generated() >= limit.0).then(|| limit.1.clone()));
        let (pieces, ending) = self.answer.push(tokenizer, shown, ending);
        let reasoned = self.constraint.reasoned;
        let accepted = shown.map_or(Ok(()), |id| self.constraint.accept(id, &self.answer.parser));
        let scores = scores.filter(|_| shown.is_some() && self.constraint.reasoned == reasoned);
        self.sender.send(Event::Token { id, waited: now - latest, scores });
        pieces.into_iter().for_each(|piece| self.sender.send(Event::Piece(piece)));
        match (ending, accepted) {
            (Some(reason), _) => self.finish(reason),
            (None, Err(fault)) => self.end(Event::Failed(fault)),
            (None, Ok(())) => {}
        }
    }

    fn scores(&self, logits: &[f32], id: u32) -> Scores {
        Scores::of(&self.terms.tokenizer, logits, id, self.terms.logprobs.unwrap_or(0))
    }

    fn finish(&mut self, reason: FinishReason) {
        let [first, latest] = self.times.unwrap_or([self.terms.arrived; 2]);
        self.end(Event::Finished(Summary {
            reason,
            prompt: self.terms.prompt,
            cached: self.cached.unwrap_or(0),
            generated: self.generated(),
            reasoned: self.constraint.reasoned,
            drafted: self.drafted,
            accepted: self.accepted,
            time_to_first: first - self.terms.arrived,
            decode_time: latest - first,
        }));
    }

    /// Its place is freed first, so that a client that hears the end can at once send again.
    pub fn end(&mut self, last: Event) {
        self.place = None;
        self.sender.send(last);
    }
}
