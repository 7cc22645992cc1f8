//! Reshapes messages into what a template can take.
//! Invariant: no text is lost, and only a result moves, among those of its turn. So a longer conversation keeps its
//! prefix.

use std::collections::HashSet;

use super::{Dialect, general, results};
use crate::{Message, Role, Tool};

/// Stands in a turn that has no text, for a template that wants some.
const NO_TEXT: &str = "(no message)";

impl Dialect {
    /// With `has_header`, the assistant speaks next.
    pub(super) fn normalised(
        &self,
        mut messages: Vec<Message>,
        tools: &[Tool],
        has_header: bool,
    ) -> Vec<Message> {
        let habits = &self.habits;
        if !habits.shows_names {
            write_names(&mut messages);
        }
        if !habits.allows_empty_assistant {
            messages.retain(|message| {
                message.role != Role::Assistant || !message.content.is_empty() || !message.calls.is_empty()
            });
        }
        messages = results::pair_with_calls(self.place_system_messages(messages));
        if self.writing.syntax.is_err() {
            messages = general::spell_out_calls(messages);
            general::describe_tools(&mut messages, tools, general::EXAMPLE);
        } else if !habits.shows_tools {
            general::describe_tools(&mut messages, tools, &self.writing.example);
        }
        if !habits.allows_any_id {
            results::number_ids(&mut messages);
        }
        if !habits.allows_two_assistants {
            join_turns(&mut messages, Role::Assistant);
        }
        if !habits.allows_two_calls {
            messages = one_call_a_turn(messages);
        }
        if !habits.shows_text_beside_calls
            && (habits.allows_two_assistants || !habits.allows_user_after_result)
        {
            messages = text_before_calls(messages);
        } else if habits.shows_text_beside_calls && !habits.keeps_text_beside_calls {
            let is_answer = |message: &Message| message.role == Role::Assistant && message.calls.is_empty();
            let unanswered = messages.split_off(messages.iter().rposition(is_answer).unwrap_or(0));
            messages = text_before_calls(messages);
            messages.extend(unanswered);
        }
        if !habits.allows_text_and_reasoning_beside_calls {
            text_into_reasoning(&mut messages);
        }
        if !habits.has_system && messages.first().is_some_and(|first| first.role == Role::System) {
            messages[0].role = Role::User;
        }
        if !habits.has_system || !habits.allows_two_users {
            join_turns(&mut messages, Role::User);
        }
        self.add_user_turns(&mut messages, !tools.is_empty(), has_header);
        if self.writing.syntax.is_ok() && !habits.allows_user_after_result {
            messages = alternating(messages);
        }
        if habits.has_system && !habits.keeps_system_after_result {
            system_into_last_question(&mut messages);
        }
        messages
    }

    /// Where the template cannot do without one.
    fn add_user_turns(&self, messages: &mut Vec<Message>, has_tools: bool, has_header: bool) {
        let habits = &self.habits;
        let is_user = |message: &Message| message.role == Role::User;
        let first = usize::from(messages.first().is_some_and(|first| first.role == Role::System));
        let needs_user_first = !habits.allows_assistant_first
            || (has_tools && self.writing.syntax.is_ok() && !habits.allows_call_first)
            || (!habits.allows_no_user && !messages.iter().any(is_user));
        if needs_user_first && !messages.get(first).is_some_and(is_user) {
            messages.insert(first, Message::new(Role::User, ""));
        }
        let ends_with_answer = messages.last().is_some_and(|last| last.role == Role::Assistant);
        if has_header && ends_with_answer && !habits.allows_assistant_last {
            messages.push(Message::new(Role::User, ""));
        }
        if !habits.allows_empty_user {
            for message in
                messages.iter_mut().filter(|message| is_user(message) && message.content.is_empty())
            {
                message.content = NO_TEXT.to_owned();
            }
        }
    }

