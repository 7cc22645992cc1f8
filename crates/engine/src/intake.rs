//! Checks and tokenizes requests, on the caller's thread so that the worker never waits for it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use hf2q_text::reply::{Form, Parser};
use hf2q_text::{
    ChatTemplate, Conversation, Detokenizer, Dialect, Grammars, Guide, Prompted, Role, Tokenizer, image_mark,
    marked_images, spell_images,
};

use crate::FinishReason;
use crate::decode::answer::ReplyBuilder;
use crate::decode::constraint::TokenConstraint;
use crate::decode::job::{Job, Place, Terms};
use crate::decode::sampler::Sampler;
use crate::request::events::{self, Events};
use crate::request::sampling::{Resolved, Sampling};
use crate::request::{MAX_CHOICES, MAX_LOGPROBS, MAX_STOP_BYTES, MAX_STOPS, Prompt, Refusal, Request};
use crate::vision::{Image, ImagePreprocessor, PlacedImage, PromptImageError, PromptImages};

pub(crate) struct Intake {
    pub tokenizer: Arc<Tokenizer>,
    /// A broken template fails only the requests that need it.
    dialect: Result<Option<Dialect>, String>,
    preprocessor: Result<ImagePreprocessor, PromptImageError>,
    spoken: Arc<[u32]>,
    grammars: OnceLock<Result<Grammars, String>>,
    pub sampling: Sampling,
    pub limits: IntakeLimits,
    pub in_progress: Arc<AtomicUsize>,
}

#[derive(Clone, Copy)]
pub(crate) struct IntakeLimits {
    pub context: usize,
    pub slots: usize,
    pub queue: usize,
    /// Whether the state can resume only where it was kept, so that prompts need their snapshot_points.
    pub needs_snapshot_points: bool,
}

/// A request that was accepted.
#[non_exhaustive]
pub struct Generation {
    pub prompt: Arc<[u32]>,
    pub events: Events,
}

impl Intake {
    pub fn new(
        tokenizer: Tokenizer,
        template: Result<Option<ChatTemplate>, String>,
        sampling: Sampling,
        limits: IntakeLimits,
    ) -> Self {
        let dialect = template.map(|template| Some(Dialect::new(template?, &tokenizer)));
        let spoken =
            dialect.iter().flatten().flat_map(|dialect| dialect.spoken_controls(&tokenizer)).collect();
        let (tokenizer, grammars, in_progress) = (Arc::new(tokenizer), OnceLock::new(), Arc::default());
        Self {
            tokenizer,
            dialect,
            preprocessor: Err(PromptImageError::TextModel),
            spoken,
            grammars,
            sampling,
            limits,
            in_progress,
        }
    }

    pub fn seeing(self, preprocessor: Result<ImagePreprocessor, PromptImageError>) -> Self {
        let dialect = match (self.dialect, &preprocessor) {
            (Ok(Some(dialect)), Ok(preprocessor)) => {
                Ok(Some(dialect.seeing(&self.tokenizer, preprocessor.placeholder())))
            }
            (dialect, _) => dialect,
        };
        Self { dialect, preprocessor, ..self }
    }

    pub fn preprocessor(&self) -> Result<&ImagePreprocessor, PromptImageError> {
        self.preprocessor.as_ref().map_err(PromptImageError::clone)
    }

