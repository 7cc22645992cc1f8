//! Traces a forward pass, tap by tap, and compares two traces to find where they part.

use std::iter::zip;
use std::path::{Path, PathBuf};

use hf2q_formats::npy;
use hf2q_graph::check::nmse;
use hf2q_graph::{KvType, Tap};
use hf2q_models::Pooling;
use serde::Serialize;

use crate::embed::{Input, Pass};
use crate::vision::{Image, Sight, Viewer};
use crate::{Compute, Error, Feed, Model, Runner, STEP_ROWS, Workload};

pub(crate) const LOGITS: &str = "logits";
pub(crate) const DRAFTER_LOGITS: &str = "drafter_logits";
/// An encoder's last rows. A cross-encoder has logits too.
const EMBEDDINGS: &str = "embeddings";

/// Each tap in the order of the pass, then the logits.
pub struct Trace {
    pub stages: Vec<Stage>,
}

pub struct Stage {
    pub name: String,
    /// `[tokens, width]`, except for an image, and in a drafter's trace.
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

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
        let is_f32 = model.graph().is_f32() && compute.settings.kv_type.is_none_or(|ty| ty == KvType::F32);
        if is_f32 { Self::MaxDifference(2e-3) } else { Self::Nmse(1e-2) }
    }
}

impl Trace {
    pub fn run(model: &Model, compute: &Compute, tokens: &[u32]) -> Result<Self, Error> {
        Self::run_in_chunks(model, compute, tokens, STEP_ROWS)
    }

    /// Gives the model `chunk` tokens a step, up to [`STEP_ROWS`]. An encoder gets them all at once.
    pub fn run_in_chunks(
        model: &Model,
        compute: &Compute,
        tokens: &[u32],
        chunk: usize,
    ) -> Result<Self, Error> {
        Self::run_seeing(model, compute, tokens, Sight::default(), chunk)
    }

    /// [`Trace::run_in_chunks`], with images as a raw [`Request`](crate::Request) has them. `tokens` gets all their
    /// placeholders. The trace starts with what the tower reads of each image, and what it makes of that.
    pub fn run_with_images(
        model: &Model,
        compute: &Compute,
        tokens: &mut Vec<u32>,
        images: &[Image],
        chunk: usize,
    ) -> Result<Self, Error> {
        let (model, tokenizer) = (model.with_room_to_see(compute)?, model.tokenizer()?);
        let viewer = Viewer::new(model.projector()?, &tokenizer, [0; 16])?;
        let placed = viewer.place_in_raw(tokens, &tokenizer, images, Vec::new())?;
        Self::run_seeing(
            &model,
            compute,
            tokens,
            viewer.look(images, &placed, hf2q_state::Salt::default())?,
            chunk,
        )
    }

    fn run_seeing(
        model: &Model,
        compute: &Compute,
        tokens: &[u32],
        mut sight: Sight,
        chunk: usize,
    ) -> Result<Self, Error> {
        let graph = model.graph();
        let taps: Vec<Tap> = graph.taps().iter().map(|(tap, _)| *tap).collect();
        let last = if matches!(model.pooling(), None | Some(Pooling::Rank)) { LOGITS } else { EMBEDDINGS };
        let named = graph
            .taps()
            .iter()
            .map(|(tap, id)| (tap.to_string(), *id))
            .chain([(last.into(), graph.output())]);
        let stage =
            |(name, id)| Stage { name, shape: vec![tokens.len(), graph.node(id).width], values: Vec::new() };
        let mut stages: Vec<Stage> = named.map(stage).collect();

        if model.embeds() {
            let mut pass = Pass::new(model, compute, &taps)?;
            let input = Input { tokens: tokens.to_vec(), ..Input::default() };
            stages[taps.len()].values = pass.run([&input], |length| 0..length)?.to_vec();
            for (stage, &tap) in zip(&mut stages, &taps) {
                stage.values = pass.tap(tap)?.to_vec();
            }
            return Ok(Self { stages });
        }
        let workload =
            Workload { outputs: tokens.len(), length: Some(tokens.len()), taps, ..Workload::generation(1) };
        let mut runner = Runner::new(model, compute, &workload)?;
        let mut sequence = runner.pool().sequence();
        let (mut tower, mut seen) =
            (model.projector().ok().map(|own| (own, runner.encoder(own))), Vec::new());
        while let len = sequence.len()
            && len < tokens.len()
        {
            if let Some(((projector, encoder), picture)) = tower.as_mut().zip(sight.awaited(len).cloned()) {
                let rows = encoder.encode(&picture)?;
                let (name, widths) = (
                    format!("image_{}", seen.len() / 2),
                    [projector.patching.width(), projector.tower.row_width()],
                );
                seen.push(Stage::of_rows(
                    format!("{name}_patches"),
                    widths[0],
                    picture.patches(&projector.patching),
                ));
                seen.push(Stage::of_rows(format!("{name}_rows"), widths[1], rows.to_vec()));
                sight.hold(len, rows);
            }
            let rows = sight.indivisible(len).unwrap_or(chunk.clamp(1, STEP_ROWS));
            let tokens = &tokens[len..(len + rows).min(tokens.len()).min(sight.horizon(len))];
            let mut feeds = [Feed { sequence: &mut sequence, tokens, outputs: tokens.len() }];
            let (plan, batch) = runner.prepare_seeing(&mut feeds, &[&sight])?;
            stages[workload.taps.len()].values.extend_from_slice(plan.run(batch)?);
            sequence.commit(tokens.len());
            for (stage, &tap) in zip(&mut stages, &workload.taps) {
                stage.values.extend_from_slice(runner.tap(tap)?);
            }
        }
        Ok(Self { stages: seen.into_iter().chain(stages).collect() })
    }

