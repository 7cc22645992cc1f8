//! One request in progress: it turns each row of logits into a token and its events.
//! Invariant: `tokens` and its images alone determine the model's state, so that state can be dropped and recomputed.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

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
    pub prompt: Arc<Vec<u32>>,
    /// The prompt as the prefix cache knows it, if that is not by its tokens.
    pub prompt_keys: Option<Arc<Vec<u32>>>,
    pub images: PromptImages,
    pub snapshot_points: Vec<usize>,
    /// How many tokens may be generated.
    pub max_tokens: usize,
    /// What sets that number.
    pub limit_reason: FinishReason,
    pub min_tokens: usize,
    /// Tokens that end the reply, with their spellings. A control token has no text to search.
    pub stop_ids: Vec<(u32, String)>,
    pub logit_bias: Arc<[(u32, f32)]>,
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
    /// The prompt, then what was generated. The choices of a request share it until each has its first token.
    pub tokens: Arc<Vec<u32>>,
    pub images: PromptImages,
    /// See [`Job::keys`]. `None` while they are the tokens.
    keys: Option<Arc<Vec<u32>>>,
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
    /// That row's logits, while its grammar has not yet given the mask for them.
    held_logits: Option<Vec<f32>>,
    cached: Option<usize>,
    /// The last progress that it told of.
    reported: usize,
    first_token_at: Option<Instant>,
    /// Its arrival, until it has a token.
    last_token_at: Instant,
    place: Option<Place>,
    sender: Sender,
}

pub(crate) fn draws<'a>(tokenizer: &'a Tokenizer, rows: &'a [Option<Draw>]) -> Draws<'a> {
    Draws {
        rows,
        vocabulary: tokenizer.vocab_size(),
        banned: tokenizer.banned_ids(),
        ends: tokenizer.end_ids(),
    }
}

