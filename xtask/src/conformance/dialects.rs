//! Published chat templates: their calls must parse, fit our grammars, and keep their prefix in a tool loop.

use std::path::{Path, PathBuf};

use hf2q_formats::gguf::Metadata;
use hf2q_text::reply::{Form, Parser, Piece, Syntax, join};
use hf2q_text::{
    ChatTemplate, Conversation, Dialect, Grammars, Message, Role, Tokenizer, Tool, ToolCall, vocab,
};
use serde_json::{Value, json};

use super::CheckContext;
use super::context::{each_case, name_of, templates_in};
use super::text::deepseek_template;
use crate::Result;
use crate::peers::SMALL_MODEL;

pub const CHECKS: super::Checks = &[("text-dialects", dialects)];

const SMALL_VOCABULARY: usize = 49_152;

/// SmolLM2's. It has no other model's markers, so it keeps any template's text as it is.
pub fn small_tokenizer(context: &CheckContext) -> Result<Tokenizer> {
    let mut metadata = Metadata::default();
    vocab::export(&context.peers.checkpoint(SMALL_MODEL), SMALL_VOCABULARY, &mut metadata)?;
    Ok(Tokenizer::from_metadata(&metadata)?)
}

/// How a template's model was trained to write.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Writing {
    /// `None` for the general prompt, which is right only where hf2q has no syntax for the model's own.
    syntax: Option<Syntax>,
    /// Whether the template shows the reasoning before a call.
    reasons: bool,
}

const fn plain(syntax: Syntax) -> Writing {
    Writing { syntax: Some(syntax), reasons: false }
}

const fn reasoning(syntax: Syntax) -> Writing {
    Writing { syntax: Some(syntax), reasons: true }
}

const GENERAL: Writing = Writing { syntax: None, reasons: false };

/// Templates in llama.cpp's sources.
const PEER_TEMPLATES: [(&str, Writing); 5] = [
    ("meta-llama-Llama-3.1-8B-Instruct", plain(Syntax::Llama)),
    ("mistralai-Mistral-Nemo-Instruct-2407", GENERAL),
    ("Qwen-Qwen3-0.6B", reasoning(Syntax::Hermes)),
    ("Qwen3-Coder", plain(Syntax::QwenXml)),
    ("MiniMax-M2", reasoning(Syntax::MiniMax)),
];

/// Every template in `../shared/templates`.
const SHARED_TEMPLATES: [(&str, Writing); 14] = [
    ("deepseek-v4", reasoning(Syntax::Dsml)),
    ("deepseek-v4-flash-0731", reasoning(Syntax::Dsml)),
    ("gemma-4-31b", reasoning(Syntax::Gemma)),
    ("gemma-4-31b-early", reasoning(Syntax::Gemma)),
    ("gemma-4-e2b", reasoning(Syntax::Gemma)),
    ("llama-3.1", plain(Syntax::Llama)),
    ("llama-3.2", plain(Syntax::Llama)),
    ("minimax-m2", reasoning(Syntax::MiniMax)),
    ("qwen3", reasoning(Syntax::Hermes)),
    ("qwen3-coder", plain(Syntax::QwenXml)),
    ("qwen3.5", reasoning(Syntax::QwenXml)),
    ("qwen3.6", reasoning(Syntax::QwenXml)),
    ("qwen3.8", reasoning(Syntax::QwenXml)),
    ("smollm2", GENERAL),
];

fn cases(context: &CheckContext) -> Result<Vec<(PathBuf, Writing)>> {
    let listed_in =
        |folder: &Path, (name, writing): (&str, Writing)| (folder.join(format!("{name}.jinja")), writing);
    let peer_folder = context.peers.llama_source().join("models/templates");
    let mut cases = vec![(deepseek_template(), reasoning(Syntax::Dsml))];
    cases.extend(PEER_TEMPLATES.map(|listed| listed_in(&peer_folder, listed)));
    if let Some(folder) = context.outside_data("templates") {
        cases.extend(SHARED_TEMPLATES.map(|listed| listed_in(&folder, listed)));
        for template in templates_in(&folder)? {
            if cases.iter().all(|(listed, _)| *listed != template) {
                return Err(format!("SHARED_TEMPLATES does not say how {} writes", name_of(&template)).into());
            }
        }
    }
    Ok(cases)
}

fn dialects(context: &CheckContext) -> Result<()> {
    let tokenizer = small_tokenizer(context)?;
    let grammars = Grammars::new(&tokenizer, &[])?;
    let check = |(path, wanted): &(PathBuf, Writing)| {
        let subject = ProbedTemplate::new(path, &tokenizer)?;
        subject.tool_loop()?;
        let found = subject.call(&grammars)?;
        if found != *wanted {
            return Err(format!("it gets {found:?}, and needs {wanted:?}").into());
        }
        let syntax = found.syntax.map_or("the general prompt".to_owned(), |syntax| format!("{syntax:?}"));
        Ok(if found.reasons { syntax + ", with reasoning" } else { syntax })
    };
    each_case(&cases(context)?, |(path, _)| name_of(path), check)
}

