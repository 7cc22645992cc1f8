//! Measures an idle server, and the model pool's share of a request.

use super::Contest;
use crate::Result;
use crate::process::Run;

/// Measure an idle server's memory and CPU, and what the model pool adds to a request. Run it on a quiet machine
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    contest: Contest,
}

pub fn run(Args { contest }: &Args) -> Result<()> {
    let peers = &contest.peers;
    peers.install(&["python", "models"])?;
    for _ in 0..contest.rounds {
        let mut measure = peers.python("speed/pool_speed.py");
        measure.env("PYTHONUNBUFFERED", "1").args([contest.binary()?, peers.folder()]).shown()?;
    }
    Ok(())
}
