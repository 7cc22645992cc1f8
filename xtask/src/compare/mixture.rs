//! Measures a mixture that is larger than the GPU's memory, or than the machine's, beside `llama-server`.

use std::path::PathBuf;

use super::{Contest, cells};
use crate::Result;

/// Time Qwen3.5-35B-A3B's shape in too little memory, with even and with skewed routing
#[derive(clap::Args)]
pub struct Args {
    /// The memory that both engines may take, in GB: the card's, or with --cgroup the machine's
    #[arg(long, value_name = "GB", default_value_t = 12.0)]
    memory: f64,

    /// An NVIDIA build's llama-server
    #[arg(long, value_name = "FILE", required_unless_present = "cgroup", conflicts_with = "cgroup")]
    gpu_server: Option<PathBuf>,

    /// Run on the CPU, in this control group, whose memory limit you have set to --memory
    #[arg(long, value_name = "DIR")]
    cgroup: Option<PathBuf>,

    /// Keep only so many layers
    #[arg(long, value_name = "N")]
    layers: Option<usize>,

    /// The threads of each engine [default: up to 8]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,

    /// The folder with the shape's config [default: ../shared/families/configs]
    #[arg(long, value_name = "DIR")]
    configs: Option<PathBuf>,

    /// Keep the two models here, and use them if they are there. It must be on a disk, and not in memory
    #[arg(long, value_name = "DIR")]
    models: PathBuf,

    #[command(flatten)]
    contest: Contest,
}

pub fn run(args: &Args) -> Result<()> {
    let Contest { rounds, peers, .. } = &args.contest;
    let server = match &args.gpu_server {
        Some(server) => server.clone(),
        None => {
            peers.install(&["llama", "load"])?;
            peers.folder().join("build/bin/llama-server")
        }
    };
    let threads = args.threads.unwrap_or(std::thread::available_parallelism()?.get().min(8));
    let mut script = cells::script("speed.mixture_speed");
    script.arg(args.contest.binary()?).arg(server);
    script.arg(args.configs.clone().unwrap_or_else(super::shared_configs)).arg(&args.models);
    script.args([rounds.to_string(), threads.to_string(), format!("{:.0}", args.memory * 1e9)]);
    if let Some(cgroup) = &args.cgroup {
        script.arg("--cgroup").arg(cgroup);
    }
    script.args(args.layers.map(|layers| format!("--layers={layers}")));
    cells::print_head();
    cells::of_script(&mut script).map(drop)
}
