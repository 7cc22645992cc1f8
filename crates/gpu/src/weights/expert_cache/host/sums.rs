//! A tile's sums on the host, added in the order that `matvec.wgsl` lays down.

#![allow(unsafe_code)]

use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
use std::iter::zip;

use hf2q_quant::BlockType;

use super::blocks::{Block, BlockWork, with_block};
use super::lanes::{Floats, LANES, Rows, four};
use super::mailbox::SPAN_CELLS;
use crate::weights::{TILE_ROWS, TURN_SPANS, fours_of};

const CACHE_LINE: usize = 64;
/// How far ahead of their use weights are asked for. The processor's own prefetcher stops at each page.
const AHEAD_BYTES: usize = 4096;

pub fn can_sum(ty: BlockType) -> bool {
    struct Nothing;
    impl BlockWork for Nothing {
        type Output = ();
        fn run<B: Block>(self) {}
    }
    has_features() && with_block(ty, Nothing).is_some()
}

fn has_features() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

/// `line` is a line of an int8 operand.
pub fn tile_sums(ty: BlockType, tile: &[u8], line: &[u32]) -> [f32; TILE_ROWS] {
    with_block(ty, Tile { tile, line }).expect("the host is asked only for what it can sum")
}

pub fn prefetch(bytes: &[u8]) {
    for line in bytes.chunks(CACHE_LINE) {
        prefetch_line(line.as_ptr());
    }
}

#[inline(always)]
fn prefetch_line(address: *const u8) {
    // SAFETY: every x86-64 has this instruction, and its address need not be valid.
    unsafe { _mm_prefetch(address.cast(), _MM_HINT_T1) }
}

struct Tile<'a> {
    tile: &'a [u8],
    line: &'a [u32],
}

impl BlockWork for Tile<'_> {
    type Output = [f32; TILE_ROWS];

    fn run<B: Block>(self) -> Self::Output {
        assert!(has_features());
        // SAFETY: the processor has the features.
        unsafe { sums::<B>(self) }
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn sums<B: Block>(Tile { tile, line }: Tile) -> [f32; TILE_ROWS] {
    let inputs = line.as_chunks::<SPAN_CELLS>().0;
    let fours = fours_of(inputs.len());
    let zero = Rows::new(tile, 0).splat(0.0);
    let mut chains = [[[zero; 4]; TURN_SPANS]; 2];
    for (nth, (span, inputs)) in zip(tile.chunks_exact(TILE_ROWS * B::BYTES), inputs).enumerate() {
        let span = &span[..TILE_ROWS * B::BYTES];
        for (half, chains) in chains.iter_mut().enumerate() {
            let rows = Rows::new(span, half);
            let ahead = span.as_ptr().wrapping_add(AHEAD_BYTES + half * LANES * B::BYTES);
            let own = &mut chains[nth % fours];
            *own = four!(link => {
                let mut sum = own[link];
                four!(run => {
                    prefetch_share::<B>(ahead, 4 * link + run);
                    sum = add_run::<B>(sum, rows, 4 * link + run, inputs);
                });
                sum
            });
        }
    }
    let mut totals = [0.0; TILE_ROWS];
    for (totals, chains) in zip(totals.as_chunks_mut().0, &chains) {
        let terms = if fours.is_multiple_of(2) { fours / 2 } else { fours };
        let mut total = zero;
        for nth in 0..terms {
            let term = four_of(chains[nth]);
            total = total.plus(if terms < fours { term.plus(four_of(chains[nth + terms])) } else { term });
        }
        *totals = total.to_array();
    }
    totals
}

/// A run's share of half a span's lines. Asking for them all at once would stall the arithmetic.
#[inline(always)]
fn prefetch_share<B: Block>(start: *const u8, run: usize) {
    let lines = (LANES * B::BYTES).div_ceil(CACHE_LINE);
    let first = run * lines / 16;
    four!(nth => if first + nth < (run + 1) * lines / 16 {
        prefetch_line(start.wrapping_add((first + nth) * CACHE_LINE));
    });
}

/// `add_codes` of `matvec.wgsl`.
#[inline(always)]
fn add_run<B: Block>(sum: Floats, rows: Rows, run: usize, inputs: &[u32; SPAN_CELLS]) -> Floats {
    let weights = B::decode(rows, run);
    let four = &inputs[run / 4 * 24..];
    let whole = weights.codes.dot(B::BITS, &four[run % 4 * 4..]);
    let scale = f32::from_bits(four[16 + run % 4 * 2]);
    let input_sum = f32::from_bits(four[17 + run % 4 * 2]);
    let sum = match weights.offset {
        Some(offset) => offset.mul_add(rows.splat(-input_sum), sum),
        None => sum,
    };
    weights.scale.scaled(scale).mul_add(whole.float(), sum)
}

#[inline(always)]
fn four_of([a, b, c, d]: [Floats; 4]) -> Floats {
    a.plus(b).plus(c).plus(d)
}
