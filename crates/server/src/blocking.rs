//! The bridge from async code to work that takes a while.

use hf2q_text::Cancellation;

use crate::budget::LARGE_BYTES;
use crate::error::ApiError;
use crate::exchange;

struct CancelOnDrop(Cancellation);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

/// Runs a request's work on a thread of its own. If the client leaves, work that has not begun never does, and a
/// template or a tokenizer stops where it is.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let exchange = exchange::current();
    let mut turn = None;
    if exchange.held_bytes() > LARGE_BYTES {
        turn = exchange.commons.large_turns.clone().acquire_owned().await.ok();
    }
    let cancellation = Cancellation::default();
    let _guard = CancelOnDrop(cancellation.clone());
    let joined = tokio::task::spawn_blocking(move || {
        // Its memory and its turn return when the work has really ended.
        let _held = (exchange, turn);
        cancellation.run(work)
    });
    let done = joined.await.map_err(ApiError::internal)?;
    done.ok_or_else(|| ApiError::internal(hf2q_text::Error::Cancelled))?
}
