//! `/v1/embeddings`.

use std::num::NonZeroUsize;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use hf2q_engine::embed::{Passage, Task};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ReplyHead;
use crate::blocking::blocking;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::service::Service;

#[derive(Deserialize, JsonSchema)]
pub(super) struct EmbeddingFields {
    input: Option<EmbeddingInputs>,
    dimensions: Option<NonZeroUsize>,
    #[serde(default)]
    encoding_format: EncodingFormat,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum EmbeddingInput {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string, an array of token ids, or an array of those")]
enum EmbeddingInputs {
    Batch(Vec<EmbeddingInput>),
    One(EmbeddingInput),
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum EncodingFormat {
    #[default]
    Float,
    /// Of little-endian f32.
    Base64,
}

#[derive(Serialize)]
#[serde(untagged)]
enum SpelledVector {
    Float(Vec<f32>),
    Base64(String),
}

#[derive(Serialize)]
struct EmbeddingItem {
    object: &'static str,
    index: usize,
    embedding: SpelledVector,
}

#[derive(Serialize)]
struct EmbeddingReply {
    #[serde(flatten)]
    head: ReplyHead,
    data: Vec<EmbeddingItem>,
}

pub(super) async fn answer(
    State(service): State<Arc<Service>>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let EmbeddingFields { input, dimensions, encoding_format } = body.parse()?;
    let inputs = match input.ok_or_else(|| ApiError::missing("input"))? {
        EmbeddingInputs::Batch(inputs) => inputs,
        EmbeddingInputs::One(input) => vec![input],
    };
    let passage = |input| match input {
        EmbeddingInput::Text(text) => Passage::Text(text),
        EmbeddingInput::Tokens(ids) => Passage::Tokens(ids),
    };
    let task = Task::Embed { inputs: inputs.into_iter().map(passage).collect(), dimensions };
    let (head, vectors) = super::run(service, body, task).await?;
    // A large batch is millions of numbers to spell.
    blocking(move || {
        let item = |(index, vector)| EmbeddingItem {
            object: "embedding",
            index,
            embedding: encoding_format.spell(vector),
        };
        Ok(Json(EmbeddingReply { head, data: vectors.into_iter().enumerate().map(item).collect() })
            .into_response())
    })
    .await
}

impl EncodingFormat {
    fn spell(self, vector: Vec<f32>) -> SpelledVector {
        match self {
            Self::Float => SpelledVector::Float(vector),
            Self::Base64 => SpelledVector::Base64(
                STANDARD.encode(vector.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>()),
            ),
        }
    }
}
