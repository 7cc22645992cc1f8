//! What a template can take, found by rendering small conversations, so that a fine-tune's works too.

use serde_json::{Value as Json, json};

use super::spelling::{MessageSpelling, ReasoningPlace};
use crate::Role::{Assistant, System, User};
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
    pub spelling: MessageSpelling,
    /// With their results.
    pub shows_calls: bool,
    /// DeepSeek's older templates write calls, and leave the tools to the system prompt.
    pub shows_tools: bool,
    pub allows_two_calls: bool,
    /// Llama's templates put the tools in the first message, and take it for the user's.
    pub allows_call_first: bool,
    pub shows_text_beside_calls: bool,
    /// Harmony's template drops that text once an answer follows.
    pub keeps_text_beside_calls: bool,
    /// Mistral's templates want questions and answers to alternate, and count neither calls nor results.
    pub allows_user_after_result: bool,
    /// Mistral Nemo's template writes the system prompt only if the user speaks last.
    pub keeps_system_after_result: bool,
    /// Harmony's template takes either for the analysis before a call, and refuses both.
    pub allows_text_and_reasoning_beside_calls: bool,
    /// Mistral's templates take only ids of nine letters and digits.
    pub allows_any_id: bool,
    pub needs_descriptions: bool,
    efforts: Vec<usize>,
}

struct TemplateProbe<'a> {
    template: &'a ChatTemplate,
    tokenizer: &'a Tokenizer,
    spelling: MessageSpelling,
}

impl Habits {
    pub fn of(template: &ChatTemplate, tokenizer: &Tokenizer) -> Self {
        let probe = TemplateProbe::new(template, tokenizer);
        let has_system = probe.keeps_order(&[System, User]);
        let after_system = |roles: &[Role]| {
            let system: &[Role] = if has_system { &[System] } else { &[] };
            probe.keeps_order(&[system, roles].concat())
        };
        let question = || vec![Message::new(User, "word")];
        let calling = |count| [question(), round("", count)].concat();
        let shows_calls = probe.shows_calls(&calling(1));
        let shows_tools = shows_calls && probe.shows_tool(Some("word"));
        let remarking = [question(), round("remark", 1)].concat();
        let followed = |messages: &[Message], role| [messages, &[Message::new(role, "word")]].concat();
        let instructed = [vec![Message::new(System, "instructed")], calling(1)].concat();
        let named = Message { name: "speaker".to_owned(), ..Message::new(User, "word") };
        let silent = [question(), vec![Message::new(Assistant, "")], question()].concat();
        let mut reasoned = remarking.clone();
        reasoned[1].reasoning = "reasoned".to_owned();
        let mut long_id = calling(1);
        long_id[1].calls[0].id += "_long";
        long_id[2].call_id += "_long";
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
            spelling: probe.spelling,
            shows_calls,
            shows_tools,
            allows_two_calls: probe.shows_calls(&calling(2)),
            allows_call_first: probe.shows_calls(&[round("", 1), question()].concat()),
            shows_text_beside_calls: probe.shows_calls(&remarking),
            keeps_text_beside_calls: probe.shows_calls(&followed(&remarking, Assistant)),
            allows_user_after_result: !shows_calls || probe.shows_calls(&followed(&calling(1), User)),
            keeps_system_after_result: !shows_calls || probe.shows_calls(&instructed),
            allows_text_and_reasoning_beside_calls: probe.render(&probe.chat(&reasoned)).is_some()
                || probe.render(&probe.chat(&remarking)).is_none(),
            allows_any_id: !shows_calls || probe.shows_calls(&long_id),
            needs_descriptions: shows_tools && !probe.shows_tool(None),
            efforts: (1..Effort::NAMES.len()).filter(|&effort| probe.takes_effort(effort)).collect(),
        }
    }

    /// The higher of two that are as near.
    pub fn nearest(&self, wanted: Effort) -> Option<Effort> {
        self.efforts.iter().rev().copied().min_by_key(|effort| effort.abs_diff(wanted.0)).map(Effort)
    }
}

