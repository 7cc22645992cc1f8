//! `hf2q pull`.

use std::process::ExitCode;

use hf2q_convert::Workers;
use hf2q_engine::{Compute, DeviceKind, MAX_THREADS, Settings, Size};
use hf2q_library::{ModelName, Pulled, ResolveOptions};
use serde_json::json;

use crate::config::models;
use crate::failure::{CommandError, CommandResult};
use crate::library_args::{LibraryArgs, LocatedModel};
use crate::model_args::count;
use crate::{output, progress};

/// Download and convert models into the library, or update those that are there
///
/// Only the files that have changed are fetched. A server that is running offers the result at once.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hf2q pull HuggingFaceTB/SmolLM2-135M-Instruct
  hf2q pull unsloth/Qwen3-0.6B-GGUF:Q4_K_M --revision main")]
pub struct Args {
    /// A Hub name or address, with an optional preset, or the name of a model in the library
    #[arg(value_name = "MODEL", required = true)]
    models: Vec<String>,

    /// Pin each model to this branch, tag or commit. `main` ends a pin
    #[arg(long, value_name = "REVISION")]
    revision: Option<String>,

    /// The device whose memory decides the preset, where a name gives none: auto, cpu or gpu
    #[arg(long, default_value = "auto")]
    device: DeviceKind,

    /// The memory that decides the preset, such as 12GB [default: from the device]
    #[arg(long, value_name = "SIZE")]
    memory: Option<Size>,

    /// CPU threads [default: every core that the process may use]
    #[arg(long, short, value_name = "N", value_parser = count(1..=MAX_THREADS))]
    threads: Option<usize>,

    /// Print one JSON value
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    library: LibraryArgs,
}

/// A model that fails does not stop the others.
pub fn run(args: &Args) -> CommandResult {
    progress::tidy_on_interrupt();
    let device =
        Settings { device: args.device, memory: args.memory, threads: args.threads, ..Settings::default() };
    let options = ResolveOptions {
        memory: Some(Compute::open(device)?.total_memory()),
        cache_dir: args.library.folders().cache_dir,
        workers: Workers { threads: args.threads, isa: None },
        ids_only: false,
    };
    let mut status = ExitCode::SUCCESS;
    let mut results = Vec::new();
    for name in &args.models {
        match pull(args, name, &options) {
            Ok(Pulled { id, commit, pinned, has_changed }) if args.json => {
                results
                    .push(json!({"model": id, "commit": commit, "pinned": pinned, "changed": has_changed}));
            }
            Ok(pulled) => output::line(describe(&pulled))?,
            Err(failure) => status = failure.report(),
        }
    }
    if args.json {
        output::json(&results)?;
    }
    Ok(status)
}

fn pull(args: &Args, name: &str, options: &ResolveOptions) -> Result<Pulled, CommandError> {
    let LocatedModel { model, id } = args.library.locate(models::model_of(name))?;
    // A model's id on the Hub leaves the revision and the file open, and either may have changed.
    let on_hub = id.filter(|_| model.starts_with("hf.co/")).map(|id| format!("hf.co/{id}"));
    let parsed = ModelName::parse(on_hub.as_ref().unwrap_or(&model)).map_err(CommandError::classified)?;
    progress::shown(|report| hf2q_library::pull(&parsed, args.revision.as_deref(), options, report))
        .map_err(|error| args.library.explained(&model, error))
}

fn describe(Pulled { id, commit, pinned, has_changed }: &Pulled) -> String {
    let mut line = if *has_changed { format!("pulled {id}") } else { format!("{id} is up to date") };
    if let Some(commit) = commit {
        line += &format!(" at {commit:.7}");
    }
    if let Some(revision) = pinned {
        line += &format!(", pinned to {revision}");
    }
    line
}
