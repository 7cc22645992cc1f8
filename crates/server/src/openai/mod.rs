//! OpenAI's Chat Completions, Completions and Models routes.

mod chat;
mod options;
mod reply;

use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};
use hf2q_engine::Prompt;
use serde::Deserialize;
use serde_json::{Value, json};

use self::options::Options;
use self::reply::Route;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::service::{Models, Served, Service};

/// OpenAI's default for `/v1/completions`.
const COMPLETION_TOKENS: NonZeroUsize = NonZeroUsize::new(16).unwrap();

pub(crate) fn routes() -> Router<Arc<Service>> {
    Router::new()
        .route("/v1/chat/completions", post(chat_completions))
        .route("/v1/completions", post(completions))
        .route("/v1/models", get(models))
        .route("/v1/models/{*id}", get(model))
}

async fn chat_completions(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Response, ApiError> {
    let (options, prompt) = (Options::read(&body)?, Prompt::Chat(chat::read(&body)?));
    drop(body);
    reply::answer(service, Route::Chat, options, prompt).await
}

#[derive(Deserialize)]
struct CompletionFields {
    prompt: Option<Prompts>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or an array of token ids")]
enum OnePrompt {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or an array of token ids")]
enum Prompts {
    One(OnePrompt),
    Batch(Vec<OnePrompt>),
}

async fn completions(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Response, ApiError> {
    let mut options = Options::read(&body)?;
    options.max_tokens.get_or_insert(COMPLETION_TOKENS);
    let prompt = match body.parse::<CompletionFields>()?.prompt.ok_or_else(|| ApiError::missing("prompt"))? {
        Prompts::One(prompt) => prompt,
        Prompts::Batch(prompts) => match <[OnePrompt; 1]>::try_from(prompts) {
            Ok([prompt]) => prompt,
            Err(_) => {
                return Err(ApiError::invalid("prompt", "it holds several prompts. Send a request for each"));
            }
        },
    };
    let prompt = match prompt {
        OnePrompt::Text(text) => Prompt::Text(text),
        OnePrompt::Tokens(ids) => Prompt::Tokens(ids),
    };
    drop(body);
    reply::answer(service, Route::Completions, options, prompt).await
}

fn describe(service: &Service) -> impl Iterator<Item = Value> {
    let describe = |id: &str, context: usize, task: &str| {
        json!({
            "id": id,
            "object": "model",
            "created": service.started,
            "owned_by": "hf2q",
            "max_model_len": context,
            "task": task,
        })
    };
    let Models { generator, embedders } = &service.models;
    let generator =
        generator.iter().map(move |Served { id, model }| describe(id, model.context(), "generate"));
    generator.chain(embedders.iter().map(move |Served { id, model }| {
        describe(id, model.context(), if model.reranks() { "rerank" } else { "embed" })
    }))
}

async fn models(State(service): State<Arc<Service>>) -> Json<Value> {
    Json(json!({"object": "list", "data": describe(&service).collect::<Value>()}))
}

async fn model(
    State(service): State<Arc<Service>>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let found = id.ok().and_then(|Path(id)| describe(&service).find(|model| model["id"] == id));
    found.map(Json).ok_or_else(|| ApiError::unknown_model(service.models.ids()))
}
