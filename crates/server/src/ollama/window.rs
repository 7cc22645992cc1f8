//! Holds a prompt to `options.num_ctx`. A model's context is set when it loads, so a request can only ask for less.

use hf2q_engine::{Refusal, Request};

use crate::error::ApiError;
use crate::service::{Accepted, Generator};

/// `param` is the protocol's name for the prompt.
pub(super) async fn submit_within(
    generator: &Generator,
    request: Request,
    window: Option<usize>,
    param: &'static str,
) -> Result<Accepted, ApiError> {
    let accepted = generator.submit(request, 1, param).await?;
    let tokens = accepted.prompt.len();
    match window {
        Some(context) if tokens > context => {
            let mut error = ApiError::refused(Refusal::TooLong { tokens, context }, param);
            error.message = error.message.replace("--ctx", "options.num_ctx");
            Err(error)
        }
        _ => Ok(accepted),
    }
}
