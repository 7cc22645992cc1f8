//! Constrained decoding: which tokens may come next in an answer. llguidance does the matching.
//! Invariant: a keyword that a client relies on is enforced, or refused by name.

mod calls;
mod gemma;
mod lark;
mod schema;

use std::sync::Arc;
use std::thread;

use llguidance::api::TopLevelGrammar;
pub use llguidance::toktrie::SimpleVob as TokenSet;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value as Json;

use self::lark::Lark;
use self::schema::Style;
use crate::reply::Form;
use crate::{Error, Result, Tokenizer};

const FORMAT: &str = "the answer's format";
const MAX_BYTES: usize = 4 << 20;
const MAX_RULES: usize = 20_000;
/// llguidance recurses once for each rule of a chain.
const STACK_BYTES: usize = MAX_RULES * (16 << 10);

/// What the text of an answer must match.
#[derive(Clone, Debug)]
pub enum Constraint {
    Schema(Json),
    Regex(String),
    Lark(String),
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
        Ok(Self(factory))
    }

    pub fn are_needed(constraint: Option<&Constraint>, form: &Form) -> bool {
        constraint.is_some() || form.must_call || form.tools.iter().any(|tool| tool.strict || form.is_foreign)
    }

    /// For an answer that matches `constraint`, or that makes the calls which `form` allows.
    pub fn guide(&self, constraint: Option<&Constraint>, form: &Form) -> Result<Guide> {
        let grammar = match constraint {
            Some(Constraint::Lark(source)) if form.tools.is_empty() => self.compile(source.clone(), FORMAT),
            _ => self.compile(compose(constraint, form, true)?, FORMAT).or_else(|error| {
                self.blame_a_tool(form)?;
                // A schema that was only a hint is no reason to refuse.
                self.compile(compose(constraint, form, false)?, FORMAT).map_err(|_| error)
            }),
        };
        let mut matcher = grammar?;
        let prefix = self.0.tok_env().tokenize_bytes(form.prefix.as_bytes());
        if !prefix.is_empty() && matcher.consume_tokens(&prefix).is_err() {
            return Err(failed(FORMAT, "the start of the assistant's message does not match it"));
        }
        Ok(Guide { matcher, needs_answer: constraint.is_some() || form.must_call })
    }

    fn blame_a_tool(&self, form: &Form) -> Result<()> {
        form.tools.iter().filter(|tool| tool.strict).try_for_each(|tool| {
            let owner = calls::owner(tool);
            let schema = schema::enforceable(tool.parameters(), &owner)?;
            self.compile(format!("start: {}", schema::rule(schema, Style::Spaced, true)), &owner).map(drop)
        })
    }

    fn compile(&self, lark: String, owner: &str) -> Result<Matcher> {
        if lark.len() > MAX_BYTES || lark.lines().count() > MAX_RULES {
            return Err(failed(
                owner,
                format!("it has over {MAX_RULES} rules or {} MiB. Make it smaller", MAX_BYTES >> 20),
            ));
        }
        let compile = || {
            let parser = self.0.create_parser(TopLevelGrammar::from_lark(lark));
            let mut matcher = Matcher::new(Ok(parser.map_err(|error| failed(owner, error))?));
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

/// `follows_hints` says whether the schemas of tools that are not strict are followed too.
fn compose(constraint: Option<&Constraint>, form: &Form, follows_hints: bool) -> Result<String> {
    let mut lark = Lark::default();
    let answer = match constraint.filter(|_| !form.must_call) {
        Some(Constraint::Schema(schema)) => {
            Some(lark.rule(schema::rule(schema::enforceable(schema, "the schema")?, Style::Free, true)))
        }
        Some(Constraint::Regex(pattern)) => Some(lark::regex(pattern)),
        Some(Constraint::Lark(source)) => Some(lark.rule(format!("%lark {{\n{source}\n}}"))),
        None => None,
    };
    let start = match answer {
        Some(answer) if form.tools.is_empty() => answer,
        answer => calls::start(&mut lark, form, answer, follows_hints)?,
    };
    Ok(lark.finish(&start))
}

impl Guide {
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
