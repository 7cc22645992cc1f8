//! `hf2q parity` against a reference: a folder with `tokens.txt`, and an array for each stage.

use std::path::Path;
use std::process::Command;

use super::CheckContext;
use super::context::entries;
use crate::Result;
use crate::process::{Run, number};

/// The bar for the f32 pass of a tiny checkpoint.
pub const MAX_DIFFERENCE: f64 = 1e-3;

pub fn command(context: &CheckContext, file: &Path, device: &str) -> Command {
    let mut parity = context.hf2q();
    // Lavapipe would spend longer optimising a tiny model's kernels than running them.
    parity.env("GALLIVM_PERF", "nopt");
    parity.arg("parity").arg(file).args(["--json", "--device", device]);
    parity
}

fn tokens(reference: &Path) -> Result<String> {
    Ok(std::fs::read_to_string(reference.join("tokens.txt"))?)
}

/// The largest difference in a logit, or in an encoder's output. Fails unless each of the reference's stages was
/// compared, and agrees.
pub fn difference(parity: &mut Command, reference: &Path, tolerance: f64) -> Result<f64> {
    parity.args(["--tokens", &tokens(reference)?, "--tolerance", &tolerance.to_string()]);
    let output = parity.arg("--against").arg(reference).output()?;
    let report: serde_json::Value =
        serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8_lossy(&output.stderr))?;
    let stages = report["stages"].as_array().ok_or("parity printed no stages")?;
    if let Some(stage) = stages.iter().find(|stage| stage["within_tolerance"] != true) {
        return Err(stage.to_string().into());
    }
    let files = entries(reference)?;
    let arrays = files.iter().filter(|file| file.extension().is_some_and(|end| end == "npy")).count();
    if stages.len() != arrays || !output.status.success() {
        return Err(format!("{} of {arrays} stages were compared, {}", stages.len(), output.status).into());
    }
    let result = stages.iter().find(|stage| stage["name"] == "logits" || stage["name"] == "embeddings");
    number(result.ok_or("parity compared no result")?, "/max_difference")
}

/// Fails unless the CPU gives every stage the same bits from both files.
pub fn require_same_bits(context: &CheckContext, files: [&Path; 2], reference: &Path) -> Result<()> {
    let dump = tempfile::tempdir_in(context.scratch(""))?;
    command(context, files[0], "cpu")
        .args(["--tokens", &tokens(reference)?, "--dump"])
        .arg(dump.path())
        .succeeds()?;
    std::fs::copy(reference.join("tokens.txt"), dump.path().join("tokens.txt"))?;
    difference(&mut command(context, files[1], "cpu"), dump.path(), 0.0).map(drop)
}
