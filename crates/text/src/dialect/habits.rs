//! What a template can take, found by rendering small conversations, so that a fine-tune's works too.

use serde_json::{Value as Json, json};

use crate::Role::{Assistant, System, User};
use crate::reply::Thought;
use crate::{Chat, ChatTemplate, Effort, Message, Role, Tokenizer, Tool, ToolCall};

pub struct Habits {
    pub has_system: bool,
    /// Whether a later system message is rendered where it stands: not refused, dropped or moved up.
    pub has_late_system: bool,
    pub allows_no_user: bool,
    pub allows_assistant_first: bool,
    /// Mistral's templates write the system prompt only in a last message that is the user's.
    pub allows_assistant_last: bool,
    pub allows_two_users: bool,
    pub allows_two_assistants: bool,
    pub allows_empty_user: bool,
    pub allows_empty_assistant: bool,
    pub shows_names: bool,
    /// Whether an answer must have `reasoning_content`, even an empty one.
    pub needs_reasoning: bool,
    pub shows_tools: bool,
    pub allows_two_calls: bool,
    /// Llama's templates put the tools in the first message, and take it for the user's.
    pub allows_call_first: bool,
    pub shows_text_beside_calls: bool,
    pub needs_descriptions: bool,
    efforts: Vec<usize>,
}

struct TemplateProbe<'a> {
    template: &'a ChatTemplate,
    tokenizer: &'a Tokenizer,
    adds_reasoning: bool,
}

impl Habits {
    pub fn of(template: &ChatTemplate, tokenizer: &Tokenizer) -> Self {
        let renders_answer = |adds_reasoning| {
            TemplateProbe { template, tokenizer, adds_reasoning }.keeps_order(&[User, Assistant, User])
        };
        let needs_reasoning = !renders_answer(false) && renders_answer(true);
        let probe = TemplateProbe { template, tokenizer, adds_reasoning: needs_reasoning };
        let has_system = probe.keeps_order(&[System, User]);
        let after_system = |roles: &[Role]| {
            let system: &[Role] = if has_system { &[System] } else { &[] };
            probe.keeps_order(&[system, roles].concat())
        };
        let question = || vec![Message::new(User, "word")];
        let calling = |count| [question(), round("", count)].concat();
        let shows_tools = probe.shows_calls(&calling(1), Some("word"));
        let named = Message { name: "speaker".to_owned(), ..Message::new(User, "word") };
        let silent = [question(), vec![Message::new(Assistant, "")], question()].concat();
        Self {
            has_system,
            has_late_system: probe.keeps_order(&[System, User, Assistant, User, System])
                && probe.keeps_order(&[System, User, Assistant, System, User]),
            allows_no_user: after_system(&[Assistant]) && (!has_system || probe.keeps_order(&[System])),
            allows_assistant_first: after_system(&[Assistant, User]) && probe.keeps_order(&[Assistant, User]),
            allows_assistant_last: after_system(&[User, Assistant]),
            allows_two_users: probe.keeps_order(&[User, User]),
            allows_two_assistants: probe.keeps_order(&[User, Assistant, Assistant, User]),
            allows_empty_user: probe.render(&probe.chat(&[Message::new(User, "")])).is_some(),
            allows_empty_assistant: probe.render(&probe.chat(&silent)).is_some(),
            shows_names: probe.render(&probe.chat(&[named])).is_some_and(|text| text.contains("speaker")),
            needs_reasoning,
            shows_tools,
            allows_two_calls: probe.shows_calls(&calling(2), Some("word")),
            allows_call_first: probe.shows_calls(&[round("", 1), question()].concat(), Some("word")),
            shows_text_beside_calls: probe
                .shows_calls(&[question(), round("remark", 1)].concat(), Some("word")),
            needs_descriptions: shows_tools && !probe.shows_calls(&calling(1), None),
            efforts: (1..Effort::NAMES.len()).filter(|&effort| probe.takes_effort(effort)).collect(),
        }
    }

