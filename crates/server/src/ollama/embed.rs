//! `/api/embed`, and its older form `/api/embeddings`.

use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use hf2q_engine::embed::{Answer, Passage, Request, Task};
use hf2q_library::ModelTask;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::fields::{NamedModel, OllamaOptions, tidied};
use super::reply::nanoseconds;
use crate::body::{JsonBody, parse_at};
use crate::error::ApiError;
use crate::exchange;
use crate::service::Service;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct EmbedFields {
    /// With none, the model is only loaded, or with a `keep_alive` of 0, unloaded.
    input: Option<EmbedTexts>,
    /// False refuses a text that is too long, in place of cutting it.
    truncate: Option<bool>,
    dimensions: usize,
    /// Texts are cut to `num_ctx`.
    options: Map<String, Value>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct SingleEmbedFields {
    prompt: String,
    options: Map<String, Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string or an array of strings")]
enum EmbedTexts {
    One(String),
    Several(Vec<String>),
}

#[derive(Serialize)]
struct EmbedReply {
    model: String,
    embeddings: Vec<Vec<f32>>,
    total_duration: u64,
    prompt_eval_count: usize,
}

#[derive(Serialize)]
struct SingleEmbedReply {
    embedding: Vec<f32>,
}

pub(super) async fn batch(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Response, ApiError> {
    let fields = body.parse()?;
    Ok(Json(embed(&service, body, fields).await?).into_response())
}

pub(super) async fn single(
    State(service): State<Arc<Service>>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let SingleEmbedFields { prompt, options } = body.parse()?;
    let fields = EmbedFields { input: Some(EmbedTexts::One(prompt)), options, ..EmbedFields::default() };
    let embedding = embed(&service, body, fields).await?.embeddings.pop().unwrap_or_default();
    Ok(Json(SingleEmbedReply { embedding }).into_response())
}

async fn embed(service: &Service, body: JsonBody, fields: EmbedFields) -> Result<EmbedReply, ApiError> {
    let named = NamedModel::find(service, &body).await?;
    drop(body);
    named.require(ModelTask::Embed)?;
    let truncate = fields.length(named.model.context())?;
    let inputs = match fields.input {
        Some(EmbedTexts::One(text)) if !text.is_empty() => vec![Passage::Text(text)],
        Some(EmbedTexts::Several(texts)) => texts.into_iter().map(Passage::Text).collect(),
        _ => Vec::new(),
    };
    let answer = if inputs.is_empty() {
        named.load_or_unload(service).await?;
        Answer { vectors: Vec::new(), tokens: 0 }
    } else {
        let task = Task::Embed { inputs, dimensions: NonZeroUsize::new(fields.dimensions) };
        service.embed(&named.model, named.keep_alive, Request { task, truncate }).await?
    };
    Ok(EmbedReply {
        model: named.model.id.clone(),
        embeddings: answer.vectors,
        total_duration: nanoseconds(exchange::current().arrived.elapsed()),
        prompt_eval_count: answer.tokens,
    })
}

impl EmbedFields {
    /// What each text is cut to, if it may be cut.
    fn length(&self, context: usize) -> Result<Option<NonZeroUsize>, ApiError> {
        let window = parse_at::<OllamaOptions>(&tidied(&self.options), "options")?.window();
        match (self.truncate, window) {
            (Some(false), Some(window)) if window < context => {
                Err(ApiError::unsupported("options.num_ctx", "a shorter context in which nothing is cut"))
            }
            (Some(false), _) => Ok(None),
            (_, window) => Ok(NonZeroUsize::new(window.unwrap_or(usize::MAX))),
        }
    }
}
