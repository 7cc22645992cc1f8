//! Shortens a conversation that has grown long, where its request asks for that.

use hf2q_engine::images::{Image, image_mark};
use hf2q_engine::{Conversation, Message, Prompt, Prompter, Refusal, Request, Role};
use hf2q_text::marked_images;
use serde_json::json;

/// Turns go in fours, so that the next requests are cut at the same place and find their prefix cached.
const DROPPED_TOGETHER: usize = 4;
const CLEARED: &str = "(This result was cleared to save space.)";

pub(crate) enum Trim {
    /// Until the prompt leaves room for an answer. The system prompt and the last question stay.
    DropOldest {
        /// A context that is shorter than the model's.
        window: Option<usize>,
    },
    ClearResults(ClearResults),
}

pub(crate) struct ClearResults {
    pub trigger: Trigger,
    /// The latest calls, whose results stay.
    pub kept_calls: usize,
    pub kept_tools: Vec<String>,
    pub cleared_arguments: ToolSet,
    /// Nothing is cleared for a smaller gain.
    pub least_tokens: usize,
}

/// Results are cleared past this many.
pub(crate) enum Trigger {
    Tokens(usize),
    Calls(usize),
}

pub(crate) enum ToolSet {
    All,
    Named(Vec<String>),
}

impl Trim {
    pub fn apply(&self, prompter: &Prompter, request: Request) -> Result<Request, Refusal> {
        let Prompt::Chat(conversation) = &request.prompt else { return Ok(request) };
        let count = |messages: Vec<Message>| {
            let (prompt, images) = with_messages(conversation, &request.images, messages);
            prompter.tokenize_with_images(prompt, &images).map(|tokens| tokens.len())
        };
        let messages = match self {
            Self::DropOldest { window } => {
                let context = prompter.context().min(window.unwrap_or(usize::MAX));
                drop_oldest(&conversation.messages, room_for_prompt(context, request.max_tokens), count)?
            }
            Self::ClearResults(rule) => rule.apply(&conversation.messages, count)?,
        };
        let (prompt, images) = with_messages(conversation, &request.images, messages);
        Ok(Request { prompt, images, ..request })
    }
}

/// A prompt that is cut leaves up to a quarter of the context to the answer.
pub(crate) fn room_for_prompt(context: usize, max_tokens: Option<usize>) -> usize {
    context - max_tokens.unwrap_or(usize::MAX).min(context / 4)
}

/// The conversation with these messages, and those of its images that they still show.
fn with_messages(
    conversation: &Conversation,
    images: &[Image],
    mut messages: Vec<Message>,
) -> (Prompt, Vec<Image>) {
    let mut shown: Vec<usize> = messages.iter().flat_map(|message| marked_images(&message.content)).collect();
    shown.sort_unstable();
    for (new, &old) in shown.iter().enumerate().filter(|(new, old)| new != *old) {
        for message in &mut messages {
            message.content = message.content.replace(&image_mark(old), &image_mark(new));
        }
    }
    let images = shown.into_iter().map(|old| images[old].clone()).collect();
    (Prompt::Chat(Conversation { messages, ..conversation.clone() }), images)
}

fn drop_oldest(
    messages: &[Message],
    room: usize,
    count: impl Fn(Vec<Message>) -> Result<usize, Refusal>,
) -> Result<Vec<Message>, Refusal> {
    let first = messages.iter().take_while(|message| message.role == Role::System).count();
    let question = messages.iter().rposition(|message| message.role == Role::User);
    let starting_at = |cut: usize| -> Vec<Message> {
        let kept =
            (0..messages.len()).filter(|&index| index < first || index >= cut || Some(index) == question);
        kept.map(|index| messages[index].clone()).collect()
    };
    // Earlier rounds go whole. Then the last round loses its oldest calls, each with its results.
    let may_start = |&index: &usize| match messages[index].role {
        Role::User => true,
        Role::Assistant => Some(index) > question,
        Role::System | Role::Tool => false,
    };
    let cuts: Vec<usize> = (first + 1..messages.len()).filter(may_start).collect();
    if cuts.is_empty() || count(messages.to_vec())? <= room {
        return Ok(messages.to_vec());
    }
    let too_long = cuts.partition_point(|&cut| count(starting_at(cut)).is_ok_and(|tokens| tokens > room));
    let rounded = (too_long + 1).next_multiple_of(DROPPED_TOGETHER) - 1;
    // A short conversation cannot spare the extra turns.
    let chosen = if rounded + DROPPED_TOGETHER < cuts.len() { rounded } else { too_long.min(cuts.len() - 1) };
    Ok(starting_at(cuts[chosen]))
}

impl ClearResults {
    fn apply(
        &self,
        messages: &[Message],
        count: impl Fn(Vec<Message>) -> Result<usize, Refusal>,
    ) -> Result<Vec<Message>, Refusal> {
        let calls: usize = messages.iter().map(|message| message.calls.len()).sum();
        let tokens = count(messages.to_vec())?;
        let is_due = match self.trigger {
            Trigger::Tokens(most) => tokens > most,
            Trigger::Calls(most) => calls > most,
        };
        if !is_due {
            return Ok(messages.to_vec());
        }
        let cleared = self.cleared(messages, calls.saturating_sub(self.kept_calls));
        let gain = tokens.saturating_sub(count(cleared.clone())?);
        Ok(if gain >= self.least_tokens { cleared } else { messages.to_vec() })
    }

    fn cleared(&self, messages: &[Message], mut old_calls: usize) -> Vec<Message> {
        let mut messages = messages.to_vec();
        let mut ids = std::collections::HashSet::new();
        for message in &mut messages {
            for call in message.calls.iter_mut().take(old_calls) {
                old_calls -= 1;
                if self.kept_tools.contains(&call.name) {
                    continue;
                }
                ids.insert(call.id.clone());
                if self.cleared_arguments.contains(&call.name) {
                    call.arguments = json!({});
                }
            }
            if message.role == Role::Tool && ids.remove(&message.call_id) {
                message.content = CLEARED.to_owned();
            }
        }
        messages
    }
}

impl ToolSet {
    fn contains(&self, tool: &String) -> bool {
        match self {
            Self::All => true,
            Self::Named(names) => names.contains(tool),
        }
    }
}
