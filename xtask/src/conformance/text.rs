//! Token ids against `tokenizers` and `sentencepiece`, and chat templates against transformers.
//! These call the text library, since no command tokenizes without a model's weights.

use std::path::Path;

use hf2q_formats::gguf::{self, Metadata};
use hf2q_text::{Chat, ChatTemplate, Tokenizer, vocab};
use serde::Deserialize;

use super::Context;
use crate::Result;
use crate::peers::SMALL_MODEL;
use crate::process::{Run, number};

pub const CHECKS: super::Checks =
    &[("text-ids", ids), ("text-published-ids", published_ids), ("text-templates", templates)];

const CHECKPOINTS: [&str; 4] = ["smollm2", "llama3", "llama2-model", "llama2-json"];

/// The vocabularies in llama.cpp's sources that come with expected ids, and whose rules we know.
const PUBLISHED: [&str; 9] = [
    "command-r",
    "deepseek-coder",
    "gpt-2",
    "llama-bpe",
    "llama-spm",
    "qwen2",
    "qwen35",
    "refact",
    "starcoder",
];

#[derive(Deserialize)]
struct Sample {
    name: String,
    text: String,
    ids: Vec<u32>,
}

fn verdict(faults: &[String]) -> Result<()> {
    let shown = faults[..faults.len().min(12)].join("\n    ");
    if faults.is_empty() {
        Ok(())
    } else {
        Err(format!("{} cases differ:\n    {shown}", faults.len()).into())
    }
}

/// Prints how many samples agree, and adds the others to `faults`.
fn compare(
    label: &str,
    metadata: &Metadata,
    samples: &[Sample],
    with_bos: bool,
    faults: &mut Vec<String>,
) -> Result<()> {
    let (tokenizer, before) = (Tokenizer::from_metadata(metadata)?, faults.len());
    for Sample { name, text, ids } in samples {
        let ours = if with_bos { tokenizer.encode_prompt(text)? } else { tokenizer.encode_plain(text)? };
        if ours != *ids {
            let at = ours.iter().zip(ids).take_while(|(a, b)| a == b).count();
            let near = |ids: &[u32]| ids[at..ids.len().min(at + 4)].to_vec();
            faults.push(format!("{label}, {name}: at token {at}, {:?} for {:?}", near(&ours), near(ids)));
        }
    }
    let tokens: usize = samples.iter().map(|sample| sample.ids.len()).sum();
    println!(
        "  {label}: {} of {} texts equal, {tokens} tokens",
        samples.len() + before - faults.len(),
        samples.len()
    );
    if samples.is_empty() { Err(format!("{label} has no samples").into()) } else { Ok(()) }
}

fn exported(checkpoint: &Path) -> Result<Metadata> {
    let rows = number(&hf2q_formats::json::read(&checkpoint.join("config.json"))?, "/vocab_size")?;
    let mut metadata = Metadata::default();
    vocab::export(checkpoint, rows as usize, &mut metadata)?;
    Ok(metadata)
}

fn ids(context: &Context) -> Result<()> {
    let peers = context.peers;
    let checkpoints = peers.result("vocabularies", |out| {
        let mut script = peers.python("peer_vocabularies.py");
        script.arg(peers.llama_source()).arg(peers.checkpoint(SMALL_MODEL)).arg(out).captured().map(drop)
    })?;
    let outside = context.outside_data("data/wikitext-2-valid.txt");
    let mut faults = Vec::new();
    for name in CHECKPOINTS {
        let checkpoint = checkpoints.join(name);
        let samples = peers.python("peer_tokens.py").arg(&checkpoint).args(&outside).json()?;
        let samples: Vec<Sample> = serde_json::from_value(samples)?;
        let theirs = gguf::File::open(checkpoint.join("peer.gguf"))?;
        let ours = exported(&checkpoint)?;
        for (key, value) in theirs.metadata().iter().filter(|(key, _)| key.starts_with("tokenizer.")) {
            // Without `tokenizer.model`, llama.cpp gives every piece one score. Ours follow the merges.
            let is_flat = (name, key) == ("llama2-json", "tokenizer.ggml.scores");
            if !is_flat && !ours.get(key).is_some_and(|ours| ours.is_identical(value)) {
                faults.push(format!("{name}: our {key} is not llama.cpp's {value}"));
            }
        }
        compare(&format!("{name}, our metadata"), &ours, &samples, true, &mut faults)?;
        compare(&format!("{name}, llama.cpp's"), theirs.metadata(), &samples, true, &mut faults)?;
    }
    verdict(&faults)
}

fn published_ids(context: &Context) -> Result<()> {
    let mut faults = Vec::new();
    for name in PUBLISHED {
        let path =
            |suffix| context.peers.llama_source().join(format!("models/ggml-vocab-{name}.gguf{suffix}"));
        let (texts, lines) = (std::fs::read_to_string(path(".inp"))?, std::fs::read_to_string(path(".out"))?);
        let mut samples = Vec::new();
        for (text, line) in texts.split("\n__ggml_vocab_test__\n").zip(lines.lines()) {
            let ids = line.split_whitespace().map(str::parse).collect::<std::result::Result<_, _>>()?;
            samples.push(Sample { name: format!("text {}", samples.len()), text: text.to_owned(), ids });
        }
        compare(name, gguf::File::open(path(""))?.metadata(), &samples, false, &mut faults)?;
    }
    verdict(&faults)
}

#[derive(Deserialize)]
struct Rendering {
    name: String,
    template: String,
    variables: Chat,
    text: Option<String>,
}

fn templates(context: &Context) -> Result<()> {
    let peers = context.peers;
    let mut files = vec![peers.checkpoint(SMALL_MODEL).join("tokenizer_config.json")];
    for name in ["meta-llama-Llama-3.1-8B-Instruct", "mistralai-Mistral-Nemo-Instruct-2407"] {
        files.push(peers.llama_source().join(format!("models/templates/{name}.jinja")));
    }
    if let Some(folder) = context.outside_data("templates") {
        let paths = std::fs::read_dir(folder)?.flatten().map(|entry| entry.path());
        files.extend(paths.filter(|path| path.extension().is_some_and(|extension| extension == "jinja")));
    }
    let cases: Vec<Rendering> =
        serde_json::from_value(peers.python("peer_templates.py").args(&files).json()?)?;
    let mut faults = Vec::new();
    for Rendering { name, template, variables, text } in &cases {
        match (ChatTemplate::new(template).and_then(|template| template.render(variables)), text) {
            (Err(hf2q_text::Error::TemplateRefused(_)), None) => {}
            (Ok(ours), Some(theirs)) if ours == *theirs => {}
            (ours, theirs) => faults.push(format!("{name}: {ours:?} for {theirs:?}")),
        }
    }
    println!(
        "  {} of {} renderings of {} templates equal",
        cases.len() - faults.len(),
        cases.len(),
        files.len()
    );
    verdict(&faults)
}
