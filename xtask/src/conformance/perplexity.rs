//! The whole quantized path against llama.cpp's, on the same file and text.

use super::Context;
use crate::Result;
use crate::peers::LARGE_MODEL;
use crate::process::{Run, number};

pub const CHECKS: super::Checks = &[("perplexity", large_model)];

const MAX_GAP: f64 = 0.005;

fn large_model(context: &Context) -> Result<()> {
    let chunks = if context.thorough { "8" } else { "3" };
    let file = context.converted(&context.peers.checkpoint(LARGE_MODEL), "q4_k_m")?;
    let text = context
        .outside_data("data/wikitext-2-valid.txt")
        .unwrap_or_else(|| context.peers.llama_source().join("docs/build.md"));

    let mut eval = context.hf2q();
    eval.arg("eval").arg(&file).args(["--device", "cpu", "--json", "--chunks", chunks, "--text"]).arg(&text);
    let ours = number(&eval.json()?, "/perplexity")?;

    let mut peer = context.peers.llama("llama-perplexity");
    peer.args(["-c", "512", "-b", "512", "--no-escape", "--chunks", chunks, "-m"])
        .arg(&file)
        .arg("-f")
        .arg(&text);
    let output = peer.captured()?;
    let log = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let estimate =
        log.split_once("Final estimate: PPL = ").and_then(|(_, rest)| rest.split_whitespace().next());
    let theirs: f64 = estimate.ok_or("llama-perplexity printed no estimate")?.parse()?;

    let gap = ours / theirs - 1.0;
    println!("  over {chunks} chunks: {ours:.4} against llama.cpp's {theirs:.4}, {:+.2}%", 100.0 * gap);
    if gap.abs() <= MAX_GAP { Ok(()) } else { Err(format!("the gap is over {}%", 100.0 * MAX_GAP).into()) }
}
