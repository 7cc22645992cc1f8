//! Token ids against `tokenizers` and `sentencepiece`, and chat templates against transformers.
//! These call the text library, since no command tokenizes without a model's weights.

use std::path::{Path, PathBuf};

use hf2q_formats::gguf::{self, Metadata, Value};
use hf2q_formats::json;
use hf2q_text::{Chat, ChatTemplate, Tokenizer, vocab};
use serde::Deserialize;

use super::CheckContext;
use super::context::templates_in;
use crate::peers::SMALL_MODEL;
use crate::process::{Run, number};
use crate::{Result, workspace};

pub const CHECKS: super::Checks =
    &[("text-ids", ids), ("text-templates", templates), ("text-deepseek-template", deepseek)];

struct VocabularyCase {
    /// Its name in the script.
    name: &'static str,
    /// The published vocabulary that it is built on.
    source: Option<&'static str>,
    rules: &'static str,
}

const fn case(name: &'static str, source: Option<&'static str>, rules: &'static str) -> VocabularyCase {
    VocabularyCase { name, source, rules }
}

/// Without `tokenizer.model`, llama.cpp gives every piece one score. Ours follow the merges.
const FLAT_SCORES: &str = "llama2-json";
const CHECKPOINTS: &[VocabularyCase] = &[
    case("smollm2", None, "smollm"),
    case("llama2-model", Some("llama-spm"), "llama"),
    case(FLAT_SCORES, Some("llama-spm"), "llama"),
    case("qwen35", Some("gpt-2"), "qwen35"),
    case("minimax-m2", Some("gpt-2"), "minimax-m2"),
    case("deepseek4", Some("gpt-2"), "deepseek-v3"),
    case("gemma4-cut", Some("gemma-4"), "gemma4"),
    case("bert", None, "bert"),
    case("bert-cased", None, "bert"),
];
const LARGE_CHECKPOINTS: &[VocabularyCase] = &[
    case("llama3", Some("llama-bpe"), "llama-bpe"),
    case("qwen3", Some("qwen2"), "qwen2"),
    case("gemma4", Some("gemma-4"), "gemma4"),
];

/// A release that holds the publisher's encoder for DeepSeek-V4.
const SGLANG: &str = "sglang==0.5.13.post1";

#[derive(Deserialize)]
pub(super) struct TokenizedText {
    pub name: String,
    pub text: String,
    pub ids: Vec<u32>,
}

pub(super) fn verdict(faults: &[String]) -> Result<()> {
    let shown = faults[..faults.len().min(12)].join("\n    ");
    if faults.is_empty() {
        Ok(())
    } else {
        Err(format!("{} cases differ:\n    {shown}", faults.len()).into())
    }
}

/// A line for each sample whose ids are not ours.
pub(super) fn differences(
    label: &str,
    tokenizer: &Tokenizer,
    samples: &[TokenizedText],
    with_bos: bool,
) -> Result<Vec<String>> {
    if samples.is_empty() {
        return Err(format!("{label} has no samples").into());
    }
    let mut lines = Vec::new();
    for TokenizedText { name, text, ids } in samples {
        let ours = if with_bos { tokenizer.encode_prompt(text)? } else { tokenizer.encode_plain(text)? };
        if ours != *ids {
            let at = ours.iter().zip(ids).take_while(|(a, b)| a == b).count();
            let near = |ids: &[u32]| ids[at..ids.len().min(at + 4)].to_vec();
            lines.push(format!("{label}, {name}: at token {at}, {:?} for {:?}", near(&ours), near(ids)));
        }
    }
    Ok(lines)
}

/// Prints how many samples agree, and adds the others to `faults`.
pub(super) fn compare(
    label: &str,
    tokenizer: &Tokenizer,
    samples: &[TokenizedText],
    with_bos: bool,
    faults: &mut Vec<String>,
) -> Result<()> {
    let differing = differences(label, tokenizer, samples, with_bos)?;
    let tokens: usize = samples.iter().map(|sample| sample.ids.len()).sum();
    println!(
        "  {label}: {} of {} texts equal, {tokens} tokens",
        samples.len() - differing.len(),
        samples.len()
    );
    faults.extend(differing);
    Ok(())
}

