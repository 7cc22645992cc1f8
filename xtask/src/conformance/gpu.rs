//! The GPU's kernels, on lavapipe.

use super::CheckContext;
use crate::process::Run;
use crate::{Result, workspace};

pub const CHECKS: super::Checks = &[("gpu-kernels", gpu_kernels)];

/// The tests that need an adapter, which a plain `cargo test` leaves out.
fn gpu_kernels(context: &CheckContext) -> Result<()> {
    let mut tests = workspace::cargo();
    tests.args(["test", "--workspace", "--tests", "--", "--ignored"]).envs(context.peers.lavapipe());
    if !context.thorough {
        tests.args(["--skip", "thorough::"]);
    }
    // The cases are small, so lavapipe would spend longer optimising their kernels than running them.
    tests.env("GALLIVM_PERF", "nopt");
    let passed =
        tests.text()?.lines().filter(|line| line.starts_with("test ") && line.ends_with("... ok")).count();
    println!("  {passed} tests pass on lavapipe");
    if passed > 0 { Ok(()) } else { Err("no test ran".into()) }
}
