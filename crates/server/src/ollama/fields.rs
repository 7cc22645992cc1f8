//! The fields that Ollama's routes share.
//! Invariant: a known field that would change the answer is obeyed or refused, never ignored.

use std::sync::Arc;
use std::time::Duration;

use hf2q_engine::{Conversation, Message, Prompt, Request};
use hf2q_library::{KeepAlive, LibraryModel, ModelTask};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::keep_alive::KeepAliveField;
use crate::body::{self, JsonBody, parse_at};
use crate::error::ApiError;
use crate::exchange;
use crate::format::{ResponseFormat, any_object};
use crate::images::{ImageSource, RequestImages};
use crate::openai::check_logprobs;
use crate::options::{self, GenerationOptions, Limit};
use crate::service::Service;
use crate::unsupported::{self, Unsupported, is_false};

const UNSUPPORTED: &[Unsupported] = &[
    ("shift", "a context that drops its start while the model writes", is_false),
    ("_debug_render_only", "the prompt in place of an answer", is_false),
];
const UNSUPPORTED_OPTIONS: &[Unsupported] = &[
    ("tfs_z", "another way of sampling", |z| z.as_f64().is_some_and(|z| z >= 1.0)),
    ("penalize_newline", "penalties that spare line breaks", |is_penalized| *is_penalized == true),
    ("logits_all", "every token's logits", is_false),
    ("vocab_only", "a model without its weights", is_false),
    ("embedding_only", "a model that only embeds", is_false),
];

#[derive(Deserialize, JsonSchema)]
pub(super) struct ModelFields {
    model: Option<String>,
    /// The older name for `model`.
    name: Option<String>,
    keep_alive: Option<KeepAliveField>,
}

/// The model that a request names, and how long it is to stay loaded.
pub(super) struct NamedModel {
    pub model: Arc<LibraryModel>,
    pub keep_alive: Option<KeepAlive>,
}

impl ModelFields {
    /// Go's client sends the one that it does not use as an empty string.
    pub fn name(&self) -> Result<&str, ApiError> {
        let name = self.model.iter().chain(&self.name).find(|name| !name.trim().is_empty());
        let name = name.ok_or_else(|| ApiError::missing("model"))?;
        exchange::current().note_model(name);
        Ok(name.trim())
    }
}

impl NamedModel {
    pub async fn find(service: &Service, body: &JsonBody) -> Result<Self, ApiError> {
        let fields: ModelFields = body.parse()?;
        let keep_alive = fields.keep_alive.as_ref().map(KeepAliveField::read).transpose()?;
        let model = service.models.find(Some(fields.name()?), None).await?;
        exchange::current().note_model(&model.id);
        Ok(Self { model, keep_alive })
    }

    pub fn require(&self, task: ModelTask) -> Result<(), ApiError> {
        let route = match self.model.facts.task {
            own if own == task => return Ok(()),
            ModelTask::Generate => "/api/chat",
            ModelTask::Embed => "/api/embed",
            ModelTask::Rerank => "/v1/rerank",
        };
        let message =
            format!("`{}` does not support {}. Send its requests to {route}", self.model.id, task.name());
        Err(ApiError::wrong_model(message))
    }

    /// What a request with no text asks for. Gives its `done_reason`.
    pub async fn load_or_unload(&self, service: &Service) -> Result<&'static str, ApiError> {
        if self.keep_alive == Some(KeepAlive::For(Duration::ZERO)) {
            service.models.unload(&self.model).await;
            return Ok("unload");
        }
        if self.model.facts.task == ModelTask::Generate {
            service.models.engine(&self.model, self.keep_alive).await?;
        } else {
            service.models.embedder(&self.model, self.keep_alive).await?;
        }
        Ok("load")
    }
}

/// The fields of both routes that generate.
#[derive(Deserialize, JsonSchema)]
pub(super) struct AnswerFields {
    /// True by default.
    stream: Option<bool>,
    format: Option<OllamaFormat>,
    think: Option<Think>,
    /// The sampling fields of the other routes, with `num_predict` and `num_ctx`.
    #[serde(default)]
    options: Map<String, Value>,
    /// False refuses a conversation that is too long, in place of dropping its oldest turns.
    truncate: Option<bool>,
    #[serde(default)]
    logprobs: bool,
    top_logprobs: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected \"json\", or a JSON Schema")]
