//! The NEON kernels in an emulator, and type-checks of the macOS and Windows builds, with the oldest supported Rust.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use super::CheckContext;
use crate::process::Run;
use crate::{Result, workspace};

pub const CHECKS: super::Checks = &[("arm-kernels", kernels), ("arm-mac-and-windows-builds", other_builds)];

const LINUX: &str = "aarch64-unknown-linux-gnu";
const OTHER_SYSTEMS: [&str; 2] = ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"];

/// Each emulated processor, and the levels that it must run. The older ones fault on a later level's instruction.
const PROCESSORS: [(&str, &[&str]); 3] = [
    ("cortex-a53", &["neon"]),
    ("cortex-a76", &["neon", "neon-dotprod"]),
    ("neoverse-v1", &["neon", "neon-dotprod", "neon-i8mm"]),
];

/// Checks of overflow, and optimising the interpreter, would add half to the time of the build.
const QUICK_BUILD: [&str; 4] = [
    "profile.dev.debug-assertions=false",
    "profile.dev.overflow-checks=false",
    "profile.dev.package.hf2q-graph.opt-level=0",
    "profile.dev.package.hf2q-quant.opt-level=1",
];

/// The cross toolchain's cargo. `folder` keeps checks from waiting for each other's builds.
fn cargo(context: &CheckContext, folder: &str) -> Result<Command> {
    let tools = context.peers.folder().join("arm/bin");
    let inherited = std::env::var_os("PATH").unwrap_or_default();
    let mut cargo = Command::new(tools.join("cargo"));
    cargo.current_dir(workspace::root()).env("RUSTC", tools.join("rustc")).env("CARGO_INCREMENTAL", "0");
    cargo.env("PATH", std::env::join_paths([tools].into_iter().chain(std::env::split_paths(&inherited)))?);
    cargo.env("CARGO_TARGET_DIR", context.peers.folder().join("arm-target").join(folder));
    Ok(cargo)
}

/// What the tests of the two crates with kernels print on an emulated processor.
fn emulated(context: &CheckContext, processor: &str, filters: &[&str]) -> Result<String> {
    let mut tests = cargo(context, "linux")?;
    let settings = [
        ("LINKER", "aarch64-conda-linux-gnu-gcc".to_owned()),
        ("RUSTFLAGS", "-Ctarget-feature=+crt-static".to_owned()),
        ("RUNNER", format!("qemu-execve-aarch64 -cpu {processor}")),
    ];
    tests.envs(settings.map(|(key, value)| (format!("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_{key}"), value)));
    tests.args(["test", "--locked", "--target", LINUX, "-p", "hf2q-cpu", "-p", "hf2q-quant"]);
    if context.thorough {
        tests.arg("--tests");
    } else {
        tests.args(["--test", "device", "--test", "blocks"]);
        tests.args(QUICK_BUILD.into_iter().flat_map(|setting| ["--config", setting]));
    }
    tests.args(["--", "--show-output"]).args(filters).text()
}

/// For each case, each level that ran it and its digest.
fn digests(printed: &str) -> BTreeMap<&str, Vec<(&str, &str)>> {
    let mut cases = BTreeMap::<_, Vec<_>>::new();
    for line in printed.lines().filter_map(|line| line.strip_prefix("digest with ")) {
        if let [isa, case, digest] = line.split(": ").collect::<Vec<_>>()[..] {
            cases.entry(case).or_default().push((isa, digest));
        }
    }
    cases
}

fn kernels(context: &CheckContext) -> Result<()> {
    let mut native = workspace::cargo();
    let native =
        native.args(["test", "--workspace", "--test", "device", "--", "--show-output", "digest::"]).text()?;
    let native = digests(&native);
    if native.is_empty() {
        return Err("this processor gave no digests: the check needs AVX2 or NEON".into());
    }
    for (processor, levels) in PROCESSORS {
        let printed = emulated(context, processor, &["digest::"])?;
        let emulated = digests(&printed);
        for (case, found) in &native {
            let want: Vec<_> = levels.iter().map(|&level| (level, found[0].1)).collect();
            if emulated.get(case) != Some(&want) {
                return Err(format!("{case} on {processor}: {:?}, not {want:?}", emulated.get(case)).into());
            }
        }
        println!(
            "  {processor}: {} cases have this processor's bits with {}",
            native.len(),
            levels.join(", ")
        );
    }

    // The encoders are the same code at every level, so the oldest processor serves.
    let mut printed = emulated(context, PROCESSORS[0].0, &["every_instruction_set_gives_ggmls_bytes"])?;
    let sample = ["extreme_codes", "every_f8_number", "a_nan_is_not_rounded_away", "a_router_that_gives_nan"];
    printed += &emulated(context, PROCESSORS[2].0, if context.thorough { &[] } else { &sample })?;
    let passed: BTreeSet<_> =
        printed.lines().filter(|line| line.starts_with("test ") && line.ends_with("... ok")).collect();
    println!("  {} more tests pass, the encoders' among them", passed.len());
    if passed.len() > sample.len() { Ok(()) } else { Err("a test that this check names did not run".into()) }
}

fn other_builds(context: &CheckContext) -> Result<()> {
    let mut check = cargo(context, "mac")?;
    check.args(["check", "--locked"]);
    if context.thorough {
        check.args(["--workspace", "--all-targets"]);
    }
    for target in OTHER_SYSTEMS {
        let name = target.replace('-', "_");
        check.args(["--target", target]);
        // Nothing is linked, so `ring`'s C, which would need the system's headers, need not be compiled.
        check.env(format!("CC_{name}"), "true");
        check.env(format!("AR_{name}"), workspace::root().join("conformance/empty-archive"));
        check.env(format!("CARGO_TARGET_{}_RUSTFLAGS", name.to_uppercase()), "-Dwarnings");
    }
    check.succeeds()?;
    println!("  the product has no error or warning for {}", OTHER_SYSTEMS.join(" or "));
    Ok(())
}
