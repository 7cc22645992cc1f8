//! Measures the server on a real model, beside `llama-server` where that does the same job.

use std::path::PathBuf;
use std::process::Command;

use crate::peers::{LARGE_MODEL, Peers};
use crate::process::Run;
use crate::{Result, workspace};

const MEASURES: [&str; 4] = ["throughput", "pause", "restart", "grammar"];

/// Measure the server's throughput, pauses, restarts and grammars. Run it on a quiet machine
#[derive(clap::Args)]
pub struct Args {
    /// What to measure
    #[arg(value_parser = MEASURES, default_values = MEASURES)]
    only: Vec<String>,

    /// How often the two sides take turns
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,

    /// Measure this binary, and build none
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,

    #[command(flatten)]
    peers: Peers,
}

pub fn run(args: &Args) -> Result<()> {
    args.peers.install(&["python", "llama", "models", "load"])?;
    let (binary, scratch) =
        (args.binary.clone().map_or_else(workspace::build_product, Ok)?, tempfile::tempdir()?);
    let (checkpoint, model) = (args.peers.checkpoint(LARGE_MODEL), scratch.path().join("model.gguf"));
    Command::new(&binary)
        .arg("convert")
        .arg(&checkpoint)
        .args(["--quant", "q4_k_m", "-o"])
        .arg(&model)
        .captured()?;
    let mut measure = args.peers.python("serving_speed.py");
    measure.env("PYTHONUNBUFFERED", "1").args([binary, model, checkpoint, args.peers.folder()]);
    measure.arg(args.rounds.to_string()).args(&args.only).shown()
}
