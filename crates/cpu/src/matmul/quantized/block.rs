//! The matmul of one block of a few panels with a few rows, which every int8 kernel is made of.

use std::hint::black_box;

use crate::matmul::PanelSums;
use crate::matmul::inputs::{LOW_SUM_BITS, SMALL_TILE_ROWS, half_sums, has_reach, pair};
use crate::matmul::shapes::{BlockShape, IntVectors, MIN_SCALE, MULTIPLIERS, SCALE, widens_each_quad};
use crate::simd::{SIGNED_CODES, Simd, unrolled};

/// A block of a panel.
pub trait BlockCodes {
    /// The groups in a turn of the loop. Within a turn, a quad's number is a constant.
    const TURN_GROUPS: usize;

    fn factors(&self) -> &IntVectors;

    fn begin_turn<S: Simd>(&self, s: S, turn: usize);

    /// A quad of the turn's `nth` group.
    fn quad<S: Simd>(&self, s: S, turn: usize, nth: usize, quad: usize) -> S::Int;
}

/// Whether a tile is quicker if each group's partial sum fits an i16. VNNI then scales and adds one in a single
/// operation, not three, and a narrow sum is widened once, not twice.
const fn takes_shorts<S: Simd, H: BlockShape>(rows: usize) -> bool {
    has_reach(H::GROUPS) && !H::HAS_BYTES && if S::WIDE_DOT { rows > 1 } else { H::NARROW_QUADS < H::QUADS }
}

/// Whether only a group with nearly all its inputs near their block's largest outgrows an i16. That is not worth a
/// second whole tile. With 32 codes of 5 bits in one sum, ordinary inputs do.
const fn rarely_outgrows_shorts<S: Simd, H: BlockShape>() -> bool {
    H::LARGEST as usize * H::QUADS <= if S::WIDE_DOT { 128 } else { 256 }
}

/// `inputs` has each row's rounded block. Each panel has an equal share of `sums`, of which `stride` is the length.
#[inline(always)]
pub fn add_block<S: Simd, H: BlockShape, C: BlockCodes, const ROWS: usize, const PANELS: usize>(
    s: S,
    blocks: &[C; PANELS],
    inputs: &[u32],
    sums: &mut PanelSums,
    stride: usize,
) {
    let inputs = &inputs[..ROWS * H::INPUT_WORDS];
    if const { takes_shorts::<S, H>(ROWS) } {
        let reaches = (0..ROWS).step_by(SMALL_TILE_ROWS).map(|row| inputs[(row + 1) * H::INPUT_WORDS - 1]);
        if reaches.max() <= Some(i16::MAX as u32 / H::LARGEST) {
            return add_tile::<S, H, C, ROWS, PANELS, true>(s, blocks, inputs, sums, stride);
        }
        if const { rarely_outgrows_shorts::<S, H>() } {
            for nth in 0..black_box(ROWS * PANELS) {
                let panel = nth / ROWS;
                let row = nth % ROWS;
                let inputs = &inputs[row * H::INPUT_WORDS..];
                let sums = &mut sums[panel * stride + row..];
                add_tile::<S, H, C, 1, 1, false>(s, std::array::from_ref(&blocks[panel]), inputs, sums, 0);
            }
            return;
        }
    }
    add_tile::<S, H, C, ROWS, PANELS, false>(s, blocks, inputs, sums, stride);
}

#[inline(always)]
fn add_tile<
    S: Simd,
    H: BlockShape,
    C: BlockCodes,
    const ROWS: usize,
    const PANELS: usize,
    const SHORTS: bool,
