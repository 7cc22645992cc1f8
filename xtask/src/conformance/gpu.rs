//! The GPU's kernels: on lavapipe, and as Metal source on the CPU.

use std::process::Command;

use serde_json::Value;

use super::CheckContext;
use crate::process::{Run, number};
use crate::{Result, workspace};

pub const CHECKS: super::Checks =
    &[("gpu-kernels", gpu_kernels), ("gpu-metal", metal_source), ("gpu-report", report)];

/// The module of the tests that need clang++.
const EMULATOR: &str = "plan::emulator::";

/// The tests that a plain `cargo test` leaves out.
fn ignored_tests(context: &CheckContext) -> Command {
    let mut tests = workspace::cargo();
    tests.args(["test", "--workspace", "--tests", "--", "--ignored"]);
    if !context.thorough {
        tests.args(["--skip", "thorough::"]);
    }
    tests
}

fn count_passed(tests: &mut Command) -> Result<usize> {
    match tests.text()?.lines().filter(|line| line.starts_with("test ") && line.ends_with("... ok")).count() {
        0 => Err("no test ran".into()),
        passed => Ok(passed),
    }
}

fn gpu_kernels(context: &CheckContext) -> Result<()> {
    let mut tests = ignored_tests(context);
    tests.args(["--skip", EMULATOR]).envs(context.peers.lavapipe());
    // The cases are small, so lavapipe would spend longer optimising their kernels than running them.
    tests.env("GALLIVM_PERF", "nopt");
    println!("  {} tests pass on lavapipe", count_passed(&mut tests)?);
    Ok(())
}

fn metal_source(context: &CheckContext) -> Result<()> {
    let passed = count_passed(ignored_tests(context).arg(EMULATOR))?;
    println!("  {passed} tests of the Metal source pass, compiled by clang++ with fast math");
    Ok(())
}

/// lavapipe takes minutes over its part, so only `--thorough` has that.
fn report(context: &CheckContext) -> Result<()> {
    let devices: &[&str] = if context.thorough { &["cpu", "gpu"] } else { &["cpu"] };
    let file = context.scratch("report.json");
    let mut doctor = context.hf2q();
    doctor.args(["doctor", "--device", devices[devices.len() - 1], "--report"]).arg(&file).succeeds()?;
    let text = std::fs::read_to_string(&file)?;
    let report: Value = serde_json::from_str(&text)?;
    for device in devices {
        let figure = |name| number(&report, &format!("/{device}_speed/details/{name}"));
        let figures = [figure("decode_tps")?, figure("prefill_tps")?, figure("bandwidth")?];
        if report[device]["verdict"] != "ok" || figures.iter().any(|&figure| figure <= 0.0) {
            return Err(format!("the report of the {device} is wrong:\n{text}").into());
        }
        println!("  {device}: {}", report[format!("{device}_speed")]["found"]);
    }
    let home = std::env::home_dir().ok_or("there is no home folder")?;
    for path in [home, context.peers.folder()] {
        if text.contains(&*path.to_string_lossy()) {
            return Err(format!("the report names {}", path.display()).into());
        }
    }
    Ok(())
}
