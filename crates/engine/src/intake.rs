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
use crate::decode::stop::StopStrings;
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
    /// Whether the state can resume only where it was kept, so that prompts need their snapshot points.
    pub needs_snapshot_points: bool,
}

/// A request that was accepted.
#[non_exhaustive]
pub struct Generation {
    pub prompt: Arc<[u32]>,
    pub events: Events,
}

/// A request without its prompt: what the prompts of a batch share.
struct CheckedRequest {
    request: Request,
    arrived: Instant,
    sampling: Resolved,
    stops: StopStrings,
    logit_bias: Arc<[(u32, f32)]>,
    /// For the prompts that are no conversations, once the first of them has needed it.
    plain_guide: Option<Arc<Guide>>,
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
        Self {
            tokenizer: Arc::new(tokenizer),
            dialect,
            preprocessor: Err(PromptImageError::TextModel),
            spoken,
            grammars: OnceLock::new(),
            sampling,
            limits,
            in_progress: Arc::default(),
        }
    }

    pub fn seeing(self, preprocessor: Result<ImagePreprocessor, PromptImageError>) -> Self {
        let dialect = match (self.dialect, &preprocessor) {
            (Ok(Some(dialect)), Ok(preprocessor)) => {
                Ok(Some(dialect.seeing(&self.tokenizer, preprocessor.spelling())))
            }
            (dialect, _) => dialect,
        };
        Self { dialect, preprocessor, ..self }
    }

    pub fn preprocessor(&self) -> Result<&ImagePreprocessor, PromptImageError> {
        self.preprocessor.as_ref().map_err(PromptImageError::clone)
    }

    /// A job for each choice of each of `prompts`, which take the place of the request's own. Choices differ in their seeds.
    pub fn accept(
        &self,
        mut request: Request,
        prompts: Vec<Prompt>,
        choices: usize,
    ) -> Result<Vec<(Job, Generation)>, Refusal> {
        let sampling = request.sampling.resolve(&self.sampling)?;
        self.check(&request, choices)?;
        let mut checked = CheckedRequest {
            arrived: Instant::now(),
            sampling,
            stops: StopStrings::new(request.stop.clone()),
            logit_bias: std::mem::take(&mut request.logit_bias).into(),
            plain_guide: None,
            request,
        };
        let mut accepted = Vec::new();
        for prompt in prompts {
            accepted.extend(self.accept_prompt(&mut checked, prompt, choices)?);
        }
        Ok(accepted)
    }

    fn accept_prompt(
        &self,
        checked: &mut CheckedRequest,
        prompt: Prompt,
        choices: usize,
    ) -> Result<Vec<(Job, Generation)>, Refusal> {
        let places = (0..choices).map(|_| self.take_place()).collect::<Result<Vec<_>, _>>()?;
        let is_chat = matches!(prompt, Prompt::Chat(_));
        let (prompted, placed) = self.tokenize(prompt, &checked.request.images, true)?;
        let Prompted { tokens, snapshot_points, form } = prompted;
        if tokens.is_empty() {
            return Err(Refusal::EmptyPrompt);
        }
        if tokens.len() > self.limits.context {
            return Err(Refusal::TooLong { tokens: tokens.len(), context: self.limits.context });
        }
        let terms = Arc::new(self.terms(checked, tokens, snapshot_points, &placed)?);
        let guide = if is_chat { self.guide(&checked.request, &form)? } else { self.plain_guide(checked)? };

        let CheckedRequest { request, sampling, stops, .. } = &*checked;
        let prompt = Arc::<[u32]>::from(&terms.prompt[..]);
        let sampler = Sampler::new(*sampling, &prompt, request.penalty_window);
        let spoken = self.spoken_controls(request, is_chat);
        let starts_text = is_chat && form.prefix.is_empty();
        let mut accepted = Vec::new();
        for (nth, place) in (0..).zip(places) {
            let detokenizer =
                if starts_text { Detokenizer::for_new_text(&self.tokenizer) } else { Detokenizer::default() };
            let parser = Parser::new(form.clone());
            let answer =
                ReplyBuilder::new(parser, detokenizer, spoken.clone(), stops.clone(), request.shows_stop);
            let constraint =
                TokenConstraint::new(&self.tokenizer, &form, guide.clone(), request.reasoning_budget)?;
            let (sender, events) = events::channel();
            let job = Job::new(terms.clone(), sampler.for_choice(nth), constraint, answer, place, sender);
            accepted.push((job, Generation { prompt: prompt.clone(), events }));
        }
        Ok(accepted)
    }

    /// The control tokens that a reply spells out.
    fn spoken_controls(&self, request: &Request, is_chat: bool) -> Arc<[u32]> {
        if request.shows_controls {
            self.tokenizer.controls().map(|(_, id)| id).collect()
        } else if is_chat {
            self.spoken.clone()
        } else {
            Arc::default()
        }
    }

    pub fn tokenize(
        &self,
        prompt: Prompt,
        images: &[Image],
        will_run: bool,
    ) -> Result<(Prompted, Vec<PlacedImage>), Refusal> {
        let wants_snapshot_points = will_run && self.limits.needs_snapshot_points;
        let preprocessor = if images.is_empty() { None } else { Some(self.preprocessor()?) };
        let mut marked = Vec::new();
        let mut tokens = match prompt {
            Prompt::Chat(conversation) => return self.render(conversation, images, wants_snapshot_points),
            Prompt::Tokens(tokens) => {
                self.check_ids(&tokens)?;
                tokens
            }
            Prompt::Text(mut text) => {
                if let Some(preprocessor) = preprocessor {
                    marked.extend(marked_images(&text));
                    text = spell_images(&text, &preprocessor.spelling().in_prompt);
                }
                self.tokenizer.encode_prompt(&text)?
            }
            Prompt::Infill { prefix, suffix } => self.tokenizer.encode_infill(&prefix, &suffix)?,
        };
        let placed = match preprocessor {
            Some(preprocessor) => preprocessor.place_in_raw(&mut tokens, &self.tokenizer, images, marked)?,
            None => Vec::new(),
        };
        let snapshot_points = if wants_snapshot_points { vec![tokens.len()] } else { Vec::new() };
        Ok((Prompted { tokens, snapshot_points, form: Form::default() }, placed))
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
        let snapshot_limit = if wants_snapshot_points { self.limits.context } else { 0 };
        let (mut prompted, order) =
            dialect.prompt_with_images(&self.tokenizer, conversation, snapshot_limit)?;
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
        match ids.iter().find(|&&id| id as usize >= vocabulary) {
            Some(&id) => Err(Refusal::UnknownToken { id, vocabulary }),
            None => Ok(()),
        }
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
        let place = Place(self.in_progress.clone());
        let IntakeLimits { slots, queue, .. } = self.limits;
        if taken < slots + queue { Ok(place) } else { Err(Refusal::QueueFull { waiting: queue }) }
    }

    fn plain_guide(&self, checked: &mut CheckedRequest) -> Result<Option<Arc<Guide>>, Refusal> {
        if checked.plain_guide.is_none() {
            checked.plain_guide = self.guide(&checked.request, &Form::default())?;
        }
        Ok(checked.plain_guide.clone())
    }

    fn guide(&self, request: &Request, form: &Form) -> Result<Option<Arc<Guide>>, Refusal> {
        if !Grammars::are_needed(request.constraint.as_ref(), form) {
            return Ok(None);
        }
        let prepare = || Grammars::new(&self.tokenizer, &self.spoken).map_err(|error| error.to_string());
        let grammars =
            self.grammars.get_or_init(prepare).as_ref().map_err(|fault| Refusal::Unusable(fault.clone()))?;
        Ok(Some(Arc::new(grammars.guide(request.constraint.as_ref(), form)?)))
    }

    /// Decodes the prompt's images too.
    fn terms(
        &self,
        checked: &CheckedRequest,
        tokens: Vec<u32>,
        mut snapshot_points: Vec<usize>,
        placed: &[PlacedImage],
    ) -> Result<Terms, Refusal> {
        let request = &checked.request;
        let images = if placed.is_empty() {
            PromptImages::default()
        } else {
            self.preprocessor()?.decode(&request.images, placed, request.salt())?
        };
        // Another question about the same images goes on from after the last one's closing marker.
        if self.limits.needs_snapshot_points
            && let Some(end) = images.end()
        {
            snapshot_points.push(end + 1);
        }
        // The last token is never fed back, so even a prompt that fills the context yields one.
        let room = (self.limits.context - tokens.len()).max(1);
        let (max_tokens, limit_reason) = match request.max_tokens {
            Some(most) if most <= room => (most, FinishReason::MaxTokens),
            _ => (room, FinishReason::ContextFull),
        };
        Ok(Terms {
            tokenizer: self.tokenizer.clone(),
            arrived: checked.arrived,
            prompt_keys: images.keys(&tokens).map(Arc::new),
            prompt: Arc::new(tokens),
            images,
            snapshot_points,
            max_tokens,
            limit_reason,
            min_tokens: request.min_tokens,
            stop_ids: self.stop_ids(request),
            logit_bias: checked.logit_bias.clone(),
            logprobs: request.logprobs.map(|top| top.min(MAX_LOGPROBS)),
            scores_prompt: request.scores_prompt,
            salt: request.salt(),
        })
    }

    fn stop_ids(&self, request: &Request) -> Vec<(u32, String)> {
        let mut stop_ids = Vec::new();
        for stop in &request.stop {
            if let Some(id) = self.tokenizer.control_id(stop) {
                stop_ids.push((id, stop.clone()));
            }
        }
        for &id in &request.stop_ids {
            stop_ids.push((id, String::from_utf8_lossy(self.tokenizer.spelling(id)).into()));
        }
        stop_ids
    }
}
