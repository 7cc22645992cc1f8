//! The bridge from async code to work that takes a while.

use axum::http::StatusCode;

use crate::error::ApiError;

/// Runs work that would hold up the thread which moves every client's bytes.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let joined = tokio::task::spawn_blocking(work).await;
    joined.map_err(|error| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", error))?
}
