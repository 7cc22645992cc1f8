//! Each device's arithmetic: a real model against transformers, and the GPU's kernels on lavapipe.

use super::Context;
use crate::peers::SMALL_MODEL;
use crate::process::{Run, number};
use crate::{Result, workspace};

const MAX_DIFFERENCE: &str = "2e-3";

pub fn real_model(context: &Context) -> Result<()> {
    let (checkpoint, reference) = (context.peers.checkpoint(SMALL_MODEL), context.scratch("transformers"));
    context.peers.python("peer_logits.py").args([&checkpoint, &reference]).captured()?;
    let tokens = std::fs::read_to_string(reference.join("tokens.txt"))?;
    let file = context.converted(&checkpoint, "f32")?;
    for device in [&["reference"][..], &["cpu"], &["cpu", "--isa", "portable"], &["gpu"]] {
        let mut parity = context.hf2q();
        parity.arg("parity").arg(&file).args(["--json", "--tokens", &tokens, "--tolerance", MAX_DIFFERENCE]);
        let report = parity.arg("--device").args(device).arg("--against").arg(&reference).json()?;
        let stages = report["stages"].as_array().ok_or("parity printed no stages")?;
        let logits =
            stages.iter().find(|stage| stage["name"] == "logits").ok_or("parity compared no logits")?;
        let (difference, device) = (number(logits, "/max_difference")?, device.join(" "));
        println!("  {device}: logits within {difference:.1e}, and {} taps agree", stages.len() - 1);
    }
    Ok(())
}

/// The tests that need an adapter, which a plain `cargo test` leaves out.
pub fn gpu_kernels(context: &Context) -> Result<()> {
    let mut tests = workspace::cargo();
    tests.args(["test", "--workspace", "--tests", "--", "--ignored"]).envs(context.peers.lavapipe());
    // The cases are small, so lavapipe would spend longer optimising their kernels than running them.
    tests.env("GALLIVM_PERF", "nopt");
    let passed =
        tests.text()?.lines().filter(|line| line.starts_with("test ") && line.ends_with("... ok")).count();
    println!("  {passed} tests pass on lavapipe");
    if passed > 0 { Ok(()) } else { Err("no test ran".into()) }
}
