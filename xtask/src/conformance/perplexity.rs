//! The whole quantized path on a real model: against llama.cpp's, with 8-bit keys and values, and on the GPU.
//!
//! Rounding inputs to 8 bits is noise that any small change draws afresh. On this model it moves either
//! engine by a KL divergence of about 0.016 from the same weights computed exactly.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::Context;
use crate::Result;
use crate::peers::{LARGE_MODEL, SMALL_MODEL};
use crate::process::{Run, number};

pub const CHECKS: super::Checks =
    &[("perplexity", against_the_peer), ("state-q8", narrow_state), ("gpu-divergence", gpu_from_exact)];

const MAX_GAP: f64 = 0.005;
/// That noise gives the gap a deviation of about 0.6% over the first of these, and 0.3% over the second,
/// which is too slow to take every time.
const CHUNKS: [&str; 2] = ["8", "32"];
const MAX_DIVERGENCE: f64 = 0.002;
const MAX_GPU_DIVERGENCE: f64 = 1e-4;

fn text(context: &Context) -> Result<PathBuf> {
    if let Some(path) = context.outside_data("data/wikitext-2-valid.txt") {
        return Ok(path);
    }
    let pages = ["docs/build.md", "grammars/README.md", "tools/server/README.md"];
    let pages = pages.map(|page| std::fs::read_to_string(context.peers.llama_source().join(page)));
    std::fs::write(context.scratch("text"), pages.into_iter().collect::<std::io::Result<String>>()?)?;
    Ok(context.scratch("text"))
}

fn against_the_peer(context: &Context) -> Result<()> {
    let (file, text) = (context.converted(&context.peers.checkpoint(LARGE_MODEL), "q4_k_m")?, text(context)?);
    for chunks in &CHUNKS[usize::from(context.thorough)..] {
        if gap(context, &file, &text, chunks)?.abs() <= MAX_GAP {
            return Ok(());
        }
    }
    Err(format!("the gap is over {}%", 100.0 * MAX_GAP).into())
}

fn gap(context: &Context, file: &Path, text: &Path, chunks: &str) -> Result<f64> {
    let mut eval = context.hf2q();
    eval.arg("eval").arg(file).args(["--device", "cpu", "--json", "--chunks", chunks, "--text"]).arg(text);
    let ours = number(&eval.json()?, "/perplexity")?;

    let mut peer = context.peers.llama("llama-perplexity");
    peer.args(["-c", "512", "-b", "512", "--no-escape", "--chunks", chunks, "-m"])
        .arg(file)
        .arg("-f")
        .arg(text);
    let theirs = peer.number_logged_after("Final estimate: PPL = ")?;

    let gap = ours / theirs - 1.0;
    println!("  over {chunks} chunks: {ours:.4} against llama.cpp's {theirs:.4}, {:+.2}%", 100.0 * gap);
    Ok(gap)
}

/// The weights of q4_k_m are widened to f16, so that the state's rounding is the only one.
fn narrow_state(context: &Context) -> Result<()> {
    let narrow = context.converted(&context.peers.checkpoint(LARGE_MODEL), "q4_k_m")?;
    let (wide, mut eval) = (context.converted(&narrow, "f16")?, context.hf2q());
    eval.arg("eval").arg(&wide).arg("--base").arg(&wide).args(["--kv-type", "q8", "--base-kv-type", "f16"]);
    eval.args(["--device", "cpu", "--json", "--chunks", if context.thorough { "8" } else { "1" }, "--text"]);
    require_small_divergence(eval.arg(text(context)?), "f16 state", MAX_DIVERGENCE)
}

/// A chunk is one wide step, so lavapipe takes it through its matmul kernels.
fn gpu_from_exact(context: &Context) -> Result<()> {
    let file = context.converted(&context.peers.checkpoint(SMALL_MODEL), "q8_0")?;
    let exact = context.converted(&file, "f32")?;
    let mut eval = context.hf2q();
    eval.arg("eval").arg(&file).args(["--device", "gpu", "--base"]).arg(&exact);
    eval.args(["--base-device", "cpu", "--base-kv-type", "f32"]);
    eval.args(["--json", "--chunks", if context.thorough { "8" } else { "1" }, "--text"]);
    require_small_divergence(eval.arg(text(context)?), "exact arithmetic", MAX_GPU_DIVERGENCE)
}

fn require_small_divergence(eval: &mut Command, from: &str, bar: f64) -> Result<()> {
    let divergence = number(&eval.json()?, "/kl_mean")?;
    println!("  the mean KL divergence from {from} is {divergence:.6}");
    if divergence > 0.0 && divergence < bar {
        Ok(())
    } else {
        Err(format!("it is not between 0 and {bar}").into())
    }
}
