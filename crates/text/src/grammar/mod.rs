//! Constrained decoding: which tokens may come next in an answer. llguidance does the matching.
//! Invariant: a keyword that a client relies on is enforced, or refused by name.

mod bare_keys;
mod calls;
mod gbnf;
mod json;
mod lark;
mod python;
mod tagged;

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

pub use llguidance::CancellationHandle as GuideCanceller;
use llguidance::api::TopLevelGrammar;
pub use llguidance::toktrie::SimpleVob as TokenSet;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value as Json;

use self::json::JsonSpacing;
use self::lark::{Lark, MAX_BYTES, MAX_PROPERTIES, MAX_RULES, Unwritable};
use crate::cancel::is_cancelled;
use crate::reply::Form;
use crate::schema::Schema;
use crate::{Error, Result, Tokenizer, Tool};

/// The longest that a grammar may take for one token, or for the start of a message that it continues.
pub const GRAMMAR_TIME_LIMIT: Duration = Duration::from_secs(5);

const FORMAT: &str = "the answer's format";
/// llguidance recurses once for each rule of a chain.
const STACK_BYTES: usize = MAX_RULES * (16 << 10);
/// The parser's items for one mask. Where each terminal is one character, every token of the vocabulary adds some.
const MAX_MASK_ITEMS: usize = 10_000_000;

/// What the text of an answer must match.
#[derive(Clone, Debug)]
pub enum Constraint {
    Schema(Json),
    Regex(String),
    Lark(String),
    /// llama.cpp's grammars.
    Gbnf(String),
}

impl Constraint {
    /// A grammar in GBNF or in Lark, whichever its first rule is written in.
    pub fn grammar(source: String) -> Self {
        if gbnf::is_gbnf(&source) { Self::Gbnf(source) } else { Self::Lark(source) }
    }
}

/// A vocabulary, prepared for matching. That takes about a second for a large one.
pub struct Grammars(ParserFactory);

/// Follows one answer through its grammar.
pub struct Guide {
    matcher: Matcher,
    /// Whether the reply must go on to its answer, and so cannot end in its reasoning.
    pub needs_answer: bool,
}

fn failed(owner: &str, reason: impl ToString) -> Error {
    // Its other lines quote the whole grammar, but for the one that explains a bad regular expression.
    let report = reason.to_string();
    let mut lines = report.lines();
    let reason =
        lines.next().into_iter().chain(lines.filter_map(|line| line.strip_prefix("error:"))).collect();
    Error::Grammar { owner: owner.to_owned(), reason }
}

