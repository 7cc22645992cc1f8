//! The GPU.

use hf2q_engine::{Compute, DeviceKind, Settings, Size};
use hf2q_measure::doctor::{Examination, examine_gpu};

use super::finding::Finding;

const REMEDY: &str = "Update the GPU's driver, or pass --device cpu";

#[derive(clap::Args)]
#[group(id = "GpuArgs")]
pub struct Args {
    /// auto checks a hardware GPU, gpu takes a software one too, and cpu leaves the GPU out
    #[arg(long, value_name = "NAME", default_value = "auto")]
    pub(super) device: DeviceKind,

    /// Run the GPU's kernels for every block type in every shape, which takes several times as long
    #[arg(long)]
    thorough: bool,
}

pub(super) fn examine(args: &Args) -> Result<Option<Examination>, hf2q_measure::Error> {
    examine_gpu(args.device, args.thorough)
}

pub(super) fn judge(args: &Args, examined: Result<Option<Examination>, hf2q_measure::Error>) -> Finding {
    let without_gpu = || {
        let compute = Compute::open(Settings { device: args.device, ..Settings::default() })?;
        Ok(Finding::ok(models_run(&compute, compute.memory())))
    };
    let found = examined.and_then(|examined| examined.map(finding).map_or_else(without_gpu, Ok));
    found.unwrap_or_else(|error| Finding::fault(error, "Install the GPU's driver, or pass --device cpu"))
}

fn models_run(device: &impl std::fmt::Display, memory: u64) -> String {
    format!("models run on {device}, in up to {}", Size(memory))
}

fn finding(Examination { device, adapters, memory, replaced, cases, failures, .. }: Examination) -> Finding {
    let mut lines = vec![models_run(&device, memory)];
    if adapters.len() > 1 {
        lines.push(format!("--device can name any of {}", adapters.join(", ")));
    }
    lines.extend(
        replaced.iter().map(|kernels| format!("{kernels} give wrong results, so slower kernels stand in")),
    );
    lines.push(match cases {
        0 => "only the short check ran, since this is a software renderer: --thorough runs every kernel"
            .to_owned(),
        _ => format!("{} of {cases} checks of its kernels pass", cases - failures.len()),
    });
    let found = [lines, failures.clone()].concat().join("\n");
    match (failures.is_empty(), replaced.is_empty()) {
        (false, _) => Finding::fault(found, REMEDY),
        (true, false) => Finding::warning(found, "Update the GPU's driver, and run `hf2q doctor` again"),
        (true, true) => Finding::ok(found),
    }
}
