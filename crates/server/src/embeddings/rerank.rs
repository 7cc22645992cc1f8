//! `/v1/rerank`.

use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use hf2q_engine::embed::Task;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ReplyHead;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::service::Service;

#[derive(Deserialize, JsonSchema)]
pub(super) struct RerankFields {
    query: Option<RerankText>,
    documents: Option<Vec<RerankText>>,
    top_n: Option<NonZeroUsize>,
    #[serde(default)]
    return_documents: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string, or an object with `text`")]
enum RerankText {
    Plain(String),
    Object(Document),
}

#[derive(Deserialize, JsonSchema, Serialize)]
struct Document {
    text: String,
}

#[derive(Serialize)]
struct Ranked {
    index: usize,
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document>,
}

#[derive(Serialize)]
struct RerankReply {
    #[serde(flatten)]
    head: ReplyHead,
    results: Vec<Ranked>,
}

impl RerankText {
    fn into_string(self) -> String {
        let (Self::Plain(text) | Self::Object(Document { text })) = self;
        text
    }
}

pub(super) async fn answer(
    State(service): State<Arc<Service>>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let RerankFields { query, documents, top_n, return_documents } = body.parse()?;
    let query = query.ok_or_else(|| ApiError::missing("query"))?.into_string();
    let documents = documents.ok_or_else(|| ApiError::missing("documents"))?;
    let documents: Vec<String> = documents.into_iter().map(RerankText::into_string).collect();
    let mut returned = if return_documents { documents.clone() } else { Vec::new() }.into_iter();
    let (head, scores) = super::run(service, body, Task::Rerank { query, documents }).await?;

    let ranked = |(index, relevance_score)| Ranked {
        index,
        relevance_score,
        document: returned.next().map(|text| Document { text }),
    };
    let mut results: Vec<Ranked> = scores.into_iter().flatten().enumerate().map(ranked).collect();
    results.sort_by(|a, b| b.relevance_score.total_cmp(&a.relevance_score));
    results.truncate(top_n.map_or(usize::MAX, usize::from));
    Ok(Json(RerankReply { head, results }).into_response())
}
