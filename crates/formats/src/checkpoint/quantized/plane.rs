//! One of the tables that make up a quantized matrix: its codes, scales, zero points or biases.

use std::iter::zip;
use std::ops::Range;

use crate::Error;
use crate::checkpoint::decoder::{Decoder, StoredSpan};
use crate::checkpoint::element::E2M1_PAIRS;
use crate::checkpoint::raw::Raw;
use crate::checkpoint::wide::wide;

/// Which of AWQ's nibbles holds each of eight rows.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// How a line's numbers lie in the stored tensor.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Packing {
    Elements,
    /// Two four-bit floats to a byte, the first in the low half.
    E2M1,
    /// Each row of the stored tensor is a little-endian stream of codes of this many bits.
    Along(usize),
    /// Each column of 32-bit words is such a stream, with one code for each line.
    Down(usize),
    /// `Down(4)`, with AWQ's order within a word.
    DownAwq,
}

/// For each matrix of a stack, lines of `width` numbers.
pub struct Plane {
    pub raw: Raw,
    pub packing: Packing,
    pub width: usize,
    /// The matrix's rows that share a line.
    pub rows_per_line: usize,
}

impl Plane {
    pub fn new(raw: Raw, packing: Packing, width: usize) -> Plane {
        Plane { raw, packing, width, rows_per_line: 1 }
    }

    pub fn elements(raw: Raw) -> Plane {
        Plane { width: raw.width(), raw, packing: Packing::Elements, rows_per_line: 1 }
    }

    /// The lines that these rows use.
    pub fn lines(&self, rows: &Range<usize>) -> Range<usize> {
        rows.start / self.rows_per_line..rows.end.div_ceil(self.rows_per_line)
    }

    /// The stored elements that hold these rows' lines.
    pub fn stored(&self, matrix: usize, rows: &Range<usize>) -> Range<usize> {
        let lines = self.lines(rows);
        let stored = match self.packing {
            Packing::Down(bits) => lines.start * bits / 32..(lines.end * bits).div_ceil(32),
            Packing::DownAwq => lines.start / 8..lines.end.div_ceil(8),
            _ => lines,
        };
        let height = self.raw.height();
        let width = self.raw.width();
        // A single table serves every matrix of a stack.
        let first = if self.raw.len() == height * width { 0 } else { matrix * height };
        (first + stored.start) * width..(first + stored.end) * width
    }

    pub fn span(&self, matrix: usize, rows: &Range<usize>) -> StoredSpan<'_> {
        let span = StoredSpan::of(&self.raw, self.stored(matrix, rows));
        StoredSpan { is_shared: span.is_shared || self.rows_per_line > 1, ..span }
    }

    pub fn values(&self, matrix: usize, rows: &Range<usize>) -> Result<Vec<f32>, Error> {
        let mut values = vec![0.0; self.lines(rows).len() * self.width];
        self.read(matrix, rows, &mut values)?;
        Ok(values)
    }

    /// Fills `out` with the lines that these rows use.
    pub fn read(&self, matrix: usize, rows: &Range<usize>, out: &mut [f32]) -> Result<(), Error> {
        let stored = self.stored(matrix, rows);
        if self.packing == Packing::Elements {
            return self.raw.decode(stored, out);
        }
        let bytes = self.raw.bytes(stored)?;
        let row_bytes = self.raw.width() * self.raw.element.bytes();
        let lines = self.lines(rows);
        for (index, out) in out.chunks_exact_mut(self.width).enumerate() {
            let from = |stored_row: usize| &bytes[stored_row * row_bytes..];
            let line = lines.start + index;
            match self.packing {
                Packing::Along(bits) => along(&from(index)[..row_bytes], bits, out),
                Packing::Down(bits) => {
                    down(from(line * bits / 32 - lines.start * bits / 32), line * bits % 32, bits, out)
                }
                Packing::DownAwq => down(from(line / 8 - lines.start / 8), 4 * AWQ_NIBBLES[line % 8], 4, out),
                _ => pairs(from(index), out),
            }
        }
        Ok(())
    }
}

fn pairs(bytes: &[u8], out: &mut [f32]) {
    let table = &*E2M1_PAIRS;
    zip(out.as_chunks_mut().0, bytes).for_each(|(pair, byte)| *pair = table[usize::from(*byte)]);
}

fn along(stream: &[u8], bits: usize, out: &mut [f32]) {
    match bits {
        1 => unpack::<1>(stream, out),
        2 => unpack::<2>(stream, out),
        3 => unpack::<3>(stream, out),
        4 => unpack::<4>(stream, out),
        5 => unpack::<5>(stream, out),
        6 => unpack::<6>(stream, out),
        7 => unpack::<7>(stream, out),
        _ => unpack::<8>(stream, out),
    }
}

/// Eight codes take `BITS` bytes.
fn unpack<const BITS: usize>(stream: &[u8], out: &mut [f32]) {
    let (whole, rest) = out.as_chunks_mut::<8>();
    wide(
        #[inline(always)]
        || zip(&mut *whole, stream.as_chunks::<BITS>().0).for_each(|(out, bytes)| *out = eight(bytes)),
    );
    let mut last = [0; BITS];
    zip(&mut last, &stream[whole.len() * BITS..]).for_each(|(last, byte)| *last = *byte);
    rest.copy_from_slice(&eight(&last)[..rest.len()]);
}

#[inline(always)]
fn eight<const BITS: usize>(bytes: &[u8; BITS]) -> [f32; 8] {
    let mut padded = [0; 8];
    padded[..BITS].copy_from_slice(bytes);
    let word = u64::from_le_bytes(padded);
    let mut codes = [0.0; 8];
    for (lane, code) in codes.iter_mut().enumerate() {
        // Each lane shifts a 32-bit word, so that the loop becomes one vector shift.
        let skipped = if BITS > 4 { lane / 4 * 4 } else { 0 };
        let part = (word >> (skipped * BITS)) as u32;
        *code = (part >> ((lane - skipped) * BITS) & ((1 << BITS) - 1)) as i32 as f32;
    }
    codes
}

/// The code at `shift` in each of a row of words. One that crosses a word's end goes on in the next row.
fn down(words: &[u8], shift: usize, bits: usize, out: &mut [f32]) {
    let (low, next) = words.as_chunks().0.split_at(out.len());
    let (high, spill) = if shift + bits > 32 { (next, u32::MAX) } else { (low, 0) };
    let mask = (1 << bits) - 1;
    let shift = shift as u32;
    wide(
        #[inline(always)]
        || {
            for (out, (low, high)) in zip(out, zip(low, high)) {
                let high = u32::from_le_bytes(*high).wrapping_shl(32 - shift) & spill;
                *out = ((u32::from_le_bytes(*low) >> shift | high) & mask) as i32 as f32;
            }
        },
    );
}
