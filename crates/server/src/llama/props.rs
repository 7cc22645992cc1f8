//! `/props`. It loads no weights.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::Uri;
use hf2q_library::ModelTask;
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::exchange;
use crate::options::spell_sampling;
use crate::service::Service;

pub(super) async fn answer(State(service): State<Arc<Service>>, uri: Uri) -> Result<Json<Value>, ApiError> {
    let name = uri.query().unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("model="));
    let name = name.map(|name| percent_decode_str(&name.replace('+', " ")).decode_utf8_lossy().into_owned());
    let model = service.models.find(name.as_deref(), Some(ModelTask::Generate)).await?;
    exchange::current().note_model(&model.id);
    let details = service.models.details(&model).await?;
    let prompter = service.models.prompter(&model).await?;
    let spelling = |key: &str| {
        let id = details.metadata.get(key).and_then(|id| id.as_u64());
        String::from_utf8_lossy(id.map_or(&[], |id| prompter.tokenizer().spelling(id as u32)))
    };
    let defaults = &model.settings.defaults;
    let mut params = spell_sampling(&defaults.sampling);
    params.insert("n_predict".to_owned(), defaults.max_tokens.map_or(json!(-1), Value::from));
    params.insert("stop".to_owned(), defaults.stop.clone().into());
    Ok(Json(json!({
        "default_generation_settings": {"n_ctx": prompter.context(), "params": params},
        "total_slots": model.slots(),
        "model_alias": model.id,
        // Clients show it as the model's name. The file's place is the server's own business.
        "model_path": model.id,
        "modalities": {"vision": model.facts.takes_images, "audio": false},
        "bos_token": spelling("tokenizer.ggml.bos_token_id"),
        "eos_token": spelling("tokenizer.ggml.eos_token_id"),
        "chat_template": details.template.as_deref().unwrap_or_default(),
        "build_info": concat!("hf2q-", env!("CARGO_PKG_VERSION")),
    })))
}
