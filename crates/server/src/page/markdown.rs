//! `/page/markdown`: the trees of answers that the browser has stored as text.

use axum::body::Bytes;
use axum::http::header;
use axum::response::IntoResponse;
use serde::Deserialize;

use crate::blocking::blocking;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::exchange;

/// The memory for a byte of text that is all marks: the parser's tree, ours, and its JSON.
const TREE_BYTES: usize = 96;

#[derive(Deserialize)]
struct MarkdownFields {
    texts: Vec<String>,
}

pub(super) async fn answer(body: JsonBody) -> Result<impl IntoResponse, ApiError> {
    let MarkdownFields { texts } = body.parse()?;
    exchange::current().draw(TREE_BYTES * texts.iter().map(String::len).sum::<usize>()).await?;
    exchange::current().note_routine();
    let json = blocking(move || {
        let trees: Vec<_> = texts.iter().map(|text| hf2q_markdown::parse(text)).collect();
        serde_json::to_vec(&trees).map_err(ApiError::internal)
    });
    Ok(([(header::CONTENT_TYPE, "application/json")], Bytes::from(json.await?)))
}
