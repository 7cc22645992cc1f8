//! The parts of the assistant's turn but for its calls: its header, and the markers around reasoning and text.

use serde_json::json;

use super::diff::{common_prefix, without};
use super::probe::{self, Probe, REASONING, TEXT};
use crate::reply::pattern::{self, NAME, atoms, has_marker, is_marker, is_word};
use crate::reply::{Frame, Syntax, Thought};
use crate::{Message, Role};

#[derive(Default)]
pub struct Turn {
    /// What follows the question, whatever the assistant then does.
    pub header: String,
    pub thought: Option<Thought>,
    pub frame: Frame,
    /// What follows a plain answer, with the end of its turn.
    pub answer_end: String,
}

/// What follows the question, in each probe. One that the template refuses is empty.
struct Renderings {
    prompt: String,
    prompt_without_thinking: String,
    answer: String,
    /// An answer before another question, from which many templates drop all signs of reasoning.
    past_answer: String,
    /// Reasoning before an answer, or before a call if the template shows it only there.
    reasoned: String,
}

impl Renderings {
    fn new(probe: &Probe) -> Self {
        let reasoned = [probe::answer(), probe::calling(&[json!({})])]
            .into_iter()
            .filter_map(|message| probe.transcript(&[probe::reasoned(message)]))
            .find(|text| text.contains(REASONING));
        let past_answer = probe.transcript(&[probe::answer(), Message::new(Role::User, "word")]);
        Self {
            prompt: probe.prompt(true).unwrap_or_default(),
            prompt_without_thinking: probe.prompt(false).unwrap_or_default(),
            answer: probe.transcript(&[probe::answer()]).unwrap_or_default(),
            past_answer: past_answer.unwrap_or_default(),
            reasoned: reasoned.unwrap_or_default(),
        }
    }

    fn header(&self) -> &str {
        let others = [&self.prompt_without_thinking, &self.answer, &self.past_answer, &self.reasoned];
        // GLM-4.6's template switches thinking off with a word after the question, which says nothing of the header.
        let others = others.into_iter().filter(|other| !common_prefix(&self.prompt, other).is_empty());
        let header = others.fold(self.prompt.as_str(), |header, other| common_prefix(header, other));
        // Where reasoning and text begin with one marker and then differ by a word, the marker is theirs.
        match atoms(header).last() {
            Some(last) if is_marker(last) && self.reasoned.strip_prefix(header).is_some_and(is_word) => {
                &header[..header.len() - last.len()]
            }
            _ => header,
        }
    }

    fn thought(&self, header: &str) -> Option<Thought> {
        let (open, rest) = self.reasoned.strip_prefix(header)?.split_once(REASONING)?;
        let (close, gap) = match rest.split_once(TEXT) {
            Some((between, _)) => self.close(header, between.trim_start()),
            None => (pattern::markers(rest).next()?, ""),
        };
        let in_prompt = self.prompt.strip_prefix(header)?.trim();
        let open = if !open.trim().is_empty() {
            open.trim()
        } else if !in_prompt.is_empty() && !in_prompt.contains(close) {
            in_prompt
        } else if lead(&self.answer, header)?.starts_with(close) {
            // Every turn has both markers, so the header ends with one that mirrors `close`.
            let header = header.trim_end();
            let kept = atoms(header).count().checked_sub(atoms(close).count())?;
            let open = &header[atoms(header).take(kept).map(str::len).sum::<usize>()..];
            atoms(open).next().is_some_and(is_marker).then_some(open)?
        } else {
            return None;
        };
        let (open, label) = match atoms(open).collect::<Vec<_>>()[..] {
            [marker, label] if is_marker(marker) && is_word(label) => (marker, label),
            _ => (open, ""),
        };
        let is_sound = !close.is_empty() && ![open, close].concat().contains(pattern::is_slot);
        let [open, label, close, gap] = [open, label, close, gap].map(|text| text.to_owned().into());
        is_sound.then_some(Thought { open, label, close, gap })
    }

    /// Of the text between reasoning and its answer, what closes the one, and the space after that.
    fn close<'a>(&self, header: &str, between: &'a str) -> (&'a str, &'a str) {
        let leads = [&self.answer, &self.past_answer].into_iter().filter_map(|answer| lead(answer, header));
        let without_lead = |lead| between.trim_end().strip_suffix(lead).filter(|close| !close.is_empty());
        let closing = leads.filter(|lead| has_marker(lead)).find_map(without_lead);
        // If the template never opens an answer without closing reasoning, they part where two markers meet.
        let closing = closing.or_else(|| between.find("><").map(|at| &between[..=at])).unwrap_or(between);
        closing.split_at(closing.trim_end().len())
    }
}

