//! Renders probe conversations. Each word that the probe supplies comes back as a slot, so the rest is the template's.

use serde_json::{Value as Json, json};

use crate::dialect::habits::Habits;
use crate::reply::pattern::{ID, NAME};
use crate::{Chat, ChatTemplate, Message, Role, Tokenizer, Tool, ToolCall};

pub const TEXT: char = '\u{e010}';
pub const REASONING: char = '\u{e011}';
pub const SECOND_NAME: char = '\u{e012}';
pub const KEY: char = '\u{e013}';
pub const SECOND_KEY: char = '\u{e014}';
pub const VALUE: char = '\u{e015}';

const QUESTION: &str = "probequestion";
/// Mistral's templates take only ids of nine letters and digits.
const IDS: [&str; 2] = ["probeidxa", "probeidxb"];
const WORDS: [(char, &str); 9] = [
    (TEXT, "probetext"),
    (REASONING, "probereasoning"),
    (NAME, "probetoola"),
    (SECOND_NAME, "probetoolb"),
    (KEY, "probekeya"),
    (SECOND_KEY, "probekeyb"),
    (VALUE, "probevalue"),
    (ID, IDS[0]),
    (ID, IDS[1]),
];
/// No published template writes a tenth of this after the question.
const MAX_BYTES: usize = 16 << 10;

pub struct Probe<'a> {
    pub template: &'a ChatTemplate,
    pub tokenizer: &'a Tokenizer,
    habits: &'a Habits,
    /// The spellings of the tokens that end a turn.
    ends: Vec<String>,
}

pub fn word(slot: char) -> &'static str {
    WORDS.iter().find(|(own, _)| *own == slot).map_or("", |(_, word)| word)
}

/// Puts the words back.
pub fn unmasked(text: &str) -> String {
    WORDS.iter().fold(text.to_owned(), |text, (slot, word)| text.replace(*slot, word))
}

pub fn answer() -> Message {
    Message::new(Role::Assistant, word(TEXT))
}

/// One call or two, with these arguments.
pub fn calling(arguments: &[Json]) -> Message {
    let call = |((id, name), arguments): ((&str, char), &Json)| ToolCall {
        id: id.to_owned(),
        name: word(name).to_owned(),
        arguments: arguments.clone(),
    };
    let calls = IDS.into_iter().zip([NAME, SECOND_NAME]).zip(arguments).map(call).collect();
    Message { calls, ..Message::new(Role::Assistant, "") }
}

pub fn reasoned(message: Message) -> Message {
    Message { reasoning: word(REASONING).to_owned(), ..message }
}

/// The first key takes a string, and the second an array.
pub fn tools() -> [Tool; 2] {
    let properties = json!({
        word(KEY): {"type": "string", "description": "word"},
        word(SECOND_KEY): {"type": "array", "items": {"type": "object"}, "description": "word"},
    });
    let parameters = json!({"type": "object", "properties": properties});
    [NAME, SECOND_NAME]
        .map(|name| Tool::new(word(name), Some("word".to_owned()), Some(parameters.clone()), false))
}

impl<'a> Probe<'a> {
    pub fn new(template: &'a ChatTemplate, tokenizer: &'a Tokenizer, habits: &'a Habits) -> Self {
        let spelling = |&id: &u32| String::from_utf8_lossy(tokenizer.spelling(id)).into_owned();
        let ends = tokenizer.end_ids().iter().map(spelling).filter(|end| !end.is_empty()).collect();
        Self { template, tokenizer, habits, ends }
    }

    /// What follows the question in a prompt.
    pub fn prompt(&self, thinking: bool) -> Option<String> {
        self.render(&[], true, thinking)
    }

    /// What follows the question, where these messages end the conversation.
    pub fn transcript(&self, messages: &[Message]) -> Option<String> {
        self.render(messages, false, true)
    }

    /// The text before the first token that ends a turn, if it has one.
    pub fn before_end<'t>(&self, text: &'t str) -> Option<&'t str> {
        self.ends.iter().filter_map(|end| text.find(end)).min().map(|at| &text[..at])
    }

    fn render(&self, messages: &[Message], has_header: bool, thinking: bool) -> Option<String> {
        let question = Message::new(Role::User, QUESTION);
        let messages = [&question].into_iter().chain(messages);
        let mut chat = Chat::new(&[]);
        chat.set("messages", messages.map(|message| self.habits.spelling.json(message)).collect::<Json>());
        chat.set("add_generation_prompt", has_header);
        chat.set("enable_thinking", thinking);
        if self.habits.shows_tools {
            chat.set("tools", tools().iter().map(Tool::to_json).collect::<Json>());
        }
        let text = self.tokenizer.render_chat(self.template, &chat).ok()?;
        let (_, text) = text.split_once(QUESTION).filter(|(_, rest)| rest.len() <= MAX_BYTES)?;
        Some(WORDS.iter().fold(text.to_owned(), |text, (slot, word)| text.replace(word, &slot.to_string())))
    }
}
