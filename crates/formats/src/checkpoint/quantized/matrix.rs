//! The one formula behind every quantized layout: `(code - zero) · scale`, or `code · scale + bias`.
//!
//! Invariant: values are computed in f32, in the order of the layout's own library, and are not rounded
//! to the scales' type.

use std::iter::zip;
use std::ops::Range;

use hf2q_quant::{BlockType, pack_mxfp4, pack_nvfp4};

use super::plane::{Packing, Plane};
use super::unreadable;
use crate::Error;
use crate::checkpoint::decoder::{Decoder, StoredSpan};
use crate::checkpoint::raw::Raw;
use crate::checkpoint::wide::wide;
use crate::checkpoint::{Element, QuantScheme, Storage};

/// A stored factor, or its reciprocal.
pub struct ScaleFactor {
    /// One value, or one for each matrix of a stack.
    pub raw: Raw,
    pub is_reciprocal: bool,
}

impl ScaleFactor {
    fn stored(&self, matrix: usize) -> Result<f32, Error> {
        let index = matrix % self.raw.len();
        let mut value = [0.0];
        self.raw.decode(index..index + 1, &mut value)?;
        Ok(value[0])
    }

    fn single(&self) -> Result<f32, Error> {
        self.stored(0).map(|stored| if self.is_reciprocal { 1.0 / stored } else { stored })
    }
}

/// What turns a group's codes into values, besides its scale.
pub enum Offset {
    /// The zero point is this number, plus the table's if there is one.
    Zero(f32, Option<Plane>),
    Bias(Plane),
}

/// A quantized matrix, or a stack of them.
pub struct QuantizedMatrix {
    pub name: String,
    pub scheme: QuantScheme,
    pub shape: Vec<usize>,
    pub codes: Plane,
    pub scales: Plane,
    /// The columns that share a scale.
    pub group: usize,
    pub offset: Offset,
    /// Each column's group, where groups need not be runs of columns.
    pub group_of: Option<Raw>,
    pub global: Option<ScaleFactor>,
    pub input: Option<ScaleFactor>,
}

impl QuantizedMatrix {
    pub fn storage(&self) -> Storage {
        let bits = match self.codes.packing {
            Packing::Elements => 8,
            Packing::E2M1 | Packing::DownAwq => 4,
            Packing::Along(bits) | Packing::Down(bits) => bits as u8,
        };
        Storage::Quantized { scheme: self.scheme, bits }
    }

    /// Cuts a range of rows where one matrix of the stack ends.
    fn runs(&self, rows: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let height = self.shape[self.shape.len() - 2];
        (rows.start / height..rows.end.div_ceil(height)).map(move |matrix| {
            let first = matrix * height;
            (matrix, rows.start.saturating_sub(first)..height.min(rows.end - first))
        })
    }

    /// Each column's group, unless the groups are runs of columns after all.
    fn scattered_groups(&self) -> Result<Option<Vec<u32>>, Error> {
        let Some(raw) = &self.group_of else { return Ok(None) };
        let bytes = raw.bytes(0..raw.len())?;
        let groups: Vec<u32> = bytes.as_chunks().0.iter().map(|bytes| u32::from_le_bytes(*bytes)).collect();
        let is_all =
            |groups: &[u32], wanted: u32| groups.iter().fold(0, |any, group| any | group ^ wanted) == 0;
        // compressed-tensors leaves -1 where it has no order.
        if zip(groups.chunks(self.group), 0..).all(|(run, index)| is_all(run, index))
            || is_all(&groups, u32::MAX)
        {
            return Ok(None);
        }
        match groups.iter().fold(0, |most, group| most.max(*group)) as usize {
            most if most < self.scales.width => Ok(Some(groups)),
            most => {
                let cause = format!("names group {most}, of only {}", self.scales.width);
                Err(unreadable(
                    raw.file.path(),
                    format!("the g_idx of `{}` {cause}. Download it again", self.name),
                ))
            }
        }
    }

