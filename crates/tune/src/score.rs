//! Compares the rounded model with its source, layer by layer, as `eval` would.

use std::collections::HashMap;

use hf2q_graph::Weight;
use hf2q_measure::eval::{EvalReport, Tally};
use hf2q_quant::BlockType;

use crate::layers::Carried;
use crate::weight_rows::{WeightRows, encoded};
use crate::{LayerProgress, Result, RoundedModel, TargetFormat, TokenChunk, Tuner, longest};

/// Adds a chunk's rows from `first` on. Its last row predicts nothing.
pub fn tally(chunk: &TokenChunk, first: usize, [own, base]: [&[f32]; 2], tally: &mut Tally) -> Result<()> {
    let vocabulary = own.len() / chunk.len();
    for (row, &next) in chunk[1..].iter().enumerate().skip(first) {
        let logits = row * vocabulary..(row + 1) * vocabulary;
        tally.add(&own[logits.clone()], Some(&base[logits]), next as usize)?;
    }
    Ok(())
}

fn rounded_weight(WeightRows { weight, rows }: &WeightRows, rounded: &RoundedModel) -> Result<Weight> {
    let format = rounded.formats[weight.name()];
    let row_bytes = format.row_bytes(weight.columns());
    let mut bytes = vec![0; rows.len() * row_bytes];
    rounded.read(weight.name(), rows.start * row_bytes, &mut bytes)?;
    Ok(match format {
        TargetFormat::Block(ty) => Weight::new(weight.name(), ty, [rows.len(), weight.columns()], bytes),
        TargetFormat::Affine(..) => encoded(weight, BlockType::F16, &|row, values| {
            format.decode(&bytes[row * row_bytes..][..row_bytes], values)
        }),
    })
}

fn scaled_gain(gain: &Weight, rounded: &RoundedModel) -> Option<Weight> {
    let scales = rounded.scales(gain.name())?;
    let mut values = gain.decode();
    scales.apply(0, 1, &mut values);
    Some(Weight::encode(gain.name(), gain.ty(), [gain.rows(), gain.columns()], &values))
}

impl Tuner {
    /// Scores the second half of each chunk.
    pub fn score(
        &self,
        rounded: &RoundedModel,
        chunks: &[TokenChunk],
        progress: LayerProgress,
    ) -> Result<EvalReport> {
        let count = self.layers.all.len();
        let length = longest(chunks);
        let mut scores = Tally::default();
        let mut carried = vec![[Carried::new(), Carried::new()]; chunks.len()];
        for (nth, layer) in self.layers.all.iter().enumerate() {
            progress(nth, count);
            let mut weights = HashMap::new();
            for source in layer.weights().filter(|source| rounded.formats.contains_key(source.name())) {
                weights
                    .insert(source.weight.identity(), self.pool.install(|| rounded_weight(source, rounded))?);
            }
            let changed = |weight: &Weight| {
                weights.get(&weight.identity()).cloned().or_else(|| scaled_gain(weight, rounded))
            };
            let mut own = self.layers.plan(nth, &*self.device, length, changed)?;
            let mut base = self.layers.plan(nth, &*self.device, length, |_| None)?;
            for (chunk, rows) in chunks.iter().zip(&mut carried) {
                if nth + 1 < count {
                    *rows = [own.run(chunk, &rows[0], None)?, base.run(chunk, &rows[1], None)?];
                } else {
                    let logits = [own.logits(chunk, &rows[0])?, base.logits(chunk, &rows[1])?];
                    tally(chunk, chunk.len() / 2, [&logits[0], &logits[1]], &mut scores)?;
                }
            }
        }
        progress(count, count);
        Ok(scores.report(chunks.len()))
    }
}
