//! `/tokenize` and `/detokenize`, with the field names of both vLLM and llama.cpp.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use hf2q_engine::{Prompter, Refusal};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::body::JsonBody;
use crate::error::ApiError;
use crate::openai::chat;
use crate::options::GenerationOptions;
use crate::route::{ApiRoute, ReplyShape};
use crate::service::Service;
use crate::{cost, exchange};

pub(crate) fn routes() -> Vec<ApiRoute> {
    let tokens = ReplyShape::Json(&[("tokens", "array"), ("count", "integer"), ("max_model_len", "integer")]);
    vec![
        ApiRoute::post("/tokenize", "The ids of a text, or of a chat request's prompt", tokenize, tokens)
            .reading::<TokenizeFields>(),
        ApiRoute::post(
            "/detokenize",
            "The text of ids",
            detokenize,
            ReplyShape::Json(&[("prompt", "string")]),
        )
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
    /// False takes a control token that is spelled in the text for text.
    parse_special: Option<bool>,
    /// Gives each token as its `id` and its `piece`.
    #[serde(default)]
    with_pieces: bool,
}

#[derive(Deserialize, JsonSchema)]
struct DetokenizeFields {
    model: Option<String>,
    tokens: Vec<u32>,
}

async fn tokenize(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let TokenizeFields { model, prompt, content, add_special_tokens, parse_special, with_pieces } =
        body.parse()?;
    let adds_start = add_special_tokens.unwrap_or(prompt.is_some());
    let text = prompt.or(content);
    if text.is_none() && body.get("messages").is_none() {
        return Err(ApiError::missing("prompt"));
    }
    let reader = service.reader(model.as_deref()).await?;
    let ids = match text {
        Some(text) => {
            let reads_controls = parse_special != Some(false);
            reader.ask("prompt", move |prompter| encode(prompter, &text, adds_start, reads_controls)).await?
        }
        None => reader.tokenize(chat::read(&body, &mut GenerationOptions::read(&body)?)?.0, "prompt").await?,
    };
    exchange::current().draw(cost::of_tokens(ids.len(), with_pieces)).await?;
    let context = reader.context();
    let describe = move |prompter: &Prompter| {
        let token =
            |&id: &u32| if with_pieces { json!({"id": id, "piece": piece(prompter, id)}) } else { id.into() };
        let tokens: Value = ids.iter().map(token).collect();
        Ok(Json(json!({"count": ids.len(), "max_model_len": context, "tokens": tokens})))
    };
    reader.ask("prompt", describe).await
}

fn encode(
    prompter: &Prompter,
    text: &str,
    adds_start: bool,
    reads_controls: bool,
) -> Result<Vec<u32>, Refusal> {
    let tokenizer = prompter.tokenizer();
    Ok(match (reads_controls, adds_start) {
        (true, true) => tokenizer.encode_prompt(text)?,
        (true, false) => tokenizer.encode_bare(text)?,
        (false, true) => tokenizer.bos_to_add().into_iter().chain(tokenizer.encode_plain(text)?).collect(),
        (false, false) => tokenizer.encode_plain(text)?,
    })
}

/// A token's text, or its bytes if it holds a part of a character.
fn piece(prompter: &Prompter, id: u32) -> Value {
    let bytes = prompter.tokenizer().spelling(id);
    str::from_utf8(bytes).map_or_else(|_| bytes.into(), Value::from)
}

async fn detokenize(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let DetokenizeFields { model, tokens } = body.parse()?;
    let text = service
        .reader(model.as_deref())
        .await?
        .ask("tokens", move |prompter| prompter.detokenize(&tokens))
        .await?;
    Ok(Json(json!({"prompt": text, "content": text})))
}
