//! Our files against those of `convert_hf_to_gguf.py`, `llama-quantize` and `llama-imatrix`.

mod imatrix;
mod presets;
mod shapes;

use std::path::{Path, PathBuf};

use self::presets::PresetCases;
use super::context::{entries, name_of};
use super::{CheckContext, parity};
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
const TINY_SCRIPT: &str = "checkpoints/llama_variants.py";
const MAX_DIFFERENCE: f64 = 2e-3;
/// The tiny checkpoint whose widths 256 divides.
const WIDE_ENOUGH: &str = "llama-3.1-3m-instruct";

/// Each preset, with and without an importance matrix.
fn every_case() -> Vec<String> {
    PRESETS.iter().flat_map(|preset| [preset.to_string(), format!("{preset}+gguf")]).collect()
}

fn every_preset(context: &CheckContext) -> Result<()> {
    let checkpoint = tiny_checkpoints(context)?.join(WIDE_ENOUGH);
    let mut names = every_case();
    names.extend(["q3_k", "q4_k", "q5_k", "q4_k_m+dat"].map(String::from));
    let cases = PresetCases::new(context, &checkpoint, names)?;
    presets::make_peers_side(context, &[&cases])?;
    cases.compare(context, &|_, file| bench_on_peer(context, file))
}

fn small_model(context: &CheckContext) -> Result<()> {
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

fn large_model(context: &CheckContext) -> Result<()> {
    if !context.thorough {
        return context.skip("it converts the large model with llama.cpp too, which is left to --thorough");
    }
    real_model(context, LARGE_MODEL, vec!["q4_k_m".into()]).map(drop)
}

fn real_model(context: &CheckContext, name: &str, names: Vec<String>) -> Result<PresetCases> {
    let cases = PresetCases::new(context, &context.peers.checkpoint(name), names)?;
    presets::make_peers_side(context, &[&cases])?;
    cases.compare(context, &|case, file| {
        if !["bf16", "q8_0", "q4_k_m", "q4_0+gguf"].contains(&case) {
            return Ok(());
        }
        let mut peer = context.peers.llama("llama-completion");
        peer.args(["-p", "Monday, Tuesday, Wednesday,", "-no-cnv", "--no-warmup", "-m"]).arg(file);
        peer.args(["-n", "6", "-c", "256", "-t", "1", "--temp", "0"]);
        let answer = peer.text()?;
        if answer.contains("Thursday") { Ok(()) } else { Err(format!("llama.cpp answers {answer:?}").into()) }
    })?;
    Ok(cases)
}

/// Llama 3.2 and Mistral, biases, f16 and f32 sources, and widths that no block divides.
fn variants(context: &CheckContext) -> Result<()> {
    let mut all = Vec::new();
    for checkpoint in entries(&tiny_checkpoints(context)?)?.iter().filter(|path| !path.ends_with(WIDE_ENOUGH))
    {
        let names =
            ["copy", "f32", "f16", "bf16", "q8_0", "q4_0", "q4_k_m", "q5_k_m", "q6_k"].map(String::from);
        all.push(PresetCases::new(context, checkpoint, names.into())?);
    }
    presets::make_peers_side(context, &all.iter().collect::<Vec<_>>())?;
    all.iter().try_for_each(|cases| cases.compare(context, &|_, file| bench_on_peer(context, file)))
}

/// The scaled ropes, the window and the biases, against transformers.
fn variant_logits(context: &CheckContext) -> Result<()> {
    for checkpoint in entries(&tiny_checkpoints(context)?)? {
        let reference = checkpoint.join("reference");

        let file = context.converted(&checkpoint, "f32")?;
        for device in ["reference", "cpu"] {
            let mut command = parity::command(context, &file, device);
            let difference = parity::difference(command.args(["--ctx", "256"]), &reference, MAX_DIFFERENCE)?;
            println!("  {} on {device}: logits within {difference:.1e}", name_of(&checkpoint));
        }
    }
    Ok(())
}

fn bench_on_peer(context: &CheckContext, file: &Path) -> Result<()> {
    let mut bench = context.peers.llama("llama-bench");
    bench.args(["-p", "8", "-n", "2", "-r", "1", "-t", "1", "--no-warmup", "-m"]).arg(file).succeeds()
}

fn tiny_checkpoints(context: &CheckContext) -> Result<PathBuf> {
    context.result("llama-variants", &[TINY_SCRIPT], (), |out| {
        context.peers.python(TINY_SCRIPT).arg(context.peers.some_text()).arg(out).succeeds()
    })
}
