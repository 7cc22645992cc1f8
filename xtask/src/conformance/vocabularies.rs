//! Other people's vocabularies: llama.cpp's expected ids and its names of rules, and transformers' settings.

use std::collections::BTreeSet;
use std::path::Path;

use hf2q_formats::{gguf, json};
use hf2q_text::Tokenizer;

use super::CheckContext;
use super::text::{TokenizedText, compare, differences, exported, published, verdict};
use crate::Result;
use crate::process::Run;

pub const CHECKS: super::Checks =
    &[("text-published-ids", published_ids), ("text-rules", rules), ("text-settings", settings)];

/// The vocabularies in llama.cpp's sources that come with expected ids.
const PUBLISHED: [&str; 15] = [
    "bert-bge",
    "command-r",
    "deepseek-coder",
    "deepseek-llm",
    "falcon",
    "gemma-4",
    "gpt-2",
    "llama-bpe",
    "llama-spm",
    "mpt",
    "phi-3",
    "qwen2",
    "qwen35",
    "refact",
    "starcoder",
];

/// The names of `tokenizer.ggml.pre` that llama.cpp knows and hf2q refuses.
const REFUSED_RULES: [&str; 11] = [
    "afmoe",
    "default",
    "domyn-small",
    "jais-2",
    "mmbert",
    "nemotron-3.5-embed",
    "sarvam-moe",
    "soprano",
    "superbpe",
    "whitespace",
    "zonos3",
];

/// Some names, and the texts on which llama.cpp departs from their published tokenizers, which hf2q follows.
type Departure = (&'static [&'static str], fn(&str) -> bool);
const DEPARTURES: [Departure; 5] = [
    // It does not count the wide space among the characters of a range.
    (&["deepseek-coder", "deepseek-llm", "youtu"], |text| text.contains('\u{3000}')),
    // It does not cut where the case changes.
    (&["cohere2moe", "flint", "kimi-k2", "tiny_aya", "youtu"], |text| {
        text.chars().zip(text.chars().skip(1)).any(|(a, b)| a.is_alphabetic() && b.is_uppercase())
    }),
    // It does not cut before a number.
    (&["cohere2moe", "tiny_aya"], |text| text.contains(char::is_numeric)),
    // It does not ignore merges for a word that is a token.
    (&["gpt-4o", "llama4"], |text| text == "qzxj"),
    // It does not count a combining mark as part of a word.
    (&["kimi-k2"], |text| text.contains('\u{94d}')),
];

/// The names of the files in `folder` that end in `suffix`, without it.
fn stems(folder: &Path, suffix: &str) -> Result<BTreeSet<String>> {
    let names = std::fs::read_dir(folder)?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    Ok(names.filter_map(|name| Some(name.strip_suffix(suffix)?.to_owned())).collect())
}

fn published_ids(context: &CheckContext) -> Result<()> {
    let present = stems(&context.peers.llama_source().join("models"), ".gguf.out")?;
    if present != PUBLISHED.iter().map(|name| format!("ggml-vocab-{name}")).collect() {
        return Err(
            format!("llama.cpp has expected ids for {present:?}, and this checks {PUBLISHED:?}").into()
        );
    }
    let mut faults = Vec::new();
    let mut equal = 0;
    for name in PUBLISHED {
        let path = |suffix| published(context, name, suffix);
        let texts = std::fs::read_to_string(path(".inp"))?;
        let lines = std::fs::read_to_string(path(".out"))?;
        let texts: Vec<_> = texts.split_terminator("\n__ggml_vocab_test__\n").collect();
        if texts.len() != lines.lines().count() {
            return Err(format!("{name} does not have a line of ids for each text").into());
        }
        let mut samples = Vec::new();
        for (text, line) in texts.into_iter().zip(lines.lines()) {
            let ids = line.split_whitespace().map(str::parse).collect::<std::result::Result<_, _>>()?;
            samples.push(TokenizedText {
                name: format!("text {}", samples.len()),
                text: text.to_owned(),
                ids,
            });
        }
        let tokenizer = Tokenizer::from_metadata(gguf::File::open(path(""))?.metadata())?;
        let before = faults.len();
        compare(name, &tokenizer, &samples, false, &mut faults)?;
        equal += usize::from(faults.len() == before);
    }
    println!("  {equal} of {} vocabularies give their expected ids", PUBLISHED.len());
    verdict(&faults)
}

/// Each name that llama.cpp knows gives its ids, with its BOS, or is refused by that name.
fn rules(context: &CheckContext) -> Result<()> {
    let peers = context.peers;
    let folder = context.result("split-rules", &[], (), |out| {
        let library = peers.folder().join("build/bin/libllama.so");
        peers.python("oracles/peer_rules.py").args([&peers.llama_source(), &library, out]).succeeds()
    })?;
    let names = stems(&folder, ".gguf")?;
    let mut faults = Vec::new();
    let mut equal = 0;
    let mut refused = 0;
    let mut departing = 0;
    for name in &names {
        let file = gguf::File::open(folder.join(format!("{name}.gguf")))?;
        match (Tokenizer::from_metadata(file.metadata()), REFUSED_RULES.contains(&name.as_str())) {
            (Err(error), true) if error.to_string().contains(&format!("`{name}`")) => refused += 1,
            (Err(error), _) => faults.push(format!("{name}: {error}")),
            (Ok(_), true) => faults.push(format!("{name} is listed as refused, and is not")),
            (Ok(tokenizer), false) => {
                let mut samples: Vec<TokenizedText> = json::read(&folder.join(format!("{name}.json")))?;
                let all = samples.len();
                for (_, departs) in DEPARTURES.iter().filter(|(names, _)| names.contains(&name.as_str())) {
                    samples.retain(|sample| !departs(&sample.text));
                }
                departing += all - samples.len();
                let differing = differences(name, &tokenizer, &samples, true)?;
                equal += usize::from(differing.is_empty());
                faults.extend(differing.into_iter().take(2));
            }
        }
    }
    println!("  of {} names, {equal} give llama.cpp's ids and {refused} are refused by name", names.len());
    if departing > 0 {
        context
            .leave_out(format!("{departing} texts on which llama.cpp departs from the published tokenizers"));
    }
    if refused != REFUSED_RULES.len() {
        faults.push(format!("{refused} names were refused, of the {} listed", REFUSED_RULES.len()));
    }
    verdict(&faults)
}

fn settings(context: &CheckContext) -> Result<()> {
    let peers = context.peers;
    let folder = context.result("tokenizer-settings", &[], (), |out| {
        peers.python("oracles/peer_settings.py").arg(peers.checkpoint("")).arg(out).succeeds()
    })?;
    let names = stems(&folder, "")?;
    let mut faults = Vec::new();
    for name in &names {
        let checkpoint = folder.join(name);
        let samples: Vec<TokenizedText> = json::read(&checkpoint.join("samples.json"))?;
        compare(name, &Tokenizer::from_metadata(&exported(&checkpoint)?)?, &samples, true, &mut faults)?;
    }
    if names.is_empty() { Err("there are no checkpoints".into()) } else { verdict(&faults) }
}
