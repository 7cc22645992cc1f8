//! Each device's f32 pass against transformers', stage by stage, however the prompt is cut.

use std::path::Path;

use super::tiny::{Case, each_decoder};
use crate::Result;
use crate::conformance::Context;
use crate::process::number;

const MAX_DIFFERENCE: &str = "1e-3";
/// The whole prompt, chunks that fit no page, window or block, and token by token.
const CHUNKS: [usize; 3] = [512, 13, 1];
/// Lavapipe is slow, so by default it takes one checkpoint of each family. The `logits` check has Llama.
const GPU_SAMPLE: [&str; 5] = ["qwen3-moe", "qwen35-moe", "gemma4-e", "minimax-m2", "deepseek4"];

pub fn processor(context: &Context) -> Result<()> {
    let check = |case: &Case| {
        let file = case.converted("f32")?;
        Ok(format!("{}; {}", sampled(case, &file, "reference", 0)?, runs(case, &file, "cpu", &CHUNKS)?))
    };
    each_decoder(context, |_| Ok(()), check)
}

pub fn gpu(context: &Context) -> Result<()> {
    let check = |case: &Case| match context.thorough || GPU_SAMPLE.contains(&case.name) {
        true => sampled(case, &case.converted("f32")?, "gpu", 1),
        false => Ok("left to --thorough".to_owned()),
    };
    each_decoder(context, |_| Ok(()), check)
}

/// A slow device takes one way of cutting the prompt for each checkpoint, in turn.
fn sampled(case: &Case, file: &Path, device: &str, first: usize) -> Result<String> {
    let one = [CHUNKS[(first + case.index) % CHUNKS.len()]];
    runs(case, file, device, if case.context.thorough { &CHUNKS } else { &one })
}

fn runs(case: &Case, file: &Path, device: &str, chunks: &[usize]) -> Result<String> {
    let mut worst = 0.0_f64;
    for chunk in chunks {
        worst = worst.max(difference(case, file, device, *chunk)?);
    }
    Ok(format!("{device} within {worst:.1e} in chunks of {chunks:?}"))
}

/// The largest difference in a logit. Fails unless each of the reference's stages was compared, and agrees.
pub fn difference(case: &Case, file: &Path, device: &str, chunk: usize) -> Result<f64> {
    let mut parity = case.parity(file, device)?;
    parity.args(["--kv-type", "f32", "--tolerance", MAX_DIFFERENCE, "--chunk", &chunk.to_string()]);
    let output = parity.arg("--against").arg(case.reference()).output()?;
    let fault = |what: String| format!("on {device}, in chunks of {chunk}: {what}");
    let report: serde_json::Value = serde_json::from_slice(&output.stdout)
        .map_err(|_| fault(String::from_utf8_lossy(&output.stderr).into_owned()))?;
    let stages = report["stages"].as_array().ok_or("parity printed no stages")?;
    if let Some(stage) = stages.iter().find(|stage| stage["within_tolerance"] != true) {
        return Err(fault(stage.to_string()).into());
    }
    // Beside the stages, the reference has its tokens.
    let dumped = case.reference().read_dir()?.count() - 1;
    match stages.iter().find(|stage| stage["name"] == "logits") {
        Some(logits) if stages.len() == dumped && output.status.success() => {
            number(logits, "/max_difference")
        }
        _ => Err(fault(format!("{} of {dumped} stages were compared", stages.len())).into()),
    }
}
