//! The routes that describe the server. None of them loads a model.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use hf2q_library::LibraryModel;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::guard::OPEN_PATHS;
use crate::metrics;
use crate::route::{ApiRoute, ReplyShape};
use crate::service::Service;

pub(crate) fn routes() -> Vec<ApiRoute> {
    let [health, ready] = OPEN_PATHS;
    let status = ReplyShape::Json(&[("status", "string")]);
    vec![
        ApiRoute::get(
            health,
            "200 while the process answers",
            async || Json(json!({"status": "ok"})),
            status,
        ),
        ApiRoute::get(ready, "200 while every model can answer", readiness, status),
        ApiRoute::get(
            "/metrics",
            "Prometheus metrics",
            figures,
            ReplyShape::Text("application/openmetrics-text"),
        ),
        ApiRoute::get("/v1/models", "The models", models, ReplyShape::Json(&[("data", "array")])),
        ApiRoute::get(
            "/v1/models/{*id}",
            "One model",
            model,
            ReplyShape::Json(&[("id", "string"), ("max_model_len", "integer")]),
        ),
    ]
}

async fn readiness(State(service): State<Arc<Service>>) -> Result<Json<Value>, ApiError> {
    match service.models.library.broken() {
        0 => Ok(Json(json!({"status": "ok"}))),
        // This route needs no key, so it names no model.
        count => Err(ApiError::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "engine_stopped",
            format!("{count} of the models failed and could not be started again. The log says why"),
        )),
    }
}

async fn figures(State(service): State<Arc<Service>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], service.metrics.text(&service.models.library))
}

fn describe(service: &Service, model: &LibraryModel) -> Value {
    json!({
        "id": model.id,
        "object": "model",
        "created": service.started,
        "owned_by": "hf2q",
        "max_model_len": model.context(),
        "task": model.facts.task.name(),
        "input_modalities": if model.facts.takes_images { &["text", "image"][..] } else { &["text"] },
        "type": "model",
        "display_name": model.id,
    })
}

async fn models(State(service): State<Arc<Service>>) -> Result<Json<Value>, ApiError> {
    let data: Value = service.models.list().await?.iter().map(|model| describe(&service, model)).collect();
    Ok(Json(json!({"object": "list", "data": data, "has_more": false})))
}

async fn model(
    State(service): State<Arc<Service>>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let id = id.map(|Path(id)| id).unwrap_or_default();
    let model = service.models.find(Some(&id), None).await?;
    service.models.library.settle_context(&model).await;
    Ok(Json(describe(&service, &model)))
}
