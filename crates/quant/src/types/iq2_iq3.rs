//! The IQ2 and IQ3 types. A weight is a magnitude from a codebook point, a sign, and its group's
//! scale, which is an odd multiple (stored in 4 bits) of the block's f16 unit.
//!
//! | type | after the unit |
//! | --- | --- |
//! | `iq2_xxs` | for each 32 weights, four indices, then a word of four 7-bit signs and the multiple |
//! | `iq2_xs` | for each 8, 9 bits of index and 7 of signs; a multiple for each 16 |
//! | `iq2_s` | 32 low bytes of indices, 32 bytes of signs, the indices' high bit pairs; a multiple for each 16 |
//! | `iq3_xxs` | 64 indices; for each 32 weights, a word as in `iq2_xxs` |
//! | `iq3_s` | 64 low bytes of indices, their ninth bits, 32 bytes of signs; a multiple for each 32 |

use std::iter::zip;

use super::{LEN, to_odd_multiples};
use crate::bits::{pack, read_f16, spread_bits, unpack, write_f16};
use crate::codebook::{self, signs};
use crate::search::lattice::magnitudes::{Again, FitMagnitudes, MagnitudeSettings};
use crate::search::lattice::{Cells, neighbours};
use crate::search::{EncoderInput, ErrorWeights, NEGLIGIBLE};
use crate::{BlockType, lanes};

#[derive(Clone, Copy, PartialEq)]
pub enum LatticeType {
    Iq2Xxs,
    Iq2Xs,
    Iq2S,
    Iq3Xxs,
    Iq3S,
}

/// A block's fields, a byte each. A type with fewer indices or multiples uses the first.
#[derive(Clone, Copy)]
pub struct LatticeFields {
    low_indices: [u8; 64],
    high_indices: [u8; 64],
    /// Bit `i` of a byte is set if weight `i` of its eight is negative.
    pub signs: [u8; 32],
    pub multiples: [u8; 16],
}

impl LatticeFields {
    pub const ZERO: LatticeFields =
        LatticeFields { low_indices: [0; 64], high_indices: [0; 64], signs: [0; 32], multiples: [0; 16] };

    pub fn set_index(&mut self, cell: usize, index: u16) {
        [self.low_indices[cell], self.high_indices[cell]] = index.to_le_bytes();
    }

    fn read_word(&mut self, group: usize, word: &[u8]) {
        let word = u32::from_le_bytes(word.as_chunks().0[0]);
        for nth in 0..4 {
            self.signs[4 * group + nth] = signs((word >> (7 * nth)) as u8);
        }
        self.multiples[group] = (word >> 28) as u8;
    }

    fn word(&self, group: usize) -> [u8; 4] {
        let signs = self.signs[4 * group..][..4].iter().rev();
        signs
            .fold(u32::from(self.multiples[group]), |word, signs| word << 7 | u32::from(signs & 0x7f))
            .to_le_bytes()
    }

    /// The reference's `iq3_s` leaves no room for the low bytes and signs of a group of zeros, so the
    /// later groups of such a block decode wrongly. Equal bytes need the same fault.
    fn close_gaps(&mut self, searched: &[bool]) {
        for group in (0..8).rev().filter(|group| !searched[*group]) {
            self.low_indices[8 * group..].rotate_left(8);
            self.signs[4 * group..].rotate_left(4);
        }
    }

    /// Reads what follows the unit.
    #[inline(always)]
    fn read(kind: LatticeType, body: &[u8]) -> LatticeFields {
        let mut fields = LatticeFields::ZERO;
        match kind {
            LatticeType::Iq2Xxs => {
                for (group, bytes) in body.chunks_exact(8).enumerate() {
                    fields.low_indices[4 * group..][..4].copy_from_slice(&bytes[..4]);
                    fields.read_word(group, &bytes[4..]);
                }
            }
            LatticeType::Iq2Xs => {
                for (nth, &[low, high]) in body[..64].as_chunks().0.iter().enumerate() {
                    fields.low_indices[nth] = low;
                    fields.high_indices[nth] = high & 1;
                    fields.signs[nth] = signs(high >> 1);
                }
                unpack::<4, 1>(&body[64..], 0, &mut fields.multiples);
            }
            LatticeType::Iq2S => {
                fields.low_indices[..32].copy_from_slice(&body[..32]);
                fields.signs.copy_from_slice(&body[32..64]);
                unpack::<2, 1>(&body[64..72], 0, &mut fields.high_indices);
                unpack::<4, 1>(&body[72..], 0, &mut fields.multiples);
            }
            LatticeType::Iq3Xxs => {
                fields.low_indices.copy_from_slice(&body[..64]);
                for (group, word) in body[64..].chunks_exact(4).enumerate() {
                    fields.read_word(group, word);
                }
            }
            LatticeType::Iq3S => {
                fields.low_indices.copy_from_slice(&body[..64]);
                unpack::<1, 1>(&body[64..72], 0, &mut fields.high_indices);
                fields.signs.copy_from_slice(&body[72..104]);
                unpack::<4, 1>(&body[104..], 0, &mut fields.multiples);
            }
        }
        fields
    }