struct ProbedTemplate<'a> {
    dialect: Dialect,
    tokenizer: &'a Tokenizer,
}

fn arguments() -> Value {
    json!({"days": 2, "hours": [6, 18], "text": "    if (a) { b(\"}\") }\n"})
}

fn calling(id: &str) -> Message {
    let call =
        ToolCall { id: id.to_owned(), name: "weather".to_owned(), arguments: arguments().to_string().into() };
    Message { calls: vec![call], reasoning: "Look it up.".to_owned(), ..Message::new(Role::Assistant, "") }
}

impl<'a> ProbedTemplate<'a> {
    fn new(path: &Path, tokenizer: &'a Tokenizer) -> Result<Self> {
        Ok(Self { dialect: Dialect::new(ChatTemplate::from_file(path)?, tokenizer), tokenizer })
    }

    fn prompt(&self, messages: &[Message], has_header: bool) -> Result<(String, Form)> {
        let hours = json!({"type": "array", "items": {"type": "integer"}});
        let parameters = json!({"type": "object", "properties": {"days": {"type": "integer"}, "hours": hours, "text": {"type": "string"}}});
        let conversation = Conversation {
            tools: vec![Tool::new("weather", Some("Looks".to_owned()), Some(parameters), true)],
            effort: "high".parse().ok(),
            omits_header: !has_header,
            ..Conversation::new(messages.to_vec())
        };
        let prompted = self.dialect.prompt(self.tokenizer, conversation, false)?;
        let bytes = prompted.tokens.iter().flat_map(|&id| self.tokenizer.spelling(id)).copied().collect();
        Ok((String::from_utf8(bytes)?, prompted.form))
    }

    /// Ten results, each followed by a system message.
    fn tool_loop(&self) -> Result<()> {
        let mut messages =
            vec![Message::new(Role::System, "Be brief."), Message::new(Role::User, "Will it rain?")];
        for turn in 0..10 {
            let before = self.prompt(&messages, false)?.0;
            let id = format!("call0000{turn}");
            let notice = format!("{} tokens left", 9000 - turn);
            messages.extend([
                calling(&id),
                Message::result(id, "Rain".to_owned()),
                Message::new(Role::System, &notice),
            ]);
            let after = self.prompt(&messages, true)?.0;
            if !after.contains(&notice) || !after.contains("Be brief.") {
                return Err(format!("turn {turn} loses a system message").into());
            }
            // Mistral's templates move the system prompt to the last user turn, whoever renders them.
            if !after.starts_with(&before) && !after.contains("[INST]") {
                return Err(format!(
                    "turn {turn} does not begin with the last prompt: {before:?}, then {after:?}"
                )
                .into());
            }
        }
        Ok(())
    }

    /// What the template writes for a call is what its model was trained to write.
    fn call(&self, grammars: &Grammars) -> Result<Writing> {
        let question = Message::new(Role::User, "Will it rain?");
        let (prompt, form) = self.prompt(std::slice::from_ref(&question), true)?;
        let (whole, _) = self.prompt(&[question, calling("call00000")], false)?;
        // Mistral's templates leave out the system prompt unless a user speaks last.
        let written = (whole.strip_prefix(&prompt).or_else(|| Some(whole.rsplit_once("[/INST]")?.1)))
            .ok_or_else(|| format!("{whole:?} does not begin with {prompt:?}"))?;
        let mut parser = Parser::new(form.clone());
        let mut parts = Vec::new();
        let mut pieces = Vec::new();
        for part in written.split_inclusive(|_| true) {
            parser.push(part, &mut parts);
        }
        parser.finish(true, &mut parts);
        for piece in parts {
            join(&mut pieces, piece);
        }
        let reasoning = written.contains("Look it up.").then(|| Piece::Reasoning("Look it up.".to_owned()));
        let call =
            [Piece::Call("weather".to_owned()), Piece::Arguments(arguments().to_string()), Piece::CallEnd];
        if !pieces.starts_with(&reasoning.iter().cloned().chain(call).collect::<Vec<_>>()) {
            return Err(format!("{written:?} is read as {pieces:?}").into());
        }

        let [open, close] = form.syntax.ends();
        let end = written.rfind(if close.is_empty() { "}" } else { close }).ok_or("the call has no end")?
            + close.len().max(1);
        let call = &written[written.find(open).ok_or("the call has no start")?..end];
        let mut guide = grammars.guide(None, &Form { must_call: true, ..form.clone() })?;
        let is_allowed = self.tokenizer.encode_plain(call)?.into_iter().all(|id| guide.consume(id).is_ok());
        if !(is_allowed && guide.mask()?.is_allowed(self.tokenizer.end_ids()[0])) {
            return Err(format!("the grammar refuses {call:?}").into());
        }
        let syntax = if form.is_foreign { None } else { Some(form.syntax) };
        Ok(Writing { syntax, reasons: reasoning.is_some() })
    }
}
