//! Measures the server on a real model, beside `llama-server` where that does the same job.

use super::Contest;
use crate::Result;
use crate::peers::LARGE_MODEL;
use crate::process::Run;

const MEASURES: [&str; 4] = ["throughput", "pause", "restart", "grammar"];

/// Measure the server's throughput, pauses, restarts and grammars. Run it on a quiet machine
#[derive(clap::Args)]
pub struct Args {
    /// What to measure
    #[arg(value_parser = MEASURES, default_values = MEASURES)]
    only: Vec<String>,

    #[command(flatten)]
    contest: Contest,
}

pub fn run(Args { only, contest }: &Args) -> Result<()> {
    let peers = &contest.peers;
    peers.install(&["python", "llama", "models", "load"])?;
    let binary = contest.binary()?;
    let scratch = tempfile::tempdir()?;
    let model = contest.large_model(&binary, "q4_k_m", scratch.path())?;
    let mut measure = peers.python("speed/serving_speed.py");
    measure.env("PYTHONUNBUFFERED", "1").args([binary, model, peers.checkpoint(LARGE_MODEL), peers.folder()]);
    measure.arg(contest.rounds.to_string()).args(only).shown()
}
