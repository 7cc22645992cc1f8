//! Compares the rounded model with its source, layer by layer, as `eval` would.

use std::collections::HashMap;

use hf2q_engine::eval::{Report, Tally};
use hf2q_graph::Weight;
use hf2q_quant::BlockType;
use rayon::prelude::*;

use crate::layers::Carried;
use crate::weight_rows::Part;
use crate::{Chunk, Format, Progress, Result, Rounded, Tuner, longest};

/// A weight like `like`, in f16, whose rows `read` gives.
pub fn in_halves(like: &Weight, read: impl Fn(usize, &mut [f32]) + Sync) -> Weight {
    let (ty, width) = (BlockType::F16, like.columns());
    let mut bytes = vec![0; ty.row_bytes(like.rows() * width)];
    let rows = bytes.par_chunks_mut(ty.row_bytes(width)).enumerate();
    rows.for_each_init(
        || vec![0.0; width],
        |values, (row, bytes)| {
            read(row, values);
            ty.encode(values, bytes);
        },
    );
    Weight::new(like.name(), ty, [like.rows(), width], bytes)
}

/// Adds a chunk's rows from `first` on. Its last row predicts nothing.
pub fn tally(chunk: &Chunk, first: usize, [own, base]: [&[f32]; 2], tally: &mut Tally) -> Result<()> {
    let rows = own.chunks_exact(own.len() / chunk.len()).zip(base.chunks_exact(own.len() / chunk.len()));
    let mut scored = rows.zip(&chunk[1..]).skip(first);
    Ok(scored.try_for_each(|((own, base), next)| tally.add(own, Some(base), *next as usize))?)
}

fn rounded_weight(Part { weight, rows }: &Part, rounded: &Rounded) -> Result<Weight> {
    let format = rounded.formats[weight.name()];
    let row_bytes = format.row_bytes(weight.columns());
    let mut bytes = vec![0; rows.len() * row_bytes];
    rounded.read(weight.name(), rows.start * row_bytes, &mut bytes)?;
    Ok(match format {
        Format::Block(ty) => Weight::new(weight.name(), ty, [rows.len(), weight.columns()], bytes),
        Format::Affine(..) => {
            in_halves(weight, |row, values| format.decode(&bytes[row * row_bytes..][..row_bytes], values))
        }
    })
}

fn scaled_gain(gain: &Weight, rounded: &Rounded) -> Option<Weight> {
    let (scales, mut values) = (rounded.scales(gain.name())?, gain.decode());
    scales.apply(0, 1, &mut values);
    Some(Weight::encode(gain.name(), gain.ty(), [gain.rows(), gain.columns()], &values))
}

impl Tuner {
    /// Scores the second half of each chunk.
    pub fn score(&self, rounded: &Rounded, chunks: &[Chunk], progress: Progress) -> Result<Report> {
        let (count, length, mut scores) = (self.layers.all.len(), longest(chunks), Tally::default());
        let mut carried = vec![[Carried::new(), Carried::new()]; chunks.len()];
        for (nth, layer) in self.layers.all.iter().enumerate() {
            progress(nth, count);
            let parts = layer.parts().filter(|part| rounded.formats.contains_key(part.name()));
            let replaced = |part: &Part| {
                Ok((part.weight.identity(), self.pool.install(|| rounded_weight(part, rounded))?))
            };
            let weights: HashMap<_, _> = parts.map(replaced).collect::<Result<_>>()?;
            let changed = |weight: &Weight| {
                weights.get(&weight.identity()).cloned().or_else(|| scaled_gain(weight, rounded))
            };
            let mut own = self.layers.plan(nth, &self.cpu, length, changed)?;
            let mut base = self.layers.plan(nth, &self.cpu, length, |_| None)?;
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
