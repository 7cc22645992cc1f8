//! OpenAI's Chat Completions and Completions.

pub(crate) mod chat;
mod choices;
pub(crate) mod completions;

use schemars::JsonSchema;
use serde::Deserialize;

pub(crate) use self::choices::check_logprobs;
use crate::format::ResponseFormat;
use crate::options::{GenerationOptions, Limit};
use crate::reply::EVENT_STREAM;
use crate::route::{ApiRoute, ReplyShape};

pub(crate) fn routes() -> Vec<ApiRoute> {
    let answer = ReplyShape::JsonOrStream(
        &[("id", "string"), ("model", "string"), ("choices", "array"), ("usage", "object")],
        EVENT_STREAM,
    );
    let routes = [
        ApiRoute::post("/v1/chat/completions", "OpenAI's Chat Completions", chat::answer, answer)
            .reading::<chat::ChatFields>()
            .reading::<chat::ReportFields>(),
        ApiRoute::post("/v1/completions", "OpenAI's Completions", completions::answer, answer)
            .reading::<completions::CompletionFields>(),
    ];
    routes.into_iter().map(|route| route.reading::<ChoiceFields>().reading::<GenerationOptions>()).collect()
}

/// The fields that both routes take.
#[derive(Deserialize, JsonSchema)]
struct ChoiceFields {
    /// Cut to the room that the prompt leaves.
    max_tokens: Option<Limit>,
    max_completion_tokens: Option<Limit>,
    /// llama.cpp's name for `max_tokens`.
    n_predict: Option<Limit>,
    n: Option<usize>,
    stream_options: Option<StreamOptions>,
    response_format: Option<ResponseFormat>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct StreamOptions {
    include_usage: Option<bool>,
}

impl ChoiceFields {
    fn limit(&self) -> Option<Limit> {
        self.max_completion_tokens.or(self.max_tokens).or(self.n_predict)
    }

    fn streams_usage(&self) -> bool {
        self.stream_options.as_ref().and_then(|options| options.include_usage).unwrap_or(false)
    }
}
