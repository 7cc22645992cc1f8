//! Our files against those of `convert_hf_to_gguf.py` and `llama-quantize`.
//!
//! Both sides are read by llama.cpp's own GGUF reader, so a fault in ours cannot hide one in our writer.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::Context;
use crate::Result;
use crate::peers::{LARGE_MODEL, SMALL_MODEL};
use crate::process::Run;

pub const CHECKS: super::Checks = &[
    ("conversion-tiny", tiny_models),
    ("conversion-tiny-logits", tiny_logits),
    ("conversion-small", small_model),
    ("conversion-large", large_model),
    ("conversion-random", random_weights),
];

const PRESETS: [&str; 8] = ["f32", "f16", "bf16", "q8_0", "q4_0", "q4_k_m", "q5_k_m", "q6_k"];
const PEER_SCRIPT: &str = "peer_conversion.py";
const TINY_SCRIPT: &str = include_str!("../../../conformance/tiny_checkpoints.py");

/// How the keys begin that decide what a model computes. The rest is its model card.
const COMPARED_KEYS: [&str; 6] = [
    "llama.",
    "tokenizer.",
    "general.architecture",
    "general.file_type",
    "general.quantization_version",
    "general.sampling.",
];

fn small_model(context: &Context) -> Result<()> {
    real_model(context, SMALL_MODEL)
}

fn large_model(context: &Context) -> Result<()> {
    real_model(context, LARGE_MODEL)
}

fn real_model(context: &Context, name: &str) -> Result<()> {
    let checkpoint = context.peers.checkpoint(name);
    let listings = peer_listings(context, &checkpoint, name)?;
    for preset in PRESETS {
        let file = context.converted(&checkpoint, preset)?;
        let tensors = compare(&our_listings(context, &[&file])?[0], &listings, preset)?;
        let mut peer = context.peers.llama("llama-completion");
        peer.args([
            "-p",
            "Monday, Tuesday, Wednesday,",
            "-n",
            "6",
            "-c",
            "256",
            "--temp",
            "0",
            "-no-cnv",
            "--no-warmup",
        ]);
        let text = peer.arg("-m").arg(&file).text()?;
        if !text.contains("Thursday") {
            return Err(format!("on our {preset} file, llama.cpp wrote {text:?}").into());
        }
        println!("  {preset}: all {tensors} tensors are equal, and llama.cpp writes {:?}", text.trim());
        if name == LARGE_MODEL && preset != "q4_k_m" {
            std::fs::remove_file(file)?;
        }
    }
    Ok(())
}

/// Llama 3 and Mistral, biases, the 70B rule, f16 and f32 sources, and awkward blocks.
fn tiny_models(context: &Context) -> Result<()> {
    for checkpoint in tiny_checkpoints(context)? {
        let name = checkpoint.file_name().unwrap_or_default().to_string_lossy();
        let listings = peer_listings(context, &checkpoint, &format!("{}-{name}", tiny_name()))?;
        let files = PRESETS
            .iter()
            .map(|preset| context.converted(&checkpoint, preset))
            .collect::<Result<Vec<_>>>()?;
        let ours = our_listings(context, &files)?;
        for (index, preset) in PRESETS.iter().enumerate() {
            compare(&ours[index], &listings, preset).map_err(|error| format!("{name}: {error}"))?;
        }
        let quantized = context.converted(&checkpoint, "q4_k_m")?;
        bench_on_peer(context, &quantized)?;
        for isa in ["portable", "avx2"] {
            let again = context.scratch("again.gguf");
            let flags = ["--quant", "q4_k_m", "--threads", "3", "--isa", isa, "-o"];
            context.hf2q().arg("convert").arg(&checkpoint).args(flags).arg(&again).captured()?;
            context.hf2q().args(["diff", "--metadata"]).args([&quantized, &again]).captured()?;
        }
        println!("  {name}: every tensor of {} presets is equal, and llama.cpp runs the file", PRESETS.len());
    }
    Ok(())
}

