//! The product of one block of a panel with a few rows, which every int8 kernel is made of.

use std::hint::black_box;

use super::shapes::{MIN_SCALE, MULTIPLIERS, SCALE, Shape, Vectors, passes};
use crate::matmul::Sums;
use crate::simd::{Simd, unrolled};

/// Where a block's codes come from.
pub trait Codes {
    /// The groups in a turn of the loop. Within a turn, a quad's number is a constant.
    const TURN_GROUPS: usize;

    fn begin_turn<S: Simd>(&mut self, s: S, turn: usize);

    /// A quad of the turn's `nth` group.
    fn quad<S: Simd>(&self, s: S, turn: usize, nth: usize, pass: usize, quad: usize) -> S::Int;
}

/// `inputs` has each row's rounded block.
#[inline(always)]
pub fn add_block<S: Simd, H: Shape, C: Codes, const ROWS: usize>(
    s: S,
    mut codes: C,
    factors: &Vectors,
    inputs: &[u32],
    sums: &mut Sums,
) {
    let (factors, inputs) = (&factors[..H::FACTORS], &inputs[..ROWS * H::INPUT_WORDS]);
    let mut totals = [s.int_splat(0); ROWS];
    for turn in 0..H::GROUPS / C::TURN_GROUPS {
        codes.begin_turn(s, turn);
        unrolled!(step in C::TURN_GROUPS * passes::<S, H>() => {
            let (nth, pass) = (step / const { passes::<S, H>() }, step % const { passes::<S, H>() });
            // The second pass must load its inputs again. Kept from the first, they would not fit the registers.
            let inputs = if ROWS > 1 && pass == 1 { &black_box(inputs)[..inputs.len()] } else { inputs };
            add_group::<S, H, C, ROWS>(s, &codes, [turn, nth, pass], factors, inputs, &mut totals);
        });
    }
    for (row, sum) in sums[..ROWS].iter_mut().enumerate() {
        let input = &inputs[row * H::INPUT_WORDS + H::COLUMNS / 4..];
        *sum = s.store(add_scaled::<S, H>(s, totals[row], factors, input, s.load(sum)));
    }
}

#[inline(always)]
fn add_group<S: Simd, H: Shape, C: Codes, const ROWS: usize>(
    s: S,
    codes: &C,
    [turn, nth, pass]: [usize; 3],
    factors: &Vectors,
    inputs: &[u32],
    totals: &mut [S::Int; ROWS],
) {
    let group = turn * C::TURN_GROUPS + nth;
    let mut partials = [s.int_splat(0); ROWS];
    if !H::HAS_MINS && pass + 1 == const { passes::<S, H>() } {
        unrolled!(row in ROWS => {
            partials[row] = s.int_splat(inputs[row * H::INPUT_WORDS + H::COLUMNS / 4 + 1 + group]);
        });
    }
    unrolled!(quad in H::QUADS => {
        if const { !S::WIDE_DOT && quad == H::NARROW_QUADS } {
            partials = [s.int_splat(0); ROWS];
        }
        let codes = codes.quad(s, turn, nth, pass, quad);
        unrolled!(row in ROWS => {
            let input = s.int_splat(inputs[row * H::INPUT_WORDS + group * H::QUADS + quad]);
            partials[row] = s.dot4(partials[row], codes, input);
        });
        if const { !S::WIDE_DOT && quad + 1 == H::NARROW_QUADS || quad + 1 == H::QUADS } {
            let multiplier = multiplier::<S, H>(s, factors, group, pass);
            unrolled!(row in ROWS => {
                totals[row] = s.int_add(totals[row], s.scale_partial(partials[row], multiplier));
            });
        }
    });
}

#[inline(always)]
fn multiplier<S: Simd, H: Shape>(s: S, factors: &Vectors, group: usize, pass: usize) -> S::Int {
    let multiplier = if const { H::GROUPS > 1 } {
        s.int_load(&factors[MULTIPLIERS + group])
    } else {
        s.multiplier(s.int_splat(1), 0)
    };
    // High nibbles are worth 16 times as much, in each of a narrow multiplier's two i16.
    if const { passes::<S, H>() == 2 } && pass == 1 {
        s.and(s.shift_left(multiplier, 4), s.int_splat(0xfff0_fff0))
    } else {
        multiplier
    }
}

/// Takes a block's integer total to floats, with its minimums, and adds it to `sum`. `input` has what
/// follows the row's codes.
#[inline(always)]
fn add_scaled<S: Simd, H: Shape>(
    s: S,
    total: S::Int,
    factors: &Vectors,
    input: &[u32],
    sum: S::F32,
) -> S::F32 {
    let input_scale = s.splat(f32::from_bits(input[0]));
    let product = s.mul(s.to_f32(total), s.as_f32(s.int_load(&factors[SCALE])));
    if const { !H::HAS_MINS } {
        return s.mul_add(product, input_scale, sum);
    }
    let min_scale = s.as_f32(s.int_load(&factors[MIN_SCALE]));
    if const { H::GROUPS == 1 } {
        return s.mul_add(product, input_scale, s.mul_add(min_scale, s.splat(f32::from_bits(input[1])), sum));
    }
    let mut mins = s.int_splat(0);
    for pair in 0..H::MIN_PAIRS {
        mins = s.int_add(mins, s.dot2(s.int_load(&factors[H::MINS + pair]), s.int_splat(input[1 + pair])));
    }
    s.mul_add(s.mul_add(s.to_f32(mins), min_scale, product), input_scale, sum)
}