    /// Writes `NAME.npy` for each stage.
    pub fn write(&self, folder: &Path) -> Result<(), Error> {
        std::fs::create_dir_all(folder).map_err(hf2q_formats::Error::writing(folder))?;
        for stage in &self.stages {
            npy::write(&stage.path_in(folder), &stage.shape, &stage.values)?;
        }
        Ok(())
    }

    /// Reads the logits from a folder, and those of this trace's taps that are there.
    pub fn read_counterpart(&self, folder: &Path) -> Result<Self, Error> {
        let mut stages = Vec::new();
        for own in self.stages.iter().filter(|own| own.is_result() || own.path_in(folder).exists()) {
            let path = own.path_in(folder);
            let (found, values) = npy::read(&path)?;
            // A dump straight from PyTorch starts with a batch of one.
            if !found.ends_with(&own.shape) || values.len() != own.values.len() {
                return Err(Error::DumpShape { path, found, wanted: own.shape.clone() });
            }
            stages.push(Stage { name: own.name.clone(), shape: own.shape.clone(), values });
        }
        Ok(Self { stages })
    }

    /// Compares each stage that both traces have.
    pub fn compare(&self, reference: &Self, tolerance: Tolerance) -> Vec<Comparison> {
        let compare = |want: &Stage| {
            Some(self.stages.iter().find(|own| own.name == want.name)?.compare(want, tolerance))
        };
        reference.stages.iter().filter_map(compare).collect()
    }
}

impl Stage {
    fn of_rows(name: String, width: usize, values: Vec<f32>) -> Self {
        Self { name, shape: vec![values.len() / width, width], values }
    }

    fn is_result(&self) -> bool {
        [LOGITS, DRAFTER_LOGITS, EMBEDDINGS].contains(&self.name.as_str())
    }

    fn path_in(&self, folder: &Path) -> PathBuf {
        folder.join(format!("{}.npy", self.name))
    }

    fn compare(&self, want: &Self, tolerance: Tolerance) -> Comparison {
        // In the total order a NaN is above every number, so that it cannot hide.
        let largest = |values: &mut dyn Iterator<Item = f32>| {
            values.map(f32::abs).max_by(f32::total_cmp).map_or(0.0, f64::from)
        };
        let max_difference = largest(&mut zip(&self.values, &want.values).map(|(got, want)| got - want));
        let nmse = nmse(&self.values, &want.values);
        let scale = if self.is_result() { 1.0 } else { largest(&mut want.values.iter().copied()).max(1.0) };
        let within_tolerance = match tolerance {
            Tolerance::MaxDifference(limit) => max_difference <= limit * scale,
            Tolerance::Nmse(limit) => nmse <= limit,
        };
        Comparison { name: self.name.clone(), max_difference, nmse, within_tolerance }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn logits_are_held_to_a_difference_and_taps_to_their_size() {
        let within = |name: &str, got: f32, tolerance| {
            let stage = |first| Stage { name: name.into(), shape: vec![1, 2], values: vec![first, 100.0] };
            stage(got).compare(&stage(0.0), tolerance).within_tolerance
        };
        let difference = Tolerance::MaxDifference(2e-3);
        assert!(within(LOGITS, 0.001, difference) && !within(LOGITS, -0.003, difference));
        assert!(within("block_0", 0.1, difference) && !within("block_0", 0.3, difference));
        assert!(within(LOGITS, 9.0, Tolerance::Nmse(1e-2)) && !within(LOGITS, 11.0, Tolerance::Nmse(1e-2)));
        assert!(!within(LOGITS, f32::NAN, difference) && !within(LOGITS, f32::NAN, Tolerance::Nmse(1e-2)));
    }
}