    fn write(&self, kind: LatticeType, body: &mut [u8]) {
        match kind {
            LatticeType::Iq2Xxs => {
                for (group, bytes) in body.chunks_exact_mut(8).enumerate() {
                    bytes[..4].copy_from_slice(&self.low_indices[4 * group..][..4]);
                    bytes[4..].copy_from_slice(&self.word(group));
                }
            }
            LatticeType::Iq2Xs => {
                for (nth, pair) in body[..64].as_chunks_mut().0.iter_mut().enumerate() {
                    *pair = [self.low_indices[nth], self.high_indices[nth] | self.signs[nth] << 1];
                }
                pack::<4, 1>(&self.multiples, 0, &mut body[64..]);
            }
            LatticeType::Iq2S => {
                body[..32].copy_from_slice(&self.low_indices[..32]);
                body[32..64].copy_from_slice(&self.signs);
                pack::<2, 1>(&self.high_indices, 0, &mut body[64..72]);
                pack::<4, 1>(&self.multiples, 0, &mut body[72..]);
            }
            LatticeType::Iq3Xxs => {
                body[..64].copy_from_slice(&self.low_indices);
                for (group, word) in body[64..].as_chunks_mut().0.iter_mut().enumerate() {
                    *word = self.word(group);
                }
            }
            LatticeType::Iq3S => {
                body[..64].copy_from_slice(&self.low_indices);
                pack::<1, 1>(&self.high_indices, 0, &mut body[64..72]);
                body[72..104].copy_from_slice(&self.signs);
                pack::<4, 1>(&self.multiples, 0, &mut body[104..]);
            }
        }
    }
}

impl LatticeType {
    pub fn of(ty: BlockType) -> Option<Self> {
        match ty {
            BlockType::IQ2XXS => Some(Self::Iq2Xxs),
            BlockType::IQ2XS => Some(Self::Iq2Xs),
            BlockType::IQ2S => Some(Self::Iq2S),
            BlockType::IQ3XXS => Some(Self::Iq3Xxs),
            BlockType::IQ3S => Some(Self::Iq3S),
            _ => None,
        }
    }