    /// The higher of two that are as near.
    pub fn nearest(&self, wanted: Effort) -> Option<Effort> {
        self.efforts.iter().rev().copied().min_by_key(|effort| effort.abs_diff(wanted.0)).map(Effort)
    }
}

pub fn message_json(message: &Message, needs_reasoning: bool) -> Json {
    let mut json = message.to_json();
    if needs_reasoning && message.role == Assistant {
        json["reasoning_content"] = message.reasoning.as_str().into();
    }
    json
}

/// The content of a message for a template that reads reasoning as a part of it, as Mistral's do.
pub fn reasoning_parts(message: &Message) -> Json {
    json!([{"type": "thinking", "thinking": message.reasoning}, {"type": "text", "text": message.content}])
}

/// Whether the template reads [`reasoning_parts`], and not `reasoning_content`.
pub fn takes_reasoning_as_part(template: &ChatTemplate, tokenizer: &Tokenizer, thought: Thought) -> bool {
    let probe = TemplateProbe { template, tokenizer, adds_reasoning: false };
    let answer = Message { reasoning: "reasoned".to_owned(), ..Message::new(Assistant, "word") };
    let render = |answer: Json| {
        let mut chat = Chat::new(&[]);
        chat.set("messages", vec![Message::new(User, "word").to_json(), answer]);
        probe.render(&chat).unwrap_or_default()
    };
    let in_parts = json!({"role": Assistant, "content": reasoning_parts(&answer)});
    !render(answer.to_json()).contains("reasoned")
        && render(in_parts).contains(&format!("{}reasoned", thought.open))
}

/// A message with so many calls, and their results.
fn round(text: &str, count: usize) -> Vec<Message> {
    let call =
        |nth| ToolCall { id: format!("call0000{nth}"), name: "called".to_owned(), arguments: json!({}) };
    let calls: Vec<_> = (0..count).map(call).collect();
    let results: Vec<_> =
        calls.iter().map(|call| Message::result(call.id.clone(), "returned".into())).collect();
    [vec![Message { calls, ..Message::new(Assistant, text) }], results].concat()
}

impl TemplateProbe<'_> {
    fn chat(&self, messages: &[Message]) -> Chat {
        let mut chat = Chat::new(&[]);
        chat.set(
            "messages",
            messages.iter().map(|message| message_json(message, self.adds_reasoning)).collect::<Json>(),
        );
        chat
    }

    fn render(&self, chat: &Chat) -> Option<String> {
        self.tokenizer.render_chat(self.template, chat).ok()
    }

    fn keeps_order(&self, roles: &[Role]) -> bool {
        let message = |(nth, &role)| Message::new(role, format!("word{nth}"));
        let messages: Vec<_> = roles.iter().enumerate().map(message).collect();
        let Some(text) = self.render(&self.chat(&messages)) else { return false };
        let places: Option<Vec<_>> = messages.iter().map(|message| text.find(&message.content)).collect();
        places.is_some_and(|places| places.is_sorted())
    }

    /// Whether a tool, the calls and every message's text are all rendered.
    fn shows_calls(&self, messages: &[Message], description: Option<&str>) -> bool {
        let mut chat = self.chat(messages);
        chat.set(
            "tools",
            json!([Tool::new("offered", description.map(str::to_owned), None, false).to_json()]),
        );
        let mut words = messages.iter().map(|message| message.content.as_str()).chain(["offered", "called"]);
        self.render(&chat).is_some_and(|text| words.all(|word| text.contains(word)))
    }

    fn takes_effort(&self, effort: usize) -> bool {
        let mut chat = self.chat(&[Message::new(User, "word")]);
        chat.set("enable_thinking", true);
        chat.set("reasoning_effort", Effort::NAMES[effort]);
        self.render(&chat).is_some()
    }
}
