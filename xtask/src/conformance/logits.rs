//! Each device's arithmetic on a real model, against transformers.

use super::Context;
use crate::Result;
use crate::peers::SMALL_MODEL;
use crate::process::{Run, number};

pub const CHECKS: super::Checks = &[("logits", real_model)];

const MAX_DIFFERENCE: &str = "2e-3";

fn real_model(context: &Context) -> Result<()> {
    let (checkpoint, reference) = (context.peers.checkpoint(SMALL_MODEL), context.scratch("transformers"));
    context.peers.python("../scripts/reference_dump.py").args([&checkpoint, &reference]).captured()?;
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
