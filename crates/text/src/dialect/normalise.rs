//! Reshapes messages into what a template can take.
//! Invariant: no text is lost or moved past another message's, so a longer conversation keeps its prefix.

use super::{Dialect, general};
use crate::{Message, Role, Tool};

impl Dialect {
    pub(super) fn normalised(&self, messages: Vec<Message>, tools: &[Tool]) -> Vec<Message> {
        let mut messages = self.place_system_messages(messages);
        adopt_stray_results(&mut messages);
        if self.syntax.is_none() {
            messages = general::spell_out(messages, tools);
        } else if !self.habits.allows_two_calls {
            messages = one_call_a_turn(messages);
        }
        if !self.habits.has_system && messages.first().is_some_and(|first| first.role == Role::System) {
            messages[0].role = Role::User;
        }
        if !self.habits.has_system || !self.habits.allows_two_users {
            messages.dedup_by(|next, last| {
                let is_joined = next.role == Role::User && last.role == Role::User;
                last.append(if is_joined { &next.content } else { "" });
                is_joined
            });
        }
        messages
    }

    /// The leading ones become one. A later one that cannot stand joins the message beside it, since a new
    /// user turn would make many templates drop earlier reasoning.
    fn place_system_messages(&self, messages: Vec<Message>) -> Vec<Message> {
        let (mut placed, mut messages) = (Vec::<Message>::new(), messages.into_iter().peekable());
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

/// A client that trims its history can leave a result without its call, which templates drop or refuse.
fn adopt_stray_results(messages: &mut [Message]) {
    let mut awaits_results = false;
    for message in messages {
        if message.role != Role::Tool {
            awaits_results = !message.calls.is_empty();
        } else if !awaits_results {
            message.role = Role::User;
        }
    }
}

fn one_call_a_turn(messages: Vec<Message>) -> Vec<Message> {
    let (mut turns, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        if message.calls.len() < 2 {
            turns.push(message);
            continue;
        }
        let mut results: Vec<_> =
            std::iter::from_fn(|| messages.next_if(|next| next.role == Role::Tool)).collect();
        for call in std::mem::take(&mut message.calls) {
            let result =
                results.iter().position(|result| result.call_id == call.id).map(|at| results.remove(at));
            turns.push(Message { role: Role::Assistant, calls: vec![call], ..std::mem::take(&mut message) });
            turns.extend(result);
        }
        turns.append(&mut results);
    }
    turns
}
