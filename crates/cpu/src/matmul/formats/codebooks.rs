//! The types whose codes are entries of a codebook. A panel keeps the indices, and a kernel loads each entry.
//!
//! All are stored alike: the indices, a nibble `n` for each multiplier `2n + 1`, and a word of signs for each run.
//! That is at most 4 bytes more than a GGUF block. The indices are one stream of bits, each entry's 16 lanes
//! together, which the integer units take apart ahead of the vector units.

use std::array::from_fn;

use hf2q_quant::codebook;

use super::{EACH_BYTE, PanelBlock, PanelFormat, copy_words, read, runs};
use crate::matmul::shapes::{BlockShape, Centred8x32, Centred16x16, Centred16x16Big};
use crate::simd::{LANES, Simd, unrolled};

pub trait Codebook {
    type Shape: BlockShape;
    /// Each entry's places in `VALUES`: a quad's in the low nibbles, and any second quad's in the high ones.
    const ENTRIES: &'static [u32];
    /// Magnitudes, if there are signs. Then place `i + 8` is the negative of place `i`.
    const VALUES: [i8; 8];
    const ENTRY_QUADS: usize = 2;
    /// 8 or 16.
    const MULTIPLIERS: usize;
    const HAS_SIGNS: bool = true;
    /// Multiplies the block's scale.
    const UNIT: f32;

    const INDEX_BITS: usize = Self::ENTRIES.len().ilog2() as usize;
    const INDICES: usize = 64 / Self::ENTRY_QUADS;
    const HIGH_AT: usize = Self::INDICES / 4;
    const MULTIPLIERS_AT: usize = Self::INDICES * Self::INDEX_BITS / 32;
    const SIGNS_AT: usize = Self::MULTIPLIERS_AT + Self::MULTIPLIERS / 8;

    /// Returns the block's scale.
    fn split(stored: &[u8], fields: CodebookFields) -> u16;
}

/// Each is a little-endian stream of bits, in the order of the columns.
pub struct CodebookFields<'a> {
    multipliers: &'a mut [u32],
    high: &'a mut [u32],
    low: &'a mut [u32],
    signs: &'a mut [u32],
}

pub struct Indexed<C>(C);

impl<C: Codebook> PanelFormat for Indexed<C> {
    type Shape = C::Shape;
    const WORDS: usize = C::SIGNS_AT + if C::HAS_SIGNS { 8 } else { 0 };
    const VALUES: Option<[i8; 16]> = {
        let mut values = [0; 16];
        let mut place = 0;
        while place < 8 {
            values[place] = C::VALUES[place];
            values[place + 8] = -C::VALUES[place];
            place += 1;
        }
        Some(values)
    };
    const OFFSET: u8 = C::Shape::LARGEST as u8;
    /// Decoding is most of the work.
    const STREAMED_ROWS: usize = 1;

    #[inline(always)]
    fn regroup(stored: &[u8], words: &mut [u32]) -> [u16; 2] {
        let (rest, signs) = words.split_at_mut(C::SIGNS_AT);
        let (rest, multipliers) = rest.split_at_mut(C::MULTIPLIERS_AT);
        let (low, high) = rest.split_at_mut(C::HIGH_AT);
        let scale = C::split(stored, CodebookFields { multipliers, high, low, signs });
        for signs in signs.iter_mut() {
            *signs = runs::by_quad(*signs);
        }
        // Each four groups' nibbles go to different bytes, or, when two groups share one, to different halves.
        for word in multipliers {
            let places = if C::MULTIPLIERS < C::Shape::GROUPS {
                [0, 4, 1, 5, 2, 6, 3, 7]
            } else {
                [0, 2, 4, 6, 1, 3, 5, 7]
            };
            *word = (0..8).fold(0, |moved, nth| moved | (*word >> (4 * nth) & 0xf) << (4 * places[nth]));
        }
        [scale, 0]
    }