>(
    s: S,
    blocks: &[C; PANELS],
    inputs: &[u32],
    sums: &mut PanelSums,
    stride: usize,
) {
    let inputs = &inputs[..ROWS * H::INPUT_WORDS];
    // A check of bounds between the products and their use would have the compiler spill their operands.
    let (first, second) = sums.split_at_mut((PANELS - 1) * stride);
    let sums = [&mut first[..(PANELS - 1) * ROWS], &mut second[..ROWS]];
    let mut totals = [[s.int_splat(0); ROWS]; PANELS];
    for turn in 0..H::GROUPS / C::TURN_GROUPS {
        for block in blocks {
            block.begin_turn(s, turn);
        }
        unrolled!(nth in C::TURN_GROUPS, 2 => {
            if const { widens_each_quad::<S, H>() } {
                add_bytes::<S, H, C, ROWS, PANELS>(s, blocks, [turn, nth], inputs, &mut totals);
            } else {
                add_group::<S, H, C, ROWS, PANELS, SHORTS>(s, blocks, [turn, nth], inputs, &mut totals);
            }
        });
    }
    unrolled!(panel in PANELS, 2 => {
        let sums = &mut *sums[2 - PANELS + panel];
        unrolled!(row in ROWS => {
            let factors = blocks[panel].factors();
            let input = &inputs[row * H::INPUT_WORDS..];
            sums[row] = s.store(add_scaled::<S, H>(s, totals[panel][row], factors, input, s.load(&sums[row])));
        });
    });
}

/// The four quads of a row's codes that include this one.
#[inline(always)]
pub fn quads_around<H: BlockShape>(inputs: &[u32], row: usize, group: usize, quad: usize) -> &[u32; 4] {
    let first = row * H::INPUT_WORDS + group * H::QUADS + quad / 4 * 4;
    inputs[first..first + 4].try_into().expect("the slice has that length")
}

/// The partial sum that a row's group starts from.
#[inline(always)]
pub fn start<H: BlockShape>(inputs: &[u32], row: usize, group: usize) -> u32 {
    if const { H::HAS_MINS || H::HAS_BYTES && SIGNED_CODES } {
        0
    } else {
        inputs[row * H::INPUT_WORDS + H::COLUMNS / 4 + 1 + group]
    }
}

/// The same for a part of a group, from this quad on. Such a shape's offset is its largest weight.
#[inline(always)]
fn narrow_start<H: BlockShape>(inputs: &[u32], row: usize, group: usize, quad: usize) -> u32 {
    if const { H::HAS_MINS } {
        return 0;
    }
    let [low, high] = half_sums(&inputs[row * H::INPUT_WORDS + group * H::QUADS + quad..][..H::NARROW_QUADS]);
    pair(-(H::LARGEST as i32) * low, -(H::LARGEST as i32) * high)
}

/// The quads of a partial sum.
const fn summed_quads<S: Simd, H: BlockShape, const SHORTS: bool>() -> usize {
    if S::WIDE_DOT || SHORTS { H::QUADS } else { H::NARROW_QUADS }
}

#[inline(always)]
fn add_group<
    S: Simd,
    H: BlockShape,
    C: BlockCodes,
    const ROWS: usize,
    const PANELS: usize,
    const SHORTS: bool,
>(
    s: S,
    blocks: &[C; PANELS],
    [turn, nth]: [usize; 2],
    inputs: &[u32],
    totals: &mut [[S::Int; ROWS]; PANELS],
) {
    let group = turn * C::TURN_GROUPS + nth;
    let mut partials = [[s.int_splat(0); PANELS]; ROWS];
    let mut codes = [[s.int_splat(0); PANELS]; 2];
    unrolled!(quad in H::QUADS => {
        if const { quad.is_multiple_of(summed_quads::<S, H, SHORTS>()) } {
            unrolled!(row in ROWS => {
                let start = if const { summed_quads::<S, H, SHORTS>() < H::QUADS } {
                    narrow_start::<H>(inputs, row, group, quad)
                } else {
                    start::<H>(inputs, row, group)
                };
                partials[row] = [s.int_splat(start); PANELS];
            });
        }
        unrolled!(panel in PANELS, 2 => {
            // A lone row has the registers for two quads at once, which can then share a codebook's entries.
            if const { ROWS > 1 || quad.is_multiple_of(2) } {
                codes[quad % 2][panel] = blocks[panel].quad(s, turn, nth, quad);
            }
            if const { ROWS == 1 && quad.is_multiple_of(2) } {
                codes[1][panel] = blocks[panel].quad(s, turn, nth, quad + 1);
            }
        });
        unrolled!(row in ROWS => {
            let input = quads_around::<H>(inputs, row, group, quad);
            unrolled!(panel in PANELS, 2 => {
                partials[row][panel] = s.dot4(partials[row][panel], codes[quad % 2][panel], input, quad % 4);
            });
        });
        if const { (quad + 1).is_multiple_of(summed_quads::<S, H, SHORTS>()) } {
            unrolled!(panel in PANELS, 2 => {
                let multiplier = multiplier::<S, H>(s, blocks[panel].factors(), group);
                unrolled!(row in ROWS => {
                    let total = totals[panel][row];
                    let partial = partials[row][panel];
                    totals[panel][row] = match SHORTS && S::WIDE_DOT {
                        // A multiplier with minimums is never negative.
                        true if H::HAS_MINS => s.dot2(total, partial, multiplier),
                        true => s.dot2(total, partial, s.and(multiplier, s.int_splat(0xffff))),
                        false => s.add_partial(total, partial, multiplier),
                    };
                });
            });
        }
    });
}

