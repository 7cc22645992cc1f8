//! Our files against those of `convert_hf_to_gguf.py`, `llama-quantize` and `llama-imatrix`.

mod cases;
mod imatrix;
mod shapes;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use cases::Cases;

use super::Context;
use crate::Result;
use crate::peers::{LARGE_MODEL, SMALL_MODEL};
use crate::process::Run;

pub const CHECKS: super::Checks = &[
    ("conversion-presets", every_preset),
    ("conversion-small", small_model),
    ("conversion-variants", variants),
    ("conversion-logits", variant_logits),
    ("conversion-types", shapes::types),
    ("conversion-random", shapes::random_weights),
    ("conversion-experts", imatrix::experts),
    ("conversion-large", large_model),
];

/// Every preset of `llama-quantize`.
#[rustfmt::skip]
const PRESETS: [&str; 36] = [
    "copy", "f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q5_k_s", "q5_1", "q5_0", "q4_k_m", "q4_k_s", "q4_1",
    "q4_0", "q3_k_l", "q3_k_m", "q3_k_s", "q2_k", "q2_k_s", "q2_0", "q1_0", "tq2_0", "tq1_0", "mxfp4_moe", "iq4_nl",
    "iq4_xs", "iq3_m", "iq3_s", "iq3_xs", "iq3_xxs", "iq2_m", "iq2_s", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s",
];
const TINY_SCRIPT: &str = include_str!("../../../../conformance/checkpoints/llama_variants.py");
/// The tiny checkpoint whose widths 256 divides.
const WIDE_ENOUGH: &str = "llama-3.1-3m-instruct";

/// Each preset, with and without an importance matrix.
fn every_case() -> Vec<String> {
    PRESETS.iter().flat_map(|preset| [preset.to_string(), format!("{preset}+gguf")]).collect()
}

fn every_preset(context: &Context) -> Result<()> {
    let checkpoint = tiny_checkpoints(context)?.join(WIDE_ENOUGH);
    let mut names = every_case();
    names.extend(["q3_k", "q4_k", "q5_k", "q4_k_m+dat"].map(String::from));
    let cases = Cases::new(context, &checkpoint, &format!("{}-{WIDE_ENOUGH}", tiny_name()), names);
    cases::make_peers_side(context, &[&cases])?;
    cases.compare(context, &|_, file| bench_on_peer(context, file))
}

fn small_model(context: &Context) -> Result<()> {
    let sample = ["bf16", "q8_0", "q4_k_m", "q4_0+gguf"].map(String::from);
    let cases =
        real_model(context, SMALL_MODEL, if context.thorough { every_case() } else { sample.into() })?;
    imatrix::compare(
        context,
        &cases.checkpoint,
        &cases.results.join("corpus.txt"),
        &cases.results.join("imatrix.gguf"),
    )
}

fn large_model(context: &Context) -> Result<()> {
    if !context.thorough {
        println!("  left out: it needs --thorough");
        return Ok(());
    }
    real_model(context, LARGE_MODEL, vec!["q4_k_m".into()]).map(drop)
}

fn real_model(context: &Context, name: &str, names: Vec<String>) -> Result<Cases> {
    let cases = Cases::new(context, &context.peers.checkpoint(name), name, names);
    cases::make_peers_side(context, &[&cases])?;
    cases.compare(context, &|case, file| {
        if !["bf16", "q8_0", "q4_k_m", "q4_0+gguf"].contains(&case) {
            return Ok(());
        }
        let mut peer = context.peers.llama("llama-completion");
        peer.args(["-p", "Monday, Tuesday, Wednesday,", "-no-cnv", "--no-warmup", "-m"]).arg(file);
        peer.args(["-n", "6", "-c", "256", "-t", "1", "--temp", "0"]);
        // It logs only errors, so that only the answer can match.
        peer.args(["--verbosity", "1"]).logged_after("Thursday").map(drop)
    })?;
    Ok(cases)
}

/// Llama 3.2 and Mistral, biases, f16 and f32 sources, and widths that no block divides.
fn variants(context: &Context) -> Result<()> {
    let mut all = Vec::new();
    for checkpoint in each_tiny_checkpoint(context)?.iter().filter(|path| !path.ends_with(WIDE_ENOUGH)) {
        let name = format!("{}-{}", tiny_name(), checkpoint.file_name().unwrap_or_default().display());
        let names =
            ["copy", "f32", "f16", "bf16", "q8_0", "q4_0", "q4_k_m", "q5_k_m", "q6_k"].map(String::from);
        all.push(Cases::new(context, checkpoint, &name, names.into()));
    }
    cases::make_peers_side(context, &all.iter().collect::<Vec<_>>())?;
    all.iter().try_for_each(|cases| cases.compare(context, &|_, file| bench_on_peer(context, file)))
}

/// The scaled ropes, the window and the biases, against transformers. `parity` holds f32 logits to 2e-3.
fn variant_logits(context: &Context) -> Result<()> {
    for checkpoint in each_tiny_checkpoint(context)? {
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

fn bench_on_peer(context: &Context, file: &Path) -> Result<()> {
    let mut bench = context.peers.llama("llama-bench");
    bench
        .args(["-p", "8", "-n", "2", "-r", "1", "-t", "1", "--no-warmup", "-m"])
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

/// Some English that every copy of the peers has.
fn some_text(context: &Context) -> PathBuf {
    context.peers.llama_source().join("docs/build.md")
}

fn tiny_checkpoints(context: &Context) -> Result<PathBuf> {
    context.peers.result(&tiny_name(), |out| {
        context
            .peers
            .python("checkpoints/llama_variants.py")
            .arg(some_text(context))
            .arg(out)
            .captured()
            .map(drop)
    })
}

fn each_tiny_checkpoint(context: &Context) -> Result<Vec<PathBuf>> {
    let folder = tiny_checkpoints(context)?;
    let mut checkpoints = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    checkpoints.sort();
    if checkpoints.is_empty() {
        Err(format!("{} is empty", folder.display()).into())
    } else {
        Ok(checkpoints)
    }
}
