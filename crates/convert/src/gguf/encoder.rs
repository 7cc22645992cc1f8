//! Turns some rows of a tensor into the file's bytes, and checks them on the way.
//!
//! Invariant: every value that is read and every block that is written is finite, or there is an error.

use std::ops::Range;

use hf2q_formats::imatrix::ImatrixEntry;
use hf2q_quant::{BlockType, Distortion, Isa};
use hf2q_tune::RoundedModel;

use super::plan::{PlannedTensor, ReadAs};
use crate::pass::{Measure, PIECE_VALUES, TensorRun};
use crate::source::WeightSource;
use crate::{Error, Result};

/// The least magnitude that rounds to infinity in f16.
const F16_OVERFLOW: f32 = 65_520.0;
/// How many of a piece's values the self-check decodes again. They are whole blocks of every type.
const SAMPLE_VALUES: usize = 512;

/// How many of the tensor's rows are encoded at a time.
pub fn piece_rows(tensor: &PlannedTensor) -> usize {
    PIECE_VALUES.div_ceil(tensor.spec.width()).next_multiple_of(tensor.spec.period())
}

/// One thread's buffers.
pub struct RowEncoder<'a> {
    source: &'a dyn WeightSource,
    isa: Option<Isa>,
    values: Vec<f32>,
    decoded: Vec<f32>,
    blocks: Vec<u8>,
    importance: Vec<f32>,
}

/// The first `len` items, with no time spent on clearing them.
fn first<T: Clone + Default>(buffer: &mut Vec<T>, len: usize) -> &mut [T] {
    buffer.resize(len.max(buffer.len()), T::default());
    &mut buffer[..len]
}

impl<'a> RowEncoder<'a> {
    pub fn new(source: &'a dyn WeightSource, isa: Option<Isa>) -> RowEncoder<'a> {
        RowEncoder { source, isa, values: vec![], decoded: vec![], blocks: vec![], importance: vec![] }
    }

    /// Fills `out` with the run's rows.
    pub fn encode(
        &mut self,
        tensor: &PlannedTensor,
        entry: Option<&ImatrixEntry>,
        rounded: Option<&RoundedModel>,
        run: &TensorRun,
        measure: Measure,
        out: &mut [u8],
    ) -> Result<Distortion> {
        let PlannedTensor { spec, ty, .. } = tensor;
        let width = spec.width();
        let rows = run.range.clone();
        let mut distortion = Distortion::default();
        let scales = rounded.and_then(|rounded| rounded.scales(&spec.name));
        if tensor.is_copied() && scales.is_none() {
            self.source.read_blocks(spec, rows, *ty, out)?;
            let damaged = || Error::NotFinite { tensor: self.source.name_of(spec).to_owned() };
            return if ty.is_finite(out) { Ok(distortion) } else { Err(damaged()) };
        }
        if let Some(entry) = entry {
            self.importance.clear();
            self.importance.extend(entry.weights(run.part, width));
        }

        let offset = ty.row_bytes(rows.start * width);
        let is_tuned = rounded.map_or(Ok(false), |rounded| rounded.read(&spec.name, offset, out))?;
        let step = piece_rows(tensor);
        for (index, out) in out.chunks_mut(ty.row_bytes(step * width)).enumerate() {
            let start = rows.start + index * step;
            let count = self.read(tensor, start..rows.end.min(start + step))?;
            if let Some(scales) = scales {
                scales.apply(start, width, &mut self.values[..count]);
            }
            let values = &self.values[..count];
            let importance = entry.is_some().then_some(&self.importance[..]);
            if !is_tuned {
                ty.encode_weighted(self.isa, values, importance, out);
            }
            if !ty.is_finite(out) {
                return Err(Error::Overflow { tensor: spec.name.clone(), ty: *ty });
            }
            let measured = match measure {
                Measure::All => 0..count,
                // A part of each piece's first row, which moves along from piece to piece.
                Measure::Sample => {
                    let column = start / step % width.div_ceil(SAMPLE_VALUES) * SAMPLE_VALUES;
                    column..width.min(column + SAMPLE_VALUES)
                }
            };
            let decoded = first(&mut self.decoded, measured.len());
            ty.decode(&out[ty.row_bytes(measured.start)..ty.row_bytes(measured.end)], decoded);
            let importance = importance.map(|columns| &columns[measured.start..]);
            distortion += ty.distortion(&values[measured], decoded, importance);
        }
        Ok(distortion)
    }

    /// Leaves the rows' values, rounded as planned, at the start of the buffer, and counts them.
    fn read(&mut self, tensor: &PlannedTensor, rows: Range<usize>) -> Result<usize> {
        let values = first(&mut self.values, rows.len() * tensor.spec.width());
        let rounding = match tensor.reading {
            ReadAs::Values(rounding) => {
                self.source.read(&tensor.spec, rows, values)?;
                rounding
            }
            ReadAs::Blocks(held) => {
                let blocks = first(&mut self.blocks, held.row_bytes(values.len()));
                self.source.read_blocks(&tensor.spec, rows, held, blocks)?;
                held.decode(blocks, values);
                None
            }
        };

        let meets_f16 = [rounding, Some(tensor.ty)].contains(&Some(BlockType::F16));
        let limit = if meets_f16 { F16_OVERFLOW } else { f32::INFINITY };
        // With no early exit, this loop becomes vector code. A NaN is below no limit.
        if !values.iter().fold(true, |all, x| all & (x.abs() < limit)) {
            let tensor = self.source.name_of(&tensor.spec).to_owned();
            return Err(match values.iter().map(|x| x.abs()).max_by(f32::total_cmp) {
                Some(magnitude) if magnitude.is_finite() => Error::TooLargeForF16 { tensor, magnitude },
                _ => Error::NotFinite { tensor },
            });
        }
        if let Some(narrow) = rounding {
            let rounded = first(&mut self.blocks, narrow.row_bytes(values.len()));
            narrow.encode_capped(self.isa, values, rounded);
            narrow.decode(rounded, values);
        }
        Ok(values.len())
    }
}
