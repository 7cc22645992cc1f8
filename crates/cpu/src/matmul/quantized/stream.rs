//! Multiplies panels as they are stored with a few rows, which memory bounds. It is compiled for each type.

use std::marker::PhantomData;

use super::TiledInputs;
use super::block::{BlockCodes, add_block};
use super::packed::{operand, write_factors};
use crate::matmul::formats::{PanelBlock, PanelFormat};
use crate::matmul::inputs::{SMALL_TILE_ROWS, TILE_ROWS};
use crate::matmul::shapes::{BlockShape, IntVectors, MAX_FACTORS};
use crate::matmul::{PanelMatmul, PanelSums};
use crate::simd::{IsaDispatch, Kernel, LANES, Simd};

/// A core reads this many distant streams half as fast again as one, since its prefetcher runs ahead in each.
pub const STREAMS: usize = 4;

/// How far beyond its next block a stream is prefetched.
const PREFETCH_WORDS: usize = 64;

pub(super) fn multiply<F: PanelFormat>(dispatch: IsaDispatch, matmul: PanelMatmul, inputs: TiledInputs) {
    dispatch.run(StreamPanels::<F> { matmul, inputs, format: PhantomData });
}

struct StreamPanels<'a, F> {
    matmul: PanelMatmul<'a>,
    inputs: TiledInputs<'a>,
    format: PhantomData<F>,
}

/// Panels that are read together, a block of each in turn. The next sweep goes on where each ends.
#[derive(Clone, Copy)]
struct Sweep<'a> {
    /// From the first panel on.
    words: &'a [u32],
    blocks: usize,
    streams: usize,
    /// From one stream to the next.
    word_stride: usize,
    sum_stride: usize,
}

impl<F: PanelFormat<Shape = H>, H: BlockShape> Kernel for StreamPanels<'_, F> {
    const USES_DOT: bool = true;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { matmul: PanelMatmul { weights, panels, rows, sums }, inputs, .. } = self;
        let count = panels.len();
        let words = weights.panels(panels);
        let panel_words = words.len() / count;
        let panel_sums = sums.len() / count;
        let span = count / STREAMS;
        for nth in 0..count.div_ceil(STREAMS) {
            let [first, streams, apart] =
                if nth < span { [nth, STREAMS, span] } else { [span * STREAMS, count % STREAMS, 1] };
            let sweep = Sweep {
                words: &words[first * panel_words..],
                blocks: panel_words / F::BLOCK_WORDS,
                streams,
                word_stride: apart * panel_words,
                sum_stride: apart * panel_sums,
            };
            if nth == 0 {
                // No earlier block has asked for the streams' starts.
                for at in (0..F::BLOCK_WORDS + PREFETCH_WORDS).step_by(LANES) {
                    for stream in 0..streams {
                        s.prefetch(words.as_ptr().wrapping_add(stream * sweep.word_stride + at));
                    }
                }
            }
            let mut row = 0;
            while row < rows {
                let inputs = inputs.of::<H>(row);
                let sums = &mut sums[first * panel_sums + row..];
                row += match rows - row {
                    _ if const { S::IS_CRAMPED } => unreachable!("it always unpacks"),
                    2 if const { F::STREAMED_ROWS > 2 } => sweep.tile::<S, F, H, 2>(s, inputs, sums),
                    3 if const { F::STREAMED_ROWS > 2 && S::ACCUMULATORS < 2 * TILE_ROWS } => {
                        sweep.tile::<S, F, H, 3>(s, inputs, sums)
                    }
                    5.. if const { F::STREAMED_ROWS > 2 && S::ACCUMULATORS >= 2 * TILE_ROWS } => {
                        sweep.tile::<S, F, H, TILE_ROWS>(s, inputs, sums)
                    }
                    3.. if const { F::STREAMED_ROWS > 2 } => {
                        sweep.tile::<S, F, H, SMALL_TILE_ROWS>(s, inputs, sums)
                    }
                    _ => sweep.tile::<S, F, H, 1>(s, inputs, sums),
                };
            }
        }
    }
}

impl Sweep<'_> {
    /// Returns `ROWS`.
    #[inline(always)]
    fn tile<S: Simd, F: PanelFormat<Shape = H>, H: BlockShape, const ROWS: usize>(
        self,
        s: S,
        inputs: &[u32],
        sums: &mut PanelSums,
    ) -> usize {
        let mut factors = [[0; LANES]; MAX_FACTORS];
        let share = F::BLOCK_WORDS / H::RUNS;
        // A long block asks for a part of every stream's next one, so that all the streams move at once.
        let is_shared = H::RUNS > 1 && self.streams == STREAMS;
        let [ahead_stride, across, along] = if is_shared {
            [F::BLOCK_WORDS / STREAMS, self.word_stride, share]
        } else {
            [self.word_stride, share, STREAMS * share]
        };
        for index in 0..self.blocks {
            let inputs = &inputs[index * TILE_ROWS * H::INPUT_WORDS..][..ROWS * H::INPUT_WORDS];
            let ahead = self.words.as_ptr().wrapping_add((index + 1) * F::BLOCK_WORDS + PREFETCH_WORDS);
            for stream in 0..self.streams {
                let at = stream * self.word_stride + index * F::BLOCK_WORDS;
                let words = &self.words[at..at + F::BLOCK_WORDS];
                write_factors::<S, F, H>(s, PanelBlock::new::<F>(words), 0, &mut factors);
                let ahead = ahead.wrapping_add(stream * ahead_stride);
                let block =
                    Packed::<F> { words, factors: &factors, ahead, across, along, format: PhantomData };
                add_block::<S, H, _, ROWS, 1>(s, &[block], inputs, &mut sums[stream * self.sum_stride..], 0);
            }
        }
        ROWS
    }
}

struct Packed<'a, F> {
    words: &'a [u32],
    factors: &'a IntVectors,
    /// What the first run asks for. Each of the next few is `across` further on, and the one after them `along`.
    ahead: *const u32,
    across: usize,
    along: usize,
    format: PhantomData<F>,
}

impl<F: PanelFormat<Shape = H>, H: BlockShape> BlockCodes for Packed<'_, F> {
    const TURN_GROUPS: usize = H::RUN_GROUPS;

    #[inline(always)]
    fn factors(&self) -> &IntVectors {
        self.factors
    }

    /// Each run asks for its share of a later block, so that requests reach memory evenly.
    #[inline(always)]
    fn begin_turn<S: Simd>(&self, s: S, run: usize) {
        let start = self.ahead.wrapping_add(run % STREAMS * self.across + run / STREAMS * self.along);
        for line in 0..(F::BLOCK_WORDS / H::RUNS).div_ceil(LANES) {
            s.prefetch(start.wrapping_add(line * LANES));
        }
    }

    #[inline(always)]
    fn quad<S: Simd>(&self, s: S, run: usize, nth: usize, quad: usize) -> S::Int {
        operand::<S, F>(s, F::codes(s, PanelBlock::new::<F>(self.words), run, nth * H::QUADS + quad))
    }
}
