//! `hf2q doctor`.

mod gpu;
mod machine;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Command;
use serde::Serialize;

use crate::config::ConfigArgs;
use crate::failure::CommandResult;
use crate::output;

/// Check the processor, GPU, memory, disk, Hub and config file, and say what to do about each fault
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hf2q doctor")]
pub struct Args {
    #[command(flatten)]
    gpu: gpu::Args,

    /// Where converted checkpoints are kept [default: ~/.cache/hf2q]
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,

    /// Print one JSON value
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    /// Models run, but slower, or only some of them.
    Warning,
    Fault,
}

#[derive(Serialize)]
struct Finding {
    verdict: Verdict,
    found: String,
    remedy: Option<String>,
}

impl Finding {
    fn ok(found: impl ToString) -> Self {
        Self { verdict: Verdict::Ok, found: found.to_string(), remedy: None }
    }

    fn warning(found: impl ToString, remedy: &str) -> Self {
        Self { verdict: Verdict::Warning, found: found.to_string(), remedy: Some(remedy.to_owned()) }
    }

    fn fault(found: impl ToString, remedy: &str) -> Self {
        Self { verdict: Verdict::Fault, ..Self::warning(found, remedy) }
    }

    fn show(&self, subject: &str) -> String {
        let verdict = format!("{:?}", self.verdict).to_lowercase();
        let lines: Vec<_> = self.found.lines().chain(self.remedy.as_deref()).collect();
        format!("{subject:<10} {verdict:<8} {}", lines.join(&format!("\n{:20}", "")))
    }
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
    let checks: [(&str, &dyn Fn() -> Finding); 6] = [
        ("config", &|| config_file(config, cli)),
        ("processor", &machine::processor),
        ("memory", &machine::memory),
        ("disk", &|| machine::disk(args.cache_dir.as_deref())),
        ("hub", &machine::hub),
        ("gpu", &|| gpu::check(&args.gpu)),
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
