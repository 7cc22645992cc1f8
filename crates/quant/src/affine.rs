//! `q4_k` and `q5_k`: eight groups of 32, each with a 6-bit scale and a 6-bit offset.
//!
//! A block is two f16 units (for the scales and for the offsets), 12 bytes of scales and offsets,
//! 32 bytes of fifth bits (`q5_k`; bit `g` belongs to group `g`), and 128 bytes of nibbles, in which
//! two neighbouring groups share 32 bytes. A weight is `scale·code − offset`.

use std::iter::zip;

use crate::float::{read_f16, write_f16};
use crate::lanes::{self, LANES, Lanes, nearest};

const GROUP: usize = 32;
const GROUPS: usize = 8;
const LEN: usize = GROUP * GROUPS;
const HEADER: usize = 16;
/// Blocks searched together, to fill the lanes.
const BATCH: usize = LANES / GROUPS;

const fn block_bytes(bits: usize) -> usize {
    HEADER + LEN * bits / 8
}

/// The eight scales and the eight offsets in bytes 4 to 15 of a `q4_k` or `q5_k` block.
#[inline(always)]
pub fn unpack_k_scales(packed: &[u8; 12]) -> ([u8; 8], [u8; 8]) {
    let (mut scales, mut offsets) = ([0; GROUPS], [0; GROUPS]);
    for g in 0..4 {
        scales[g] = packed[g] & 63;
        offsets[g] = packed[4 + g] & 63;
        scales[4 + g] = packed[8 + g] & 15 | packed[g] >> 6 << 4;
        offsets[4 + g] = packed[8 + g] >> 4 | packed[4 + g] >> 6 << 4;
    }
    (scales, offsets)
}

#[inline(always)]
fn pack_scales(scales: [u8; GROUPS], offsets: [u8; GROUPS], packed: &mut [u8]) {
    for g in 0..4 {
        packed[g] = scales[g] | scales[4 + g] >> 4 << 6;
        packed[4 + g] = offsets[g] | offsets[4 + g] >> 4 << 6;
        packed[8 + g] = scales[4 + g] & 15 | offsets[4 + g] << 4;
    }
}

/// Each group's scale and offset, as a reader of the block computes them.
#[inline(always)]
fn stored_lines(block: &[u8]) -> [(f32, f32); GROUPS] {
    let (scale_unit, offset_unit) = (read_f16(block), read_f16(&block[2..]));
    let (scales, offsets) = unpack_k_scales(&block[4..].as_chunks().0[0]);
    std::array::from_fn(|g| (scale_unit * f32::from(scales[g]), offset_unit * f32::from(offsets[g])))
}

pub fn decode<const BITS: usize>(bytes: &[u8], values: &mut [f32]) {
    for (block, out) in zip(bytes.chunks_exact(block_bytes(BITS)), values.chunks_exact_mut(LEN)) {
        let (fifths, nibbles) = block[HEADER..].split_at((BITS - 4) * GROUP);
        for (g, (out, (scale, offset))) in zip(out.chunks_exact_mut(GROUP), stored_lines(block)).enumerate() {
            let nibbles = &nibbles[g / 2 * GROUP..][..GROUP];
            for (j, value) in out.iter_mut().enumerate() {
                let fifth = if BITS == 5 { fifths[j] >> g & 1 } else { 0 };
                *value = scale * f32::from(nibbles[j] >> (g % 2 * 4) & 15 | fifth << 4) - offset;
            }
        }
    }
}

/// A group's best line so far, `scale·code + floor`, and the rounding that gave its codes:
/// `code = nearest(gain·(x − origin))`.
#[derive(Clone, Copy)]
struct Fit {
    scale: Lanes,
    floor: Lanes,
    gain: Lanes,
    origin: Lanes,
}

/// The groups under search, with the weight that each value's error carries.
struct Groups {
    x: [Lanes; GROUP],
    weights: [Lanes; GROUP],
}

impl Groups {
    /// A value counts by its magnitude plus its group's root mean square.
    #[inline(always)]
    fn new(values: &[f32]) -> Groups {
        let x = lanes::deal::<GROUP>(values);
        let mut squares = Lanes::ZERO;
        for &x in &x {
            squares += x * x;
        }
        let rms = (squares / Lanes::splat(GROUP as f32)).sqrt();
        let mut weights = x;
        for weight in &mut weights {
            *weight = rms + weight.abs();
        }
        Groups { x, weights }
    }

    #[inline(always)]
    fn error(&self, codes: &[Lanes; GROUP], scale: Lanes, floor: Lanes) -> Lanes {
        let mut error = Lanes::ZERO;
        for ((&x, &weight), &code) in zip(zip(&self.x, &self.weights), codes) {
            let miss = scale * code + floor - x;
            error += weight * (miss * miss);
        }
        error
    }

