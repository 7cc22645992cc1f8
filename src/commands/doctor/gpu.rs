//! The GPU.

use hf2q_engine::{Compute, DeviceKind, Settings, Size};

use super::Finding;

#[derive(clap::Args)]
#[group(id = "GpuArgs")]
pub struct Args {
    /// auto checks a hardware GPU, gpu takes a software one too, and cpu leaves the GPU out
    #[arg(long, value_name = "NAME", default_value = "auto")]
    device: DeviceKind,
}

pub(super) fn check(args: &Args) -> Finding {
    match Compute::open(Settings { device: args.device, ..Settings::default() }) {
        Ok(compute) => Finding::ok(format!("models run on {compute}, in up to {}", Size(compute.memory()))),
        Err(error) => Finding::fault(error, "Install the GPU's driver, or pass --device cpu"),
    }
}
