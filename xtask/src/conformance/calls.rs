//! Every template in llama.cpp's sources: what it writes for the assistant must be read back, however it is split,
//! and a forced call must fit its schema.

use std::path::Path;

use hf2q_text::reply::{Form, Opening, Parser, Piece, join};
use hf2q_text::{
    Chat, ChatTemplate, Conversation, Dialect, Grammars, Message, Role, Tokenizer, Tool, ToolCall, ToolChoice,
};
use serde_json::{Value, json};

use super::CheckContext;
use super::context::{name_of, templates_in};
use super::samples::byte_tokenizer;
use super::walker;
use crate::Result;

pub const CHECKS: super::Checks = &[("text-calls", calls)];

/// Of the templates that write a call, and of those that write reasoning.
const BAR_PERCENT: usize = 90;

/// The tokens that end a turn in these templates' models, beside those that hf2q knows by their spelling. A model's
/// own file lists them, and a template does not.
const ENDS: [&str; 15] = [
    "</s>",
    "</assistant>",
    "<SPECIAL_12>",
    "<seed:eos>",
    "<sep>",
    "<end_of_sentence>",
    "<|END_OF_TURN_TOKEN|>",
    "<|assistant_end|>",
    "<|content_model_end_sampling|>",
    "<|end_of_msg|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|message_sep|>",
    "<|role_end|>",
    "<｜hy_eos:opensource｜>",
];
/// Control tokens that are not spelled as `<|…|>`.
const ODD_CONTROLS: [&str; 8] = [
    "[e~[",
    "<turn|>",
    "<|tool_response>",
    "<end_of_turn>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",
    "[THINK]",
];

const QUESTION: &str = "Will it rain?";
const REASONING: &str = "Look it up.";
const TEXT: &str = "One moment.";

#[derive(Default)]
struct Tally {
    count: usize,
    faults: Vec<String>,
}

impl Tally {
    fn add(&mut self, path: &Path, outcome: Result<()>) {
        self.count += 1;
        self.faults.extend(outcome.err().map(|fault| format!("{}: {fault}", name_of(path))));
    }

    /// Prints it, and says whether it meets the bar.
    fn report(&self, what: &str) -> bool {
        let passed = self.count - self.faults.len();
        println!("  {passed} of {} templates that write {what}", self.count);
        for fault in &self.faults {
            println!("    not {fault}");
        }
        self.count > 0 && passed * 100 >= self.count * BAR_PERCENT
    }
}

fn calls(context: &CheckContext) -> Result<()> {
    let [mut calls, mut reasoning] = [Tally::default(), Tally::default()];
    let mut misfits = Vec::new();
    for path in templates_in(&context.peers.llama_source().join("models/templates"))? {
        let subject = match Subject::new(&path) {
            Ok(subject) => subject,
            Err(error) => {
                calls.add(&path, Err(error));
                continue;
            }
        };
        if subject.writes_calls() {
            calls.add(&path, subject.check_calls());
            let seeds = if context.thorough { 50 } else { 3 };
            misfits.extend(
                subject.check_forced(seeds).err().map(|fault| format!("{}: {fault}", name_of(&path))),
            );
        }
        if subject.fails_on_calls() {
            println!("  {} is not counted: it cannot be rendered with a call", name_of(&path));
        }
        if subject.writes_reasoning() {
            reasoning.add(&path, subject.check_reasoning());
        }
    }
    let meets_bar =
        [calls.report("a call have it read back"), reasoning.report("reasoning have it read back")];
    if !misfits.is_empty() {
        return Err(format!("a forced call does not fit its schema in {}", misfits.join("\n")).into());
    }
    println!("  a forced call fits its schema in each");
    if meets_bar.contains(&false) { Err(format!("that is under {BAR_PERCENT}%").into()) } else { Ok(()) }
}