/// A group whose quads each fill a narrow partial sum.
#[inline(always)]
fn add_bytes<S: Simd, H: BlockShape, C: BlockCodes, const ROWS: usize, const PANELS: usize>(
    s: S,
    blocks: &[C; PANELS],
    [turn, nth]: [usize; 2],
    inputs: &[u32],
    totals: &mut [[S::Int; ROWS]; PANELS],
) {
    let group = turn * C::TURN_GROUPS + nth;
    for (block, totals) in blocks.iter().zip(totals) {
        let multiplier = multiplier::<S, H>(s, block.factors(), group);
        unrolled!(quad in H::QUADS => {
            let codes = block.quad(s, turn, nth, quad);
            unrolled!(row in ROWS => {
                let input = quads_around::<H>(inputs, row, group, quad)[quad % 4];
                totals[row] = s.add_signed_quad(totals[row], codes, input, multiplier);
            });
        });
    }
}

#[inline(always)]
pub fn multiplier<S: Simd, H: BlockShape>(s: S, factors: &IntVectors, group: usize) -> S::Int {
    if const { H::GROUPS > 1 } {
        s.int_load(&factors[MULTIPLIERS + group])
    } else {
        s.multiplier(s.int_splat(1), 0)
    }
}

/// Takes a block's integer total to floats, with its minimums, and adds it to `sum`. `input` starts with
/// the row's block.
#[inline(always)]
pub fn add_scaled<S: Simd, H: BlockShape>(
    s: S,
    total: S::Int,
    factors: &IntVectors,
    input: &[u32],
    sum: S::F32,
) -> S::F32 {
    let input_scale = f32::from_bits(input[H::COLUMNS / 4]);
    if const { !H::HAS_MINS } {
        return add_total(s, total, factors, input_scale, sum);
    }
    let input_scale = s.splat(input_scale);
    let input_sums = &input[H::COLUMNS / 4 + 1..];
    let product = scaled(s, total, factors);
    let min_scale = s.as_f32(s.int_load(&factors[MIN_SCALE]));
    if const { H::GROUPS == 1 } {
        return s.mul_add(
            product,
            input_scale,
            s.mul_add(min_scale, s.splat(f32::from_bits(input_sums[0])), sum),
        );
    }
    let mut mins = s.int_splat(0);
    unrolled!(word in H::SUM_WORDS => {
        mins = if SIGNED_CODES {
            let mins = if word == H::MIN_VECTORS { s.shift_left(mins, LOW_SUM_BITS) } else { mins };
            let weights = s.int_load(&factors[H::MINS + word % H::MIN_VECTORS.max(1)]);
            s.dot4(mins, weights, &input_sums.as_chunks().0[word / 4], word % 4)
        } else {
            s.dot2(mins, s.int_load(&factors[H::MINS + word]), s.int_splat(input_sums[word]))
        };
    });
    s.mul_add(s.mul_add(s.to_f32(mins), min_scale, product), input_scale, sum)
}

/// The same for a block without minimums.
#[inline(always)]
pub fn add_total<S: Simd>(
    s: S,
    total: S::Int,
    factors: &IntVectors,
    input_scale: f32,
    sum: S::F32,
) -> S::F32 {
    s.mul_add(scaled(s, total, factors), s.splat(input_scale), sum)
}

#[inline(always)]
fn scaled<S: Simd>(s: S, total: S::Int, factors: &IntVectors) -> S::F32 {
    s.mul(s.to_f32(total), s.as_f32(s.int_load(&factors[SCALE])))
}