    /// Joins each index's low byte and high bits.
    fn finish(lines: &mut [[u32; LANES]]) {
        const BOTH_LANES: u64 = 1 << 32 | 1;
        let bits = C::INDEX_BITS;
        // The most indices at their most bits, and room for a last whole store.
        let mut stream = [0; 64 * LANES * 9 / 8 + 8];
        for nth in 0..C::INDICES {
            let high_bit = nth * (bits - 8);
            // Two lanes at a time.
            let [low, high]: [[u64; LANES / 2]; 2] =
                bytemuck::cast([lines[nth / 4], lines[C::HIGH_AT + high_bit / 32]]);
            let mut pairs = [0; LANES / 2];
            for (pair, (low, high)) in pairs.iter_mut().zip(low.into_iter().zip(high)) {
                let highs = high >> (high_bit % 32) & (((1 << (bits - 8)) - 1) * BOTH_LANES);
                let indices = low >> (nth % 4 * 8) & (0xff * BOTH_LANES) | highs << 8;
                *pair = (indices | indices >> (32 - bits)) & 0xffff_ffff;
            }
            let target = &mut stream[nth * 2 * bits..][..2 * bits + 8];
            for (half, &[a, b, c, d]) in pairs.as_chunks().0.iter().enumerate() {
                let first = a | b << (2 * bits);
                let rest = first >> (bits / 2 * 8) | (c | d << (2 * bits)) << (bits % 2 * 4);
                target[half * bits..][..8].copy_from_slice(&first.to_le_bytes());
                target[half * bits + bits / 2..][..8].copy_from_slice(&rest.to_le_bytes());
            }
        }
        copy_words(&stream, 0, lines[..C::MULTIPLIERS_AT].as_flattened_mut());
    }

    #[inline(always)]
    fn scale<S: Simd>(s: S, block: PanelBlock, _part: usize) -> S::F32 {
        s.mul(block.half(s, 0), s.splat(C::UNIT))
    }

    #[inline(always)]
    fn multipliers<S: Simd>(s: S, block: PanelBlock, four: usize) -> S::Int {
        let nibbles = if C::MULTIPLIERS < C::Shape::GROUPS {
            let two =
                s.and(s.shift_right(block.word(s, C::MULTIPLIERS_AT), 4 * four), s.int_splat(0x000f_000f));
            s.or(two, s.shift_left(two, 8))
        } else {
            block.bits(s, C::MULTIPLIERS_AT + four / 2, four % 2 * 4, 0xf)
        };
        s.or(s.shift_left(nibbles, 1), s.int_splat(EACH_BYTE))
    }

    #[inline(always)]
    fn codes<S: Simd>(s: S, block: PanelBlock, run: usize, quad: usize) -> S::Int {
        let nth = (8 * run + quad) / C::ENTRY_QUADS;
        let stream: &[u8] = bytemuck::cast_slice(block.words);
        let fields = &stream[nth * 2 * C::INDEX_BITS..][..2 * C::INDEX_BITS + 4];
        let mut fours = [0; 4];
        unrolled!(four in 4, 4 => {
            let first = 4 * four * C::INDEX_BITS;
            fours[four] = u64::from_le(read(fields, first / 8)) >> (first % 8);
        });
        let mut places = s.gather(C::ENTRIES, fours);
        if const { C::ENTRY_QUADS > 1 } {
            places = s.byte_bits(places, quad % 2 * 4, 0xf);
        }
        if C::HAS_SIGNS {
            s.or(places, s.shift_left(block.bits(s, C::SIGNS_AT + run, quad, 1), 3))
        } else {
            places
        }
    }
}

/// The entries of a codebook of magnitudes, which are `values` times `factor`.
const fn entries<const N: usize, const LEN: usize>(
    book: &[[u8; LEN]; N],
    values: [i8; 8],
    factor: u8,
) -> [u32; N] {
    let mut entries = [0; N];
    let mut at = 0;
    while at < N * LEN {
        let entry = at / LEN;
        let column = at % LEN;
        let mut place = 0;
        while values[place] as u8 * factor != book[entry][column] {
            place += 1;
        }
        entries[entry] |= (place as u32) << nibble_of(column);
        at += 1;
    }
    entries
}