    /// Each point's magnitudes, by its index.
    pub fn points(self) -> Vec<&'static [u8]> {
        match self {
            Self::Iq2Xxs => codebook::IQ2_XXS.as_flattened().chunks(8).collect(),
            Self::Iq2Xs => codebook::IQ2_XS.as_flattened().chunks(8).collect(),
            Self::Iq2S => codebook::IQ2_S.as_flattened().chunks(8).collect(),
            Self::Iq3Xxs => codebook::IQ3_XXS.as_flattened().chunks(4).collect(),
            Self::Iq3S => codebook::IQ3_S.as_flattened().chunks(4).collect(),
        }
    }

    /// What a magnitude of one is worth, in units.
    fn least(self) -> f32 {
        match self {
            Self::Iq2Xxs | Self::Iq2Xs | Self::Iq2S => 0.125,
            Self::Iq3Xxs => 0.25,
            Self::Iq3S => 1.0,
        }
    }

    /// Stores what a magnitude of one is worth at the lowest multiple, and gives what a reader will find.
    pub fn write_unit(self, worth: f32, block: &mut [u8]) -> f32 {
        write_f16(worth / self.least(), block);
        read_f16(block) * self.least()
    }

    pub fn write_fields(self, fields: &LatticeFields, block: &mut [u8]) {
        fields.write(self, &mut block[2..]);
    }

    /// The weights that share a scale.
    pub fn group(self) -> usize {
        if matches!(self, LatticeType::Iq2Xs | LatticeType::Iq2S) { 16 } else { 32 }
    }

    pub(crate) fn decode(self, block_bytes: usize, bytes: &[u8], values: &mut [f32]) {
        let blocks = zip(bytes.chunks_exact(block_bytes), values.as_chunks_mut().0);
        match self {
            LatticeType::Iq2Xxs => self.decode_blocks(&codebook::IQ2_XXS, blocks),
            LatticeType::Iq2Xs => self.decode_blocks(&codebook::IQ2_XS, blocks),
            LatticeType::Iq2S => self.decode_blocks(&codebook::IQ2_S, blocks),
            LatticeType::Iq3Xxs => self.decode_blocks(&codebook::IQ3_XXS, blocks),
            LatticeType::Iq3S => self.decode_blocks(&codebook::IQ3_S, blocks),
        }
    }

    fn decode_blocks<'a, const N: usize>(
        self,
        points: &[[u8; N]],
        blocks: impl Iterator<Item = (&'a [u8], &'a mut [f32; LEN])>,
    ) {
        for (block, out) in blocks {
            let unit = read_f16(block) * self.least();
            let fields = LatticeFields::read(self, &block[2..]);
            let mut codes = [0; LEN];
            for (point, (low, high)) in
                zip(codes.as_chunks_mut().0, zip(fields.low_indices, fields.high_indices))
            {
                *point = points[usize::from(u16::from_le_bytes([low, high]))];
            }
            for (codes, signs) in zip(codes.as_chunks_mut().0, fields.signs) {
                // No magnitude is zero, so negating the bytes carries nothing between them.
                let negative = spread_bits(signs);
                *codes = ((u64::from_le_bytes(*codes) ^ (negative * 0xff)) + negative).to_le_bytes();
            }
            for (nth, (codes, out)) in zip(codes.as_chunks::<16>().0, out.as_chunks_mut::<16>().0).enumerate()
            {
                let scale = unit
                    * f32::from(2 * fields.multiples[if self.group() == 16 { nth } else { nth / 2 }] + 1);
                for (value, code) in zip(out, codes) {
                    *value = scale * f32::from(code.cast_signed());
                }
            }
        }
    }

    fn search(self, rows: EncoderInput) -> Cells {
        let settings = |table, reach, step, negligible, again| MagnitudeSettings {
            table,
            reach,
            step,
            even_signs: self.has_even_signs(),
            negligible,
            again,
        };
        let settings = match self {
            LatticeType::Iq2Xxs => settings(&neighbours::IQ2_XXS, 6, 0.1, NEGLIGIBLE, Again::Always),
            LatticeType::Iq2Xs => settings(&neighbours::IQ2_XS, 9, 0.1, NEGLIGIBLE, Again::Moved),
            LatticeType::Iq2S => settings(&neighbours::IQ2_S, 9, 0.1, 1e-8, Again::Moved),
            LatticeType::Iq3Xxs => settings(&neighbours::IQ3_XXS, 15, 0.2, 1e-8, Again::Moved),
            LatticeType::Iq3S => settings(&neighbours::IQ3_S, 9, 0.2, f32::from_bits(1), Again::All),
        };
        let weights = match self {
            LatticeType::Iq2Xxs | LatticeType::Iq2Xs => {
                ErrorWeights::Scaled(rows.importance_or_ones(), rows.variances(LEN, 1.0))
            }
            LatticeType::Iq2S => rows
                .scaled_weights(LEN, 2.0)
                .unwrap_or_else(|| ErrorWeights::SquareAndVariance(rows.variances(LEN, 0.5))),
            LatticeType::Iq3Xxs | LatticeType::Iq3S => {
                rows.scaled_weights(LEN, 2.0).unwrap_or(ErrorWeights::Square)
            }
        };
        let source = &rows.in_groups(self.group(), weights);
        match self {
            LatticeType::Iq3Xxs | LatticeType::Iq3S => {
                lanes::run(rows.isa, FitMagnitudes::<4> { source, settings })
            }
            _ => lanes::run(rows.isa, FitMagnitudes::<8> { source, settings }),
        }
    }

    /// Whether an even number of each eight weights must be negative.
    pub fn has_even_signs(self) -> bool {
        !matches!(self, LatticeType::Iq2S | LatticeType::Iq3S)
    }

    /// The reference stretches the unit by this much after the search.
    fn stretch(self) -> f32 {
        match self {
            LatticeType::Iq2Xxs | LatticeType::Iq2Xs => 1.0,
            LatticeType::Iq2S => 0.9875,
            LatticeType::Iq3Xxs => 1.0125,
            LatticeType::Iq3S => 1.033,
        }
    }

    pub(crate) fn encode(self, block_bytes: usize, rows: EncoderInput, bytes: &mut [u8]) {
        let found = self.search(rows);
        let groups = LEN / self.group();
        let cells = found.indices.len() / (rows.values.len() / LEN);
        for (nth, block) in bytes.chunks_exact_mut(block_bytes).enumerate() {
            let mut fields = LatticeFields::ZERO;
            let unit = to_odd_multiples(&found.scales[nth * groups..][..groups], 15, &mut fields.multiples);
            if unit.is_some() || !self.has_even_signs() {
                for (cell, index) in found.indices[nth * cells..][..cells].iter().enumerate() {
                    fields.set_index(cell, *index);
                }
                fields.signs = found.signs.as_chunks().0[nth];
            }
            if self == LatticeType::Iq3S {
                fields.close_gaps(&found.searched[nth * groups..][..groups]);
            }
            write_f16(unit.unwrap_or(0.0) * self.stretch(), block);
            self.write_fields(&fields, block);
        }
    }
}
