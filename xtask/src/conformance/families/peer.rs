//! Our files against llama.cpp's, and each engine on the other's files.

use std::path::{Path, PathBuf};

use hf2q_formats::gguf::File;

use super::devices::agrees;
use crate::Result;
use crate::conformance::references::{self, QUANTIZED, Reference};
use crate::conformance::tiny::{Aspect, VariantKind};
use crate::conformance::{CheckContext, files, parity};
use crate::process::{Run, number};

/// llama.cpp reads its GELU from a table of f16, which moves Gemma's logits by 7e-3.
const MAX_PERPLEXITY_GAP: f64 = 1e-3;
const SHORT_CHUNK: &str = "32";
const LONG_CHUNK: &str = "160";

pub fn same_bytes(context: &CheckContext) -> Result<()> {
    let variants = references::due(context, references::of_kind(VariantKind::Decoder), Aspect::Reference);
    references::each(context, &variants, &QUANTIZED, |reference| {
        let mut counts = Vec::new();
        for preset in QUANTIZED {
            let ours = reference.converted(context, preset)?;
            let tensors = files::require_same(&ours, &reference.peer_file(context, preset)?)?;
            counts.push(format!("{tensors} {preset} tensors"));
        }
        Ok(format!("{} and the keys are equal", counts.join(", ")))
    })
}

pub fn exchange(context: &CheckContext) -> Result<()> {
    let variants = references::due(context, references::of_kind(VariantKind::Decoder), Aspect::Reference);
    let presets = if context.thorough { &["q4_k_m", "f32"][..] } else { &["q4_k_m"] };
    references::each(context, &variants, presets, |reference| exchange_files(context, reference))
}

fn exchange_files(context: &CheckContext, reference: &Reference) -> Result<String> {
    let text = long_text(context, reference)?;

    // Rounding moves these logits too far for any reference, so each engine is held to itself.
    let ours = reference.converted(context, "q4_k_m")?;
    let theirs = reference.peer_file(context, "q4_k_m")?;
    parity::require_same_bits(context, [&ours, &theirs], &reference.stages())?;
    let on_ours = peer_perplexity(context, &ours, &text, SHORT_CHUNK)?;
    let on_theirs = peer_perplexity(context, &theirs, &text, SHORT_CHUNK)?;
    if on_ours != on_theirs {
        return Err(format!("llama.cpp's perplexity is {on_ours} on our file, {on_theirs} on its own").into());
    }

    let wide = reference.converted(context, "f32")?;
    drop_what_the_peer_ignores(context, &wide)?;
    let gap = perplexity_gap(context, reference, &wide)?;
    let finding =
        format!("q4_k_m runs alike from both files; llama.cpp's f32 perplexity is within {gap:.0e} of ours");
    if !context.thorough {
        return Ok(finding);
    }
    // Only the interpreter multiplies in f32 by the quantized tensors that DeepSeek-V4's file keeps.
    let theirs = reference.peer_file(context, "f32")?;
    Ok(format!("{finding}; on its f32 file, {}", agrees(context, reference, &theirs, "reference", &[512])?))
}

fn long_text(context: &CheckContext, reference: &Reference) -> Result<PathBuf> {
    let text = context.scratch("text.txt");
    std::fs::write(&text, std::fs::read_to_string(reference.checkpoint.join("prompt.txt"))?.repeat(8))?;
    Ok(text)
}

/// How far apart the two engines are on an f32 file. Fails unless that is close.
pub fn perplexity_gap(context: &CheckContext, reference: &Reference, wide: &Path) -> Result<f64> {
    let text = long_text(context, reference)?;
    let mut eval = context.hf2q();
    eval.arg("eval").arg(wide).arg("--text").arg(&text);
    eval.args(["--device", "cpu", "--json", "--chunks", "1", "--ctx", LONG_CHUNK]);
    let perplexity = number(&eval.json()?, "/perplexity")?;
    let gap = (peer_perplexity(context, wide, &text, LONG_CHUNK)? / perplexity - 1.0).abs();
    if gap.is_nan() || gap > MAX_PERPLEXITY_GAP {
        return Err(format!("on an f32 file, llama.cpp's perplexity is {gap:.1e} from ours").into());
    }
    Ok(gap)
}

/// llama.cpp's converter writes YaRN's `truncate`, and its engine truncates whatever that says.
fn drop_what_the_peer_ignores(context: &CheckContext, file: &Path) -> Result<()> {
    let opened = File::open(file)?;
    for (key, _) in opened.metadata().iter().filter(|(key, _)| key.ends_with(".rope.scaling.yarn_truncate")) {
        context.hf2q().arg("gguf-patch").arg(file).args(["--remove", key]).captured()?;
    }
    Ok(())
}

fn peer_perplexity(context: &CheckContext, file: &Path, text: &Path, length: &str) -> Result<f64> {
    let mut peer = context.peers.llama("llama-perplexity");
    peer.args(["--chunks", "1", "-c", length, "-b", length, "--no-escape", "--no-warmup", "-t", "1"]);
    peer.args(["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-m"]).arg(file).arg("-f").arg(text);
    peer.number_logged_after("Final estimate: PPL = ")
}