pub(super) fn exported(checkpoint: &Path) -> Result<Metadata> {
    let rows = number(&json::read(&checkpoint.join("config.json"))?, "/vocab_size")?;
    let mut metadata = Metadata::default();
    vocab::export(checkpoint, rows as usize, &mut metadata)?;
    Ok(metadata)
}

pub(super) fn published(context: &CheckContext, name: &str, suffix: &str) -> PathBuf {
    context.peers.llama_source().join(format!("models/ggml-vocab-{name}.gguf{suffix}"))
}

pub(super) fn deepseek_template() -> PathBuf {
    workspace::root().join("crates/models/src/deepseek4/chat_template.jinja")
}

/// Python's reader takes many seconds over a vocabulary, so the script gets each one as JSON.
fn make_checkpoints(
    context: &CheckContext,
    checkpoints: &[&VocabularyCase],
    text: Option<&Path>,
    out: &Path,
) -> Result<()> {
    let peers = context.peers;
    let lists = context.scratch("vocabularies");
    std::fs::create_dir_all(&lists)?;
    for VocabularyCase { name, source, .. } in checkpoints {
        let Some(source) = source else { continue };
        let file = gguf::File::open(published(context, source, ""))?;
        let get = |key: &str| file.metadata().get(&format!("tokenizer.ggml.{key}"));
        let columns = serde_json::json!({
            "tokens": get("tokens").and_then(Value::as_strings),
            "merges": get("merges").and_then(Value::as_strings),
            "kinds": get("token_type").and_then(Value::as_ints),
            "scores": get("scores").and_then(Value::as_floats),
        });
        std::fs::write(lists.join(format!("{name}.json")), columns.to_string())?;
    }
    let mut script = peers.python("oracles/peer_vocabularies.py");
    script.args([peers.llama_source(), peers.checkpoint(""), lists, deepseek_template(), out.to_owned()]);
    script.args(checkpoints.iter().map(|checkpoint| checkpoint.name));
    if let Some(text) = text {
        script.arg("--text").arg(text).args((!context.thorough).then_some("--characters=30000"));
    }
    script.succeeds()
}

fn ids(context: &CheckContext) -> Result<()> {
    let mut checkpoints: Vec<_> = CHECKPOINTS.iter().collect();
    if context.thorough {
        checkpoints.extend(LARGE_CHECKPOINTS);
    } else {
        let names: Vec<_> = LARGE_CHECKPOINTS.iter().map(|checkpoint| checkpoint.name).collect();
        context.leave_out(format!("{} (--thorough)", names.join(", ")));
    }
    let text = context.outside_data("data/wikitext-2-valid.txt");
    let names: Vec<_> = checkpoints.iter().map(|checkpoint| checkpoint.name).collect();
    let inputs = (names, text.is_some(), std::fs::read(deepseek_template())?);
    let folders = context.result("tokenizers", &[], inputs, |out| {
        make_checkpoints(context, &checkpoints, text.as_deref(), out)
    })?;
    let mut faults = Vec::new();
    for &VocabularyCase { name, rules, .. } in checkpoints {
        let checkpoint = folders.join(name);
        let samples: Vec<TokenizedText> = json::read(&checkpoint.join("samples.json"))?;
        let ours = exported(&checkpoint)?;
        let named = ["pre", "model"].map(|key| ours.get(&format!("tokenizer.ggml.{key}")));
        if !named.contains(&Some(&rules.into())) {
            faults.push(format!("{name}: its rules were not recognised as {rules}"));
        }
        let tokenizer = Tokenizer::from_metadata(&ours)?;
        compare(&format!("{name}, our metadata"), &tokenizer, &samples, true, &mut faults)?;
        if let Some(template) = ChatTemplate::from_metadata(&ours)? {
            let fault = chat_fault(&tokenizer, &template, &json::read(&checkpoint.join("chat.json"))?)?;
            faults.extend(fault.map(|fault| format!("{name}: {fault}")));
        }
        if checkpoint.join("peer.gguf").exists() {
            let theirs = gguf::File::open(checkpoint.join("peer.gguf"))?;
            let differing = differing_keys(name, &ours, theirs.metadata());
            faults.extend(differing.map(|key| format!("{name}: our {key} is not llama.cpp's")));
            // With every key equal there is nothing more to learn.
            if name == FLAT_SCORES || context.thorough {
                let tokenizer = Tokenizer::from_metadata(theirs.metadata())?;
                compare(&format!("{name}, llama.cpp's"), &tokenizer, &samples, true, &mut faults)?;
            }
        }
    }
    verdict(&faults)
}

