//! A conversation as clients mean it, whatever their protocol and whatever the model's template.

use std::str::FromStr;
use std::sync::OnceLock;

use serde::Serialize;
use serde_json::{Map, Value as Json, json};

use crate::schema::Schema;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    #[default]
    User,
    Assistant,
    /// The result of a call.
    Tool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub reasoning: String,
    pub calls: Vec<ToolCall>,
    /// The call that a result answers.
    pub call_id: String,
    /// Who speaks, or the tool that a result is from.
    pub name: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// An object, or the text of one.
    pub arguments: Json,
}

#[derive(Clone, Debug)]
pub struct Tool {
    /// `name`, `description` and `parameters`, in the order that the prompt will have them.
    definition: Map<String, Json>,
    /// Whether decoding must keep its arguments to the schema.
    pub strict: bool,
    /// Read when it is first needed, since most tools are never called.
    schema: OnceLock<Schema>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    Required,
    Named(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Effort(pub(crate) usize);

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    /// The reply ends after one call.
    pub single_call: bool,
    /// By default, as the template has it.
    pub thinking: Option<bool>,
    pub effort: Option<Effort>,
    /// The last message is the assistant's, and the reply goes on from its end.
    pub continues: bool,
    /// The prompt ends after the last message, with no header for the assistant.
    pub omits_header: bool,
    /// Further variables for the template.
    pub variables: Map<String, Json>,
}

impl Conversation {
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// Tells the model something about this one answer. It follows the last question, so that the prompt before that
    /// stays cached, and it stays in its place through a tool loop.
    pub fn instruct(&mut self, text: &str) {
        match self.messages.iter_mut().rfind(|message| message.role == Role::User) {
            Some(question) => question.append(text),
            None => self.messages.insert(0, Message::new(Role::System, text)),
        }
    }

    /// Keeps the reasoning of only the last `rounds` questions, or of all, even if the template would drop it.
    pub fn keep_reasoning(&mut self, rounds: Option<usize>) {
        if rounds.is_none_or(|rounds| rounds > 1) {
            self.variables.insert("preserve_thinking".to_owned(), true.into());
        }
        let mut later_questions = 0;
        for message in self.messages.iter_mut().rev() {
            later_questions += usize::from(message.role == Role::User);
            if rounds.is_some_and(|rounds| later_questions >= rounds) {
                message.reasoning.clear();
            }
        }
    }
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }

    pub fn result(call_id: String, content: String) -> Self {
        Self { call_id, ..Self::new(Role::Tool, content) }
    }

    /// Adds a paragraph.
    pub fn append(&mut self, text: &str) {
        let separator = if self.content.is_empty() || text.is_empty() { "" } else { "\n\n" };
        crate::join_text(&mut self.content, separator, text);
    }

    /// Makes one turn of this message and the next.
    pub fn absorb(&mut self, next: Self) {
        self.append(&next.content);
        self.reasoning += &next.reasoning;
        self.calls.extend(next.calls);
    }

    /// Templates test for keys, so an empty one is left out.
    pub(crate) fn to_json(&self) -> Json {
        let mut message = json!({"role": self.role, "content": self.content});
        if !self.name.is_empty() {
            message["name"] = self.name.as_str().into();
        }
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.as_str().into();
        }
        if !self.calls.is_empty() {
            let call =
                |call: &ToolCall| json!({"id": call.id, "type": "function", "function": call.to_json()});
            message["tool_calls"] = self.calls.iter().map(call).collect();
        }
        if self.role == Role::Tool {
            message["tool_call_id"] = self.call_id.as_str().into();
        }
        message
    }
}

impl ToolCall {
    /// Arguments that are no object, such as those of a call that was cut short, are kept as text.
    pub(crate) fn to_json(&self) -> Json {
        let arguments = match &self.arguments {
            Json::String(text) if text.trim().is_empty() => Json::Null,
            Json::String(text) => serde_json::from_str(text).unwrap_or_else(|_| text.as_str().into()),
            other => other.clone(),
        };
        let arguments = match arguments {
            Json::Object(_) => arguments,
            Json::Null => json!({}),
            other => json!({"unparsed_arguments": other}),
        };
        json!({"name": self.name, "arguments": arguments})
    }
}

impl Tool {
    pub fn new(name: &str, description: Option<String>, parameters: Option<Json>, strict: bool) -> Self {
        let description = description.map(|text| ("description".to_owned(), text.into()));
        let parameters = parameters.map(|schema| ("parameters".to_owned(), schema));
        let definition = [("name".to_owned(), name.into())].into_iter().chain(description).chain(parameters);
        Self { strict, ..Self::from_definition(definition.collect()) }
    }

    /// From OpenAI's `function` object.
    pub fn from_definition(mut definition: Map<String, Json>) -> Self {
        let strict = definition.get("strict") == Some(&Json::Bool(true));
        definition.retain(|_, value| !value.is_null());
        definition.entry("parameters").or_insert_with(|| json!({"type": "object", "properties": {}}));
        Self { definition, strict, schema: OnceLock::new() }
    }

    pub fn name(&self) -> &str {
        self.definition.get("name").and_then(Json::as_str).unwrap_or_default()
    }

    pub fn parameters(&self) -> &Json {
        &self.definition["parameters"]
    }

    pub(crate) fn schema(&self) -> &Schema {
        self.schema.get_or_init(|| Schema::of_parameters(self.parameters()))
    }

    /// Some templates fail on a tool with no description.
    pub(crate) fn ensure_description(&mut self) {
        self.definition.entry("description").or_insert("".into());
    }

    pub(crate) fn to_json(&self) -> Json {
        json!({"type": "function", "function": self.definition})
    }
}

impl Effort {
    pub(crate) const NAMES: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

    pub fn is_none(self) -> bool {
        self.0 == 0
    }
}

impl FromStr for Effort {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::NAMES.iter().position(|known| known.eq_ignore_ascii_case(name.trim()));
        found.map(Self).ok_or_else(|| format!("expected one of {}", Self::NAMES.join(", ")))
    }
}
