//! Checks this machine's devices against the interpreter, and times them on a synthetic model.

use hf2q_cpu::Cpu;
use hf2q_engine::DeviceKind;
pub use hf2q_gpu::Examination;
use hf2q_gpu::{AdapterChoice, Gpu, Speed, SyntheticModel};
use hf2q_graph::check;
use serde::Serialize;

use crate::Error;

/// Examines the GPU that models would run on, if there is one. With `thorough`, every block type runs in every shape.
pub fn examine_gpu(device: DeviceKind, thorough: bool) -> Result<Option<Examination>, Error> {
    let Some(&choice) = device.adapters().first() else { return Ok(None) };
    let examined = Gpu::examine(choice, thorough);
    match examined {
        Err(hf2q_gpu::Error::NoAdapter | hf2q_gpu::Error::OnlySoftware { .. })
            if device == DeviceKind::Auto =>
        {
            Ok(None)
        }
        examined => Ok(Some(examined?)),
    }
}

/// Runs every operation and block type on the CPU. Returns the number of cases, and those that failed.
pub fn examine_cpu() -> (usize, Vec<String>) {
    let cpu = Cpu::new(None, None);
    let cases = check::sample_cases();
    (cases.len(), cases.iter().filter_map(|case| check::against_interpreter(&cpu, case).err()).collect())
}

/// A device's speed, beside what its memory allows.
#[derive(Clone, Debug, Serialize)]
pub struct DeviceSpeed {
    #[serde(flatten)]
    pub speed: Speed,
    /// The bytes a second that it can read.
    pub bandwidth: f64,
    /// The share of that at which decoding read the weights.
    pub bandwidth_share: f64,
}

impl DeviceSpeed {
    fn new(speed: Speed, bandwidth: f64) -> Self {
        Self { bandwidth_share: speed.decode_tps * speed.weight_bytes as f64 / bandwidth, speed, bandwidth }
    }
}

pub fn time_cpu() -> Result<DeviceSpeed, Error> {
    let cpu = Cpu::new(None, None);
    let speed = SyntheticModel::usual().time(&cpu)?;
    let bandwidth = cpu.read_bandwidth(speed.weight_bytes as usize)?;
    Ok(DeviceSpeed::new(speed, bandwidth))
}

pub fn time_gpu(device: DeviceKind) -> Result<DeviceSpeed, Error> {
    let gpu = Gpu::open(device.adapters().first().copied().unwrap_or(AdapterChoice::Hardware))?;
    let model = if gpu.is_software() { SyntheticModel::small() } else { SyntheticModel::usual() };
    Ok(DeviceSpeed::new(model.time(&gpu)?, gpu.read_bandwidth()?))
}
