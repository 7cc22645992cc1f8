//! Measures the image towers beside those of `llama-server`.

use std::path::PathBuf;

use super::Contest;
use crate::Result;
use crate::process::Run;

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
    let peers = &contest.peers;
    peers.install(&["python", "llama", "models", "load"])?;
    let mut measure = peers.python("speed/image_speed.py");
    measure.env("PYTHONUNBUFFERED", "1").args([contest.binary()?, peers.folder()]);
    if let Some(server) = gpu_server {
        measure.arg("--gpu-server").arg(server);
    }
    let threads = std::thread::available_parallelism()?;
    measure.args([contest.rounds.to_string(), threads.to_string()]).args(only).shown()
}
