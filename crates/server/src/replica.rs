//! What `vllm-router` asks of a replica: a request's token ids, by which it finds the replica that has them cached,
//! and the load.

use std::fmt::Write;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use hf2q_engine::{Load, Request};
use serde_json::{Value, json};

use crate::body::JsonBody;
use crate::error::ApiError;
use crate::images::Gallery;
use crate::openai::chat::ChatFields;
use crate::openai::completions::{self, CompletionFields};
use crate::options::Options;
use crate::responses::{self, ResponsesFields};
use crate::routes::{Answer, Route};
use crate::service::Service;
use crate::shelf::Shelf;
use crate::tokens;

pub(crate) fn routes() -> Vec<Route> {
    let ids = Answer::Json(&[("token_ids", "array")]);
    let rendering = [
        Route::post("/v1/chat/completions/render", "A chat request's token ids", chat, ids)
            .reading::<ChatFields>(),
        Route::post("/v1/responses/render", "A Responses request's token ids", response, ids)
            .reading::<ResponsesFields>(),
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

/// Images count as their placeholders, as they do for `/tokenize`.
async fn render(
    service: Arc<Service>,
    body: &JsonBody,
    request: Request,
    gallery: Gallery,
) -> Result<Value, ApiError> {
    let generator = service.generator(body.get("model").and_then(Value::as_str)).await?;
    let Request { prompt, images, .. } = generator.with_images(request, gallery).await?;
    let ids = generator.ask("prompt", move |engine| engine.tokenize_with_images(prompt, &images)).await?;
    Ok(json!({"model": generator.id, "token_ids": ids}))
}

async fn chat(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let mut gallery = Gallery::default();
    let prompt = tokens::chat_prompt(&body, &mut gallery)?;
    render(service, &body, Request { prompt, ..Request::default() }, gallery).await.map(Json)
}

async fn response(State(service): State<Arc<Service>>, body: JsonBody) -> Result<Json<Value>, ApiError> {
    let (request, gallery, _) = responses::read(&body, &mut body.parse()?)?;
    render(service, &body, request, gallery).await.map(Json)
}

async fn completion(
    State(service): State<Arc<Service>>,
    body: JsonBody,
) -> Result<Json<Vec<Value>>, ApiError> {
    let mut rendered = Vec::new();
    for prompt in completions::prompts_of(&body)? {
        let request = Request { prompt, ..Request::default() };
        rendered.push(render(service.clone(), &body, request, Gallery::default()).await?);
    }
    Ok(Json(rendered))
}

fn total(shelf: &Shelf, part: fn(&Load) -> usize) -> usize {
    shelf.entries.iter().filter_map(|entry| entry.inspect(|engine| part(&engine.load()))).sum()
}

async fn load(State(service): State<Arc<Service>>) -> Json<Value> {
    Json(json!({"load": total(&service.models.generators, |load| load.running + load.waiting)}))
}

/// Three gauges under vLLM's names, for all the models together, in Prometheus's text form.
pub(crate) fn gauges(shelf: &Shelf) -> String {
    let used = total(shelf, |load| load.pages_running) as f64 / total(shelf, |load| load.pages).max(1) as f64;
    let gauges = [
        ("num_requests_running", total(shelf, |load| load.running) as f64),
        ("num_requests_waiting", total(shelf, |load| load.waiting) as f64),
        ("kv_cache_usage_perc", used),
    ];
    gauges.iter().fold(String::new(), |mut text, (name, value)| {
        _ = writeln!(text, "# TYPE vllm:{name} gauge\nvllm:{name}{{engine=\"0\"}} {value}");
        text
    })
}