    /// A job for each choice. They differ in their seeds.
    pub fn accept(&self, mut request: Request, choices: usize) -> Result<Vec<(Job, Generation)>, Refusal> {
        let (arrived, tokenizer) = (Instant::now(), &self.tokenizer);
        let settings = request.sampling.resolve(&self.sampling)?;
        self.check(&request, choices)?;
        let places = (0..choices).map(|_| self.take_place()).collect::<Result<Vec<_>, _>>()?;
        let is_chat = matches!(request.prompt, Prompt::Chat(_));
        let (Prompted { tokens, mut snapshot_points, form }, placed) =
            self.tokenize(std::mem::take(&mut request.prompt), &request.images, true)?;
        if tokens.is_empty() {
            return Err(Refusal::EmptyPrompt);
        } else if tokens.len() > self.limits.context {
            return Err(Refusal::TooLong { tokens: tokens.len(), context: self.limits.context });
        }
        let prompt_images = if placed.is_empty() {
            PromptImages::default()
        } else {
            self.preprocessor()?.look(&request.images, &placed, request.salt())?
        };
        // Another question about the same images goes on from after the last one's closing marker.
        snapshot_points
            .extend(prompt_images.end().filter(|_| self.limits.needs_snapshot_points).map(|end| end + 1));
        let constraint =
            TokenConstraint::new(tokenizer, &form, self.guide(&request, &form)?, request.reasoning_budget)?;
        let (terms, prompt) =
            (Arc::new(self.terms(&request, tokens.len(), arrived)), Arc::<[u32]>::from(tokens));
        let spoken: Arc<[u32]> = if request.shows_controls {
            tokenizer.controls().map(|(_, id)| id).collect()
        } else if is_chat {
            self.spoken.clone()
        } else {
            Arc::default()
        };
        let choice = |(nth, place): (u64, Place)| {
            let starts_text = is_chat && form.prefix.is_empty();
            let detokenizer =
                if starts_text { Detokenizer::for_new_text(tokenizer) } else { Detokenizer::default() };
            let answer = ReplyBuilder::new(Parser::new(form.clone()), detokenizer, spoken.clone(), &request);
            let sampler =
                Sampler::new(Resolved { seed: settings.seed.wrapping_add(nth), ..settings }, &prompt);
            let (sender, events) = events::channel();
            let mut job =
                Job::new(prompt.to_vec(), terms.clone(), sampler, constraint.clone(), answer, place, sender);
            job.snapshot_points.clone_from(&snapshot_points);
            job.show(prompt_images.clone());
            (job, Generation { prompt: prompt.clone(), events })
        };
        Ok((0..).zip(places).map(choice).collect())
    }

    pub fn tokenize(
        &self,
        prompt: Prompt,
        images: &[Image],
        will_run: bool,
    ) -> Result<(Prompted, Vec<PlacedImage>), Refusal> {
        let wants_snapshot_points = will_run && self.limits.needs_snapshot_points;
        let preprocessor = (!images.is_empty()).then(|| self.preprocessor()).transpose()?;
        let (mut tokens, marked) = match (prompt, preprocessor) {
            (Prompt::Tokens(tokens), _) => (self.check_ids(&tokens).map(|()| tokens)?, Vec::new()),
            (Prompt::Text(text), None) => (self.tokenizer.encode_prompt(&text)?, Vec::new()),
            (Prompt::Text(text), Some(preprocessor)) => (
                self.tokenizer.encode_prompt(&spell_images(&text, preprocessor.placeholder()))?,
                marked_images(&text).collect(),
            ),
            (Prompt::Infill { prefix, suffix }, _) => {
                (self.tokenizer.encode_infill(&prefix, &suffix)?, Vec::new())
            }
            (Prompt::Chat(conversation), _) => {
                return self.render(conversation, images, wants_snapshot_points);
            }
        };
        let placed = preprocessor
            .map(|preprocessor| preprocessor.place_in_raw(&mut tokens, &self.tokenizer, images, marked))
            .transpose()?;
        let snapshot_points = wants_snapshot_points.then_some(tokens.len()).into_iter().collect();
        Ok((Prompted { tokens, snapshot_points, form: Form::default() }, placed.unwrap_or_default()))
    }

