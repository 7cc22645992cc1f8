//! Published chat templates: their calls must parse, fit our grammars, and keep their prefix in a tool loop.

use std::path::{Path, PathBuf};

use hf2q_formats::gguf::Metadata;
use hf2q_text::reply::{Form, Parser, Piece, join};
use hf2q_text::{
    ChatTemplate, Conversation, Dialect, Grammars, Message, Role, Tokenizer, Tool, ToolCall, vocab,
};
use serde_json::{Value, json};

use super::CheckContext;
use super::calls::tokenizer_for;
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
#[derive(Clone, Copy, Debug)]
struct Writing {
    /// As it is displayed.
    syntax: &'static str,
    /// Whether the template shows the reasoning before a call.
    reasons: bool,
}

const fn plain(syntax: &'static str) -> Writing {
    Writing { syntax, reasons: false }
}

const fn reasoning(syntax: &'static str) -> Writing {
    Writing { syntax, reasons: true }
}

/// It is right only where the template has no syntax of its own.
const GENERAL: &str = "the general prompt";
const HERMES: &str = r#"<tool_call>{"name": "NAME", "arguments": {"KEY": VALUE}}</tool_call>"#;
const LLAMA: &str = r#"{"name": "NAME", "parameters": {"KEY": VALUE}}"#;
const MISTRAL: &str = r#"[TOOL_CALLS][{"name": "NAME", "arguments": {"KEY": VALUE}, "id": "ID"}]"#;
const GEMMA: &str = r#"<|tool_call>call:NAME{KEY:<|"|>VALUE<|"|>}<tool_call|>"#;
const QWEN_XML: &str = "<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>";
const MINIMAX: &str = r#"<minimax:tool_call><invoke name="NAME"><parameter name="KEY">VALUE</parameter></invoke></minimax:tool_call>"#;
const DSML: &str = concat!(
    r#"<｜DSML｜tool_calls><｜DSML｜invoke name="NAME"><｜DSML｜parameter name="KEY" string="true">VALUE"#,
    "</｜DSML｜parameter></｜DSML｜invoke></｜DSML｜tool_calls>"
);

/// Templates in llama.cpp's sources.
const PEER_TEMPLATES: [(&str, Writing); 5] = [
    ("meta-llama-Llama-3.1-8B-Instruct", plain(LLAMA)),
    ("mistralai-Mistral-Nemo-Instruct-2407", plain(MISTRAL)),
    ("Qwen-Qwen3-0.6B", reasoning(HERMES)),
    ("Qwen3-Coder", plain(QWEN_XML)),
    ("MiniMax-M2", reasoning(MINIMAX)),
];

/// Every template in `../shared/templates`.
const SHARED_TEMPLATES: [(&str, Writing); 14] = [
    ("deepseek-v4", reasoning(DSML)),
    ("deepseek-v4-flash-0731", reasoning(DSML)),
    ("gemma-4-31b", reasoning(GEMMA)),
    ("gemma-4-31b-early", reasoning(GEMMA)),
    ("gemma-4-e2b", reasoning(GEMMA)),
    ("llama-3.1", plain(LLAMA)),
    ("llama-3.2", plain(LLAMA)),
    ("minimax-m2", reasoning(MINIMAX)),
    ("qwen3", reasoning(HERMES)),
    ("qwen3-coder", plain(QWEN_XML)),
    ("qwen3.5", reasoning(QWEN_XML)),
    ("qwen3.6", reasoning(QWEN_XML)),
    ("qwen3.8", reasoning(QWEN_XML)),
    ("smollm2", plain(GENERAL)),
];

fn cases(context: &CheckContext) -> Result<Vec<(PathBuf, Writing)>> {
    let listed_in =
        |folder: &Path, (name, writing): (&str, Writing)| (folder.join(format!("{name}.jinja")), writing);
    let peer_folder = context.peers.llama_source().join("models/templates");
    let mut cases = vec![(deepseek_template(), reasoning(DSML))];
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
    let check = |(path, wanted): &(PathBuf, Writing)| {
        let tokenizer = tokenizer_for(&std::fs::read_to_string(path)?);
        let subject = ProbedTemplate::new(path, &tokenizer)?;
        subject.tool_loop()?;
        let (syntax, reasons) = subject.call()?;
        if syntax != wanted.syntax || reasons != wanted.reasons {
            return Err(format!("it gets {syntax}, with reasoning: {reasons}, and needs {wanted:?}").into());
        }
        Ok(if reasons { syntax + ", with reasoning" } else { syntax })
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

    /// What the template writes for a call is what its model was trained to write. Gives the fields of a [`Writing`].
    fn call(&self) -> Result<(String, bool)> {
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

        let ends =
            self.tokenizer.end_ids().iter().map(|&id| String::from_utf8_lossy(self.tokenizer.spelling(id)));
        let end = ends.filter_map(|end| written.find(&*end)).min().unwrap_or(written.len());
        let call = &written[written.find(form.syntax.open()).ok_or("the call has no start")?..end];
        let grammars = Grammars::new(self.tokenizer, &[])?;
        let mut guide = grammars.guide(None, &Form { must_call: true, ..form.clone() })?;
        let is_allowed = self.tokenizer.encode_plain(call)?.into_iter().all(|id| guide.consume(id).is_ok());
        if !(is_allowed && guide.mask()?.is_allowed(self.tokenizer.end_ids()[0])) {
            return Err(format!("the grammar refuses {call:?}").into());
        }
        let syntax = if form.is_foreign { GENERAL.to_owned() } else { form.syntax.to_string() };
        Ok((syntax, reasoning.is_some()))
    }
}
