//! `/page/status`: all that the page shows of the library. It loads no model.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use hf2q_library::LibraryModel;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::exchange;
use crate::service::Service;

pub(super) async fn answer(State(service): State<Arc<Service>>) -> Result<Json<Value>, ApiError> {
    exchange::current().note_routine();
    let library = &service.models.library;
    let models = service.models.list().await?;
    let loaded = service.models.loaded();
    let describe = |model: &Arc<LibraryModel>| {
        let facts = &model.facts;
        let in_memory = loaded.iter().find(|loaded| loaded.model.id == model.id);
        json!({
            "id": model.id,
            "task": facts.task.name(),
            "family": facts.family,
            "preset": facts.preset,
            "parameters": facts.parameters,
            "bytes": facts.bytes,
            "context": model.context(),
            "sees": facts.takes_images,
            "thinks": facts.thinks,
            "calls_tools": facts.calls_tools,
            "infills": facts.infills,
            "removable": library.is_removable(model),
            "loaded": in_memory.map(|loaded| json!({"bytes": loaded.bytes, "gpu_bytes": loaded.gpu_bytes})),
        })
    };
    Ok(Json(
        json!({"models": models.iter().map(describe).collect::<Value>(), "can_pull": library.offers_all()}),
    ))
}