const fn nibble_of(column: usize) -> usize {
    column % 4 * 8 + column / 4 * 4
}

/// A run's signs, from four fields of seven that each imply an eighth.
#[inline(always)]
fn full_signs(sevens: [u32; 4]) -> u32 {
    u32::from_le_bytes(sevens.map(|seven| codebook::signs(seven as u8 & 0x7f)))
}

/// Takes apart the words of the XXS types, each with a run's signs and then its multiplier.
#[inline(always)]
fn split_signs(words: [u32; 8], multipliers: &mut [u32], signs: &mut [u32]) {
    multipliers[0] = (0..8).fold(0, |nibbles, run| nibbles | words[run] >> 28 << (4 * run));
    signs.copy_from_slice(&words.map(|word| full_signs(from_fn(|nth| word >> (7 * nth)))));
}

const IQ2_VALUES: [i8; 8] = [8, 25, 43, 0, 0, 0, 0, 0];

pub struct Iq2Xxs;

impl Codebook for Iq2Xxs {
    type Shape = Centred16x16Big;
    const ENTRIES: &'static [u32] = &entries(&codebook::IQ2_XXS, IQ2_VALUES, 1);
    const VALUES: [i8; 8] = IQ2_VALUES;
    const MULTIPLIERS: usize = 8;
    const UNIT: f32 = 0.125;

    #[inline(always)]
    fn split(stored: &[u8], CodebookFields { multipliers, low, signs, .. }: CodebookFields) -> u16 {
        let runs: [[u32; 2]; 8] = read(stored, 2);
        low.copy_from_slice(&runs.map(|run| run[0]));
        split_signs(runs.map(|run| run[1]), multipliers, signs);
        read(stored, 0)
    }
}

pub struct Iq2Xs;

impl Codebook for Iq2Xs {
    type Shape = Centred16x16Big;
    const ENTRIES: &'static [u32] = &entries(&codebook::IQ2_XS, IQ2_VALUES, 1);
    const VALUES: [i8; 8] = IQ2_VALUES;
    const MULTIPLIERS: usize = 16;
    const UNIT: f32 = 0.125;

    #[inline(always)]
    fn split(stored: &[u8], CodebookFields { multipliers, high, low, signs }: CodebookFields) -> u16 {
        // Nine bits of index, then seven of signs.
        let runs: [[u16; 4]; 8] = read(stored, 2);
        low.copy_from_slice(&runs.map(|run| u32::from_le_bytes(run.map(|entry| entry as u8))));
        high[0] = runs.as_flattened().iter().rfold(0, |bits, entry| bits << 1 | u32::from(entry >> 8 & 1));
        signs.copy_from_slice(&runs.map(|run| full_signs(run.map(|entry| u32::from(entry >> 9)))));
        copy_words(stored, 66, multipliers);
        read(stored, 0)
    }
}

pub struct Iq2S;

impl Codebook for Iq2S {
    type Shape = Centred16x16Big;
    const ENTRIES: &'static [u32] = &entries(&codebook::IQ2_S, IQ2_VALUES, 1);
    const VALUES: [i8; 8] = IQ2_VALUES;
    const MULTIPLIERS: usize = 16;
    const UNIT: f32 = 0.125;

    #[inline(always)]
    fn split(stored: &[u8], CodebookFields { multipliers, high, low, signs }: CodebookFields) -> u16 {
        copy_fields(stored, [low, signs, high, multipliers])
    }
}

/// For a block that has its scale, and then these fields as they are.
#[inline(always)]
fn copy_fields(stored: &[u8], fields: [&mut [u32]; 4]) -> u16 {
    let mut at = 2;
    for field in fields {
        copy_words(stored, at, field);
        at += size_of_val(field);
    }
    read(stored, 0)
}

pub struct Iq3Xxs;