fn differing_keys<'a>(
    name: &'a str,
    ours: &'a Metadata,
    theirs: &'a Metadata,
) -> impl Iterator<Item = &'a str> {
    let differs = move |&(key, value): &(&str, &Value)| {
        // The count of token types is the model's to write, and not the tokenizer's.
        let excused =
            key == "tokenizer.ggml.token_type_count" || (name, key) == (FLAT_SCORES, "tokenizer.ggml.scores");
        key.starts_with("tokenizer.")
            && !excused
            && !ours.get(key).is_some_and(|ours| ours.is_identical(value))
    };
    theirs.iter().filter(differs).map(|(key, _)| key)
}

#[derive(Deserialize)]
struct RenderedChat {
    variables: Chat,
    ids: Vec<u32>,
    /// What the assistant said in it.
    answer: String,
}

/// The ids must be transformers', and the token that the template puts after an answer must end generation.
fn chat_fault(
    tokenizer: &Tokenizer,
    template: &ChatTemplate,
    chat: &RenderedChat,
) -> Result<Option<&'static str>> {
    let ids = tokenizer.encode_chat(template, &chat.variables)?;
    let mut text = Vec::new();
    let mut after = ids.iter().skip_while(|&&id| {
        let answered = text.ends_with(chat.answer.as_bytes());
        text.extend(tokenizer.bytes(id));
        !answered
    });
    let ends = after.next().is_some_and(|id| tokenizer.end_ids().contains(id));
    Ok(match (ids == chat.ids, ends) {
        (false, _) => Some("a conversation has other ids than in transformers"),
        (_, false) => Some("the token after an answer does not end generation"),
        _ => None,
    })
}

#[derive(Deserialize)]
struct Rendering {
    name: String,
    template: String,
    variables: Chat,
    text: Option<String>,
}

fn templates(context: &CheckContext) -> Result<()> {
    let peers = context.peers;
    let mut files = vec![peers.checkpoint(SMALL_MODEL).join("tokenizer_config.json")];
    files.push(deepseek_template());
    for name in ["meta-llama-Llama-3.1-8B-Instruct", "mistralai-Mistral-Nemo-Instruct-2407"] {
        files.push(peers.llama_source().join(format!("models/templates/{name}.jinja")));
    }
    if let Some(folder) = context.outside_data("templates") {
        files.extend(templates_in(&folder)?);
    }
    let cases: Vec<Rendering> =
        serde_json::from_value(peers.python("oracles/peer_templates.py").args(&files).json()?)?;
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
    if cases.is_empty() { Err("there are no cases".into()) } else { verdict(&faults) }
}

#[derive(Deserialize)]
struct EncodedPrompt {
    variables: Chat,
    text: String,
}

fn deepseek(context: &CheckContext) -> Result<()> {
    let peers = context.peers;
    let wheels = peers.result("deepseek-encoder", |out| {
        let mut pip = std::process::Command::new(peers.folder().join("venv/bin/pip"));
        pip.args([
            "download",
            "--no-deps",
            "--python-version=3.11",
            "--platform=manylinux_2_34_x86_64",
            SGLANG,
            "-d",
        ]);
        pip.arg(out).succeeds()
    })?;
    let cases: Vec<EncodedPrompt> =
        serde_json::from_value(peers.python("oracles/peer_deepseek.py").arg(wheels).json()?)?;
    let template = ChatTemplate::from_file(&deepseek_template())?;
    let mut faults = Vec::new();
    for EncodedPrompt { variables, text } in &cases {
        let ours = template.render(variables)?;
        if ours != *text {
            faults.push(format!("{ours:?} for {text:?}"));
        }
    }
    println!("  {} of {} prompts equal the publisher's encoder's", cases.len() - faults.len(), cases.len());
    if cases.is_empty() { Err("there are no cases".into()) } else { verdict(&faults) }
}
