//! Parts a model's output into reasoning, text and calls, as it arrives.
//! Invariant: however the output is cut, the pieces join to the same reply, and the arguments of a call that
//! has ended are a JSON object.

mod braced;
mod call;
pub(crate) mod kinds;
pub(crate) mod pattern;
mod scan;
pub(crate) mod syntax;
mod tagged;
mod thought;

use std::sync::{Arc, LazyLock};

use serde_json::Value as Json;

use self::call::{Arguments, CallHead};
use self::scan::{More, Scan, Scanned};
pub use self::syntax::Syntax;
pub use self::thought::{Frame, Thought};
use crate::Tool;
use crate::schema::Schema;

static UNKNOWN_TOOL: LazyLock<Schema> = LazyLock::new(|| Schema::of_parameters(&Json::Bool(true)));

/// What a reply may hold, given its prompt.
#[derive(Clone, Debug)]
pub struct Form {
    pub syntax: Arc<Syntax>,
    /// Whether the model knows the syntax only from its prompt.
    pub is_foreign: bool,
    /// Whether a call is held to its schema even if its tool is not strict.
    pub holds_every_call: bool,
    /// Those that it may call.
    pub tools: Arc<[Tool]>,
    pub must_call: bool,
    /// It has been shown tools, and may call none.
    pub must_not_call: bool,
    pub single_call: bool,
    pub thought: Option<Thought>,
    pub frame: Frame,
    pub opening: Opening,
    /// The start of the answer, which the prompt already has.
    pub prefix: String,
}

/// Where the prompt leaves the reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    Reasoning,
    /// The model may begin to reason.
    Either,
    Answer,
}

