//! `/completion` and `/infill`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use hf2q_engine::{Prompt, Prompter, Refusal, Request, Sampling};
use schemars::JsonSchema;
use serde::Deserialize;

use super::reply::{LlamaWriter, ReplyFields};
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::options::{GenerationOptions, Limit};
use crate::reply;
use crate::service::Service;
use crate::trim::room_for_prompt;
use crate::unsupported::{Unsupported, is_empty, is_zero};

const SCORES: &str = "log probabilities outside /v1/completions";
const SEVERAL: &str = "several completions outside /v1/completions";
const UNSUPPORTED: &[Unsupported] = &[
    ("n_probs", SCORES, is_zero),
    ("n_cmpl", SEVERAL, |count| *count == 1),
    ("n", SEVERAL, |count| *count == 1),
    ("min_keep", "another way of sampling", |count| *count == 0 || *count == 1),
    ("image_data", "images outside the chat routes", is_empty),
];

/// The fields of both routes.
#[derive(Deserialize, JsonSchema)]
pub(super) struct LlamaFields {
    #[serde(alias = "max_tokens")]
    n_predict: Option<Limit>,
    /// The steps that apply, in hf2q's order. `infill` takes the likeliest token.
    samplers: Option<Vec<String>>,
    #[serde(flatten)]
    reply: ReplyFields,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct LlamaPromptFields {
    prompt: LlamaPrompt,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string, or an array of token ids")]
enum LlamaPrompt {
    Text(String),
    Tokens(Vec<u32>),
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct InfillFields {
    input_prefix: String,
    input_suffix: String,
    /// The end of the prefix.
    #[serde(default)]
    prompt: String,
    /// Other files, which come first. The first of them are dropped if there is no room.
    #[serde(default)]
    input_extra: Vec<ExtraFile>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with `text`")]
struct ExtraFile {
    filename: Option<String>,
    text: String,
}

/// A request of either route, with no prompt yet.
struct LlamaRequest {
    options: GenerationOptions,
    request: Request,
    reply: ReplyFields,
}

pub(super) async fn complete(
    State(service): State<Arc<Service>>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let prompt = match body.parse::<LlamaPromptFields>()?.prompt {
        LlamaPrompt::Text(text) => Prompt::Text(text),
        LlamaPrompt::Tokens(ids) => Prompt::Tokens(ids),
    };
    let LlamaRequest { options, request, reply } = LlamaRequest::read(body)?;
    let generator = service.generator(options.model.as_deref()).await?;
    let accepted = generator.submit(Request { prompt, ..request }, 1, "prompt").await?;
    let writer = LlamaWriter::new(&generator.id, reply, accepted.prompt.len(), false);
    reply::answer(writer, accepted.events, options.stream).await
}

pub(super) async fn infill(
    State(service): State<Arc<Service>>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let fields: InfillFields = body.parse()?;
    let LlamaRequest { options, request, reply } = LlamaRequest::read(body)?;
    let generator = service.generator(options.model.as_deref()).await?;
    let limit = request.max_tokens;
    let (ids, is_cut) = generator.ask("input_prefix", move |prompter| fields.encode(prompter, limit)).await?;
    let accepted =
        generator.submit(Request { prompt: Prompt::Tokens(ids), ..request }, 1, "input_prefix").await?;
    let writer = LlamaWriter::new(&generator.id, reply, accepted.prompt.len(), is_cut);
    reply::answer(writer, accepted.events, options.stream).await
}

impl LlamaRequest {
    fn read(body: JsonBody) -> Result<Self, ApiError> {
        body.refuse(UNSUPPORTED)?;
        let fields: LlamaFields = body.parse()?;
        let mut options = GenerationOptions::read(&body)?;
        options.use_llama_penalty_window();
        let mut request = options.request(Prompt::default(), fields.n_predict, None)?;
        if let Some(samplers) = &fields.samplers {
            keep_only(samplers, &mut request.sampling);
        }
        Ok(Self { options, request, reply: fields.reply })
    }
}

/// Turns off the steps that are not listed. One that hf2q lacks is off, or its own field has been refused.
fn keep_only(samplers: &[String], sampling: &mut Sampling) {
    let has = |name: &str| samplers.iter().any(|sampler| sampler == name);
    if !has("top_k") {
        sampling.top_k = Some(0);
    }
    let steps = [
        ("penalties", &mut sampling.repetition_penalty, 1.0),
        ("penalties", &mut sampling.presence_penalty, 0.0),
        ("penalties", &mut sampling.frequency_penalty, 0.0),
        ("temperature", &mut sampling.temperature, 1.0),
        ("top_p", &mut sampling.top_p, 1.0),
        ("min_p", &mut sampling.min_p, 0.0),
    ];
    for (name, setting, off) in steps {
        if !has(name) {
            *setting = Some(off);
        }
    }
    if has("infill") {
        sampling.temperature = Some(0.0);
    }
}

impl InfillFields {
    /// Also says whether some of the other files had to go.
    fn encode(self, prompter: &Prompter, limit: Option<usize>) -> Result<(Vec<u32>, bool), Refusal> {
        let files = self.input_extra.iter();
        let files: Vec<_> =
            files.map(|file| [file.filename.as_deref().unwrap_or("tmp"), &file.text]).collect();
        let room = room_for_prompt(prompter.context(), limit);
        let prefix = self.input_prefix + &self.prompt;
        let (ids, kept) =
            prompter.tokenizer().encode_infill_after(&files, &prefix, &self.input_suffix, room)?;
        Ok((ids, kept < files.len()))
    }
}
