//! Each device's arithmetic on a real model, against transformers.

use super::{CheckContext, parity};
use crate::Result;
use crate::peers::SMALL_MODEL;
use crate::process::Run;

pub const CHECKS: super::Checks = &[("logits", real_model)];

const MAX_DIFFERENCE: f64 = 2e-3;

fn real_model(context: &CheckContext) -> Result<()> {
    let checkpoint = context.peers.checkpoint(SMALL_MODEL);
    let reference = context.scratch("transformers");
    context.peers.python("../scripts/reference_dump.py").args([&checkpoint, &reference]).succeeds()?;
    let file = context.converted(&checkpoint, "f32")?;
    for device in [&["reference"][..], &["cpu"], &["cpu", "--isa", "portable"], &["gpu"]] {
        let mut command = parity::command(context, &file, device[0]);
        // A real model is worth optimised kernels.
        command.args(&device[1..]).env_remove("GALLIVM_PERF");
        let difference = parity::difference(&mut command, &reference, MAX_DIFFERENCE)?;
        println!("  {}: logits within {difference:.1e}, and every tap agrees", device.join(" "));
    }
    Ok(())
}
