//! A message as a template reads it. Templates differ in where they look for reasoning, and in what a call must have.

use serde_json::{Value as Json, json};

use crate::template::spaced_json;
use crate::{Message, Role};

#[derive(Clone, Copy, Default)]
pub struct MessageSpelling {
    pub reasoning: ReasoningPlace,
    /// Whether an answer must have `reasoning_content`, even an empty one.
    pub needs_reasoning: bool,
    /// Whether a call's arguments must be the text of their object.
    pub needs_argument_text: bool,
}

#[derive(Clone, Copy, Default)]
pub enum ReasoningPlace {
    #[default]
    ReasoningContent,
    Key(&'static str),
    /// A part of the content, as in Mistral's templates.
    Part,
}

impl ReasoningPlace {
    pub const ALL: [Self; 4] =
        [Self::ReasoningContent, Self::Key("thinking"), Self::Key("reasoning"), Self::Part];
}

impl MessageSpelling {
    pub fn json(self, message: &Message) -> Json {
        let mut json = message.to_json();
        let reasoning = message.reasoning.as_str();
        if self.needs_reasoning && message.role == Role::Assistant {
            json["reasoning_content"] = reasoning.into();
        }
        match self.reasoning {
            ReasoningPlace::Key(key) if !reasoning.is_empty() => json[key] = reasoning.into(),
            ReasoningPlace::Part if !reasoning.is_empty() => {
                json["content"] = json!([{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message.content}]);
            }
            _ => {}
        }
        if self.needs_argument_text
            && let Some(Json::Array(calls)) = json.get_mut("tool_calls")
        {
            for call in calls {
                call["function"]["arguments"] = spaced_json(&call["function"]["arguments"]).into();
            }
        }
        json
    }
}