    fn decode_run(&self, matrix: usize, rows: &Range<usize>, out: &mut [f32]) -> Result<(), Error> {
        self.codes.read(matrix, rows, out)?;
        let mut scales = self.scales.values(matrix, rows)?;
        if let Some(global) = &self.global {
            match global.stored(matrix)? {
                divisor if global.is_reciprocal => scales.iter_mut().for_each(|scale| *scale /= divisor),
                factor => scales.iter_mut().for_each(|scale| *scale *= factor),
            }
        }
        let offsets = match &self.offset {
            Offset::Zero(zero, None) => vec![*zero; scales.len()],
            Offset::Zero(zero, Some(table)) => {
                table.values(matrix, rows)?.into_iter().map(|z| z + zero).collect()
            }
            Offset::Bias(table) => table.values(matrix, rows)?,
        };
        let groups = self.scales.width;
        let scattered = self.scattered_groups()?;
        let first_line = self.scales.lines(rows).start;
        for (row, out) in zip(rows.clone(), out.chunks_exact_mut(self.codes.width)) {
            let line = (row / self.scales.rows_per_line - first_line) * groups;
            let scales = &scales[line..][..groups];
            let offsets = &offsets[line..][..groups];
            match (&self.offset, &scattered) {
                (Offset::Bias(_), _) => {
                    by_group(out, self.group, scales, offsets, |q, scale, bias| q * scale + bias)
                }
                (_, None) => by_group(out, self.group, scales, offsets, |q, scale, zero| (q - zero) * scale),
                (_, Some(group_of)) => zip(out, group_of)
                    .for_each(|(q, group)| *q = (*q - offsets[*group as usize]) * scales[*group as usize]),
            }
        }
        Ok(())
    }
}

fn by_group(
    row: &mut [f32],
    group: usize,
    scales: &[f32],
    offsets: &[f32],
    value: impl Fn(f32, f32, f32) -> f32,
) {
    wide(
        #[inline(always)]
        || {
            for (codes, (scale, offset)) in zip(row.chunks_mut(group), zip(scales, offsets)) {
                // Sixteen at a time, since the compiler's own vector loop wants more than a small group has.
                let (whole, rest) = codes.as_chunks_mut::<16>();
                for codes in whole {
                    codes.iter_mut().for_each(|code| *code = value(*code, *scale, *offset));
                }
                rest.iter_mut().for_each(|code| *code = value(*code, *scale, *offset));
            }
        },
    );
}

impl Decoder for QuantizedMatrix {
    fn unit(&self) -> usize {
        self.codes.width
    }

    fn decode(&self, rows: Range<usize>, mut out: &mut [f32]) -> Result<(), Error> {
        for (matrix, rows) in self.runs(rows) {
            let (run, rest) = out.split_at_mut(rows.len() * self.unit());
            self.decode_run(matrix, &rows, run)?;
            out = rest;
        }
        Ok(())
    }

    fn spans(&self, rows: Range<usize>) -> Vec<StoredSpan<'_>> {
        let offsets = match &self.offset {
            Offset::Zero(_, table) => table.as_ref(),
            Offset::Bias(table) => Some(table),
        };
        let mut spans = Vec::new();
        for (matrix, rows) in self.runs(rows) {
            let planes = [&self.codes, &self.scales].into_iter().chain(offsets);
            spans.extend(planes.map(|plane| plane.span(matrix, &rows)));
        }
        let whole = self.group_of.iter().chain(self.global.iter().map(|factor| &factor.raw));
        spans.extend(whole.map(|raw| StoredSpan { raw, elements: 0..raw.len(), is_shared: true }));
        spans
    }

    fn exact_type(&self) -> Option<BlockType> {
        let is_plain = matches!(self.offset, Offset::Zero(0.0, None)) && self.group_of.is_none();
        let has_one_factor = self.global.as_ref().is_none_or(|global| global.raw.len() == 1);
        let ty = match self.scheme {
            QuantScheme::Mxfp4 => BlockType::MXFP4,
            QuantScheme::Nvfp4 => BlockType::NVFP4,
            QuantScheme::Fp8 if self.codes.raw.element == Element::E4M3 && self.scales.raw.len() == 1 => {
                BlockType::F8E4M3
            }
            _ => return None,
        };
        (is_plain && has_one_factor && self.unit().is_multiple_of(ty.block_len())).then_some(ty)
    }

    fn blocks(&self, rows: Range<usize>, out: &mut [u8]) -> Result<(), Error> {
        let part = |plane: &Plane| rows.start * plane.raw.width()..rows.end * plane.raw.width();
        let codes = self.codes.raw.bytes(part(&self.codes))?;
        match self.scheme {
            QuantScheme::Mxfp4 => pack_mxfp4(&codes, &self.scales.raw.bytes(part(&self.scales))?, out),
            QuantScheme::Nvfp4 => pack_nvfp4(&codes, &self.scales.raw.bytes(part(&self.scales))?, out),
            _ => out.copy_from_slice(&codes),
        }
        Ok(())
    }

    fn has_global_scale(&self) -> bool {
        self.exact_type().is_some() && (self.global.is_some() || self.scheme == QuantScheme::Fp8)
    }

    fn global_scale(&self) -> Result<f32, Error> {
        match &self.global {
            Some(global) => global.single(),
            None => Ok(self.scales.raw.values()?[0]),
        }
    }

    fn input_scale(&self) -> Result<Option<f32>, Error> {
        self.input.as_ref().map(ScaleFactor::single).transpose()
    }
}
