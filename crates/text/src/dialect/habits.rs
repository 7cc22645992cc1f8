//! What a template can take, found by rendering small conversations, so that a fine-tune's works too.

use serde_json::json;

use crate::Role::{Assistant, System, User};
use crate::{Chat, ChatTemplate, Effort, Message, Role, Tokenizer, Tool, ToolCall};

pub struct Habits {
    pub has_system: bool,
    /// Whether a later system message is rendered where it stands: not refused, dropped or moved up.
    pub has_late_system: bool,
    pub allows_two_users: bool,
    pub shows_tools: bool,
    pub allows_two_calls: bool,
    efforts: Vec<usize>,
}

impl Habits {
    pub fn of(template: &ChatTemplate, tokenizer: &Tokenizer) -> Self {
        let render = |chat: &Chat| tokenizer.render_chat(template, chat).ok();
        let keeps_order = |roles: &[Role]| {
            let words = (0..roles.len()).map(|nth| format!("word{nth}"));
            let messages: Vec<_> =
                roles.iter().zip(words).map(|(&role, word)| Message::new(role, word)).collect();
            let Some(text) = render(&Chat::new(&messages)) else { return false };
            let places: Option<Vec<_>> = messages.iter().map(|message| text.find(&message.content)).collect();
            places.is_some_and(|places| places.is_sorted())
        };
        let calling = |count: usize| {
            let call = |nth| ToolCall {
                id: format!("call0000{nth}"),
                name: "called".to_owned(),
                arguments: json!({}),
            };
            let calls: Vec<_> = (0..count).map(call).collect();
            let results: Vec<_> =
                calls.iter().map(|call| Message::result(call.id.clone(), "returned".into())).collect();
            let turn = [Message::new(User, "word"), Message { calls, ..Message::new(Assistant, "") }];
            let mut chat = Chat::new(&[&turn[..], &results].concat());
            chat.set("tools", json!([Tool::new("offered", Some("word".to_owned()), None, false).to_json()]));
            render(&chat)
                .is_some_and(|text| ["offered", "called", "returned"].iter().all(|word| text.contains(word)))
        };
        let takes = |&effort: &usize| {
            let mut chat = Chat::new(&[Message::new(User, "word")]);
            chat.set("enable_thinking", true);
            chat.set("reasoning_effort", Effort::NAMES[effort]);
            render(&chat).is_some()
        };
        Self {
            has_system: keeps_order(&[System, User]),
            has_late_system: keeps_order(&[System, User, Assistant, User, System]),
            allows_two_users: keeps_order(&[User, User]),
            shows_tools: calling(1),
            allows_two_calls: calling(2),
            efforts: (1..Effort::NAMES.len()).filter(takes).collect(),
        }
    }

    /// The higher of two that are as near.
    pub fn nearest(&self, wanted: Effort) -> Option<Effort> {
        self.efforts.iter().rev().copied().min_by_key(|effort| effort.abs_diff(wanted.0)).map(Effort)
    }
}
