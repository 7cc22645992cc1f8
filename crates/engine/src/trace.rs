//! Traces a forward pass, tap by tap.

use std::iter::zip;

use hf2q_graph::Tap;
use hf2q_models::Pooling;

use crate::embed::{Input, Pass};
use crate::vision::{Image, ImagePreprocessor, PromptImages};
use crate::{Compute, Error, Feed, Model, Runner, STEP_ROWS, Workload};

pub(crate) const LOGITS: &str = "logits";
pub(crate) const DRAFTER_LOGITS: &str = "drafter_logits";
/// An encoder's last rows. A cross-encoder has logits too.
const EMBEDDINGS: &str = "embeddings";

/// Each tap in the order of the pass, then the logits.
pub struct Trace {
    pub stages: Vec<TracedTensor>,
}

pub struct TracedTensor {
    pub name: String,
    /// `[tokens, width]`, except for an image, and in a drafter's trace.
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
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
        Self::run_prompt(model, compute, tokens, PromptImages::default(), chunk)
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
        let model = compute.fit_projector(model)?;
        let tokenizer = model.tokenizer()?;
        let preprocessor = ImagePreprocessor::new(model.projector()?, &tokenizer, [0; 16])?;
        let placed = preprocessor.place_in_raw(tokens, &tokenizer, images, Vec::new())?;
        Self::run_prompt(
            &model,
            compute,
            tokens,
            preprocessor.decode(images, &placed, hf2q_state::Salt::default())?,
            chunk,
        )
    }

    fn run_prompt(
        model: &Model,
        compute: &Compute,
        tokens: &[u32],
        mut prompt_images: PromptImages,
        chunk: usize,
    ) -> Result<Self, Error> {
        let graph = model.graph();
        let taps: Vec<Tap> = graph.taps().iter().map(|(tap, _)| *tap).collect();
        let last = if model.pooling().is_none_or(Pooling::reranks) { LOGITS } else { EMBEDDINGS };
        let named = graph
            .taps()
            .iter()
            .map(|(tap, id)| (tap.to_string(), *id))
            .chain([(last.into(), graph.output())]);
        let stage = |(name, id)| TracedTensor {
            name,
            shape: vec![tokens.len(), graph.node(id).width],
            values: Vec::new(),
        };
        let mut stages: Vec<TracedTensor> = named.map(stage).collect();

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
        let mut tower = model.projector().ok().map(|own| (own, runner.encoder(own)));
        let mut seen = Vec::new();
        while let len = sequence.len()
            && len < tokens.len()
        {
            if let Some((projector, encoder)) = &mut tower
                && let Some(picture) = prompt_images.awaited(len).cloned()
            {
                let rows = encoder.encode(&picture)?;
                let name = format!("image_{}", seen.len() / 2);
                let widths = [projector.patching.width(), projector.tower.row_width()];
                seen.push(TracedTensor::of_rows(
                    format!("{name}_patches"),
                    widths[0],
                    picture.patches(&projector.patching),
                ));
                seen.push(TracedTensor::of_rows(format!("{name}_rows"), widths[1], rows.to_vec()));
                prompt_images.hold(len, rows);
            }
            let rows = prompt_images.indivisible(len).unwrap_or(chunk.clamp(1, STEP_ROWS));
            let tokens = &tokens[len..(len + rows).min(tokens.len()).min(prompt_images.horizon(len))];
            let mut feeds = [Feed { sequence: &mut sequence, tokens, outputs: tokens.len() }];
            let (plan, batch) = runner.prepare_with_images(&mut feeds, &[&prompt_images])?;
            stages[workload.taps.len()].values.extend_from_slice(plan.run(batch)?);
            sequence.commit(tokens.len());
            for (stage, &tap) in zip(&mut stages, &workload.taps) {
                stage.values.extend_from_slice(runner.tap(tap)?);
            }
        }
        Ok(Self { stages: seen.into_iter().chain(stages).collect() })
    }
}

impl TracedTensor {
    fn of_rows(name: String, width: usize, values: Vec<f32>) -> Self {
        Self { name, shape: vec![values.len() / width, width], values }
    }

    /// Whether it is what the pass yields, and not a tap on the way.
    pub fn is_result(&self) -> bool {
        [LOGITS, DRAFTER_LOGITS, EMBEDDINGS].contains(&self.name.as_str())
    }
}
