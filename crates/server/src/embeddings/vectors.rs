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

use super::Head;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::service::{Service, blocking};

#[derive(Deserialize, JsonSchema)]
pub(super) struct EmbeddingFields {
    input: Option<Inputs>,
    dimensions: Option<NonZeroUsize>,
    #[serde(default)]
    encoding_format: Encoding,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum Input {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string, an array of token ids, or an array of those")]
enum Inputs {
    Batch(Vec<Input>),
    One(Input),
}

#[derive(Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    #[default]
    Float,
    /// Of little-endian f32.
    Base64,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Float(Vec<f32>),
    Base64(String),
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
struct Reply {
    #[serde(flatten)]
    head: Head,
    data: Vec<Item>,
}

pub(super) async fn answer(
    State(service): State<Arc<Service>>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let EmbeddingFields { input, dimensions, encoding_format } = body.parse()?;
    let inputs = match input.ok_or_else(|| ApiError::missing("input"))? {
        Inputs::Batch(inputs) => inputs,
        Inputs::One(input) => vec![input],
    };
    let passage = |input| match input {
        Input::Text(text) => Passage::Text(text),
        Input::Tokens(ids) => Passage::Tokens(ids),
    };
    let task = Task::Embed { inputs: inputs.into_iter().map(passage).collect(), dimensions };
    let (head, vectors) = super::run(service, body, task).await?;
    // A large batch is millions of numbers to spell.
    blocking(move || {
        let item =
            |(index, vector)| Item { object: "embedding", index, embedding: encoding_format.spell(vector) };
        Ok(Json(Reply { head, data: vectors.into_iter().enumerate().map(item).collect() }).into_response())
    })
    .await
}

impl Encoding {
    fn spell(self, vector: Vec<f32>) -> Vector {
        match self {
            Self::Float => Vector::Float(vector),
            Self::Base64 => Vector::Base64(
                STANDARD.encode(vector.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>()),
            ),
        }
    }
}