impl Job {
    pub fn new(
        terms: Arc<Terms>,
        sampler: Sampler,
        constraint: TokenConstraint,
        answer: ReplyBuilder,
        place: Place,
        sender: Sender,
    ) -> Self {
        Self {
            tokens: terms.prompt.clone(),
            images: terms.images.clone(),
            keys: terms.prompt_keys.clone(),
            snapshot_points: terms.snapshot_points.clone(),
            constraint,
            drafted: 0,
            accepted: 0,
            sampler,
            answer,
            awaited_row: if terms.scores_prompt { 0 } else { terms.prompt.len() - 1 },
            held_logits: None,
            cached: None,
            reported: 0,
            first_token_at: None,
            last_token_at: terms.arrived,
            place: Some(place),
            sender,
            terms,
        }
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
        self.tokens.len() - self.terms.prompt.len()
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

    /// The model has computed this many of its tokens. Progress never goes back, even after preemption.
    pub fn report_progress(&mut self, computed: usize) {
        let total = self.terms.prompt.len();
        if self.generated() == 0 && (self.reported + 1..total).contains(&computed) {
            self.reported = computed;
            self.sender.send(Event::Progress { computed, total });
        }
    }

    /// Whether it has the logits for its next token, and waits for its grammar. It takes no rows until then.
    pub fn awaits_mask(&self) -> bool {
        self.held_logits.is_some()
    }

    /// Takes what a step gave for its awaited row. It waits for its grammar until the deadline.
    pub fn receive(&mut self, outcome: Outcome, scratch: &mut SamplerScratch, deadline: Instant) {
        match outcome {
            // A budget for reasoning can run out among the rows of one step.
            Outcome::Token(id) => self.take(self.constraint.forced().unwrap_or(id), None),
            Outcome::Logits(logits) => self.receive_logits(self.without_padding(logits), scratch, deadline),
        }
    }

    fn receive_logits(&mut self, logits: &[f32], scratch: &mut SamplerScratch, deadline: Instant) {
        if let Some(&next) = self.tokens.get(self.awaited_row + 1) {
            self.awaited_row += 1;
            self.sender.send(Event::PromptToken(self.scores(logits, next)));
        } else if self.terms.max_tokens == 0 {
            self.record_token_time();
            self.finish(self.terms.limit_reason.clone());
        } else if !self.try_sampling(logits, scratch, deadline) {
            self.held_logits = Some(logits.to_vec());
        }
    }

    /// Samples from the logits that it holds, if their mask is ready by the deadline.
    pub fn retry_sampling(&mut self, scratch: &mut SamplerScratch, deadline: Instant) {
        let Some(logits) = self.held_logits.take() else { return };
        if !self.try_sampling(&logits, scratch, deadline) {
            self.held_logits = Some(logits);
        }
    }

    /// Returns false if the logits are still needed, since their mask is late.
    fn try_sampling(&mut self, logits: &[f32], scratch: &mut SamplerScratch, deadline: Instant) -> bool {
        match self.constraint.wait_for_mask(deadline) {
            Ok(false) => return false,
            Ok(true) => self.sample(logits, scratch),
            Err(failure) => self.end(Event::Failed(failure)),
        }
        true
    }

    fn sample(&mut self, logits: &[f32], scratch: &mut SamplerScratch) {
        let Terms { tokenizer, logit_bias, min_tokens, .. } = &*self.terms;
        let adjust = |scores: &mut [f32]| {
            for &(id, bias) in logit_bias.iter() {
                scores[id as usize] += bias;
            }
            for &id in tokenizer.banned_ids() {
                scores[id as usize] = f32::NEG_INFINITY;
            }
            self.constraint.restrict(scores, tokenizer.end_ids(), self.generated() >= *min_tokens);
        };
        let forced = self.constraint.forced();
        match forced.or_else(|| self.sampler.sample(logits, adjust, self.tokens.len(), scratch)) {
            Some(id) => {
                let scores = self.terms.logprobs.is_some().then(|| self.scores(logits, id));
                self.take(id, scores);
            }
            None if self.constraint.is_masking() && logits.iter().all(|logit| logit.is_finite()) => {
                let reason = "the model has no token that the format allows here".to_owned();
                self.end(Event::Failed(Failure::Grammar(reason)));
            }
            None => self.end(Event::Failed(Failure::NoToken)),
        }
    }

    /// A model's output may be wider than its vocabulary.
    fn without_padding<'l>(&self, logits: &'l [f32]) -> &'l [f32] {
        &logits[..logits.len().min(self.terms.tokenizer.vocab_size())]
    }

    /// How a device may choose the token that comes `ahead` places after its next, if it needs no logits.
    pub fn draw(&self, ahead: usize) -> Option<Draw> {
        let Terms { logit_bias, logprobs, scores_prompt, min_tokens, max_tokens, .. } = &*self.terms;
        let is_plain = logit_bias.is_empty() && logprobs.is_none() && !scores_prompt && *max_tokens > 0;
        if !is_plain || !self.constraint.is_free(ahead) {
            return None;
        }
        let may_end = self.generated() + ahead >= *min_tokens && !self.constraint.needs_answer();
        self.sampler.draw(self.tokens.len() + ahead, may_end)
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
                if let Some(score) = scores.get_mut(id as usize) {
                    *score += bias;
                }
            }
        };
        self.sampler.sample(self.without_padding(logits), adjust, self.tokens.len() + ahead, scratch)
    }

    /// The tokens whose logits the request raises.
    pub fn favoured(&self) -> Vec<u32> {
        self.terms.logit_bias.iter().filter(|(_, bias)| *bias > 0.0).map(|&(id, _)| id).collect()
    }

    /// The drafts that its next step could use: each takes the place of a token before its last.
    pub fn room_for_drafts(&self) -> usize {
        self.terms.max_tokens.saturating_sub(self.generated() + 1)
    }

    /// The rope's position for the row at `index`.
    pub fn position(&self, index: usize) -> u32 {
        self.images.position(index)
    }

    fn take(&mut self, id: u32, mut scores: Option<Scores>) {
        self.sampler.accept(id);
        Arc::make_mut(&mut self.tokens).push(id);
        if let Some(keys) = &mut self.keys {
            Arc::make_mut(keys).push(id);
        }
        self.awaited_row += 1;
        let waited = self.record_token_time();

        let mut ending = self.stop_reason(id);
        let is_shown = ending.is_none();
        if is_shown && self.generated() >= self.terms.max_tokens {
            ending = Some(self.terms.limit_reason.clone());
        }
        let (pieces, ending) = self.answer.push(&self.terms.tokenizer, is_shown.then_some(id), ending);
        let reasoned_before = self.constraint.reasoned;
        if is_shown {
            self.constraint.accept(id, &self.answer.parser);
        }
        let is_reasoning = self.constraint.reasoned > reasoned_before;
        if !is_shown || is_reasoning {
            scores = None;
        }

        self.sender.send(Event::Token { id, waited, scores });
        for piece in pieces {
            self.sender.send(Event::Piece(piece));
        }
        if let Some(reason) = ending {
            self.finish(reason);
        }
    }

    /// Why this token ends the reply, if it does.
    fn stop_reason(&self, id: u32) -> Option<FinishReason> {
        if let Some((_, spelling)) = self.terms.stop_ids.iter().find(|(stop, _)| *stop == id) {
            return Some(FinishReason::Stop(spelling.clone()));
        }
        self.terms.tokenizer.end_ids().contains(&id).then_some(FinishReason::End)
    }

    /// Returns the time since the last token, or since its arrival.
    fn record_token_time(&mut self) -> Duration {
        let now = Instant::now();
        let waited = now - self.last_token_at;
        self.first_token_at.get_or_insert(now);
        self.last_token_at = now;
        waited
    }

    fn scores(&self, logits: &[f32], id: u32) -> Scores {
        Scores::of(&self.terms.tokenizer, logits, id, self.terms.logprobs.unwrap_or(0))
    }

    fn finish(&mut self, reason: FinishReason) {
        let first = self.first_token_at.unwrap_or(self.terms.arrived);
        self.end(Event::Finished(Summary {
            reason,
            prompt: self.terms.prompt.len(),
            cached: self.cached.unwrap_or(0),
            generated: self.generated(),
            reasoned: self.constraint.reasoned,
            drafted: self.drafted,
            accepted: self.accepted,
            time_to_first: first - self.terms.arrived,
            decode_time: self.last_token_at - first,
        }));
    }

    /// Its place is freed first, so that a client that hears the end can at once send again.
    pub fn end(&mut self, last: Event) {
        self.place = None;
        self.sender.send(last);
    }
}