enum OllamaFormat {
    Named(String),
    Schema(Map<String, Value>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected true, false, or an effort such as \"high\"")]
enum Think {
    Switch(bool),
    Effort(String),
}

/// The options that only Ollama has. Those that place a model, such as `num_gpu`, cannot change the answer.
#[derive(Deserialize)]
pub(super) struct OllamaOptions {
    num_predict: Option<i64>,
    num_ctx: Option<usize>,
}

impl OllamaOptions {
    /// The most tokens that the model is to read.
    pub fn window(&self) -> Option<usize> {
        self.num_ctx.filter(|&tokens| tokens > 0)
    }
}

/// Its clients send every option that they do not set as null.
pub(super) fn tidied(options: &Map<String, Value>) -> Value {
    let mut options = options.clone();
    body::tidy(&mut options);
    options.into()
}

impl AnswerFields {
    pub fn read(body: &JsonBody) -> Result<Self, ApiError> {
        body.refuse(UNSUPPORTED)?;
        body.parse()
    }

    pub fn is_streamed(&self) -> bool {
        self.stream.unwrap_or(true)
    }

    pub fn truncates(&self) -> bool {
        self.truncate.unwrap_or(true)
    }

    pub fn thinking(&self) -> Option<bool> {
        self.think.as_ref().map(|think| !matches!(think, Think::Switch(false)))
    }

    pub fn check_thinking(&self, model: &LibraryModel) -> Result<(), ApiError> {
        if self.thinking() == Some(true) && !model.facts.thinks {
            let problem = format!("`{}` does not support thinking. Leave it out", model.id);
            return Err(ApiError::invalid("think", problem));
        }
        Ok(())
    }

    pub fn conversation(&self, messages: Vec<Message>) -> Result<Conversation, ApiError> {
        let effort = match &self.think {
            Some(Think::Effort(name)) => options::effort(Some(name), "think")?,
            _ => None,
        };
        Ok(Conversation { thinking: self.thinking(), effort, ..Conversation::new(messages) })
    }

    /// Also gives the most tokens that the model is to read.
    pub fn request(&self, prompt: Prompt) -> Result<(Request, Option<usize>), ApiError> {
        let options = tidied(&self.options);
        unsupported::refuse(&options, "options", UNSUPPORTED_OPTIONS)?;
        let own: OllamaOptions = parse_at(&options, "options")?;
        let mut common = GenerationOptions::read_at(&options, "options")?;
        common.use_llama_penalty_window();
        let tokens = |count| usize::try_from(count).ok().filter(|&count| count > 0).unwrap_or(usize::MAX);
        let limit = own.num_predict.map(tokens).map(Limit::new);
        let mut request = common.request(prompt, limit, self.format()?)?;
        let top = check_logprobs(self.top_logprobs, "top_logprobs")?;
        request.logprobs = top.filter(|&top| top > 0).or(self.logprobs.then_some(0));
        Ok((request, own.window()))
    }

    fn format(&self) -> Result<Option<ResponseFormat>, ApiError> {
        let schema = match &self.format {
            None => return Ok(None),
            Some(OllamaFormat::Named(name)) if name.is_empty() => return Ok(None),
            Some(OllamaFormat::Named(name)) if name == "json" => any_object(),
            Some(OllamaFormat::Named(_)) => {
                return Err(ApiError::invalid("format", "expected \"json\", or a JSON Schema"));
            }
            Some(OllamaFormat::Schema(schema)) => schema.clone().into(),
        };
        Ok(Some(ResponseFormat::of_schema(schema)))
    }
}

/// A text after its images, which are in base64 at `path`.
pub(super) fn with_images(
    text: &str,
    encoded: Vec<String>,
    path: &str,
    images: &mut RequestImages,
) -> Result<String, ApiError> {
    let mut content = String::new();
    for (index, data) in encoded.into_iter().enumerate() {
        let source =
            if data.starts_with("data:") { ImageSource::Url(data) } else { ImageSource::Base64(data) };
        content += &images.add(format!("{path}[{index}]"), source)?;
    }
    Ok(content + text)
}
