//! Has a model write its own calibration text, through its chat template.

use std::collections::VecDeque;
use std::path::Path;

use hf2q_engine::{
    Conversation, Engine, EngineOptions, Event, Generation, Message, Prompt, Refusal, Request, Role,
    Sampling, Settings, Speculation, Tool,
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

/// One on each line. The kinds take turns, so that any start of the list is varied.
const PROMPTS: &str = include_str!("prompts.txt");
/// Starts a prompt that comes with tools.
const WITH_TOOLS: &str = "tools: ";
pub const ANSWER_TOKENS: usize = 384;
const CONTEXT: usize = 640;
const SLOTS: usize = 8;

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

fn ask(engine: &Engine, line: &str, seed: u64, max_tokens: usize) -> Result<Generation, Refusal> {
    let sampling = Sampling {
        temperature: Some(0.9),
        top_k: Some(0),
        top_p: Some(0.98),
        seed: Some(seed),
        ..Sampling::default()
    };
    let submit = |prompt| {
        engine.submit(Request { prompt, max_tokens: Some(max_tokens), sampling, ..Request::default() })
    };
    let mut asked = Err(Refusal::EmptyPrompt);
    for prompt in prompts(line) {
        asked = asked.or_else(|_| submit(prompt));
    }
    asked
}

/// Each chunk is a prompt and its answer. There are at least two, and together about `tokens` or a few more.
pub fn write(
    model: &SourceModel,
    keys: &Metadata,
    output: &Path,
    tokens: usize,
    workers: Workers,
    report: Reporter,
) -> Result<Vec<TokenChunk>> {
    let settings = Settings {
        threads: workers.threads,
        isa: workers.isa,
        context: Some(CONTEXT),
        ..Settings::default()
    };
    let compute = hf2q_engine::Compute::open(settings).map_err(Error::Running)?;
    // Writing is bound by the memory's speed, and q8_0 writes the same kind of text.
    let writer = widest_that_fits(model, &compute, output, Some(Preset::Q8_0))?;
    let scratch = ScratchModel::write(&writer, keys, output, workers, report)?;
    let options = EngineOptions { slots: SLOTS, speculation: Speculation::OFF, ..EngineOptions::default() };
    let opened = hf2q_engine::Model::open(scratch.path());
    let engine = opened.and_then(|model| Engine::start(&model, &compute, options)).map_err(Error::Running)?;

    let answer = ANSWER_TOKENS.min(tokens);
    let mut lines = PROMPTS.lines().cycle().zip(0..);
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
            let (line, seed) = lines.next().expect("the list repeats");
            running.push_back(
                ask(&engine, line, seed, answer).map_err(|refusal| Error::OwnText(refusal.to_string()))?,
            );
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
