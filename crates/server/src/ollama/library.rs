//! The routes that list, describe and remove models.

use std::fmt::Write;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::extract::State;
use hf2q_engine::Defaults;
use hf2q_library::{LibraryModel, LoadedModel, ModelFacts, ModelTask};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::fields::{ModelFields, NamedModel, tidied};
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::options::spell_sampling;
use crate::service::Service;
use crate::unsupported::{Unsupported, is_empty, is_false};

/// Clients choose their features by it, so it is the release that conformance runs, and not hf2q's.
const VERSION: &str = "0.24.0";
/// Ollama gives a model that stays loaded a date centuries ahead.
const NEVER: Duration = Duration::from_secs(200 * 365 * 86400);

const UNSUPPORTED: &[Unsupported] = &[
    ("template", "a template in Go's syntax", is_empty),
    ("verbose", "the vocabulary and the tensors", is_false),
];

/// What is given here is shown in place of the model's own.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct ShowFields {
    system: String,
    options: Map<String, Value>,
}

pub(super) async fn version() -> Json<Value> {
    Json(json!({"version": VERSION}))
}

pub(super) async fn tags(State(service): State<Arc<Service>>) -> Result<Json<Value>, ApiError> {
    let models: Value = service.models.list().await?.iter().map(|model| describe(model)).collect();
    Ok(Json(json!({"models": models})))
}

pub(super) async fn loaded(State(service): State<Arc<Service>>) -> Json<Value> {
    let describe = |loaded: LoadedModel| {
        let mut entry = describe(&loaded.model);
        entry["size"] = loaded.bytes.into();
        entry["size_vram"] = loaded.gpu_bytes.into();
        entry["context_length"] = loaded.model.context().into();
        entry["expires_at"] = date(loaded.expires.unwrap_or_else(|| SystemTime::now() + NEVER)).into();
        entry
    };
    Json(json!({"models": service.models.loaded().into_iter().map(describe).collect::<Value>()}))
}

pub(super) async fn show(
    State(service): State<Arc<Service>>,
    body: JsonBody,
) -> Result<Json<Value>, ApiError> {
    body.refuse(UNSUPPORTED)?;
    let fields: ShowFields = body.parse()?;
    let model = NamedModel::find(&service, &body).await?.model;
    let own = service.models.details(&model).await?;
    let mut info: Value = own.metadata.iter().map(|(key, value)| (key, json!(value))).collect();
    info["general.parameter_count"] = model.facts.parameters.into();
    // Clients size their prompts by it, so it is the context that they will get.
    info[format!("{}.context_length", model.facts.family)] = model.context().into();
    let defaults = &model.settings.defaults;
    let system = Some(fields.system).filter(|text| !text.is_empty()).or(defaults.system.clone());
    Ok(Json(json!({
        "modified_at": date(model.facts.modified),
        "details": details(&model.facts),
        "capabilities": capabilities(&model.facts),
        "license": info["general.license"].as_str().unwrap_or_default(),
        "template": own.template.unwrap_or_default(),
        "system": system.unwrap_or_default(),
        "parameters": parameters(defaults, &fields.options),
        "modelfile": format!("FROM {}\n", model.id),
        "model_info": info,
    })))
}

pub(super) async fn delete(
    State(service): State<Arc<Service>>,
    body: JsonBody,
) -> Result<Json<Value>, ApiError> {
    service.models.remove(body.parse::<ModelFields>()?.name()?).await?;
    Ok(Json(json!({})))
}

fn date(time: SystemTime) -> String {
    Timestamp::try_from(time).unwrap_or_default().to_string()
}

fn describe(model: &LibraryModel) -> Value {
    json!({
        "name": model.id,
        "model": model.id,
        "modified_at": date(model.facts.modified),
        "size": model.facts.bytes,
        "digest": model.facts.digest,
        "details": details(&model.facts),
        "capabilities": capabilities(&model.facts),
    })
}

fn details(facts: &ModelFacts) -> Value {
    let parameters = facts.parameters as f64;
    let size = if parameters < 1e9 {
        format!("{:.2}M", parameters / 1e6)
    } else {
        format!("{:.1}B", parameters / 1e9)
    };
    json!({
        "parent_model": "",
        "format": "gguf",
        "family": facts.family,
        "families": [facts.family],
        "parameter_size": size,
        "quantization_level": facts.preset.as_ref().map_or("unknown".to_owned(), |preset| preset.to_uppercase()),
    })
}

/// A model whose template knows no tools is told of them in its prompt, so every chat model has `tools`.
fn capabilities(facts: &ModelFacts) -> Vec<&'static str> {
    let generates = facts.task == ModelTask::Generate;
    let all = [
        ("completion", generates),
        ("tools", generates),
        ("insert", generates && facts.infills),
        ("vision", facts.takes_images),
        ("thinking", generates && facts.thinks),
        ("embedding", facts.task == ModelTask::Embed),
        ("rerank", facts.task == ModelTask::Rerank),
    ];
    all.into_iter().filter(|(_, has)| *has).map(|(name, _)| name).collect()
}

/// A line for each value, as in a Modelfile.
fn parameters(defaults: &Defaults, asked: &Map<String, Value>) -> String {
    let mut values = spell_sampling(&defaults.sampling);
    values.extend(defaults.max_tokens.map(|tokens| ("num_predict".to_owned(), tokens.into())));
    values.insert("stop".to_owned(), defaults.stop.clone().into());
    if let Value::Object(asked) = tidied(asked) {
        values.extend(asked);
    }
    let mut lines = String::new();
    for (name, value) in &values {
        for item in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            _ = writeln!(lines, "{name} {item}");
        }
    }
    lines
}
