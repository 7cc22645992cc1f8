//! An error for a client, in the shape of its protocol.
//! Invariant: a request that can never succeed gets a 4xx, because clients repeat after a 5xx.

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hf2q_engine::embed::EmbedError;
use hf2q_engine::{Failure, Refusal, Size, images};
use hf2q_text::Error as TextError;
use serde_json::{Value, json};

use crate::budget::Shortage;

/// A message may quote the request, but not megabytes of it.
const MAX_MESSAGE: usize = 600;
pub(crate) const OVERFLOW: &str = "context_length_exceeded";

#[derive(Clone, Debug)]
pub(crate) struct ApiError {
    status: StatusCode,
    pub code: &'static str,
    pub message: String,
    param: Option<String>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        let mut message = message.to_string();
        if message.len() > MAX_MESSAGE {
            let cut = message.floor_char_boundary(MAX_MESSAGE / 2)
                ..message.floor_char_boundary(message.len() - MAX_MESSAGE / 2);
            message.replace_range(cut, "…");
        }
        Self { status, code, message, param: None }
    }

    fn bad_parameter(code: &'static str, param: &str, message: impl ToString) -> Self {
        Self { param: Some(param.to_owned()), ..Self::new(StatusCode::BAD_REQUEST, code, message) }
    }

    pub fn invalid(param: &str, problem: impl std::fmt::Display) -> Self {
        Self::bad_parameter("invalid_value", param, format!("`{param}` is not valid: {problem}"))
    }

    pub fn missing(param: &str) -> Self {
        Self::bad_parameter("missing_required_parameter", param, format!("`{param}` is required"))
    }

    /// For what would change the answer, and so cannot be ignored.
    pub fn unsupported(param: &str, what: &str) -> Self {
        let message = format!("`{param}` asks for {what}, which this server does not support. Leave it out");
        Self::bad_parameter("unsupported_parameter", param, message)
    }

    pub fn image(param: &str, problem: impl std::fmt::Display) -> Self {
        Self::bad_parameter(
            "invalid_image",
            param,
            format!("the image in `{param}` is not usable: {problem}"),
        )
    }

    pub fn takes_no_images(param: &str, fault: images::PromptImageError) -> Self {
        Self::bad_parameter("unsupported_parameter", param, format!("`{param}` has an image, but {fault}"))
    }

    /// `prompt_param` is the protocol's name for the prompt.
    pub fn refused(refusal: Refusal, prompt_param: &str) -> Self {
        match &refusal {
            Refusal::Sampling(error) => Self::bad_parameter("invalid_value", error.name, &refusal),
            Refusal::Stops => Self::bad_parameter("invalid_value", "stop", refusal),
            Refusal::TooLong { .. } => Self::bad_parameter(OVERFLOW, prompt_param, refusal),
            Refusal::Bias { .. } => Self::bad_parameter("invalid_value", "logit_bias", refusal),
            Refusal::Image(_) => Self::bad_parameter("invalid_image", prompt_param, refusal),
            Refusal::Choices => Self::bad_parameter("invalid_value", "n", refusal),
            Refusal::Text(TextError::ToolChoice(_)) => {
                Self::bad_parameter("invalid_value", "tool_choice", refusal)
            }
            Refusal::Text(TextError::NoInfill) => {
                Self::bad_parameter("unsupported_parameter", "suffix", refusal)
            }
            Refusal::Text(TextError::Keyword { .. } | TextError::Grammar { .. }) => {
                Self::new(StatusCode::BAD_REQUEST, "invalid_grammar", refusal)
            }
            Refusal::QueueFull { .. } => Self::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", refusal),
            Refusal::Stopped => Self::stopped(),
            _ => Self::bad_parameter("invalid_prompt", prompt_param, refusal),
        }
    }

    /// `param` is the protocol's name for the inputs.
    pub fn embedding(fault: EmbedError, param: &str) -> Self {
        match fault {
            EmbedError::Reranks | EmbedError::Embeds => {
                Self::bad_parameter("model_not_supported", "model", fault)
            }
            EmbedError::Dimensions { .. } => Self::bad_parameter("invalid_value", "dimensions", fault),
            EmbedError::NoRoom(_) => Self::bad_parameter("invalid_value", "truncate_prompt_tokens", fault),
            EmbedError::TooLong { .. } => {
                let remedy = "in the request or in the model's settings, or serve with `--truncate`";
                Self::bad_parameter(OVERFLOW, param, format!("{fault} {remedy}"))
            }
            EmbedError::Count(_)
            | EmbedError::Empty { .. }
            | EmbedError::UnknownToken { .. }
            | EmbedError::ForeignTokens { .. }
            | EmbedError::Tokenize(_) => Self::bad_parameter("invalid_value", param, fault),
            EmbedError::QueueFull { .. } => Self::new(StatusCode::TOO_MANY_REQUESTS, "queue_full", fault),
            EmbedError::Step(_) | EmbedError::NotFinite => {
                Self::new(StatusCode::INTERNAL_SERVER_ERROR, "embedding_failed", fault)
            }
            EmbedError::Stopped => Self::stopped(),
        }
    }

    pub fn stopped() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "engine_stopped", Refusal::Stopped)
    }

    pub fn wrong_model(message: String) -> Self {
        Self::bad_parameter("model_not_supported", "model", message)
    }

    pub fn internal(cause: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", cause)
    }

    pub fn server_ends() -> Self {
        let message = "the server stopped before this request was done. Send it again";
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "server_stopping", message)
    }

    pub fn no_room_for_request(shortage: Shortage) -> Self {
        Self::no_room(shortage, StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", "Send less")
    }

    pub fn no_room_for_reply(shortage: Shortage) -> Self {
        let remedy = "Ask for fewer choices, tokens, log probabilities or inputs";
        Self::no_room(shortage, StatusCode::BAD_REQUEST, "reply_too_large", remedy)
    }

    /// The last three describe a request that could never fit.
    fn no_room(shortage: Shortage, status: StatusCode, code: &'static str, remedy: &str) -> Self {
        let Shortage::TooLarge { needed, most } = shortage else {
            let message =
                "other requests have all the memory that the server keeps for them. Try again shortly";
            return Self::new(StatusCode::TOO_MANY_REQUESTS, "memory_full", message);
        };
        let [needed, most] = [needed, most].map(|bytes| Size(bytes as u64));
        let message = format!(
            "this request needs at least {needed} of memory, and one may take {most}. {remedy}, or raise `--memory`"
        );
        Self::new(status, code, message)
    }

    pub fn reader_too_slow() -> Self {
        let message =
            "the server has no memory left for the part of this stream that is unread. Read it faster";
        Self::new(StatusCode::TOO_MANY_REQUESTS, "memory_full", message)
    }

    fn kind(&self) -> &'static str {
        match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        }
    }

    pub fn body(&self) -> Value {
        json!({"error": {"message": self.message, "type": self.kind(), "param": self.param, "code": self.code}})
    }

    /// Its command tells a missing model by these words.
    pub fn ollama_body(&self) -> Value {
        let start = if self.code == "model_not_found" { "model not found: " } else { "" };
        json!({"error": format!("{start}{}", self.message)})
    }

    pub fn anthropic_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            status if status.is_server_error() => "api_error",
            _ => self.kind(),
        };
        json!({"type": "error", "error": {"type": kind, "message": self.message}})
    }
}

impl From<Failure> for ApiError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Grammar(_) => Self::new(StatusCode::BAD_REQUEST, "invalid_grammar", failure),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, "generation_failed", failure),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.body())).into_response();
        let extra = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, HeaderValue::from_static("1"))),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        };
        response.headers_mut().extend(extra);
        response.extensions_mut().insert(self);
        response
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_says_when_to_come_back() {
        let response = ApiError::refused(Refusal::QueueFull { waiting: 9 }, "prompt").into_response();
        assert_eq!(response.status(), 429);
        assert_eq!(response.headers()["retry-after"], "1");
    }

    #[test]
    fn a_long_quotation_loses_its_middle() {
        let message = ApiError::invalid("seed", format!("{}, expected an integer", "é".repeat(9999))).message;
        assert!(message.len() < 700 && message.starts_with("`seed`") && message.ends_with("an integer"));
    }
}