/// A stand-in for the model's own tokenizer, in which the template's markers are control tokens.
pub fn tokenizer_for(source: &str) -> Tokenizer {
    let mut controls: Vec<_> = ODD_CONTROLS.into_iter().filter(|control| source.contains(control)).collect();
    for (open, close) in [("<|", "|>"), ("<｜", "｜>")] {
        let markers = source.match_indices(open).filter_map(|(at, _)| {
            let length = source[at + open.len()..].find(close)?;
            Some(&source[at..at + open.len() + length + close.len()])
        });
        controls.extend(markers.filter(|marker| !marker[1..].contains([' ', '<', '{', '\'', '\n', '\\'])));
    }
    byte_tokenizer(&controls, &ENDS)
}

fn tools() -> Vec<Tool> {
    let properties = json!({
        "days": {"type": "integer", "minimum": 1, "maximum": 9, "description": "How many"},
        "hours": {"type": "array", "items": {"type": "integer"}, "maxItems": 2, "description": "When"},
        "note": {"type": "string", "description": "Anything"},
        "place": {
            "type": "object", "description": "Where", "required": ["dry", "zip"], "additionalProperties": false,
            "properties": {"dry": {"type": "boolean"}, "zip": {"type": "string", "pattern": "^[0-9]{5}$"}},
        },
        "unit": {"type": "string", "enum": ["C", "F"], "description": "Of heat"},
    });
    let parameters =
        json!({"type": "object", "properties": properties, "required": ["days", "place", "unit"]});
    let tool = |name, parameters| Tool::new(name, Some("Looks".to_owned()), parameters, true);
    vec![tool("get_weather", Some(parameters)), tool("get-time", None)]
}

fn fits(arguments: &Value) -> bool {
    let is_zip = |zip: &str| zip.len() == 5 && zip.bytes().all(|byte| byte.is_ascii_digit());
    let are_hours = |hours: &Vec<Value>| hours.len() <= 2 && hours.iter().all(Value::is_number);
    let known = ["days", "hours", "note", "place", "unit"];
    arguments.as_object().is_some_and(|map| map.keys().all(|key| known.contains(&key.as_str())))
        && arguments["days"].as_u64().is_some_and(|days| (1..=9).contains(&days))
        && arguments.get("hours").is_none_or(|hours| hours.as_array().is_some_and(are_hours))
        && arguments.get("note").is_none_or(Value::is_string)
        && arguments["place"]["dry"].is_boolean()
        && arguments["place"]["zip"].as_str().is_some_and(is_zip)
        && (arguments["unit"] == "C" || arguments["unit"] == "F")
}

/// With one call or two.
fn calling(count: usize) -> Message {
    let weather = json!({
        "days": 2, "hours": [6, 18], "note": "if (a < b) {\n  say(\"é\") }",
        "place": {"dry": true, "zip": "01234"}, "unit": "C",
    });
    let calls = [("call_first", "get_weather", weather), ("call_second", "get-time", json!({}))];
    let call =
        |(id, name, arguments): (&str, &str, Value)| ToolCall { id: id.into(), name: name.into(), arguments };
    Message { calls: calls.into_iter().take(count).map(call).collect(), ..Message::new(Role::Assistant, "") }
}

struct Subject {
    template: ChatTemplate,
    tokenizer: Tokenizer,
    dialect: Dialect,
    mentions_calls: bool,
}

impl Subject {
    fn new(path: &Path) -> Result<Self> {
        let source = std::fs::read_to_string(path)?;
        let template = ChatTemplate::new(&source)?;
        let tokenizer = tokenizer_for(&source);
        let mentions_calls = source.contains("tool_calls");
        Ok(Self { mentions_calls, dialect: Dialect::new(template.clone(), &tokenizer), template, tokenizer })
    }