impl Default for Form {
    /// Text and nothing else.
    fn default() -> Self {
        Self {
            syntax: Syntax::general(),
            is_foreign: false,
            holds_every_call: false,
            tools: Arc::default(),
            must_call: false,
            must_not_call: false,
            single_call: false,
            thought: None,
            frame: Frame::default(),
            opening: Opening::Answer,
            prefix: String::new(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Text(String),
    /// A call begins, to the tool of this name.
    Call(String),
    /// More of its arguments, in JSON.
    Arguments(String),
    /// It is missing if a limit cut the call short.
    CallEnd,
}

/// Adds a piece, joined to the last if they are of one kind.
pub fn join(pieces: &mut Vec<Piece>, piece: Piece) {
    use Piece::{Arguments, Reasoning, Text};
    match (pieces.last_mut(), piece) {
        (_, Reasoning(more) | Text(more) | Arguments(more)) if more.is_empty() => {}
        (Some(Reasoning(last)), Reasoning(more))
        | (Some(Text(last)), Text(more))
        | (Some(Arguments(last)), Arguments(more)) => last.push_str(&more),
        (_, piece) => pieces.push(piece),
    }
}

enum ParserState {
    Opening,
    Reasoning {
        is_begun: bool,
    },
    /// After reasoning or a call, where space and leftover punctuation mean nothing.
    Between {
        follows_call: bool,
    },
    AnswerStart,
    Text,
    Call {
        tool: Option<usize>,
        arguments: Arguments,
    },
}

pub struct Parser {
    form: Form,
    /// What may begin a call.
    triggers: Vec<String>,
    state: ParserState,
    held: String,
    /// Whether the model ended its turn by itself.
    is_whole: bool,
}

impl Parser {
    pub fn new(form: Form) -> Self {
        let state = match form.opening {
            Opening::Reasoning => ParserState::Reasoning { is_begun: false },
            Opening::Either => ParserState::Opening,
            Opening::Answer if form.prefix.is_empty() => ParserState::AnswerStart,
            Opening::Answer => ParserState::Text,
        };
        let has_tools = !form.tools.is_empty();
        let triggers =
            if has_tools { form.syntax.triggers().map(str::to_owned).collect() } else { Vec::new() };
        Self { form, triggers, state, held: String::new(), is_whole: false }
    }

    pub fn form(&self) -> &Form {
        &self.form
    }

    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, ParserState::Reasoning { .. })
    }

    /// Whether it is known that no reasoning is to come.
    pub fn is_answering(&self) -> bool {
        !matches!(self.state, ParserState::Opening | ParserState::Reasoning { .. })
    }

    pub fn push(&mut self, text: &str, pieces: &mut Vec<Piece>) {
        self.held.push_str(text);
        self.read(false, pieces);
    }

    /// Lets out what is held. A call that a limit has cut stays unfinished.
    pub fn finish(&mut self, is_whole: bool, pieces: &mut Vec<Piece>) {
        self.is_whole = is_whole;
        if is_whole || !matches!(self.state, ParserState::Call { .. }) {
            self.read(true, pieces);
        }
    }

    fn read(&mut self, is_last: bool, pieces: &mut Vec<Piece>) {
        let mut held = std::mem::take(&mut self.held);
        let mut scan = Scan { rest: &held, is_last };
        while self.step(&mut scan, pieces).is_ok() {}
        held.drain(..held.len() - scan.rest.len());
        self.held = held;
    }

    fn step(&mut self, scan: &mut Scan, pieces: &mut Vec<Piece>) -> Scanned<()> {
        self.state = match &mut self.state {
            ParserState::Call { tool, arguments } => {
                let parameters = tool.map_or(&*UNKNOWN_TOOL, |tool| self.form.tools[tool].schema());
                let mut json = String::new();
                let mut ahead = Scan { is_last: scan.is_last && self.is_whole, ..*scan };
                let has_ended = arguments.step(&self.form.syntax, &mut ahead, parameters, &mut json);
                scan.rest = ahead.rest;
                join(pieces, Piece::Arguments(json));
                if !has_ended? {
                    return Ok(());
                }
                pieces.push(Piece::CallEnd);
                ParserState::Between { follows_call: true }
            }
            _ if scan.rest.is_empty() => return Err(More),
            ParserState::Opening => self.open(scan)?,
            &mut ParserState::Reasoning { is_begun } => self.reason(scan, is_begun, pieces)?,
            &mut ParserState::Between { follows_call } => {
                scan.skip_space().peek()?;
                self.begin_part(scan, follows_call, pieces)?
            }
            ParserState::AnswerStart => self.begin_part(scan, false, pieces)?,
            ParserState::Text => self.answer(scan, pieces)?,
        };
        Ok(())
    }

    fn open(&self, scan: &mut Scan) -> Scanned<ParserState> {
        let is_reasoning = self.eat_thought_open(scan)?;
        Ok(if is_reasoning { ParserState::Reasoning { is_begun: false } } else { ParserState::AnswerStart })
    }

    fn eat_thought_open(&self, scan: &mut Scan) -> Scanned<bool> {
        let mut ahead = *scan;
        let Some(thought) = &self.form.thought else { return Ok(false) };
        if !ahead.skip_space().eat(&thought.open)? {
            return Ok(false);
        }
        ahead.eat(&thought.label)?;
        *scan = ahead;
        Ok(true)
    }

    /// Finds what comes next where no text has begun.
    fn begin_part(
        &self,
        scan: &mut Scan,
        follows_call: bool,
        pieces: &mut Vec<Piece>,
    ) -> Scanned<ParserState> {
        let Form { syntax, frame, thought, .. } = &self.form;
        if let Some(call) = self.begin_call(scan, follows_call, pieces)? {
            return Ok(call);
        }
        if thought.as_ref().is_some_and(Thought::has_header) && self.eat_thought_open(scan)? {
            return Ok(ParserState::Reasoning { is_begun: false });
        }
        for open in &frame.opens {
            let mut ahead = *scan;
            if pattern::eat(&mut ahead, open)? {
                ahead.eat(&open[open.trim_end().len()..])?;
                *scan = ahead;
                return Ok(ParserState::Text);
            }
        }
        let mut leftovers: Vec<_> = frame.closes.iter().map(String::as_str).collect();
        if follows_call {
            leftovers.insert(0, &syntax.after);
            leftovers.extend(syntax.ends().chain(["}", "]", ";"]));
        }
        for leftover in leftovers {
            if pattern::eat(scan, leftover)? {
                return Ok(ParserState::Between { follows_call });
            }
        }
        Ok(ParserState::Text)
    }

    /// A call inside reasoning counts only if the turn ends before the reasoning does.
    fn reason(&self, scan: &mut Scan, is_begun: bool, pieces: &mut Vec<Piece>) -> Scanned<ParserState> {
        let close = self.form.thought.as_ref().map_or("", |thought| &thought.close);
        if !is_begun {
            scan.skip_space().peek()?;
            return Ok(ParserState::Reasoning { is_begun: true });
        }
        let mut ahead = *scan;
        let text = ahead.take(scan.clear_of(self.triggers().chain([close])));
        let space = text.len() - text.trim_end().len();
        join(pieces, Piece::Reasoning(scan.take(text.len() - space).to_owned()));
        let Some(next) = ahead.peek()? else {
            *scan = ahead;
            return Err(More);
        };
        if ahead.eat(close)? {
            *scan = ahead;
            return Ok(ParserState::Between { follows_call: false });
        }
        if call::head(&self.form, &mut ahead.clone(), false)?.is_some_and(|head| head.tool.is_some())
            && !ahead.rest.contains(close)
            && ahead.at_end(self.is_whole && self.has_call_end(ahead.rest))?
        {
            return Ok(ParserState::Text);
        }
        join(pieces, Piece::Reasoning(scan.take(space + next.len_utf8()).to_owned()));
        Ok(ParserState::Reasoning { is_begun })
    }

    fn has_call_end(&self, text: &str) -> bool {
        let mut ends = self.form.syntax.ends().peekable();
        ends.peek().is_none() || ends.any(|end| text.trim_end().ends_with(end))
    }

    /// Space is held back, since a call may follow it.
    fn answer(&self, scan: &mut Scan, pieces: &mut Vec<Piece>) -> Scanned<ParserState> {
        let mut ahead = *scan;
        let closes = &self.form.frame.closes;
        let text_ends = self.triggers().chain(closes.iter().filter_map(|close| syntax::trigger(close)));
        let text = ahead.take(scan.clear_of(text_ends));
        let has_ended = ahead.rest.is_empty() && scan.is_last;
        let holds_space = !self.triggers.is_empty() && !has_ended;
        let space = if holds_space { text.len() - text.trim_end().len() } else { 0 };
        join(pieces, Piece::Text(scan.take(text.len() - space).to_owned()));
        let next = ahead.peek()?.ok_or(More)?;
        if let Some(call) = self.begin_call(scan, false, pieces)? {
            return Ok(call);
        }
        for close in closes {
            if pattern::eat(&mut ahead, close)? {
                join(pieces, Piece::Text(scan.take(space).to_owned()));
                *scan = ahead;
                return Ok(ParserState::Between { follows_call: false });
            }
        }
        join(pieces, Piece::Text(scan.take(space + next.len_utf8()).to_owned()));
        Ok(ParserState::Text)
    }

    fn begin_call(
        &self,
        scan: &mut Scan,
        follows_call: bool,
        pieces: &mut Vec<Piece>,
    ) -> Scanned<Option<ParserState>> {
        let mut ahead = *scan;
        let Some(CallHead { name, tool, arguments }) = call::head(&self.form, &mut ahead, follows_call)?
        else {
            return Ok(None);
        };
        *scan = ahead;
        pieces.extend([Piece::Call(name), Piece::Arguments("{".to_owned())]);
        Ok(Some(ParserState::Call { tool, arguments }))
    }

    fn triggers(&self) -> impl Iterator<Item = &str> {
        self.triggers.iter().map(String::as_str)
    }
}
