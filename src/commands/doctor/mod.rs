//! `hf2q doctor`.

mod finding;
mod gpu;
mod machine;
mod report;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Command;

use self::finding::{Finding, Verdict};
use crate::config::ConfigArgs;
use crate::failure::CommandResult;
use crate::output;

/// Check the processor, GPU, memory, disk, Hub and config file, and say what to do about each fault
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  hf2q doctor\n  hf2q doctor --report report.json")]
pub struct Args {
    #[command(flatten)]
    gpu: gpu::Args,

    /// Where converted checkpoints are kept [default: ~/.cache/hf2q]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,

    /// Check and time the CPU and the GPU, with no download, and write a file that has nothing personal in it
    #[arg(long, value_name = "FILE", conflicts_with = "json")]
    report: Option<PathBuf>,

    /// Print one JSON value
    #[arg(long)]
    json: bool,
}

fn config_file(config: &ConfigArgs, cli: &Command) -> Finding {
    match config.read(cli) {
        Ok(Some(config)) => Finding::ok(config.path.display()),
        Ok(None) => Finding::ok("none is read. `hf2q setup` writes one"),
        Err(failure) => {
            Finding::fault(failure.message(), "`hf2q setup --force` writes a new one, and keeps the old")
        }
    }
}

pub fn run(args: &Args, config: &ConfigArgs, cli: &Command) -> CommandResult {
    if let Some(path) = &args.report {
        return report::write(path, &args.gpu);
    }
    let checks: [(&str, &dyn Fn() -> Finding); 6] = [
        ("config", &|| config_file(config, cli)),
        ("processor", &machine::processor),
        ("memory", &machine::memory),
        ("disk", &|| machine::disk(args.cache_dir.as_deref())),
        ("hub", &machine::hub),
        ("gpu", &|| gpu::judge(&args.gpu, gpu::examine(&args.gpu))),
    ];
    let mut all = serde_json::Map::new();
    let mut is_faulty = false;
    for (subject, check) in checks {
        let finding = check();
        if !args.json {
            output::line(finding.show(subject))?;
        }
        is_faulty |= finding.verdict == Verdict::Fault;
        all.insert(subject.to_owned(), serde_json::to_value(finding)?);
    }
    if args.json {
        output::json(&all)?;
    }
    Ok(if is_faulty { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