/// What stands between the header and an answer's text.
fn lead<'a>(answer: &'a str, header: &str) -> Option<&'a str> {
    Some(answer.strip_prefix(header)?.split_once(TEXT)?.0.trim())
}

/// For a template that drops all reasoning. It names the marker that it cuts at, or the vocabulary has that.
fn usual_thought(probe: &Probe) -> Option<Thought> {
    let usual = || [Thought::CHANNEL, Thought::TAGS, Thought::BRACKETS].into_iter();
    let mentioned = usual().find(|thought| probe.template.mentions(&thought.close));
    mentioned.or_else(|| usual().find(|thought| probe.tokenizer.marker_id(&thought.close).is_some()))
}

impl Turn {
    pub fn of(probe: &Probe) -> Self {
        let renderings = Renderings::new(probe);
        let header = renderings.header();
        let shown = renderings.thought(header);
        // A template with no generation prompt leaves its header to the model, and that is no frame.
        let may_have_frame =
            shown.is_some() || probe.transcript(&[]).is_some_and(|text| text != renderings.prompt);
        let mut turn = Self {
            header: header.to_owned(),
            thought: shown.or_else(|| usual_thought(probe)),
            ..Self::default()
        };
        let Some((open, end)) = turn.reply(&renderings.answer).split_once(TEXT) else { return turn };
        // Functionary names the recipient of its text on a line of its own.
        let is_recipient =
            open.strip_suffix('\n').is_some_and(|word| is_word(word) && atoms(word).count() == 1);
        if may_have_frame && (has_marker(open) || is_recipient) && probe.before_end(open).is_none() {
            let close = probe.before_end(end).unwrap_or(end).trim();
            let answer_close = has_marker(close).then(|| close.to_owned());
            let mut closes = Vec::from_iter(answer_close.clone());
            if turn.header_closes_thought() {
                closes.extend(turn.thought.as_ref().map(|thought| thought.close.to_string()));
            }
            let open = if is_recipient { open } else { open.trim() };
            turn.frame = Frame { opens: vec![open.to_owned()], closes, answer_close };
        }
        turn.answer_end = end.to_owned();
        turn
    }

    /// Whether the header ends as reasoning does, since the same text ends any message and begins the next.
    pub fn header_closes_thought(&self) -> bool {
        self.thought.as_ref().is_some_and(|thought| self.header.trim_end().ends_with(&*thought.close))
    }

    /// A rendering from after its header, and after the markers of reasoning that it does not have.
    fn reply<'a>(&self, rendering: &'a str) -> &'a str {
        let reply = &rendering[common_prefix(rendering, &self.header).len()..];
        let Some(Thought { open, label, close, .. }) = &self.thought else { return reply };
        without(without(without(reply, open), label), close)
    }

    /// A rendering from where its calls begin, if it has no text or reasoning.
    pub fn calls<'a>(&self, rendering: &'a str) -> &'a str {
        let mut calls = self.reply(rendering);
        if let Some(open) = self.frame.opens.first()
            && let Some(rest) = calls.trim_start().strip_prefix(open)
        {
            // The close of a final answer may go on to close the message too.
            let shared = self.frame.closes.iter().map(|close| common_prefix(rest, close).len());
            calls = &rest[shared.max().unwrap_or(0)..];
        }
        if calls.trim_start_matches(' ').starts_with('\n') { calls.trim_start() } else { calls }
    }

    /// Text before a call may have other markers than a final answer.
    pub fn add_frame_before_calls(&mut self, probe: &Probe, syntax: &Syntax) {
        let remarking = Message { calls: probe::calling(&[json!({})]).calls, ..probe::answer() };
        let rendering = probe.transcript(&[remarking]).unwrap_or_default();
        let Some((open, rest)) = self.reply(&rendering).split_once(TEXT) else { return };
        if self.frame.opens.is_empty() || !has_marker(open) {
            return;
        }
        let close = rest.split_once(NAME).and_then(|(close, _)| close.strip_suffix(&syntax.before));
        for (known, marker) in
            [(&mut self.frame.opens, open), (&mut self.frame.closes, close.unwrap_or_default())]
        {
            let marker = marker.trim().to_owned();
            if has_marker(&marker) && probe.before_end(&marker).is_none() && !known.contains(&marker) {
                known.push(marker);
            }
        }
    }
}
