//! A matrix plus its low-rank update, computed row by row as it is read.
//!
//! Invariant: the result is rounded to the base's type, as PEFT and mlx-lm round it. Each sum runs
//! in the order of the rank with fused multiply-adds, so every processor gives the same bits.

use std::iter::zip;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use hf2q_quant::BlockType;

use crate::Error;
use crate::checkpoint::Tensor;
use crate::checkpoint::decoder::{Decoder, StoredSpan};
use crate::checkpoint::raw::Raw;
use crate::checkpoint::wide::wide;

/// The columns whose sums stay in registers.
const BAND: usize = 64;

/// Adds `scale · left · right` to a matrix.
pub struct Update {
    /// `[rows, rank]`.
    pub left: Raw,
    /// `[rank, columns]`.
    pub right: Raw,
    pub scale: f32,
    /// DoRA's length for each row.
    pub lengths: Option<Raw>,
    /// mlx-lm rounds the update before it adds it, and so does PEFT for an embedding.
    pub is_rounded_first: bool,
}

impl Update {
    pub fn fits(&self, base: &Tensor) -> bool {
        let rows = self.left.height();
        let rank = self.left.width();
        let columns = self.right.width();
        let has_shapes = self.left.shape == [rows, rank] && self.right.shape == [rank, columns];
        let has_lengths = self.lengths.as_ref().is_none_or(|lengths| lengths.len() == rows);
        has_shapes && has_lengths && base.shape == [rows, columns] && rank > 0 && base.values() > 0
    }
}

/// An update's matrices, decoded.
struct DecodedUpdate {
    left: Vec<f32>,
    /// For each band of columns, its part of each row. The last band is padded.
    right: Vec<[f32; BAND]>,
    lengths: Option<Vec<f32>>,
}

pub struct Merged {
    base: Tensor,
    update: Update,
    factors: Mutex<Option<Arc<DecodedUpdate>>>,
}

fn round(ty: Option<BlockType>, values: &mut [f32]) {
    if let Some(ty) = ty.filter(|ty| *ty != BlockType::F32) {
        let mut bytes = vec![0; ty.row_bytes(values.len())];
        ty.encode(values, &mut bytes);
        ty.decode(&bytes, values);
    }
}

impl Merged {
    pub fn new(base: Tensor, update: Update) -> Merged {
        Merged { base, update, factors: Mutex::default() }
    }

    fn factors(&self) -> Result<Arc<DecodedUpdate>, Error> {
        let mut kept = self.factors.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(factors) = &*kept {
            return Ok(factors.clone());
        }
        let Update { left, right, lengths, .. } = &self.update;
        let rank = right.height();
        let mut bands = vec![[0.0; BAND]; self.unit().div_ceil(BAND) * rank];
        for (index, row) in right.values()?.chunks(self.unit()).enumerate() {
            for (band, columns) in row.chunks(BAND).enumerate() {
                bands[band * rank + index][..columns.len()].copy_from_slice(columns);
            }
        }
        let lengths = lengths.as_ref().map(Raw::values).transpose()?;
        Ok(kept.insert(Arc::new(DecodedUpdate { left: left.values()?, right: bands, lengths })).clone())
    }

    /// Gives `apply` each value of these rows with its update.
    fn each(
        &self,
        factors: &DecodedUpdate,
        first_row: usize,
        out: &mut [f32],
        apply: impl Fn(&mut f32, f32),
    ) {
        let rank = self.update.right.height();
        let scale = self.update.scale;
        let left = &factors.left[first_row * rank..];
        let width = self.unit();
        wide(
            #[inline(always)]
            || {
                for (band, right) in factors.right.chunks_exact(rank).enumerate() {
                    for (row, left) in zip(out.chunks_exact_mut(width), left.chunks_exact(rank)) {
                        zip(&mut row[band * BAND..], row_times_band(left, right))
                            .for_each(|(out, sum)| apply(out, sum * scale));
                    }
                }
            },
        );
    }
}

#[inline(always)]
fn row_times_band(left: &[f32], right: &[[f32; BAND]]) -> [f32; BAND] {
    let mut sums = [0.0; BAND];
    for (left, right) in zip(left, right) {
        for (sum, right) in zip(&mut sums, right) {
            *sum = left.mul_add(*right, *sum);
        }
    }
    sums
}

fn length(row: &[f32]) -> f32 {
    let mut sums = [0.0_f64; 8];
    for values in row.chunks(8) {
        zip(&mut sums, values).for_each(|(sum, value)| *sum += f64::from(*value).powi(2));
    }
    sums.iter().sum::<f64>().sqrt() as f32
}

impl Decoder for Merged {
    fn unit(&self) -> usize {
        self.update.right.width()
    }

    fn decode(&self, rows: Range<usize>, out: &mut [f32]) -> Result<(), Error> {
        let factors = self.factors()?;
        let ty = self.base.float_type();
        self.base.read(rows.start * self.unit(), out)?;
        if self.update.is_rounded_first {
            let mut updates = vec![0.0; out.len()];
            self.each(&factors, rows.start, &mut updates, |out, update| *out = update);
            round(ty, &mut updates);
            zip(&mut *out, updates).for_each(|(out, update)| *out += update);
        } else {
            self.each(&factors, rows.start, out, |out, update| *out += update);
        }
        if let Some(lengths) = &factors.lengths {
            for (row, wanted) in zip(out.chunks_exact_mut(self.unit()), &lengths[rows]) {
                let factor = wanted / length(row);
                row.iter_mut().for_each(|value| *value *= factor);
            }
        }
        round(ty, out);
        Ok(())
    }

    fn spans(&self, rows: Range<usize>) -> Vec<StoredSpan<'_>> {
        self.base.spans(rows.start * self.unit()..rows.end * self.unit())
    }

    fn forget(&self) {
        *self.factors.lock().unwrap_or_else(PoisonError::into_inner) = None;
        for raw in [&self.update.left, &self.update.right] {
            raw.file.release(raw.extent(0..raw.len()));
        }
    }
}

/// An adapter's copy of a whole tensor, in its base's type.
pub struct RoundedCopy(pub Raw, pub BlockType);

impl Decoder for RoundedCopy {
    fn unit(&self) -> usize {
        1
    }

    fn decode(&self, values: Range<usize>, out: &mut [f32]) -> Result<(), Error> {
        self.0.decode(values, out)?;
        round(Some(self.1), out);
        Ok(())
    }

    fn spans(&self, values: Range<usize>) -> Vec<StoredSpan<'_>> {
        self.0.spans(values)
    }
}