    /// Whether the template itself, with no help from hf2q's probes, writes `word` for one of these messages.
    fn writes(&self, word: &str, mut messages: impl Iterator<Item = Value>) -> bool {
        messages.any(|message| {
            let mut chat = Chat::new(&[]);
            chat.set("messages", json!([{"role": "user", "content": QUESTION}, message]));
            let function =
                json!({"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}});
            chat.set("tools", json!([{"type": "function", "function": function}]));
            chat.set("add_generation_prompt", false);
            chat.set("enable_thinking", true);
            self.tokenizer.render_chat(&self.template, &chat).is_ok_and(|text| text.contains(word))
        })
    }

    fn raw_call(content: Value, arguments: Value) -> Value {
        let call =
            json!({"id": "call00000", "type": "function", "function": {"name": "f", "arguments": arguments}});
        json!({"role": "assistant", "content": content, "reasoning_content": "", "tool_calls": [call]})
    }

    fn writes_calls(&self) -> bool {
        let arguments = json!({"city": "Oslo"});
        let forms = [json!(""), Value::Null].into_iter().flat_map(|content| {
            [arguments.clone(), arguments.to_string().into()]
                .map(|arguments| Self::raw_call(content.clone(), arguments))
        });
        self.writes("Oslo", forms)
    }

    /// Whether it is meant to write calls, and renders none.
    fn fails_on_calls(&self) -> bool {
        let renders = self.writes(QUESTION, std::iter::once(Self::raw_call(json!(""), json!({}))));
        self.mentions_calls && !renders && !self.writes_calls()
    }

    fn writes_reasoning(&self) -> bool {
        let answer = json!({"role": "assistant", "content": TEXT});
        let parts = json!([{"type": "thinking", "thinking": REASONING}, {"type": "text", "text": TEXT}]);
        let mut forms = vec![json!({"role": "assistant", "content": parts})];
        for key in ["reasoning_content", "thinking", "reasoning"] {
            for mut message in [answer.clone(), Self::raw_call(json!(""), json!({}))] {
                message[key] = REASONING.into();
                forms.push(message);
            }
        }
        // A template that prints the parts as they are has not read them.
        let is_printed =
            ["\"", "'"].map(|quote| self.writes(&format!("{REASONING}{quote}"), forms[..1].iter().cloned()));
        self.writes(REASONING, forms.into_iter().skip(usize::from(is_printed.contains(&true))))
    }

    fn prompt(&self, reply: Option<&Message>, tool_choice: ToolChoice) -> Result<(Vec<u32>, Form)> {
        let messages = [Message::new(Role::User, QUESTION)].into_iter().chain(reply.cloned()).collect();
        let conversation = Conversation {
            tools: tools(),
            tool_choice,
            effort: "high".parse().ok(),
            omits_header: reply.is_some(),
            ..Conversation::new(messages)
        };
        let prompted = self.dialect.prompt(&self.tokenizer, conversation, false)?;
        Ok((prompted.tokens, prompted.form))
    }

    /// What the parser would get if the model wrote `reply` as its template does, and the form to read it with.
    fn output(&self, reply: &Message) -> Result<(String, Form)> {
        let (prompt, mut form) = self.prompt(None, ToolChoice::Auto)?;
        let (whole, _) = self.prompt(Some(reply), ToolChoice::Auto)?;
        let mut start = prompt.iter().zip(&whole).take_while(|(a, b)| a == b).count();
        let has_parted = start < prompt.len();
        if has_parted {
            // The prompt opens reasoning as the transcript does not. The reply begins at the marker where they part.
            let is = |id: &u32, text: &[u8]| self.tokenizer.spelling(*id) == text;
            let tag = whole[..start].iter().rposition(|id| is(id, b"<") || is(id, b">") || is(id, b"\n"));
            start = tag.filter(|&at| is(&whole[at], b"<")).unwrap_or(start);
        }
        let spoken = self.dialect.spoken_controls(&self.tokenizer);
        let mut bytes = Vec::new();
        for &id in whole[start..].iter().take_while(|id| !self.tokenizer.end_ids().contains(id)) {
            bytes.extend(if spoken.contains(&id) {
                self.tokenizer.spelling(id)
            } else {
                self.tokenizer.bytes(id)
            });
        }
        let output = String::from_utf8(bytes)?;
        if has_parted && form.thought.as_ref().is_none_or(|thought| !output.contains(&*thought.close)) {
            form.opening = Opening::Either;
        }
        Ok((output, form))
    }

    /// Checks that each part of `reply` that the template writes in the turn is read back. Gives those parts.
    fn read_back(&self, reply: &Message) -> Result<Vec<Piece>> {
        let (output, form) = self.output(reply)?;
        let pieces = parse(&form, [output.as_str()]);
        let mut splits = output.char_indices().map(|(at, _)| parse(&form, [&output[..at], &output[at..]]));
        if splits.any(|split| split != pieces) || parse(&form, output.split_inclusive(|_| true)) != pieces {
            return Err(format!("{output:?} is read otherwise when it is split").into());
        }
        let mut parts = vec![(REASONING, vec![Piece::Reasoning(REASONING.to_owned())])];
        // Some templates write the text before a call as reasoning.
        let is_reasoning = !reply.calls.is_empty() && pieces.contains(&Piece::Reasoning(TEXT.to_owned()));
        parts.push((TEXT, vec![if is_reasoning { Piece::Reasoning } else { Piece::Text }(TEXT.to_owned())]));
        for call in &reply.calls {
            let arguments = Piece::Arguments(call.arguments.to_string());
            parts.push((&call.name, vec![Piece::Call(call.name.clone()), arguments, Piece::CallEnd]));
        }
        parts.retain(|(word, _)| output.contains(word));
        parts.sort_by_key(|(word, _)| output.find(word));
        let wanted: Vec<_> = parts.into_iter().flat_map(|(_, pieces)| pieces).collect();
        let trimmed = |piece: &Piece| match piece {
            Piece::Text(text) => Piece::Text(text.trim().to_owned()),
            other => other.clone(),
        };
        if !pieces.iter().map(trimmed).eq(wanted.iter().cloned()) {
            return Err(format!("{output:?} is read as {pieces:?}").into());
        }
        Ok(wanted)
    }

    fn check_calls(&self) -> Result<()> {
        if self.prompt(None, ToolChoice::Auto)?.1.is_foreign {
            return Err("it gets the general prompt".into());
        }
        for count in [1, 2] {
            if !self.read_back(&calling(count))?.contains(&Piece::CallEnd) {
                return Err("the turn ends before its call".into());
            }
        }
        let remarks = [json!({}), json!("{}")].map(|arguments| Self::raw_call(TEXT.into(), arguments));
        if self.writes(TEXT, remarks.into_iter()) {
            self.read_back(&Message { content: TEXT.to_owned(), ..calling(1) })?;
        }
        Ok(())
    }

    fn check_reasoning(&self) -> Result<()> {
        let mut is_shown = false;
        let is_foreign = self.prompt(None, ToolChoice::Auto)?.1.is_foreign;
        for reply in
            [Message::new(Role::Assistant, TEXT), calling(1)].into_iter().take(if is_foreign { 1 } else { 2 })
        {
            let pieces = self.read_back(&Message { reasoning: REASONING.to_owned(), ..reply })?;
            is_shown |= pieces.contains(&Piece::Reasoning(REASONING.to_owned()));
        }
        if is_shown { Ok(()) } else { Err("reasoning does not reach the template".into()) }
    }

    fn check_forced(&self, seeds: u64) -> Result<()> {
        let (_, form) = self.prompt(None, ToolChoice::Named("get_weather".to_owned()))?;
        let form = Form { opening: Opening::Answer, ..form };
        let grammars = Grammars::new(&self.tokenizer, &self.dialect.spoken_controls(&self.tokenizer))?;
        for seed in 0..seeds {
            let arguments = walker::arguments(&self.tokenizer, &grammars, &form, seed)?;
            if !fits(&arguments) {
                return Err(format!("it has {arguments}").into());
            }
        }
        Ok(())
    }
}

fn parse<'a>(form: &Form, parts: impl IntoIterator<Item = &'a str>) -> Vec<Piece> {
    let mut parser = Parser::new(form.clone());
    let mut pieces = Vec::new();
    for part in parts {
        parser.push(part, &mut pieces);
    }
    parser.finish(true, &mut pieces);
    let mut joined = Vec::new();
    for piece in pieces {
        join(&mut joined, piece);
    }
    joined
}
