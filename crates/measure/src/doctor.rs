//! Checks this machine's GPU against the interpreter.

use hf2q_engine::DeviceKind;
pub use hf2q_gpu::Examination;
use hf2q_gpu::Gpu;

use crate::Error;

/// Examines the GPU that models would run on, if there is one. With `thorough`, every block type runs in every shape.
pub fn examine_gpu(device: DeviceKind, thorough: bool) -> Result<Option<Examination>, Error> {
    let examined = match device {
        DeviceKind::Cpu | DeviceKind::Reference => return Ok(None),
        DeviceKind::Auto | DeviceKind::Gpu => Gpu::examine(device == DeviceKind::Gpu, thorough),
    };
    match examined {
        Err(hf2q_gpu::Error::NoAdapter | hf2q_gpu::Error::OnlySoftware { .. })
            if device == DeviceKind::Auto =>
        {
            Ok(None)
        }
        examined => Ok(Some(examined?)),
    }
}
