//! `/tokenize` and `/detokenize`, with the field names of both vLLM and llama.cpp.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use hf2q_engine::{Prompt, Request};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::body::JsonBody;
use crate::error::ApiError;
use crate::images::Gallery;
use crate::openai::chat::ChatFields;
use crate::options::Options;
use crate::routes::{Answer, Route};
use crate::service::Service;

pub(crate) fn routes() -> Vec<Route> {
    let tokens = Answer::Json(&[("tokens", "array"), ("count", "integer"), ("max_model_len", "integer")]);
    vec![
        Route::post("/tokenize", "The ids of a text, or of a chat request's prompt", tokenize, tokens)
            .reading::<TokenizeFields>(),
        Route::post("/detokenize", "The text of ids", detokenize, Answer::Json(&[("prompt", "string")]))
            .reading::<DetokenizeFields>(),
    ]
}

/// With `messages` in place of a text, it takes the fields of a chat request.
#[derive(Deserialize, JsonSchema)]
struct TokenizeFields {
    model: Option<String>,
    /// The start token is added, if the model has one.
    prompt: Option<String>,
    /// Nothing is added.
    content: Option<String>,
    #[serde(alias = "add_special")]
    add_special_tokens: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
struct DetokenizeFields {
    model: Option<String>,
    tokens: Vec<u32>,
}

pub(crate) fn chat_prompt(body: &JsonBody, gallery: &mut Gallery) -> Result<Prompt, ApiError> {
    let conversation = body.parse::<ChatFields>()?.conversation(gallery)?;
    Ok(body.parse::<Options>()?.request(Prompt::Chat(conversation), None, None)?.prompt)
}

async fn tokenize(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let TokenizeFields { model, prompt, content, add_special_tokens } = body.parse()?;
    let is_bare = !add_special_tokens.unwrap_or(prompt.is_some());
    let mut gallery = Gallery::default();
    let prompt = match prompt.or(content) {
        Some(text) => Prompt::Text(text),
        None if body.get("messages").is_none() => return Err(ApiError::missing("prompt")),
        None => chat_prompt(&body, &mut gallery)?,
    };
    let generator = service.generator(model.as_deref()).await?;
    let Request { prompt, images, .. } =
        generator.with_images(Request { prompt, ..Request::default() }, gallery).await?;
    let count = move |engine: &hf2q_engine::Engine| {
        let tokens = match prompt {
            Prompt::Text(text) if is_bare => engine.tokenizer().encode_bare(&text)?,
            prompt => engine.tokenize_with_images(prompt, &images)?,
        };
        Ok(Json(json!({"count": tokens.len(), "max_model_len": engine.context(), "tokens": tokens})))
    };
    generator.ask("prompt", count).await
}

async fn detokenize(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let DetokenizeFields { model, tokens } = body.parse()?;
    let text = service
        .generator(model.as_deref())
        .await?
        .ask("tokens", move |engine| engine.detokenize(&tokens))
        .await?;
    Ok(Json(json!({"prompt": text, "content": text})))
}