    /// The leading ones become one. A later one that cannot stand joins the message beside it, since a new
    /// user turn would make many templates drop earlier reasoning.
    fn place_system_messages(&self, messages: Vec<Message>) -> Vec<Message> {
        let mut placed = Vec::<Message>::new();
        let mut messages = messages.into_iter().peekable();
        while let Some(mut message) = messages.next() {
            if message.role != Role::System {
                placed.push(message);
                continue;
            }
            while let Some(more) = messages.next_if(|next| next.role == Role::System) {
                message.append(&more.content);
            }
            let result = messages.peek_mut().filter(|next| next.role == Role::Tool);
            match (placed.last_mut(), result) {
                (None, _) => placed.push(message),
                (_, None) if self.habits.has_late_system => placed.push(message),
                (Some(last), _) if last.role != Role::Assistant => last.append(&message.content),
                (_, Some(result)) => {
                    message.append(&result.content);
                    result.content = message.content;
                }
                (_, None) => placed.push(Message { role: Role::User, ..message }),
            }
        }
        placed
    }
}

/// For a template that ignores `name`. A lone assistant's is left out, or the model would learn to write it.
fn write_names(messages: &mut [Message]) {
    let assistants =
        messages.iter().filter(|message| message.role == Role::Assistant && !message.name.is_empty());
    let has_several_assistants = assistants.map(|message| &message.name).collect::<HashSet<_>>().len() > 1;
    for message in
        messages.iter_mut().filter(|message| !message.name.is_empty() && !message.content.is_empty())
    {
        let tells_speakers_apart = match message.role {
            Role::System => message.name != "system",
            Role::User => message.name != "user",
            Role::Assistant => has_several_assistants,
            Role::Tool => false,
        };
        if tells_speakers_apart {
            message.content = format!("{}: {}", message.name, message.content);
        }
    }
}

fn join_turns(messages: &mut Vec<Message>, role: Role) {
    messages.dedup_by(|next, last| {
        let is_joined = next.role == role && last.role == role;
        if is_joined {
            last.absorb(std::mem::take(next));
        }
        is_joined
    });
}

/// The results are in the order of their calls.
fn one_call_a_turn(messages: Vec<Message>) -> Vec<Message> {
    let mut turns = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message.calls.len() < 2 {
            turns.push(message);
            continue;
        }
        for call in std::mem::take(&mut message.calls) {
            turns.push(Message { role: Role::Assistant, calls: vec![call], ..std::mem::take(&mut message) });
            turns.extend(messages.next_if(|next| next.role == Role::Tool));
        }
    }
    turns
}

/// Adds the turns that make questions and answers alternate, where calls and results do not count.
fn alternating(messages: Vec<Message>) -> Vec<Message> {
    let mut turns = Vec::new();
    let mut is_asked = false;
    for message in messages {
        match message.role {
            Role::User if is_asked => turns.push(Message::new(Role::Assistant, NO_TEXT)),
            Role::Assistant if !is_asked => turns.push(Message::new(Role::User, NO_TEXT)),
            _ => {}
        }
        if matches!(message.role, Role::User | Role::Assistant) {
            is_asked = message.role == Role::User || !message.calls.is_empty();
        }
        turns.push(message);
    }
    turns
}

/// Where a result is last. The template itself puts it there when a question is.
fn system_into_last_question(messages: &mut Vec<Message>) {
    if let [first, .., last] = &messages[..]
        && first.role == Role::System
        && last.role == Role::Tool
        && let Some(question) = messages.iter().rposition(|message| message.role == Role::User)
    {
        let mut system = messages.remove(0);
        system.append(&messages[question - 1].content);
        messages[question - 1].content = system.content;
    }
}

fn text_into_reasoning(messages: &mut [Message]) {
    for message in messages {
        if !message.calls.is_empty() && !message.reasoning.is_empty() && !message.content.is_empty() {
            crate::join_text(&mut message.reasoning, "\n\n", &std::mem::take(&mut message.content));
        }
    }
}

fn text_before_calls(messages: Vec<Message>) -> Vec<Message> {
    let mut turns = Vec::new();
    for mut message in messages {
        if !message.calls.is_empty() && !message.content.trim().is_empty() {
            turns.push(Message::new(Role::Assistant, std::mem::take(&mut message.content)));
        }
        turns.push(message);
    }
    turns
}
