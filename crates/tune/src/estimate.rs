//! Says roughly how long tuning will take, from a moment of the device's work and one of the CPU's.

use std::hint::black_box;
use std::time::{Duration, Instant};

use rayon::prelude::*;

use crate::hessian::{INPUT_WINDOW, OUTPUT_WINDOW};
use crate::layers::{Carried, Pass, STEP_ROWS, SharedInput};
use crate::tile::LANES;
use crate::{Result, Tuner};

// These are as measured on SmolLM2-1.7B. The first three count tokens that go forward through the model.
const COST_OF_A_WRITTEN_TOKEN: f64 = 1.5;
const COST_OF_A_CALIBRATING_TOKEN: f64 = 3.5;
const COST_OF_MEASURING: f64 = 50_000.0;
/// In multiply-adds.
const COST_OF_ROUNDING_A_WEIGHT: f64 = 8000.0;
/// Of the speed that the tiles have within the first-level cache.
const SUSTAINED_SHARE: f64 = 0.7;

/// What a run has to do.
#[derive(Clone, Copy)]
pub struct Workload {
    pub written_tokens: usize,
    pub calibration_tokens: usize,
    pub measures: bool,
}

/// The least of three times, so that a first run's cost is left out.
fn seconds_of(mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    (0..3).try_fold(f64::INFINITY, |least, _| {
        let start = Instant::now();
        work().map(|()| least.min(start.elapsed().as_secs_f64()))
    })
}

/// The multiply-adds that a token brings to the Hessians.
fn hessian_work(input: &SharedInput) -> usize {
    let triangles = |side: usize, window: usize| side * side.div_ceil(side.div_ceil(window)) / 2;
    let outputs: usize = input.heights().map(|height| triangles(height, OUTPUT_WINDOW)).sum();
    input.chosen * triangles(input.width(), INPUT_WINDOW) + outputs
}

impl Tuner {
    /// It counts nothing as done already.
    pub fn estimate(&self, workload: Workload) -> Result<Duration> {
        let inputs = || self.layers.all.iter().flat_map(|layer| &layer.inputs);
        let total = |of: fn(&SharedInput) -> usize| inputs().map(of).sum::<usize>() as f64;
        let tokens = workload.calibration_tokens as f64;
        let forward_tokens = COST_OF_A_WRITTEN_TOKEN * workload.written_tokens as f64
            + COST_OF_A_CALIBRATING_TOKEN * tokens
            + if workload.measures { COST_OF_MEASURING } else { 0.0 };
        let weights = total(|input| input.heights().sum::<usize>() * input.experts * input.width());
        let multiply_adds = COST_OF_ROUNDING_A_WEIGHT * weights
            + if self.options.feedback { tokens * total(hessian_work) } else { 0.0 };
        self.pool.install(|| {
            let on_device = forward_tokens
                * total(|input| input.active_weights().sum())
                * self.seconds_per_weight_and_token()?;
            Ok(Duration::from_secs_f64(on_device + multiply_adds * self.seconds_per_multiply_add()?))
        })
    }

    fn seconds_per_weight_and_token(&self) -> Result<f64> {
        // Every vocabulary has tokens this low.
        let chunk = [(0..STEP_ROWS as u32).map(|nth| nth % 64).collect::<Vec<_>>()];
        let mut runner = self.plan_quickly(0, Pass::Forward, &chunk)?;
        let weights: usize = self.layers.all[0].inputs.iter().flat_map(SharedInput::active_weights).sum();
        let seconds = seconds_of(|| runner.run(&chunk[0], &Carried::new(), None).map(drop))?;
        Ok(seconds / (STEP_ROWS * weights.max(1)) as f64)
    }

    fn seconds_per_multiply_add(&self) -> Result<f64> {
        let terms = [[1.0; LANES]; 256];
        let tiles = 1024 * self.pool.current_num_threads();
        let multiply = |_| {
            black_box(self.vectors().matmul(black_box(&terms), &terms));
        };
        let seconds = seconds_of(|| {
            (0..tiles).into_par_iter().for_each(multiply);
            Ok(())
        })?;
        Ok(seconds / (tiles * terms.len() * LANES * LANES) as f64 / SUSTAINED_SHARE)
    }
}
