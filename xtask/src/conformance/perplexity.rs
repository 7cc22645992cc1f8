//! The quantized paths on real models, each by its KL divergence from the same weights in exact arithmetic.
//!
//! A quantized matmul rounds its inputs to 8 bits. Any small change draws that noise afresh, which moves a short
//! text's perplexity by 1%. The mean divergence is the size of the noise, and that hardly moves.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::CheckContext;
use crate::Result;
use crate::peers::{LARGE_MODEL, SMALL_MODEL};
use crate::process::{Run, number};

pub const CHECKS: super::Checks =
    &[("perplexity", against_the_peer), ("state-q8", q8_kv_cache), ("gpu-divergence", gpu_from_exact)];

/// How much further from exact arithmetic than llama.cpp we may be. A divergence of 0.003 costs about 0.3% of
/// perplexity. Over four chunks each engine is near 0.015, and the difference has a noise of about 0.0005.
const MAX_EXCESS: f64 = 0.003;
/// Between the two engines' perplexities in exact arithmetic. Its noise is under 0.0001.
const MAX_EXACT_GAP: f64 = 0.001;
const MAX_KV_DIVERGENCE: f64 = 0.002;
/// Lavapipe gives 0.000003 to 0.000005, by the text.
const MAX_GPU_DIVERGENCE: f64 = 0.0001;

/// Every machine has these pages, so every run scores the same text.
fn text(context: &CheckContext) -> Result<PathBuf> {
    let mut text = String::new();
    for page in ["docs/build.md", "grammars/README.md", "tools/server/README.md"] {
        text += &std::fs::read_to_string(context.peers.llama_source().join(page))?;
    }
    let path = context.scratch("text");
    std::fs::write(&path, text)?;
    Ok(path)
}

/// `hf2q eval` of a model, against `exact` on the CPU. There, float weights are multiplied in f32.
fn eval(context: &CheckContext, model: &Path, exact: &Path, chunks: &str) -> Result<Command> {
    let mut eval = context.hf2q();
    eval.arg("eval").arg(model).args(["--json", "--chunks", chunks, "--text"]).arg(text(context)?);
    eval.arg("--base").arg(exact).args(["--base-device", "cpu", "--base-kv-type", "f32"]);
    Ok(eval)
}

fn short_run(context: &CheckContext) -> &'static str {
    if context.thorough { "8" } else { "1" }
}

/// The large model in q4_k_m, and the same weights widened. In f16 they take half the memory, and diverge by 0.000001
/// from f32.
fn large_model(context: &CheckContext) -> Result<[PathBuf; 2]> {
    let quantized = context.converted(&context.peers.checkpoint(LARGE_MODEL), "q4_k_m")?;
    let exact = context.converted(&quantized, "f16")?;
    Ok([quantized, exact])
}

fn against_the_peer(context: &CheckContext) -> Result<()> {
    let [quantized, exact] = large_model(context)?;
    let chunks = if context.thorough { "16" } else { "4" };
    let report = eval(context, &quantized, &exact, chunks)?.args(["--device", "cpu"]).json()?;
    let peer = |model: &Path| {
        let mut peer = context.peers.llama("llama-perplexity");
        peer.args(["-c", "512", "-b", "512", "--no-escape", "--chunks", chunks, "-m"]).arg(model);
        peer.arg("--kl-divergence-base").arg(context.scratch("logits"));
        peer
    };

    // Each engine is held to its own exact pass, so the two passes must agree.
    let our_exact = number(&report, "/base_perplexity")?;
    let their_exact =
        peer(&exact).arg("-f").arg(text(context)?).number_logged_after("Final estimate: PPL = ")?;
    println!("  in exact arithmetic, the perplexity is {our_exact:.4}, and llama.cpp's is {their_exact:.4}");
    let is_close = (our_exact / their_exact - 1.0).abs() <= MAX_EXACT_GAP;
    if !is_close {
        return Err(format!("they are more than {}% apart", 100.0 * MAX_EXACT_GAP).into());
    }

    let theirs = peer(&quantized).arg("--kl-divergence").number_logged_after("Mean    KLD:")?;
    println!("  llama.cpp's mean KL divergence from exact arithmetic is {theirs:.6}");
    let bar = theirs + MAX_EXCESS;
    require_within(number(&report, "/kl_mean")?, bar)?;
    if context.thorough {
        require_miss(context, &exact, "q5_k_m", bar)?;
    }
    Ok(())
}

/// The weights are the widened ones, so that the KV cache's rounding is the only one.
fn q8_kv_cache(context: &CheckContext) -> Result<()> {
    let [_, exact] = large_model(context)?;
    let mut eval = eval(context, &exact, &exact, short_run(context))?;
    let report = eval.args(["--device", "cpu", "--kv-type", "q8"]).json()?;
    require_within(number(&report, "/kl_mean")?, MAX_KV_DIVERGENCE)
}

/// A chunk is one wide step, so lavapipe takes it through its matmul kernels.
fn gpu_from_exact(context: &CheckContext) -> Result<()> {
    let quantized = context.converted(&context.peers.checkpoint(SMALL_MODEL), "q8_0")?;
    let exact = context.converted(&quantized, "f32")?;
    let report = eval(context, &quantized, &exact, short_run(context))?.args(["--device", "gpu"]).json()?;
    require_within(number(&report, "/kl_mean")?, MAX_GPU_DIVERGENCE)?;
    require_miss(context, &exact, "q6_k", MAX_GPU_DIVERGENCE)
}

/// No divergence at all would mean that both sides ran the same arithmetic.
fn require_within(divergence: f64, bar: f64) -> Result<()> {
    println!("  our mean KL divergence from exact arithmetic is {divergence:.6}, and the bar is {bar:.6}");
    if divergence > 0.0 && divergence < bar { Ok(()) } else { Err("it is not between 0 and the bar".into()) }
}

/// Shows that a bar can be missed: by the same weights, quantized once more.
fn require_miss(context: &CheckContext, exact: &Path, preset: &str, bar: f64) -> Result<()> {
    let worse = context.converted(exact, preset)?;
    let report = eval(context, &worse, exact, short_run(context))?.args(["--device", "cpu"]).json()?;
    let divergence = number(&report, "/kl_mean")?;
    println!("  the weights rounded again to {preset} give {divergence:.6}");
    if divergence > bar { Ok(()) } else { Err("a worse model is within the bar".into()) }
}
