//! What `vllm-router` asks of a replica: a request's token ids, by which it finds the replica that has them cached,
//! and the load.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use hf2q_engine::Request;
use serde_json::{Value, json};

use crate::anthropic::{self, MessagesFields};
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::metrics::total_load;
use crate::openai::chat::{self, ChatFields};
use crate::openai::completions::{self, CompletionFields};
use crate::options::GenerationOptions;
use crate::responses::{self, ResponsesFields};
use crate::route::{ApiRoute, ReplyShape};
use crate::service::{Asked, PromptReader, Service};
use crate::{cost, exchange};

pub(crate) fn routes() -> Vec<ApiRoute> {
    let ids = ReplyShape::Json(&[("token_ids", "array")]);
    let rendering = [
        ApiRoute::post("/v1/chat/completions/render", "A chat request's token ids", chat, ids)
            .reading::<ChatFields>(),
        ApiRoute::post("/v1/responses/render", "A Responses request's token ids", response, ids)
            .reading::<ResponsesFields>(),
        ApiRoute::post("/v1/messages/render", "A Messages request's token ids", message, ids)
            .reading::<MessagesFields>(),
        ApiRoute::post(
            "/v1/completions/render",
            "The token ids of each prompt",
            completion,
            ReplyShape::Text("application/json"),
        )
        .reading::<CompletionFields>(),
    ];
    let load = ApiRoute::get(
        "/get_load",
        "The requests in progress",
        load,
        ReplyShape::Json(&[("load", "integer")]),
    );
    rendering.into_iter().map(ApiRoute::reading::<GenerationOptions>).chain([load]).collect()
}

async fn reader(service: Arc<Service>, body: &JsonBody) -> Result<PromptReader, ApiError> {
    service.reader(body.get("model").and_then(Value::as_str)).await
}

async fn render(reader: &PromptReader, asked: Asked) -> Result<Value, ApiError> {
    let ids = reader.tokenize(asked, "prompt").await?;
    exchange::current().draw(cost::of_tokens(ids.len(), false)).await?;
    Ok(json!({"model": reader.id, "token_ids": ids}))
}

async fn chat(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let (asked, _) = chat::read(&body, &mut GenerationOptions::read(&body)?)?;
    render(&reader(service, &body).await?, asked).await.map(Json)
}

async fn response(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let (asked, _) = responses::read(&body, &mut GenerationOptions::read(&body)?)?;
    render(&reader(service, &body).await?, asked).await.map(Json)
}

async fn message(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let (asked, _) = anthropic::read(&body, &mut GenerationOptions::read(&body)?)?;
    render(&reader(service, &body).await?, asked).await.map(Json)
}

async fn completion(
    State(service): State<Arc<Service>>,
    body: JsonBody,
) -> Result<Json<Vec<Value>>, ApiError> {
    let reader = reader(service, &body).await?;
    let mut rendered = Vec::new();
    for prompt in completions::prompts_of(&reader, &body).await? {
        rendered.push(render(&reader, Request { prompt, ..Request::default() }.into()).await?);
    }
    Ok(Json(rendered))
}

async fn load(State(service): State<Arc<Service>>) -> Json<Value> {
    Json(json!({"load": total_load(&service.models.loaded(), |load| load.running + load.waiting)}))
}
