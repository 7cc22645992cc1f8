//! Published chat templates: their calls must parse, fit our grammars, and keep their prefix in a tool loop.

use std::path::Path;

use hf2q_formats::gguf::Metadata;
use hf2q_text::reply::{Form, Parser, Piece, join};
use hf2q_text::{
    ChatTemplate, Conversation, Dialect, Grammars, Message, Role, Tokenizer, Tool, ToolCall, vocab,
};
use serde_json::{Value, json};

use super::Context;
use crate::peers::SMALL_MODEL;
use crate::{Result, workspace};

pub const CHECKS: super::Checks = &[("text-dialects", dialects)];

const SMALL_VOCABULARY: usize = 49_152;

/// SmolLM2's. It has no other model's markers, so it keeps any template's text as it is.
pub fn small_tokenizer(context: &Context) -> Result<Tokenizer> {
    let mut metadata = Metadata::default();
    vocab::export(&context.peers.checkpoint(SMALL_MODEL), SMALL_VOCABULARY, &mut metadata)?;
    Ok(Tokenizer::from_metadata(&metadata)?)
}

fn dialects(context: &Context) -> Result<()> {
    let tokenizer = small_tokenizer(context)?;
    let grammars = Grammars::new(&tokenizer, &[])?;
    let names = [
        "meta-llama-Llama-3.1-8B-Instruct",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "Qwen-Qwen3-0.6B",
        "Qwen3-Coder",
        "MiniMax-M2",
    ];
    let mut files: Vec<_> =
        names.map(|name| context.peers.llama_source().join(format!("models/templates/{name}.jinja"))).into();
    files.push(workspace::root().join("crates/models/src/deepseek4/chat_template.jinja"));
    if let Some(folder) = context.outside_data("templates") {
        let paths = std::fs::read_dir(folder)?.flatten().map(|entry| entry.path());
        files.extend(paths.filter(|path| path.extension().is_some_and(|extension| extension == "jinja")));
    }
    let mut faults = 0;
    for path in &files {
        let verdict = Subject::new(path, &tokenizer)
            .and_then(|subject| subject.tool_loop().and_then(|()| subject.call(&grammars)));
        faults += usize::from(verdict.is_err());
        println!(
            "  {}: {}",
            path.file_name().unwrap_or_default().display(),
            verdict.unwrap_or_else(|fault| format!("wrong: {fault}"))
        );
    }
    if faults == 0 {
        Ok(())
    } else {
        Err(format!("{faults} of {} templates are not handled", files.len()).into())
    }
}

struct Subject<'a> {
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

impl<'a> Subject<'a> {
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
            let (before, id, notice) = (
                self.prompt(&messages, false)?.0,
                format!("call0000{turn}"),
                format!("{} tokens left", 9000 - turn),
            );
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
    fn call(&self, grammars: &Grammars) -> Result<String> {
        let question = Message::new(Role::User, "Will it rain?");
        let ((prompt, form), (whole, _)) = (
            self.prompt(std::slice::from_ref(&question), true)?,
            self.prompt(&[question, calling("call00000")], false)?,
        );
        // Mistral's templates leave out the system prompt unless a user speaks last.
        let written = (whole.strip_prefix(&prompt).or_else(|| Some(whole.rsplit_once("[/INST]")?.1)))
            .ok_or_else(|| format!("{whole:?} does not begin with {prompt:?}"))?;
        let (mut parser, mut parts, mut pieces) = (Parser::new(form.clone()), Vec::new(), Vec::new());
        written.split_inclusive(|_| true).for_each(|part| parser.push(part, &mut parts));
        parser.finish(true, &mut parts);
        parts.into_iter().for_each(|piece| join(&mut pieces, piece));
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
        let syntax =
            if form.is_foreign { "the general prompt".to_owned() } else { format!("{:?}", form.syntax) };
        Ok(format!("{syntax}{}", if reasoning.is_some() { ", with reasoning" } else { "" }))
    }
}