    /// Tries spans of a little under to a little over `top` codes. Each try rounds the values, fits
    /// a line to the codes by weighted least squares, and replaces the best line if it errs less.
    #[inline(always)]
    fn search<const BITS: usize>(&self) -> Fit {
        let top = (1 << BITS) - 1;
        let (first_stretch, tries) = if BITS == 4 { (-1.0, 21) } else { (-0.5, 16) };
        let (low, high) = lanes::range(&self.x);
        let low = low.above(Lanes::ZERO).pick(Lanes::ZERO, low);
        let spread = high.above(low);

        let gain = Lanes::splat(top as f32) / (high - low);
        let mut best = Fit { scale: Lanes::splat(1.0) / gain, floor: low, gain, origin: low };
        let mut codes = [Lanes::ZERO; GROUP];
        let (mut w, mut wx) = (Lanes::ZERO, Lanes::ZERO);
        for ((&x, &weight), code) in zip(zip(&self.x, &self.weights), &mut codes) {
            *code = (gain * (x - low)).level(0, top);
            w += weight;
            wx += weight * x;
        }
        let mut least_error = self.error(&codes, best.scale, low);

        for step in 0..tries {
            let origin = best.floor;
            let gain = Lanes::splat(first_stretch + 0.1 * step as f32 + top as f32) / (high - origin);
            let (mut wc, mut wcc, mut wcx) = (Lanes::ZERO, Lanes::ZERO, Lanes::ZERO);
            for ((&x, &weight), code) in zip(zip(&self.x, &self.weights), &mut codes) {
                *code = (gain * (x - origin)).level(0, top);
                let weighted = weight * *code;
                wc += weighted;
                wcc += weighted * *code;
                wcx += weighted * x;
            }
            let determinant = w * wcc - wc * wc;
            let floor = (wcc * wx - wc * wcx) / determinant;
            // The format cannot store a positive floor, so such a line is refitted through zero.
            let positive = floor.above(Lanes::ZERO);
            let scale = positive.pick(wcx / wcc, (w * wcx - wx * wc) / determinant);
            let floor = positive.pick(Lanes::ZERO, floor);

            let error = self.error(&codes, scale, floor);
            let better = spread.and(determinant.above(Lanes::ZERO)).and(least_error.above(error));
            least_error = better.pick(error, least_error);
            best = Fit {
                scale: better.pick(scale, best.scale),
                floor: better.pick(floor, best.floor),
                gain: better.pick(gain, best.gain),
                origin: better.pick(origin, best.origin),
            };
        }
        Fit { scale: spread.pick(best.scale, Lanes::ZERO), gain: spread.pick(best.gain, Lanes::ZERO), ..best }
    }
}

/// Expresses eight numbers as 6-bit multiples of one f16 unit, which goes to `unit`.
#[inline(always)]
fn to_six_bits(numbers: [f32; GROUPS], unit: &mut [u8]) -> [u8; GROUPS] {
    let greatest = numbers.into_iter().fold(0.0, |most, x| if x > most { x } else { most });
    write_f16(greatest / 63.0, unit);
    let gain = if greatest > 0.0 { 63.0 / greatest } else { 0.0 };
    numbers.map(|x| (nearest(gain * x) as u8).min(63))
}

#[inline(always)]
pub fn encode<const BITS: usize>(values: &[f32], bytes: &mut [u8]) {
    for (values, bytes) in zip(values.chunks(BATCH * LEN), bytes.chunks_mut(BATCH * block_bytes(BITS))) {
        let fit = Groups::new(values).search::<BITS>();
        for (b, (values, block)) in
            zip(values.as_chunks().0, bytes.chunks_exact_mut(block_bytes(BITS))).enumerate()
        {
            write_block::<BITS>(values, &fit, b * GROUPS, block);
        }
    }
}

/// Stores the lines of the eight lanes from `first_lane`, and rounds the values to the stored lines.
#[inline(always)]
fn write_block<const BITS: usize>(values: &[f32; LEN], fit: &Fit, first_lane: usize, block: &mut [u8]) {
    let scales = to_six_bits(std::array::from_fn(|g| fit.scale.0[first_lane + g]), block);
    let offsets = to_six_bits(std::array::from_fn(|g| -fit.floor.0[first_lane + g]), &mut block[2..]);
    pack_scales(scales, offsets, &mut block[4..HEADER]);
    let lines = stored_lines(block);

    block[HEADER..].fill(0);
    let (fifths, nibbles) = block[HEADER..].split_at_mut((BITS - 4) * GROUP);
    for (g, (group, (scale, offset))) in zip(values.as_chunks::<GROUP>().0, lines).enumerate() {
        let (gain, origin) = (fit.gain.0[first_lane + g], fit.origin.0[first_lane + g]);
        let mut codes = [0; GROUP];
        for (code, x) in zip(&mut codes, group) {
            // Under a scale of zero any code would do; the reference keeps those of the search.
            let exact = if scale == 0.0 { gain * (x - origin) } else { (x + offset) / scale };
            *code = nearest(exact).clamp(0, (1 << BITS) - 1) as u8;
        }
        for (byte, code) in zip(&mut nibbles[g / 2 * GROUP..][..GROUP], codes) {
            *byte |= (code & 15) << (g % 2 * 4);
        }
        for (byte, code) in zip(&mut *fifths, codes) {
            *byte |= code >> 4 << g;
        }
    }
}
