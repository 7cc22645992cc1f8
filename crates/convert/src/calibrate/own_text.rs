//! Has a model write its own calibration text.
//!
//! Most of it continues the openings of documents. A model's answers in its chat template are too alike, and
//! rounding that suits them alone harms the text that users give it to read.

use std::collections::VecDeque;
use std::path::Path;

use hf2q_engine::{
    Compute, Conversation, Engine, EngineOptions, Event, Generation, Message, Prompt, Refusal, Request, Role,
    Sampling, Speculation, Tool,
};
use hf2q_formats::gguf::Metadata;
use hf2q_tune::TokenChunk;
use serde_json::json;

use super::scratch::{ScratchModel, widest_that_fits};
use crate::options::Workers;
use crate::progress::{Activity, ProgressUpdate, Reporter};
use crate::recipe::Preset;
use crate::source::SourceModel;
use crate::{Error, Result};

/// One on each line. The kinds take turns, so that any start of a list is varied.
const QUESTIONS: &str = include_str!("questions.txt");
const OPENINGS: &str = include_str!("openings.txt");
/// One chunk in this many is a conversation.
const CHAT_SHARE: usize = 4;
/// Starts a question that comes with tools.
const WITH_TOOLS: &str = "tools: ";
/// The most that the model writes in a chunk.
pub const CHUNK_TOKENS: usize = 368;
const CONTEXT: usize = 640;
const SLOTS: usize = 24;

fn tools() -> Vec<Tool> {
    let tool = |name, description: &str, argument: &str| {
        let schema = json!({ "type": "object", "properties": { argument: { "type": "string" } }, "required": [argument] });
        Tool::new(name, Some(description.into()), Some(schema), false)
    };
    vec![tool("run", "Run a shell command", "command"), tool("search", "Search the web", "query")]
}

/// The ways to ask, best first. A template may refuse tools, and a base model has no template.
fn prompts(line: &str) -> impl Iterator<Item = Prompt> {
    let text = line.trim_start_matches(WITH_TOOLS).replace("\\n", "\n");
    let chat = Conversation::new(vec![Message::new(Role::User, &text)]);
    let equipped = line.starts_with(WITH_TOOLS).then(|| Conversation { tools: tools(), ..chat.clone() });
    equipped.into_iter().chain([chat]).map(Prompt::Chat).chain([Prompt::Text(text + "\n\n")])
}

/// Asks for the chunk with this number.
fn ask(engine: &Engine, nth: usize, max_tokens: usize) -> Result<Generation, Refusal> {
    // The model's own distribution, tails and all: its rare tokens are where a quantized model differs.
    let sampling = Sampling {
        temperature: Some(1.0),
        top_k: Some(0),
        top_p: Some(1.0),
        min_p: Some(0.0),
        seed: Some(nth as u64),
        ..Sampling::default()
    };
    let submit = |prompt, min_tokens| {
        engine.submit(Request {
            prompt,
            max_tokens: Some(max_tokens),
            min_tokens,
            sampling,
            ..Request::default()
        })
    };
    let line = |list: &'static str, nth: usize| list.lines().cycle().nth(nth).expect("the list repeats");
    if nth % CHAT_SHARE != 1 {
        let opening = line(OPENINGS, nth - (nth + CHAT_SHARE - 2) / CHAT_SHARE);
        return submit(Prompt::Text(opening.replace("\\n", "\n")), max_tokens);
    }
    let mut asked = Err(Refusal::EmptyPrompt);
    for prompt in prompts(line(QUESTIONS, nth / CHAT_SHARE)) {
        asked = asked.or_else(|_| submit(prompt, 0));
    }
    asked
}

/// Each chunk is a prompt and what follows it. There are at least two, and together about `tokens` or a few more.
pub fn write(
    model: &SourceModel,
    keys: &Metadata,
    output: &Path,
    tokens: usize,
    compute: &Compute,
    report: Reporter,
) -> Result<Vec<TokenChunk>> {
    let compute = compute.with_context(CONTEXT);
    let workers = Workers { threads: compute.settings().threads, isa: compute.settings().isa };
    // Writing is bound by the memory's speed, and q8_0 writes the same kind of text.
    let writer = widest_that_fits(model, &compute, output, Some(Preset::Q8_0))?;
    let scratch = ScratchModel::write(&writer, keys, output, workers, report)?;
    let options = EngineOptions { slots: SLOTS, speculation: Speculation::OFF, ..EngineOptions::default() };
    let opened = hf2q_engine::Model::open(scratch.path());
    let engine = opened.and_then(|model| Engine::start(&model, &compute, options)).map_err(Error::Running)?;

    let answer = CHUNK_TOKENS.min(tokens);
    let mut running = VecDeque::new();
    let mut chunks = Vec::new();
    let mut written = 0;
    loop {
        // A token stands for four bytes of text.
        let done = 4 * written.min(tokens) as u64;
        let total = 4 * tokens as u64;
        report(ProgressUpdate { activity: Activity::Write, name: &model.name, done, total });
        while running.len() < 2 * SLOTS
            && (written + running.len() * answer < tokens || chunks.len() + running.len() < 2)
        {
            let asked = ask(&engine, chunks.len() + running.len(), answer);
            running.push_back(asked.map_err(|refusal| Error::OwnText(refusal.to_string()))?);
        }
        let Some(Generation { prompt, events, .. }) = running.pop_front() else { return Ok(chunks) };
        let mut chunk = prompt.to_vec();
        for event in events {
            match event {
                Event::Token { id, .. } => chunk.push(id),
                Event::Failed(failure) => return Err(Error::OwnText(failure.to_string())),
                _ => {}
            }
        }
        written += chunk.len();
        chunks.push(chunk);
    }
}
