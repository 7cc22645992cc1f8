//! Chat templates, rendered as transformers renders them.
//! Invariant: rendering ends, within a fixed number of instructions and bytes of output.

mod jinja;
mod json;

use std::error::Error as _;
use std::io;
use std::path::Path;

use hf2q_formats::gguf::{Metadata, Value};
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

pub(crate) use self::json::spaced as spaced_json;
use crate::cancel::is_cancelled;
use crate::vocab::{files, keys};
use crate::{Error, Message, Result};

const NAME: &str = "chat template";
/// Some templates scan all later messages for each message, and this lets them have a few thousand.
const MAX_INSTRUCTIONS: u64 = 100_000_000;
const MAX_OUTPUT: usize = 64 << 20;

/// The variables that a template reads. None of their strings can become a control token.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Chat(Map<String, Json>);

impl Chat {
    /// These messages as they are, after which the assistant speaks.
    pub fn new(messages: &[Message]) -> Self {
        let mut chat = Self(Map::new());
        chat.set("messages", messages.iter().map(Message::to_json).collect::<Json>());
        chat.set("add_generation_prompt", true);
        chat
    }

    pub fn set(&mut self, name: &str, value: impl Into<Json>) {
        self.0.insert(name.to_owned(), value.into());
    }

    pub(crate) fn map_strings(&self, change: &dyn Fn(&str) -> String) -> Self {
        Self(map_entries(&self.0, change))
    }
}

fn map_entries(entries: &Map<String, Json>, change: &dyn Fn(&str) -> String) -> Map<String, Json> {
    entries.iter().map(|(key, value)| (change(key), map_value(value, change))).collect()
}

fn map_value(value: &Json, change: &dyn Fn(&str) -> String) -> Json {
    match value {
        Json::String(text) => change(text).into(),
        Json::Array(items) => items.iter().map(|item| map_value(item, change)).collect(),
        Json::Object(entries) => map_entries(entries, change).into(),
        other => other.clone(),
    }
}

#[derive(Clone)]
pub struct ChatTemplate {
    environment: Environment<'static>,
    /// As in transformers, the template named `tool_use` takes over when a request has tools.
    pub(crate) tool_use: Option<Box<Self>>,
}

impl ChatTemplate {
    pub fn new(source: &str) -> Result<Self> {
        let invalid = |error: minijinja::Error| Error::TemplateSyntax(error.to_string());
        let mut env = jinja::environment().map_err(invalid)?;
        env.set_fuel(Some(MAX_INSTRUCTIONS));
        env.add_template_owned(NAME, jinja::portable(source)).map_err(invalid)?;
        Ok(Self { environment: env, tool_use: None })
    }

    pub fn from_file(path: &Path) -> Result<Self> {
        let absent = || Error::Read { path: path.to_owned(), source: io::ErrorKind::NotFound.into() };
        Self::new(&files::text(path)?.ok_or_else(absent)?)
    }

    /// The model's own template, if it has one.
    pub fn from_metadata(metadata: &Metadata) -> Result<Option<Self>> {
        let named = |key: &str| metadata.get(key).and_then(Value::as_str).map(Self::new).transpose();
        // A broken `tool_use` must not stop a plain chat. The default one can take tools in the general prompt.
        let tool_use = named(&format!("{}.tool_use", keys::TEMPLATE)).unwrap_or_else(|error| {
            tracing::warn!("the template named `tool_use` is not used: {error}");
            None
        });
        Ok(match named(keys::TEMPLATE)? {
            Some(default) => Some(Self { tool_use: tool_use.map(Box::new), ..default }),
            None => tool_use,
        })
    }

    pub(crate) fn mentions(&self, text: &str) -> bool {
        self.environment.get_template(NAME).is_ok_and(|template| template.source().contains(text))
    }

    pub fn render(&self, chat: &Chat) -> Result<String> {
        self.render_owned(chat.clone())
    }

    pub(crate) fn render_owned(&self, mut variables: Chat) -> Result<String> {
        for name in ["tools", "documents"] {
            variables.0.entry(name).or_insert(Json::Null);
        }
        let mut output = Bounded(Vec::new());
        let template = self.environment.get_template(NAME).map_err(render_error)?;
        template.render_captured_to(Serde(&variables), &mut output).map_err(render_error)?;
        String::from_utf8(output.0).map_err(|error| Error::TemplateFailed(error.to_string()))
    }
}

fn render_error(error: minijinja::Error) -> Error {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    match (causes.find_map(|cause| cause.downcast_ref::<jinja::Raised>()), error.kind()) {
        (Some(raised), _) => Error::TemplateRefused(raised.0.clone()),
        (_, ErrorKind::OutOfFuel) => Error::TemplateFailed("it ran too long".to_owned()),
        (_, ErrorKind::WriteFailure) if is_cancelled() => Error::Cancelled,
        (_, ErrorKind::WriteFailure) => {
            Error::TemplateFailed(format!("it wrote over {} MiB", MAX_OUTPUT >> 20))
        }
        _ => Error::TemplateFailed(error.to_string()),
    }
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if is_cancelled() {
            return Err(io::Error::other(Error::Cancelled));
        } else if self.0.len() + bytes.len() > MAX_OUTPUT {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests;
