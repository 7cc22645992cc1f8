//! What `vllm-router` asks of a replica: a request's token ids, by which it finds the replica that has them cached,
//! and the load.

use std::fmt::Write;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use hf2q_engine::{Load, Request};
use hf2q_library::ModelPool;
use serde_json::{Value, json};

use crate::anthropic::{self, MessagesFields};
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::openai::chat::{self, ChatFields};
use crate::openai::completions::{self, CompletionFields};
use crate::options::Options;
use crate::responses::{self, ResponsesFields};
use crate::routes::{Answer, Route};
use crate::service::{Asked, Generator, Service};

pub(crate) fn routes() -> Vec<Route> {
    let ids = Answer::Json(&[("token_ids", "array")]);
    let rendering = [
        Route::post("/v1/chat/completions/render", "A chat request's token ids", chat, ids)
            .reading::<ChatFields>(),
        Route::post("/v1/responses/render", "A Responses request's token ids", response, ids)
            .reading::<ResponsesFields>(),
        Route::post("/v1/messages/render", "A Messages request's token ids", message, ids)
            .reading::<MessagesFields>(),
        Route::post(
            "/v1/completions/render",
            "The token ids of each prompt",
            completion,
            Answer::Text("application/json"),
        )
        .reading::<CompletionFields>(),
    ];
    let load =
        Route::get("/get_load", "The requests in progress", load, Answer::Json(&[("load", "integer")]));
    rendering.into_iter().map(Route::reading::<Options>).chain([load]).collect()
}

async fn generator(service: Arc<Service>, body: &JsonBody) -> Result<Generator, ApiError> {
    service.generator(body.get("model").and_then(Value::as_str)).await
}

async fn render(generator: &Generator, asked: Asked) -> Result<Value, ApiError> {
    Ok(json!({"model": generator.id, "token_ids": generator.tokenize(asked, "prompt").await?}))
}

async fn chat(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let (asked, _) = chat::read(&body, &mut Options::read(&body)?)?;
    render(&generator(service, &body).await?, asked).await.map(Json)
}

async fn response(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let (asked, _) = responses::read(&body, &mut Options::read(&body)?)?;
    render(&generator(service, &body).await?, asked).await.map(Json)
}

async fn message(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let (asked, _) = anthropic::read(&body, &mut Options::read(&body)?)?;
    render(&generator(service, &body).await?, asked).await.map(Json)
}

async fn completion(
    State(service): State<Arc<Service>>,
    body: JsonBody,
) -> Result<Json<Vec<Value>>, ApiError> {
    let generator = generator(service, &body).await?;
    let mut rendered = Vec::new();
    for prompt in completions::prompts_of(&generator, &body).await? {
        rendered.push(render(&generator, Request { prompt, ..Request::default() }.into()).await?);
    }
    Ok(Json(rendered))
}

fn total(pool: &ModelPool, part: fn(&Load) -> usize) -> usize {
    pool.models().iter().filter_map(|model| model.inspect(|engine| part(&engine.load()))).sum()
}

async fn load(State(service): State<Arc<Service>>) -> Json<Value> {
    Json(json!({"load": total(&service.models.generators, |load| load.running + load.waiting)}))
}

/// Three gauges under vLLM's names, for all the models together, in Prometheus's text form.
pub(crate) fn gauges(pool: &ModelPool) -> String {
    let used = total(pool, |load| load.pages_running) as f64 / total(pool, |load| load.pages).max(1) as f64;
    let gauges = [
        ("num_requests_running", total(pool, |load| load.running) as f64),
        ("num_requests_waiting", total(pool, |load| load.waiting) as f64),
        ("kv_cache_usage_perc", used),
    ];
    gauges.iter().fold(String::new(), |mut text, (name, value)| {
        _ = writeln!(text, "# TYPE vllm:{name} gauge\nvllm:{name}{{engine=\"0\"}} {value}");
        text
    })
}
