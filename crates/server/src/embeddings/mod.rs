//! The routes of encoders: OpenAI's embeddings, and reranking in the shape of Jina and Cohere.

mod rerank;
mod vectors;

use std::num::NonZeroUsize;
use std::sync::Arc;

use hf2q_engine::embed::{Answer, Request, Task};
use hf2q_library::ModelTask;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::body::JsonBody;
use crate::error::ApiError;
use crate::route::ApiRoute;
use crate::service::Service;

pub(crate) fn routes() -> Vec<ApiRoute> {
    use crate::route::ReplyShape::Json;
    vec![
        ApiRoute::post(
            "/v1/embeddings",
            "Embeddings of texts",
            vectors::answer,
            Json(&[("data", "array"), ("usage", "object")]),
        )
        .reading::<vectors::EmbeddingFields>()
        .reading::<EncoderFields>(),
        ApiRoute::post(
            "/v1/rerank",
            "Documents in order of relevance",
            rerank::answer,
            Json(&[("results", "array")]),
        )
        .reading::<rerank::RerankFields>()
        .reading::<EncoderFields>(),
    ]
}

/// The fields that both routes take.
#[derive(Deserialize, JsonSchema)]
struct EncoderFields {
    model: Option<String>,
    /// By default, the model's own setting.
    truncate: Option<bool>,
    /// vLLM's: a length, or -1 for the context. Cohere's `max_tokens_per_doc` means the same.
    #[serde(alias = "max_tokens_per_doc")]
    truncate_prompt_tokens: Option<i64>,
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: usize,
    total_tokens: usize,
}

/// What both routes' replies hold beside their results.
#[derive(Serialize)]
struct ReplyHead {
    object: &'static str,
    model: String,
    usage: Usage,
}

async fn run(
    service: Arc<Service>,
    body: JsonBody,
    task: Task,
) -> Result<(ReplyHead, Vec<Vec<f32>>), ApiError> {
    let EncoderFields { model, truncate, truncate_prompt_tokens } = body.parse()?;
    drop(body);
    let invalid = || {
        ApiError::invalid("truncate_prompt_tokens", "expected an integer from 1 up, or -1 for the context")
    };
    let wanted = if matches!(task, Task::Rerank { .. }) { ModelTask::Rerank } else { ModelTask::Embed };
    let model = service.model_for(model.as_deref(), wanted).await?;
    let truncate = match truncate_prompt_tokens {
        None => truncate.unwrap_or(model.settings.truncate).then_some(NonZeroUsize::MAX),
        Some(-1) => Some(NonZeroUsize::MAX),
        Some(length) => Some(usize::try_from(length).ok().and_then(NonZeroUsize::new).ok_or_else(invalid)?),
    };
    let Answer { vectors, tokens } = service.embed(&model, None, Request { task, truncate }).await?;
    Ok((
        ReplyHead {
            object: "list",
            model: model.id.clone(),
            usage: Usage { prompt_tokens: tokens, total_tokens: tokens },
        },
        vectors,
    ))
}
