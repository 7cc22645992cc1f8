//! Compares two traces of a forward pass to find where they part, and keeps a trace as npy files.

use std::iter::zip;
use std::path::{Path, PathBuf};

use hf2q_engine::{Compute, KvType, Model, Trace, TracedTensor};
use hf2q_formats::npy;
use hf2q_graph::check::nmse;
use serde::Serialize;

use crate::Error;

/// When two stages count as the same.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Tolerance {
    /// The largest difference in a logit. For a tap, it is multiplied by the tap's largest magnitude.
    MaxDifference(f64),
    /// The squared error as a share of the squared reference.
    Nmse(f64),
}

#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    pub name: String,
    pub max_difference: f64,
    pub nmse: f64,
    pub within_tolerance: bool,
}

impl Tolerance {
    /// Rounding inputs to 8 or 16 bits moves single values by an amount that depends on the model,
    /// so only a pass in f32 is held to a difference.
    pub fn usual(model: &Model, compute: &Compute) -> Self {
        let is_f32 = model.graph().is_f32() && compute.settings().kv_type.is_none_or(|ty| ty == KvType::F32);
        if is_f32 { Self::MaxDifference(2e-3) } else { Self::Nmse(1e-2) }
    }
}

/// Writes `NAME.npy` for each stage.
pub fn write(trace: &Trace, folder: &Path) -> Result<(), Error> {
    std::fs::create_dir_all(folder).map_err(hf2q_formats::Error::writing(folder))?;
    for stage in &trace.stages {
        npy::write(&path_in(folder, stage), &stage.shape, &stage.values)?;
    }
    Ok(())
}

/// Reads the logits from a folder, and those of this trace's taps that are there.
pub fn read_counterpart(trace: &Trace, folder: &Path) -> Result<Trace, Error> {
    let mut stages = Vec::new();
    for own in &trace.stages {
        let path = path_in(folder, own);
        if !own.is_result() && !path.exists() {
            continue;
        }
        let (found, values) = npy::read(&path)?;
        // A dump straight from PyTorch starts with a batch of one.
        if !found.ends_with(&own.shape) || values.len() != own.values.len() {
            return Err(hf2q_engine::Error::DumpShape { path, found, wanted: own.shape.clone() }.into());
        }
        stages.push(TracedTensor { name: own.name.clone(), shape: own.shape.clone(), values });
    }
    Ok(Trace { stages })
}

/// Compares each stage that both traces have.
pub fn compare(trace: &Trace, reference: &Trace, tolerance: Tolerance) -> Vec<Comparison> {
    let mut comparisons = Vec::new();
    for want in &reference.stages {
        if let Some(got) = trace.stages.iter().find(|own| own.name == want.name) {
            comparisons.push(compare_stage(got, want, tolerance));
        }
    }
    comparisons
}

fn path_in(folder: &Path, stage: &TracedTensor) -> PathBuf {
    folder.join(format!("{}.npy", stage.name))
}

/// In the total order a NaN is above every number, so that it cannot hide.
fn largest_magnitude(values: impl Iterator<Item = f32>) -> f64 {
    values.map(f32::abs).max_by(f32::total_cmp).map_or(0.0, f64::from)
}

fn compare_stage(got: &TracedTensor, want: &TracedTensor, tolerance: Tolerance) -> Comparison {
    let max_difference = largest_magnitude(zip(&got.values, &want.values).map(|(got, want)| got - want));
    let nmse = nmse(&got.values, &want.values);
    let scale = if got.is_result() { 1.0 } else { largest_magnitude(want.values.iter().copied()).max(1.0) };
    let within_tolerance = match tolerance {
        Tolerance::MaxDifference(limit) => max_difference <= limit * scale,
        Tolerance::Nmse(limit) => nmse <= limit,
    };
    Comparison { name: got.name.clone(), max_difference, nmse, within_tolerance }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logits_are_held_to_a_difference_and_taps_to_their_size() {
        let within = |name: &str, got: f32, tolerance| {
            let stage =
                |first| TracedTensor { name: name.into(), shape: vec![1, 2], values: vec![first, 100.0] };
            compare_stage(&stage(got), &stage(0.0), tolerance).within_tolerance
        };
        let difference = Tolerance::MaxDifference(2e-3);
        assert!(within("logits", 0.001, difference) && !within("logits", -0.003, difference));
        assert!(within("block_0", 0.1, difference) && !within("block_0", 0.3, difference));
        assert!(
            within("logits", 9.0, Tolerance::Nmse(1e-2)) && !within("logits", 11.0, Tolerance::Nmse(1e-2))
        );
        assert!(
            !within("logits", f32::NAN, difference) && !within("logits", f32::NAN, Tolerance::Nmse(1e-2))
        );
    }
}
