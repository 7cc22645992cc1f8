//! `/api/generate`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use hf2q_engine::{Message, Prompt, Prompter, Role};
use hf2q_library::{LibraryModel, ModelTask};
use schemars::JsonSchema;
use serde::Deserialize;

use super::fields::{AnswerFields, NamedModel, with_images};
use super::reply::{OllamaWriter, TextPlace};
use super::window::submit_within;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::images::RequestImages;
use crate::reply;
use crate::service::{Asked, Service};
use crate::unsupported::{Unsupported, is_empty, is_zero};

const DRAWING: &str = "a model that draws";
const UNSUPPORTED: &[Unsupported] = &[
    ("template", "a template in Go's syntax", is_empty),
    ("width", DRAWING, is_zero),
    ("height", DRAWING, is_zero),
    ("steps", DRAWING, is_zero),
];

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct GenerateFields {
    /// A user's message. With none, the model is only loaded, or with a `keep_alive` of 0, unloaded.
    prompt: String,
    /// The text after the completion, for a model that fills in the middle.
    suffix: String,
    system: String,
    /// The prompt is continued as it is, with no template.
    raw: bool,
    /// In base64.
    images: Vec<String>,
    /// An earlier reply's, which this request goes on from.
    context: Vec<u32>,
}

pub(super) async fn answer(
    State(service): State<Arc<Service>>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    body.refuse(UNSUPPORTED)?;
    let mut fields: GenerateFields = body.parse()?;
    let common = AnswerFields::read(&body)?;
    let named = NamedModel::find(&service, &body).await?;
    drop(body);
    common.check_thinking(&named.model)?;
    if fields.prompt.is_empty() && fields.suffix.is_empty() && fields.images.is_empty() {
        let reason = named.load_or_unload(&service).await?;
        return Ok(Json(OllamaWriter::new(&named.model.id, TextPlace::Response).done(reason)).into_response());
    }
    named.require(ModelTask::Generate)?;
    fields.check(&common, &named.model)?;
    let is_chat = fields.is_chat();
    let earlier = std::mem::take(&mut fields.context);
    let mut images = RequestImages::default();
    let (request, window) = common.request(fields.into_prompt(&common, &mut images)?)?;

    let generator = service.generator_of(&named.model, named.keep_alive).await?;
    let mut writer = OllamaWriter::new(&generator.id, TextPlace::Response);
    let mut request = generator.prepare(Asked { images, ..request.into() }, "prompt").await?;
    if !earlier.is_empty() {
        let turn = request.prompt;
        let join = move |prompter: &Prompter| Ok(after(earlier, prompter.tokenize(turn)?, prompter));
        request.prompt = Prompt::Tokens(generator.ask("prompt", join).await?);
    }
    let accepted = submit_within(&generator, request, window, "prompt").await?;
    writer.context = is_chat.then(|| accepted.prompt.to_vec());
    reply::answer(writer, accepted.events, common.is_streamed()).await
}

/// The earlier ids already begin with the start token.
fn after(mut earlier: Vec<u32>, turn: Vec<u32>, prompter: &Prompter) -> Vec<u32> {
    let has_start = turn.first().copied() == prompter.tokenizer().bos_to_add();
    earlier.extend(turn.into_iter().skip(usize::from(has_start)));
    earlier
}

impl GenerateFields {
    fn is_chat(&self) -> bool {
        !self.raw && self.suffix.is_empty()
    }

    /// Refuses a field that the others leave no place for.
    fn check(&self, common: &AnswerFields, model: &LibraryModel) -> Result<(), ApiError> {
        const NO_TEMPLATE: &str = "it needs the chat template, which `raw` and `suffix` leave out";
        let has_context = !self.context.is_empty();
        let may_think = model.facts.thinks && common.thinking() != Some(false);
        let conflicts = [
            (!self.is_chat() && !self.system.is_empty(), "system", NO_TEMPLATE),
            (!self.is_chat() && has_context, "context", NO_TEMPLATE),
            (!self.is_chat() && common.thinking() == Some(true), "think", NO_TEMPLATE),
            (
                !self.suffix.is_empty() && !self.images.is_empty(),
                "images",
                "a request with `suffix` takes none",
            ),
            (
                has_context && (may_think || !self.images.is_empty()),
                "context",
                "it cannot go with images or thinking. Send the conversation to /api/chat",
            ),
        ];
        match conflicts.into_iter().find(|(holds, ..)| *holds) {
            Some((_, param, problem)) => Err(ApiError::invalid(param, problem)),
            None => Ok(()),
        }
    }

    fn into_prompt(self, common: &AnswerFields, images: &mut RequestImages) -> Result<Prompt, ApiError> {
        if !self.suffix.is_empty() {
            return Ok(Prompt::Infill { prefix: self.prompt, suffix: self.suffix });
        }
        let text = with_images(&self.prompt, self.images, "images", images)?;
        if self.raw {
            return Ok(Prompt::Text(text));
        }
        let mut messages = Vec::new();
        if !self.system.is_empty() {
            messages.push(Message::new(Role::System, self.system));
        }
        messages.push(Message::new(Role::User, text));
        common.conversation(messages).map(Prompt::Chat)
    }
}