    fn render(
        &self,
        mut conversation: Conversation,
        images: &[Image],
        wants_snapshot_points: bool,
    ) -> Result<(Prompted, Vec<PlacedImage>), Refusal> {
        let dialect = self.dialect.as_ref().map_err(|fault| Refusal::Unusable(fault.clone()))?;
        let dialect = dialect.as_ref().ok_or(Refusal::NoTemplate)?;
        let messages = &mut conversation.messages;
        if !images.is_empty()
            && messages.iter().all(|message| marked_images(&message.content).next().is_none())
            && let Some(question) = messages.iter_mut().rfind(|message| message.role == Role::User)
        {
            question.content.insert_str(0, &(0..images.len()).map(image_mark).collect::<String>());
        }
        let (mut prompted, order) =
            dialect.prompt_with_images(&self.tokenizer, conversation, wants_snapshot_points)?;
        if order.is_empty() && images.is_empty() {
            return Ok((prompted, Vec::new()));
        }
        let placed = self.preprocessor()?.place(
            &mut prompted.tokens,
            &mut prompted.snapshot_points,
            None,
            images,
            &order,
        )?;
        Ok((prompted, placed))
    }

    pub fn check_ids(&self, ids: &[u32]) -> Result<(), Refusal> {
        let vocabulary = self.tokenizer.vocab_size();
        ids.iter()
            .find(|&&id| id as usize >= vocabulary)
            .map_or(Ok(()), |&id| Err(Refusal::UnknownToken { id, vocabulary }))
    }

    fn check(&self, request: &Request, choices: usize) -> Result<(), Refusal> {
        let vocabulary = self.tokenizer.vocab_size();
        let is_wrong =
            |&(id, bias): &(u32, f32)| id as usize >= vocabulary || !(-100.0..=100.0).contains(&bias);
        let stops = request.stop.len().max(request.stop_ids.len());
        if stops > MAX_STOPS || request.stop.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            Err(Refusal::Stops)
        } else if request.logit_bias.iter().any(is_wrong) {
            Err(Refusal::Bias { vocabulary })
        } else if !(1..=MAX_CHOICES).contains(&choices) {
            Err(Refusal::Choices)
        } else if request.scores_prompt && !request.images.is_empty() {
            Err(PromptImageError::Scored.into())
        } else {
            Ok(())
        }
    }

    fn take_place(&self) -> Result<Place, Refusal> {
        let taken = self.in_progress.fetch_add(1, Ordering::Relaxed);
        let (place, IntakeLimits { slots, queue, .. }) = (Place(self.in_progress.clone()), self.limits);
        if taken < slots + queue { Ok(place) } else { Err(Refusal::QueueFull { waiting: queue }) }
    }

    fn guide(&self, request: &Request, form: &Form) -> Result<Option<Guide>, Refusal> {
        if !Grammars::are_needed(request.constraint.as_ref(), form) {
            return Ok(None);
        }
        let prepare = || Grammars::new(&self.tokenizer, &self.spoken).map_err(|error| error.to_string());
        let grammars =
            self.grammars.get_or_init(prepare).as_ref().map_err(|fault| Refusal::Unusable(fault.clone()))?;
        Ok(Some(grammars.guide(request.constraint.as_ref(), form)?))
    }

    fn terms(&self, request: &Request, prompt: usize, arrived: Instant) -> Terms {
        // The last token is never fed back, so even a prompt that fills the context yields one.
        let room = (self.limits.context - prompt).max(1);
        let spelled =
            request.stop.iter().filter_map(|stop| Some((self.tokenizer.control_id(stop)?, stop.clone())));
        let numbered = request
            .stop_ids
            .iter()
            .map(|&id| (id, String::from_utf8_lossy(self.tokenizer.spelling(id)).into()));
        Terms {
            tokenizer: self.tokenizer.clone(),
            arrived,
            prompt,
            limit: match request.max_tokens {
                Some(most) if most <= room => (most, FinishReason::MaxTokens),
                _ => (room, FinishReason::ContextFull),
            },
            min_tokens: request.min_tokens,
            stop_ids: spelled.chain(numbered).collect(),
            logit_bias: request.logit_bias.clone(),
            logprobs: request.logprobs.map(|top| top.min(MAX_LOGPROBS)),
            scores_prompt: request.scores_prompt,
            salt: request.salt(),
        }
    }
}