impl Grammars {
    /// The `spoken` control tokens match their spellings, and the others match nothing.
    pub fn new(tokenizer: &Tokenizer, spoken: &[u32]) -> Result<Self> {
        let ends = tokenizer.end_ids();
        let first_end =
            *ends.first().ok_or_else(|| failed("a grammar", "the model has no token that ends a turn"))?;
        let word = |id: u32| match tokenizer.bytes(id) {
            _ if spoken.contains(&id) => tokenizer.spelling(id).to_vec(),
            _ if ends.contains(&id) => [&[TokTrie::SPECIAL_TOKEN_MARKER], tokenizer.spelling(id)].concat(),
            // That byte is in no UTF-8 text.
            [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
            bytes => bytes.to_vec(),
        };
        let words: Vec<_> = (0..tokenizer.vocab_size() as u32).map(word).collect();
        let trie =
            TokTrie::from(&TokRxInfo::new(words.len() as u32, first_end), &words).with_eos_tokens(ends);
        let vocabulary: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory =
            ParserFactory::new_simple(&vocabulary).map_err(|error| failed("a grammar", error))?;
        // Its fuller errors would put users' text in the log.
        factory.quiet().limits_mut().verbose_errors = false;
        factory.limits_mut().step_max_items = MAX_MASK_ITEMS;
        Ok(Self(factory))
    }

    pub fn are_needed(constraint: Option<&Constraint>, form: &Form) -> bool {
        constraint.is_some()
            || form.must_call
            || form.tools.iter().any(|tool| tool.strict || form.holds_every_call)
    }

    /// For an answer that matches `constraint`, or that makes the calls which `form` allows.
    pub fn guide(&self, constraint: Option<&Constraint>, form: &Form) -> Result<Guide> {
        let stands_alone = form.tools.is_empty() && form.frame.opens.is_empty();
        let mut matcher = match constraint {
            Some(Constraint::Lark(source)) if stands_alone => self.compile(source.clone(), FORMAT)?,
            Some(Constraint::Gbnf(source)) if stands_alone => self.compile(lark_of_gbnf(source)?, FORMAT)?,
            _ => self.compile_with_tools(constraint, form)?,
        };
        if !form.prefix.is_empty() {
            consume_prefix(&mut matcher, &self.0.tok_env().tokenize_bytes(form.prefix.as_bytes()))?;
        }
        Ok(Guide { matcher, needs_answer: constraint.is_some() || form.must_call })
    }

    /// The schema of a tool that is not strict is a hint, and no reason to refuse. If one does not compile, that
    /// tool alone is held to no more than its parameters' names.
    fn compile_with_tools(&self, constraint: Option<&Constraint>, form: &Form) -> Result<Matcher> {
        for tool in form.tools.iter().filter(|tool| tool.strict) {
            tool.schema().check(&owner(tool))?;
        }
        let attempt = |schemas: &[Cow<Schema>]| self.compile(compose(constraint, form, schemas)?, FORMAT);
        let mut schemas: Vec<_> = form.tools.iter().map(|tool| Cow::Borrowed(tool.schema())).collect();
        let error = match attempt(&schemas) {
            Ok(matcher) => return Ok(matcher),
            Err(error) => error,
        };
        for (tool, schema) in form.tools.iter().zip(&mut schemas) {
            match self.compile_alone(tool, form) {
                Err(error) if tool.strict => return Err(error),
                Err(_) => *schema = Cow::Owned(schema.names_only()),
                Ok(()) => {}
            }
        }
        if schemas.iter().all(|schema| matches!(schema, Cow::Borrowed(_))) {
            Err(error)
        } else {
            attempt(&schemas)
        }
    }

    fn compile_alone(&self, tool: &Tool, form: &Form) -> Result<()> {
        let mut lark = Lark::default();
        let call = calls::call(&mut lark, &form.syntax, tool.name(), tool.schema());
        let call = call.map_err(|reason| unwritable(&owner(tool), reason))?;
        self.compile(lark.finish(&call.arguments), &owner(tool)).map(drop)
    }

    fn compile(&self, lark: String, owner: &str) -> Result<Matcher> {
        if is_cancelled() {
            return Err(Error::Cancelled);
        }
        if lark.len() > MAX_BYTES || lark.lines().count() > MAX_RULES {
            return Err(unwritable(owner, Unwritable::TooLarge));
        }
        let compile = || {
            let parser = self.0.create_parser(TopLevelGrammar::from_lark(lark));
            let mut matcher =
                Matcher::new(Ok(parser.map_err(|error| failed(owner, error))?)).into_cancellable();
            matcher.compute_mask_or_eos().map_err(|error| failed(owner, error))?;
            Ok(matcher)
        };
        thread::scope(|scope| {
            let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, compile);
            thread
                .map_err(|error| failed(owner, error))?
                .join()
                .map_err(|_| failed(owner, "it does not compile"))?
        })
    }
}

