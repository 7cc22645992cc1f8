//! One request in progress: it turns each row of logits into a token and its events.
//! Invariant: `tokens` alone determines the model's state, so that state can be dropped and recomputed.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use hf2q_text::{ChatTemplate, Detokenizer, Tokenizer};

use crate::events::{self, Event, Events, Failure, FinishReason, Sender, Summary};
use crate::request::{MAX_STOP_BYTES, MAX_STOPS, Prompt, Refusal, Request};
use crate::sampler::{Sampler, Sampling, Scratch};
use crate::stop::StopStrings;

/// Checks and tokenizes requests, on the caller's thread so that the worker never waits for it.
pub(crate) struct Intake {
    pub tokenizer: Arc<Tokenizer>,
    /// A broken template fails only the requests that need it.
    pub template: Result<Option<ChatTemplate>, String>,
    pub sampling: Sampling,
    pub context: usize,
    pub slots: usize,
    pub queue: usize,
    pub in_progress: Arc<AtomicUsize>,
}

/// A request that was accepted.
pub struct Generation {
    pub prompt: Vec<u32>,
    pub events: Events,
}

/// A place in a slot or in the queue, held until it is dropped.
struct Place(Arc<AtomicUsize>);

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

pub(crate) struct Job {
    /// The prompt, then what was generated.
    tokens: Vec<u32>,
    generated: usize,
    /// How many tokens may be generated, and what sets that number.
    limit: (usize, FinishReason),
    tokenizer: Arc<Tokenizer>,
    sampler: Sampler,
    detokenizer: Detokenizer,
    stops: StopStrings,
    /// Stop strings that spell a control token, which has no text to search.
    stop_ids: Vec<(u32, String)>,
    arrived: Instant,
    first_token: Option<Instant>,
    place: Option<Place>,
    sender: Sender,
}

impl Intake {
    pub fn accept(&self, request: Request) -> Result<(Job, Generation), Refusal> {
        let arrived = Instant::now();
        let settings = request.sampling.resolve(&self.sampling)?;
        if request.stop.len() > MAX_STOPS || request.stop.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            return Err(Refusal::Stops);
        }
        let place = self.take_place()?;
        let detokenizer = match request.prompt {
            Prompt::Chat(_) => Detokenizer::for_new_text(&self.tokenizer),
            Prompt::Text(_) | Prompt::Tokens(_) => Detokenizer::default(),
        };
        let prompt = self.tokenize(request.prompt)?;
        // The last token is never fed back, so even a prompt that fills the context yields one.
        let room = (self.context - prompt.len()).max(1);
        let limit = match request.max_tokens {
            Some(most) if most.get() <= room => (most.get(), FinishReason::MaxTokens),
            _ => (room, FinishReason::ContextFull),
        };
        let stop_ids =
            request.stop.iter().filter_map(|stop| Some((self.tokenizer.control_id(stop)?, stop.clone())));
        let (sender, events) = events::channel();
        let job = Job {
            tokens: prompt.clone(),
            generated: 0,
            limit,
            tokenizer: self.tokenizer.clone(),
            sampler: Sampler::new(settings, &prompt),
            detokenizer,
            stop_ids: stop_ids.collect(),
            stops: StopStrings::new(request.stop),
            arrived,
            first_token: None,
            place: Some(place),
            sender,
        };
        Ok((job, Generation { prompt, events }))
    }

    fn take_place(&self) -> Result<Place, Refusal> {
        let taken = self.in_progress.fetch_add(1, Ordering::Relaxed);
        let place = Place(self.in_progress.clone());
        if taken < self.slots + self.queue {
            Ok(place)
        } else {
            Err(Refusal::QueueFull { waiting: self.queue })
        }
    }

    fn tokenize(&self, prompt: Prompt) -> Result<Vec<u32>, Refusal> {
        let tokens = match (prompt, &self.template) {
            (Prompt::Tokens(tokens), _) => tokens,
            (Prompt::Text(text), _) => self.tokenizer.encode_prompt(&text)?,
            (Prompt::Chat(chat), Ok(Some(template))) => self.tokenizer.encode_chat(template, &chat)?,
            (Prompt::Chat(_), Ok(None)) => return Err(Refusal::NoTemplate),
            (Prompt::Chat(_), Err(fault)) => return Err(Refusal::BrokenTemplate(fault.clone())),
        };
        let vocabulary = self.tokenizer.vocab_size();
        match (tokens.len(), tokens.iter().find(|&&id| id as usize >= vocabulary)) {
            (0, _) => Err(Refusal::EmptyPrompt),
            (_, Some(&id)) => Err(Refusal::UnknownToken { id, vocabulary }),
            (tokens, _) if tokens > self.context => Err(Refusal::TooLong { tokens, context: self.context }),
            _ => Ok(tokens),
        }
    }
}

impl Job {
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Whether it has ended, or its reader has left.
    pub fn is_over(&self) -> bool {
        self.place.is_none() || self.sender.is_abandoned()
    }

    /// Takes the logits that follow its last token.
    pub fn advance(&mut self, logits: &[f32], scratch: &mut Scratch) {
        let logits = &logits[..logits.len().min(self.tokenizer.vocab_size())];
        match self.sampler.sample(logits, self.tokenizer.unused_ids(), self.tokens.len(), scratch) {
            Some(id) => self.take(id),
            None => self.end(Event::Failed(Failure::NoToken)),
        }
    }

    /// Whether its next token is the first maximum of the logits, provided that it [may choose](Self::may_choose) that.
    pub fn is_greedy(&self) -> bool {
        self.sampler.is_greedy()
    }

    pub fn may_choose(&self, id: u32) -> bool {
        (id as usize) < self.tokenizer.vocab_size() && !self.tokenizer.unused_ids().contains(&id)
    }

    /// Takes its next token.
    pub fn take(&mut self, id: u32) {
        self.sampler.accept(id);
        self.tokens.push(id);
        self.generated += 1;
        let now = Instant::now();
        let first_token = *self.first_token.get_or_insert(now);

        let (text, reason) = self.show(id);
        self.sender.send(Event::Token { id, text });
        if let Some(reason) = reason {
            let (time_to_first, decode_time) = (first_token - self.arrived, now - first_token);
            self.end(Event::Finished(Summary {
                reason,
                generated: self.generated,
                time_to_first,
                decode_time,
            }));
        }
    }

    /// The text that a token lets through, and why it is the last, if it is.
    fn show(&mut self, id: u32) -> (String, Option<FinishReason>) {
        let mut reason = match self.stop_ids.iter().find(|(stop, _)| *stop == id) {
            Some((_, spelling)) => Some(FinishReason::Stop(spelling.clone())),
            None => self.tokenizer.end_ids().contains(&id).then_some(FinishReason::End),
        };
        let mut text =
            if reason.is_none() { self.detokenizer.push(&self.tokenizer, id) } else { String::new() };
        reason = reason.or_else(|| (self.generated >= self.limit.0).then(|| self.limit.1.clone()));
        if reason.is_some() {
            text += &self.detokenizer.finish();
        }
        match self.stops.push(&text) {
            (text, Some(stop)) => (text, Some(FinishReason::Stop(stop))),
            (text, None) if reason.is_some() => (text + &self.stops.finish(), reason),
            (text, None) => (text, None),
        }
    }

    /// Its place is freed first, so that a client that hears the end can at once send again.
    pub fn end(&mut self, last: Event) {
        self.place = None;
        self.sender.send(last);
    }
}
