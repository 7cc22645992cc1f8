//! Measures the image towers beside those of `llama-server`.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Contest, cells};
use crate::Result;
use crate::peers::Peers;

const TOWERS: [&str; 3] = ["qwen35", "gemma4-e", "gemma4"];

/// Time the encoding of an image, with each published tower's shape. Run it on a quiet machine
#[derive(clap::Args)]
pub struct Args {
    /// The towers to measure
    #[arg(value_parser = TOWERS, default_values = TOWERS)]
    only: Vec<String>,

    /// A GPU build's llama-server. Both engines then run on the GPU, and not on the CPU
    #[arg(long, value_name = "FILE")]
    gpu_server: Option<PathBuf>,

    #[command(flatten)]
    contest: Contest,
}

pub fn run(Args { only, gpu_server, contest }: &Args) -> Result<()> {
    let threads = std::thread::available_parallelism()?.get();
    let mut measure = script(&contest.peers, &contest.binary()?, contest.rounds, threads)?;
    if let Some(server) = gpu_server {
        measure.arg("--gpu-server").arg(server);
    }
    cells::print_head();
    cells::of_script(measure.args(only)).map(drop)
}

/// It takes the towers' names next.
pub(super) fn script(peers: &Peers, binary: &Path, rounds: u32, threads: usize) -> Result<Command> {
    peers.install(&["python", "llama", "models", "load"])?;
    let mut script = peers.python("speed/image_speed.py");
    script.arg(binary).arg(peers.folder()).args([rounds.to_string(), threads.to_string()]);
    Ok(script)
}