/// An ambiguous grammar takes time in the cube of the text, so this thread watches the one that does the work.
fn consume_prefix(matcher: &mut Matcher, prefix: &[u32]) -> Result<()> {
    const POLL: Duration = Duration::from_millis(20);
    let canceller = matcher.cancellation_handle().unwrap_or_default();
    let start = Instant::now();
    let (sender, done) = mpsc::channel();
    thread::scope(|scope| {
        let consume = move || sender.send(matcher.consume_tokens(prefix).is_ok());
        thread::Builder::new().spawn_scoped(scope, consume).map_err(|error| failed(FORMAT, error))?;
        while !is_cancelled() && start.elapsed() < GRAMMAR_TIME_LIMIT {
            match done.recv_timeout(POLL) {
                Ok(true) => return Ok(()),
                Err(RecvTimeoutError::Timeout) => {}
                _ => return Err(failed(FORMAT, "the start of the assistant's message does not match it")),
            }
        }
        canceller.cancel();
        if is_cancelled() {
            return Err(Error::Cancelled);
        }
        Err(failed(
            FORMAT,
            "it is too slow on the start of the assistant's message. Write it so that a text matches in only one way",
        ))
    })
}

fn lark_of_gbnf(source: &str) -> Result<String> {
    if source.len() > MAX_BYTES {
        return Err(unwritable(FORMAT, Unwritable::TooLarge));
    }
    gbnf::to_lark(source).map_err(|reason| failed(FORMAT, reason))
}

fn owner(tool: &Tool) -> String {
    format!("the schema of the tool `{}`", tool.name())
}

fn unwritable(owner: &str, reason: Unwritable) -> Error {
    match reason {
        Unwritable::TooLarge => failed(
            owner,
            format!("it has over {MAX_RULES} rules or {} MiB. Make it smaller", MAX_BYTES >> 20),
        ),
        Unwritable::TooWide => failed(
            owner,
            format!(
                "an object may have {MAX_PROPERTIES} properties, and fewer where several have hundreds. Use `additionalProperties` for the rest"
            ),
        ),
        Unwritable::KeyCount => failed(
            owner,
            "it has `minProperties` or `maxProperties` beside optional properties. Leave them out",
        ),
    }
}

/// `schemas` has one for each of the form's tools.
fn compose(constraint: Option<&Constraint>, form: &Form, schemas: &[Cow<Schema>]) -> Result<String> {
    let mut lark = Lark::default();
    let answer = match constraint {
        _ if form.must_call => None,
        Some(Constraint::Schema(document)) => {
            let schema = Schema::new(document);
            schema.check("the schema")?;
            let rule = json::rule(&mut lark, &schema, schema.root(), JsonSpacing::Free);
            lark.check_size().map_err(|reason| unwritable("the schema", reason))?;
            Some(rule)
        }
        Some(Constraint::Regex(pattern)) => Some(lark::regex(pattern)),
        Some(Constraint::Lark(source)) => Some(lark.nested(source)),
        Some(Constraint::Gbnf(source)) => Some(lark.nested(&lark_of_gbnf(source)?)),
        None => None,
    };
    let mut calls = Vec::new();
    for (tool, schema) in form.tools.iter().zip(schemas) {
        let call = calls::call(&mut lark, &form.syntax, tool.name(), schema);
        calls.push(call.map_err(|reason| unwritable("the schemas of the tools", reason))?);
    }
    let start = calls::start(&mut lark, form, &calls, answer);
    Ok(lark.finish(&start))
}

impl Guide {
    /// Lets another thread stop it for good. A clone has its own.
    pub fn canceller(&self) -> GuideCanceller {
        self.matcher.cancellation_handle().unwrap_or_default()
    }

    pub fn mask(&mut self) -> Result<TokenSet> {
        self.matcher.compute_mask_or_eos().map_err(|error| failed(FORMAT, error))
    }

    /// How many of these tokens could follow, one after another. None is consumed.
    pub fn legal_run(&mut self, ids: &[u32]) -> usize {
        self.matcher.validate_tokens(ids).unwrap_or(0)
    }

    /// The token must be one that the last mask allowed, and must not end the turn.
    pub fn consume(&mut self, token: u32) -> Result<()> {
        self.matcher.consume_token(token).map_err(|error| failed(FORMAT, error))
    }
}

impl Clone for Guide {
    fn clone(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), needs_answer: self.needs_answer }
    }
}