impl Codebook for Iq3Xxs {
    type Shape = Centred16x16;
    const ENTRIES: &'static [u32] = &entries(&codebook::IQ3_XXS, Self::VALUES, 2);
    /// Halved, which lets a narrow sum take a whole group.
    const VALUES: [i8; 8] = [2, 6, 10, 14, 18, 22, 26, 31];
    const ENTRY_QUADS: usize = 1;
    const MULTIPLIERS: usize = 8;
    const UNIT: f32 = 0.5;

    #[inline(always)]
    fn split(stored: &[u8], CodebookFields { multipliers, low, signs, .. }: CodebookFields) -> u16 {
        copy_words(stored, 2, low);
        split_signs(read(stored, 66), multipliers, signs);
        read(stored, 0)
    }
}

pub struct Iq3S;

impl Codebook for Iq3S {
    type Shape = Centred8x32;
    const ENTRIES: &'static [u32] = &entries(&codebook::IQ3_S, Self::VALUES, 1);
    const VALUES: [i8; 8] = [1, 3, 5, 7, 9, 11, 13, 15];
    const ENTRY_QUADS: usize = 1;
    const MULTIPLIERS: usize = 8;
    const UNIT: f32 = 1.0;

    #[inline(always)]
    fn split(stored: &[u8], CodebookFields { multipliers, high, low, signs }: CodebookFields) -> u16 {
        copy_fields(stored, [low, high, signs, multipliers])
    }
}

/// In eighths: -1, 0 and 1 shifted up by an eighth, and then shifted down.
const IQ1_VALUES: [i8; 8] = [-7, 1, 9, 0, -9, -1, 7, 0];

/// The codebook twice, with the direction of the shift as the index's top bit.
static IQ1_ENTRIES: [u32; 4096] = {
    let mut entries = [0; 4096];
    let mut at = 0;
    while at < 4096 * 8 {
        let entry = at / 8;
        let column = at % 8;
        let place = (codebook::IQ1[entry % 2048][column] + 1) as usize + entry / 2048 * 4;
        entries[entry] |= (place as u32) << nibble_of(column);
        at += 1;
    }
    entries
};

pub type Iq1S = Iq1<8>;
pub type Iq1M = Iq1<16>;

pub struct Iq1<const MULTIPLIERS: usize>;

impl<const MULTIPLIERS: usize> Codebook for Iq1<MULTIPLIERS> {
    type Shape = Centred16x16;
    const ENTRIES: &'static [u32] = &IQ1_ENTRIES;
    const VALUES: [i8; 8] = IQ1_VALUES;
    const MULTIPLIERS: usize = MULTIPLIERS;
    const HAS_SIGNS: bool = false;
    const UNIT: f32 = 0.125;

    #[inline(always)]
    fn split(stored: &[u8], CodebookFields { multipliers, high, low, .. }: CodebookFields) -> u16 {
        // Four fields of three bits, as nibbles.
        let widen = |bits: u16| (0..4).fold(0, |nibbles, nth| nibbles | (bits >> (3 * nth) & 7) << (4 * nth));
        if MULTIPLIERS == 16 {
            copy_words(stored, 0, low);
            copy_words(stored, 32, high);
            // Each has four multipliers, and then a quarter of the scale.
            let scales: [u16; 4] = read(stored, 48);
            bytemuck::cast_slice_mut(multipliers).copy_from_slice(&scales.map(widen));
            return scales.iter().rfold(0, |scale, bits| scale << 4 | bits >> 12);
        }
        copy_words(stored, 2, low);
        // Each has a run's high bits, its multiplier, and the direction of its shift.
        let runs: [u16; 8] = read(stored, 34);
        bytemuck::cast_slice_mut(high).copy_from_slice(&runs.map(|run| widen(run) | ((run >> 15) * 0x8888)));
        multipliers[0] = runs.iter().rfold(0, |nibbles, run| nibbles << 4 | u32::from(run >> 12 & 7));
        read(stored, 0)
    }
}
