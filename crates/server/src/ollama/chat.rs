//! `/api/chat`.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use hf2q_engine::{Conversation, Message, Prompt, Role};
use hf2q_library::ModelTask;
use schemars::JsonSchema;
use serde::Deserialize;

use super::fields::{AnswerFields, NamedModel, with_images};
use super::reply::{OllamaWriter, TextPlace};
use super::window::submit_within;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::images::RequestImages;
use crate::openai::chat::{ChatCall, ChatRole, ChatTool};
use crate::reply;
use crate::service::{Asked, Service};
use crate::toolbox::Toolbox;
use crate::trim::Trim;

#[derive(Deserialize, JsonSchema)]
pub(super) struct OllamaChatFields {
    /// With none, the model is only loaded, or with a `keep_alive` of 0, unloaded.
    #[serde(default)]
    messages: Vec<OllamaMessage>,
    #[serde(default)]
    tools: Vec<ChatTool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with `role` and `content`")]
struct OllamaMessage {
    role: ChatRole,
    content: Option<String>,
    thinking: Option<String>,
    /// In base64.
    images: Option<Vec<String>>,
    tool_calls: Option<Vec<ChatCall>>,
    tool_name: Option<String>,
    tool_call_id: Option<String>,
}

pub(super) async fn answer(
    State(service): State<Arc<Service>>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    let fields: OllamaChatFields = body.parse()?;
    let common = AnswerFields::read(&body)?;
    let named = NamedModel::find(&service, &body).await?;
    drop(body);
    common.check_thinking(&named.model)?;
    if fields.messages.is_empty() {
        let reason = named.load_or_unload(&service).await?;
        return Ok(Json(OllamaWriter::new(&named.model.id, TextPlace::Message).done(reason)).into_response());
    }
    named.require(ModelTask::Generate)?;
    let mut images = RequestImages::default();
    let (request, window) = common.request(Prompt::Chat(fields.conversation(&common, &mut images)?))?;

    let generator = service.generator_of(&named.model, named.keep_alive).await?;
    let writer = OllamaWriter::new(&generator.id, TextPlace::Message);
    // A client that asks for more context than is loaded must learn of it, and not lose turns.
    let lacks_room =
        window.is_some_and(|window| window.min(named.model.facts.trained_context) > generator.context());
    let trims =
        if common.truncates() && !lacks_room { vec![Trim::DropOldest { window }] } else { Vec::new() };
    let request = generator.prepare(Asked { request, images, trims }, "messages").await?;
    let accepted = submit_within(&generator, request, window, "messages").await?;
    reply::answer(writer, accepted.events, common.is_streamed()).await
}

impl OllamaChatFields {
    fn conversation(
        self,
        common: &AnswerFields,
        images: &mut RequestImages,
    ) -> Result<Conversation, ApiError> {
        let mut messages = Vec::new();
        for (index, message) in self.messages.into_iter().enumerate() {
            messages.push(message.read(&format!("messages[{index}]"), images)?);
        }
        let mut toolbox = Toolbox::default();
        for (index, tool) in self.tools.into_iter().enumerate() {
            tool.offer(&mut toolbox, &format!("tools[{index}]"))?;
        }
        let continues =
            messages.last().is_some_and(|last| last.role == Role::Assistant && last.calls.is_empty());
        Ok(Conversation { tools: toolbox.take_tools(), continues, ..common.conversation(messages)? })
    }
}

impl OllamaMessage {
    fn read(self, path: &str, images: &mut RequestImages) -> Result<Message, ApiError> {
        let role = Role::from(self.role);
        let encoded = self.images.unwrap_or_default();
        let images_path = format!("{path}.images");
        if role == Role::Assistant && !encoded.is_empty() {
            return Err(ApiError::unsupported(&images_path, "an image from the assistant"));
        }
        let content = with_images(&self.content.unwrap_or_default(), encoded, &images_path, images)?;
        let mut message = Message {
            reasoning: self.thinking.unwrap_or_default(),
            call_id: self.tool_call_id.unwrap_or_default(),
            name: self.tool_name.unwrap_or_default(),
            ..Message::new(role, content)
        };
        for (index, call) in self.tool_calls.into_iter().flatten().enumerate() {
            let path = format!("{path}.tool_calls[{index}]");
            if role != Role::Assistant {
                return Err(ApiError::invalid(&path, "only the assistant's messages have calls"));
            }
            message.calls.push(call.read(&path)?);
        }
        Ok(message)
    }
}