/// The scaled ropes, the window and the biases, against transformers. `parity` holds f32 logits to 2e-3.
fn tiny_logits(context: &Context) -> Result<()> {
    for checkpoint in tiny_checkpoints(context)? {
        let reference = checkpoint.join("reference");
        let tokens = std::fs::read_to_string(reference.join("tokens.txt"))?;
        let file = context.converted(&checkpoint, "f32")?;
        for device in ["reference", "cpu"] {
            let flags = ["--device", device, "--ctx", "256", "--tokens", &tokens, "--against"];
            let report = context.hf2q().arg("parity").arg(&file).args(flags).arg(&reference).text()?;
            let logits =
                report.lines().find(|line| line.starts_with("logits")).ok_or("parity compared no logits")?;
            println!("  {} on {device}: {logits}", checkpoint.file_name().unwrap_or_default().display());
        }
    }
    Ok(())
}

/// A file made from a config alone has no tokenizer, and both benchmarks must still run it.
fn random_weights(context: &Context) -> Result<()> {
    let (config, file) = (context.scratch("shape.json"), context.scratch("random.gguf"));
    std::fs::copy(context.peers.checkpoint(LARGE_MODEL).join("config.json"), &config)?;
    let flags = ["--random-weights", "--layers", "2", "--quant", "q4_k_m", "-o"];
    context.hf2q().arg("convert").arg(&config).args(flags).arg(&file).captured()?;
    bench_on_peer(context, &file)?;
    context.hf2q().arg("bench").arg(&file).args(["-p", "8", "-n", "2", "-r", "1"]).captured()?;
    println!("  llama-bench and hf2q bench run the file");
    Ok(())
}

fn bench_on_peer(context: &Context, file: &Path) -> Result<()> {
    context
        .peers
        .llama("llama-bench")
        .args(["-p", "8", "-n", "2", "-r", "1", "-m"])
        .arg(file)
        .captured()
        .map(drop)
}

/// Changes with the script, so that results of an earlier one are not used.
fn tiny_name() -> String {
    let mut hasher = DefaultHasher::new();
    TINY_SCRIPT.hash(&mut hasher);
    format!("tiny-{:08x}", hasher.finish() as u32)
}

fn tiny_checkpoints(context: &Context) -> Result<Vec<PathBuf>> {
    let peers = context.peers;
    let folder = peers.result(&tiny_name(), |out| {
        peers.python("tiny_checkpoints.py").arg(peers.checkpoint(SMALL_MODEL)).arg(out).captured().map(drop)
    })?;
    let mut checkpoints = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    checkpoints.sort();
    if checkpoints.is_empty() {
        Err(format!("{} is empty", folder.display()).into())
    } else {
        Ok(checkpoints)
    }
}

/// A folder with the listing of the peer's file for each preset.
fn peer_listings(context: &Context, checkpoint: &Path, name: &str) -> Result<PathBuf> {
    let peers = context.peers;
    peers.result(&format!("{name}-converted"), |out| {
        let mut script = peers.python(PEER_SCRIPT);
        script.arg("convert").args([&peers.folder(), checkpoint, out]).args(PRESETS);
        script.captured().map(drop)
    })
}

fn our_listings(context: &Context, files: &[impl AsRef<std::ffi::OsStr>]) -> Result<Value> {
    context.peers.python(PEER_SCRIPT).arg("list").args(files).json()
}

/// Fails unless the tensors are the same, and we have each of the peer's keys that matter. Counts the tensors.
fn compare(ours: &Value, listings: &Path, preset: &str) -> Result<usize> {
    let theirs: Value = serde_json::from_slice(&std::fs::read(listings.join(format!("{preset}.json")))?)?;
    let names = |listing: &Value, part: &str| -> Result<Vec<String>> {
        let entries = listing[part].as_object().filter(|entries| !entries.is_empty());
        Ok(entries.ok_or(format!("a listing has no {part}"))?.keys().cloned().collect())
    };
    let tensors: std::collections::BTreeSet<_> =
        [names(ours, "tensors")?, names(&theirs, "tensors")?].concat().into_iter().collect();
    let mut keys = names(&theirs, "metadata")?;
    keys.retain(|key| COMPARED_KEYS.iter().any(|start| key.starts_with(start)));

    let entries =
        tensors.iter().map(|name| ("tensors", name)).chain(keys.iter().map(|key| ("metadata", key)));
    let differing: Vec<_> = entries
        .filter(|(part, name)| ours[part][name] != theirs[part][name])
        .map(|(part, name)| format!("\n    {name}: ours {}, theirs {}", ours[part][name], theirs[part][name]))
        .collect();
    match differing.len() {
        0 => Ok(tensors.len()),
        count => {
            Err(format!("{count} differences in {preset}:{}", differing[..count.min(8)].concat()).into())
        }
    }
}