/// A message with so many calls, and their results.
fn round(text: &str, count: usize) -> Vec<Message> {
    let call =
        |nth| ToolCall { id: format!("call0000{nth}"), name: format!("called{nth}"), arguments: json!({}) };
    let calls: Vec<_> = (0..count).map(call).collect();
    let results: Vec<_> =
        calls.iter().map(|call| Message::result(call.id.clone(), "returned".into())).collect();
    [vec![Message { calls, ..Message::new(Assistant, text) }], results].concat()
}

impl<'a> TemplateProbe<'a> {
    /// Finds how the template wants its messages spelled.
    fn new(template: &'a ChatTemplate, tokenizer: &'a Tokenizer) -> Self {
        let with = |spelling| Self { template, tokenizer, spelling };
        let mut spelling = MessageSpelling::default();
        let renders_answer = |spelling| with(spelling).keeps_order(&[User, Assistant, User]);
        spelling.needs_reasoning = !renders_answer(spelling)
            && renders_answer(MessageSpelling { needs_reasoning: true, ..spelling });
        let calling = [vec![Message::new(User, "word")], round("", 1)].concat();
        let renders_call = |spelling| with(spelling).shows_calls(&calling);
        spelling.needs_argument_text = !renders_call(spelling)
            && renders_call(MessageSpelling { needs_argument_text: true, ..spelling });
        let is_read =
            |&reasoning: &ReasoningPlace| with(MessageSpelling { reasoning, ..spelling }).shows_reasoning();
        spelling.reasoning = ReasoningPlace::ALL.into_iter().find(is_read).unwrap_or_default();
        with(spelling)
    }

    /// Before an answer or a call. A template that prints the parts of a content as they are has not read them.
    fn shows_reasoning(&self) -> bool {
        [Message::new(Assistant, "word"), round("", 1).swap_remove(0)].into_iter().any(|message| {
            let messages =
                [Message::new(User, "word"), Message { reasoning: "reasoned".to_owned(), ..message }];
            let mut chat = self.chat(&messages);
            chat.set("enable_thinking", true);
            chat.set("add_generation_prompt", false);
            let is_quoted = |text: &str| text.contains("\"reasoned\"") || text.contains("'reasoned'");
            self.render(&chat).is_some_and(|text| text.contains("reasoned") && !is_quoted(&text))
        })
    }

    fn chat(&self, messages: &[Message]) -> Chat {
        let mut chat = Chat::new(&[]);
        chat.set("messages", messages.iter().map(|message| self.spelling.json(message)).collect::<Json>());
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

    fn render_with_tool(&self, messages: &[Message], description: Option<&str>) -> Option<String> {
        let mut chat = self.chat(messages);
        chat.set(
            "tools",
            json!([Tool::new("offered", description.map(str::to_owned), None, false).to_json()]),
        );
        self.render(&chat)
    }

    fn shows_tool(&self, description: Option<&str>) -> bool {
        let messages = [vec![Message::new(User, "word")], round("", 1)].concat();
        self.render_with_tool(&messages, description).is_some_and(|text| text.contains("offered"))
    }

    /// Whether the calls and every message's text are all rendered.
    fn shows_calls(&self, messages: &[Message]) -> bool {
        let names = messages.iter().flat_map(|message| &message.calls).map(|call| call.name.as_str());
        let mut words = messages.iter().map(|message| message.content.as_str()).chain(names);
        let text = self.render_with_tool(messages, Some("word"));
        text.is_some_and(|text| words.all(|word| text.contains(word)))
    }

    fn takes_effort(&self, effort: usize) -> bool {
        let mut chat = self.chat(&[Message::new(User, "word")]);
        chat.set("enable_thinking", true);
        chat.set("reasoning_effort", Effort::NAMES[effort]);
        self.render(&chat).is_some()
    }
}
