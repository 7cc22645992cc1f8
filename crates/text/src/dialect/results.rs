//! Pairs results with their calls. Most templates write no ids, so the model knows a result only by its place.
//! Invariant: after a message with calls, the results that follow it are in the order of those calls.

use std::collections::{HashMap, HashSet, VecDeque};

use crate::{Message, Role, ToolCall};

/// Holds the place of a call that was not answered, before one that was.
const NO_RESULT: &str = "(no result)";

pub fn pair_with_calls(messages: Vec<Message>) -> Vec<Message> {
    let mut paired = Vec::<Message>::new();
    // The tool of each call in the turns before.
    let mut earlier_calls = HashMap::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message.role == Role::Tool {
            paired.push(as_user_message(message, &earlier_calls));
            continue;
        }
        if message.calls.is_empty() {
            paired.push(message);
            continue;
        }
        // Some clients give each of a turn's calls a message of its own.
        while let Some(more) = messages.next_if(|next| next.role == Role::Assistant) {
            message.absorb(more);
        }
        let results = std::iter::from_fn(|| messages.next_if(|next| next.role == Role::Tool)).collect();
        let (places, strays) = place(&message.calls, results, &earlier_calls);
        let strays: Vec<_> = strays.into_iter().map(|stray| as_user_message(stray, &earlier_calls)).collect();
        earlier_calls.extend(message.calls.iter().map(|call| (call.id.clone(), call.name.clone())));
        give_distinct_ids(&mut message.calls, paired.len());

        let answered = places.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        let result = |(call, result): (&ToolCall, Option<Message>)| {
            let result = result.unwrap_or_else(|| Message::new(Role::Tool, NO_RESULT));
            Message { call_id: call.id.clone(), ..result }
        };
        let results: Vec<_> = message.calls.iter().zip(places).take(answered).map(result).collect();
        paired.push(message);
        paired.extend(results);
        paired.extend(strays);
    }
    paired
}

/// The result of each call, and the results that answer none of them.
fn place(
    calls: &[ToolCall],
    results: Vec<Message>,
    earlier_calls: &HashMap<String, String>,
) -> (Vec<Option<Message>>, Vec<Message>) {
    let mut places: Vec<Option<Message>> = vec![None; calls.len()];
    let mut by_id = places_by(calls, |call| &call.id);
    let mut unplaced = Vec::new();
    let mut strays = Vec::new();
    for result in results {
        if result.call_id.is_empty() {
            unplaced.push(result);
            continue;
        }
        match by_id.get_mut(result.call_id.as_str()) {
            Some(same_id) => {
                // The last call with an id also takes any further results under it.
                let index = same_id[0];
                if same_id.len() > 1 {
                    same_id.pop_front();
                }
                match &mut places[index] {
                    Some(first) => first.append(&result.content),
                    free => *free = Some(result),
                }
            }
            None if earlier_calls.contains_key(&result.call_id) => strays.push(result),
            None => unplaced.push(result),
        }
    }

    // With no id that is known, a result goes to the first free call of its tool, or else to the first free call.
    let mut by_name = places_by(calls, |call| &call.name);
    let mut any: VecDeque<usize> = (0..calls.len()).collect();
    for result in unplaced {
        let candidates = by_name.get_mut(result.name.as_str()).unwrap_or(&mut any);
        match std::iter::from_fn(|| candidates.pop_front()).find(|&index| places[index].is_none()) {
            Some(index) => places[index] = Some(result),
            None => strays.push(result),
        }
    }
    (places, strays)
}

fn places_by(calls: &[ToolCall], key: fn(&ToolCall) -> &String) -> HashMap<&str, VecDeque<usize>> {
    let mut places = HashMap::<_, VecDeque<_>>::new();
    for (index, call) in calls.iter().enumerate() {
        places.entry(key(call).as_str()).or_default().push_back(index);
    }
    places
}

/// Gemma's template finds a result's tool by its id.
fn give_distinct_ids(calls: &mut [ToolCall], turn: usize) {
    let mut seen = HashSet::new();
    for (nth, call) in calls.iter_mut().enumerate() {
        if call.id.is_empty() || !seen.insert(call.id.clone()) {
            call.id = format!("call_{turn}_{nth}");
        }
    }
}

/// Gives paired calls and results ids of nine characters. They count from the start, so the prefix is kept.
pub fn number_ids(messages: &mut [Message]) {
    let mut count = 0;
    let mut unanswered = VecDeque::new();
    for message in messages {
        if message.role == Role::Tool {
            message.call_id = unanswered.pop_front().unwrap_or_default();
            continue;
        }
        unanswered.clear();
        for call in &mut message.calls {
            count += 1;
            call.id = format!("c{count:08}");
            unanswered.push_back(call.id.clone());
        }
    }
}

/// Templates drop or refuse a result that does not follow its call, as when a client has trimmed its history.
fn as_user_message(result: Message, earlier_calls: &HashMap<String, String>) -> Message {
    let named = Some(&result.name).filter(|name| !name.is_empty());
    match earlier_calls.get(&result.call_id).or(named) {
        Some(tool) => {
            Message::new(Role::User, format!("The result of an earlier call to {tool}:\n{}", result.content))
        }
        None => Message::new(Role::User, result.content),
    }
}
