//! Hadamard-folded files, as llama.cpp's converter writes them, against the unfolded model and against llama.cpp.

use super::devices::agrees;
use super::peer::perplexity_gap;
use crate::Result;
use crate::conformance::CheckContext;
use crate::conformance::references::{self, Reference};
use crate::conformance::tiny::variant;
use crate::process::Run;

const SCRIPT: &str = "checkpoints/tiny_folded.py";
/// Bonsai's own architecture comes first. The others have a tied head, and experts.
const VARIANTS: [&str; 3] = ["qwen35", "qwen3", "qwen3-moe"];

pub fn folded(context: &CheckContext) -> Result<()> {
    let is_thorough = context.thorough || !context.variants.is_empty();
    if !is_thorough {
        context.leave_out(format!("{} and the GPU (--thorough)", VARIANTS[1..].join(", ")));
    }
    let names = &VARIANTS[..if is_thorough { VARIANTS.len() } else { 1 }];
    let variants = references::chosen(context, names.iter().map(|name| variant(name)).collect());
    references::each(context, &variants, &[], |reference: &Reference| {
        let peers = context.peers;
        let folder = context.result("folded", &[SCRIPT], &reference.checkpoint, |out| {
            peers.python(SCRIPT).args([&peers.folder(), &reference.checkpoint, out]).succeeds()
        })?;
        let file = folder.join("folded.gguf");
        let mut findings = vec![agrees(context, reference, &file, "cpu", &[512, 1])?];
        if is_thorough {
            findings.push(agrees(context, reference, &file, "gpu", &[512, 13])?);
        }
        let gap = perplexity_gap(context, reference, &file)?;
        Ok(format!("{}; llama.cpp's perplexity is within {gap:.0e} of ours", findings.join("; ")))
    })
}
