//! Measures the server on a real model, beside `llama-server` where that does the same job.

use std::path::Path;
use std::process::Command;

use super::{Contest, cells};
use crate::Result;
use crate::peers::{LARGE_MODEL, Peers};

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
    let binary = contest.binary()?;
    let scratch = tempfile::tempdir()?;
    let model = contest.large_model(&binary, "q4_k_m", scratch.path())?;
    let threads = std::thread::available_parallelism()?.get();
    let mut measure = script(&contest.peers, &binary, &model, contest.rounds, threads)?;
    cells::print_head();
    cells::of_script(measure.args(only)).map(drop)
}

/// It takes the measures' names next. The model must have the large checkpoint's tokenizer.
pub(super) fn script(
    peers: &Peers,
    binary: &Path,
    model: &Path,
    rounds: u32,
    threads: usize,
) -> Result<Command> {
    peers.install(&["python", "llama", "models", "load"])?;
    let mut script = peers.python("speed/serving_speed.py");
    script.args([binary, model]).args([peers.checkpoint(LARGE_MODEL), peers.folder()]);
    script.args([rounds.to_string(), threads.to_string()]);
    Ok(script)
}
