//! Matmuls of many rows with whole bytes, on AVX2 without VNNI, where a dot product takes one side unsigned and
//! saturates if that has more than 7 bits.
//!
//! The inputs' magnitudes have 7, so their signs must go elsewhere. That of each pair's first goes into the widening of
//! the pair's sum. If the second's differs, the second weight is complemented, by loading the one of a quad's four
//! *variants* that is so. A complement is 1 less than the negative, which the sum's start makes up for.

use std::iter::zip;
use std::marker::PhantomData;

use super::block::add_total;
use super::packed::{operand, write_factors};
use super::{Prefetch, TILE_PANELS as PANELS, TiledInputs};
use crate::matmul::PanelMatmul;
use crate::matmul::formats::{PanelBlock, PanelFormat};
use crate::matmul::inputs::TILE_ROWS;
use crate::matmul::shapes::{BlockShape, IntVectors, MULTIPLIERS};
use crate::matmul::sorting::BUNDLE_ROWS;
use crate::simd::shorts::{COMPLEMENTS, RUN_QUADS, RUNS, Shorts, SignedInputs, VARIANTS};
use crate::simd::{Kernel, LANES, Simd, unrolled};

/// With fewer, making the variants takes as long as it saves.
pub const LEAST_ROWS: usize = 16;

/// The columns whose inputs are made ready at once: a whole number of any type's blocks. The variants of a *part*
/// of them fill half the first-level cache.
const COLUMNS: usize = 256;
const PARTS: usize = COLUMNS / (4 * RUN_QUADS * RUNS);

type Vector = [u32; LANES];
type RunVariants = [[[Vector; PANELS]; VARIANTS]; RUN_QUADS];

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Weights {
    variants: [RunVariants; RUNS],
    /// Those of a long block, or of each short one of a part.
    factors: [[Vector; RUNS * (MULTIPLIERS + 1)]; PANELS],
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Scratch {
    weights: Weights,
    /// The sums of a lone panel's stand-in.
    unused: [Vector; BUNDLE_ROWS],
    /// What each row has of a long block after its first part.
    totals: [[Vector; PANELS]; BUNDLE_ROWS],
    inputs: [[SignedInputs; BUNDLE_ROWS]; PARTS],
}

pub const WORK_VECTORS: usize = size_of::<Scratch>() / size_of::<Vector>();

pub(super) type SignsFn = fn(Shorts, PanelMatmul, TiledInputs, &mut IntVectors);

/// `scratch` has [`WORK_VECTORS`].
pub(super) fn multiply<F: PanelFormat>(
    s: Shorts,
    matmul: PanelMatmul,
    inputs: TiledInputs,
    scratch: &mut IntVectors,
) {
    let scratch = bytemuck::from_bytes_mut(bytemuck::cast_slice_mut(&mut scratch[..WORK_VECTORS]));
    s.run(Signs::<F> { s, matmul, inputs, scratch, format: PhantomData });
}

struct Signs<'a, 'b, F> {
    s: Shorts,
    matmul: PanelMatmul<'b>,
    inputs: TiledInputs<'a>,
    scratch: &'a mut Scratch,
    format: PhantomData<F>,
}

impl<F: PanelFormat<Shape = H>, H: BlockShape> Kernel for Signs<'_, '_, F> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Self { s, matmul: PanelMatmul { weights, panels, rows, sums }, inputs, scratch, .. } = self;
        let stride = sums.len() / panels.len();
        for first in (0..weights.columns).step_by(COLUMNS) {
            let columns = first..weights.columns.min(first + COLUMNS);
            let all_runs = columns.len() / (4 * RUN_QUADS);
            let parts = (0..all_runs).step_by(RUNS).map(|run| run..all_runs.min(run + RUNS)).enumerate();
            for (part, runs) in parts.clone() {
                for (row, target) in scratch.inputs[part][..rows].iter_mut().enumerate() {
                    let blocks = &inputs.of::<H>(row)[first / H::COLUMNS * TILE_ROWS * H::INPUT_WORDS..];
                    split_inputs::<H>(s, blocks, runs.start, runs.len(), target);
                }
            }
            for (panel, sums) in panels.clone().step_by(PANELS).zip(sums.chunks_mut(PANELS * stride)) {
                // A last panel that is alone stands in for its neighbour too.
                let last = sums.len() / stride - 1;
                let packed = [0, last].map(|nth| weights.slab(panel + nth, columns.clone()));
                let next = if panel + PANELS < panels.end {
                    [panel + PANELS, first]
                } else {
                    [panels.start, columns.end]
                };
                let lines = packed[0].len().div_ceil(LANES);
                let mut prefetches =
                    [0, 1].map(|nth| Prefetch { start: weights.address(next[0] + nth, next[1]), lines });
                for (part, runs) in parts.clone() {
                    unrolled!(nth in PANELS, 2 => {
                        make_variants::<F, H>(s, packed[nth], runs.start, runs.len(), nth, &mut scratch.weights);
                    });
                    let (own, others) = sums.split_at_mut(stride);
                    let others =
                        if last > 0 { others } else { bytemuck::cast_slice_mut(&mut scratch.unused) };
                    let sums = zip(&mut own[..rows], others);
                    for (((own, other), inputs), kept) in
                        sums.zip(&scratch.inputs[part]).zip(&mut scratch.totals)
                    {
                        // The fewest rows ask for all of it.
                        let lines = const {
                            (COLUMNS / F::COLUMNS * F::BLOCK_WORDS).div_ceil(PARTS * LEAST_ROWS * LANES)
                        };
                        if prefetches[0].lines > 0 {
                            unrolled!(nth in PANELS, 2 => {
                                let start = prefetches[nth].take(lines);
                                for line in 0..lines {
                                    s.prefetch(start.wrapping_add(line * LANES));
                                }
                            });
                        }
                        add_part::<H>(s, &scratch.weights, part, runs.len(), inputs, kept, [own, other]);
                    }
                }
            }
        }
    }
}

/// Takes so many `runs` of a row's `blocks`, from the `first` on.
#[inline(always)]
fn split_inputs<H: BlockShape>(
    s: Shorts,
    blocks: &[u32],
    first: usize,
    runs: usize,
    target: &mut SignedInputs,
) {
    let mut quads = [&[0; RUN_QUADS]; RUNS];
    unrolled!(nth in RUNS, 4 => {
        if nth < runs {
            let run = first + nth;
            let block = &blocks[run / H::RUNS * TILE_ROWS * H::INPUT_WORDS..][..H::INPUT_WORDS];
            quads[nth] = &block.as_chunks().0[run % H::RUNS];
            target.scales[nth] = f32::from_bits(block[H::COLUMNS / 4]);
        }
    });
    s.split_signs(quads, target);
}

/// The same of a slab, for one of the `panel`s.
#[inline(always)]
fn make_variants<F: PanelFormat, H: BlockShape>(
    s: Shorts,
    packed: &[u32],
    first: usize,
    runs: usize,
    panel: usize,
    target: &mut Weights,
) {
    for (run, variants) in (first..).zip(&mut target.variants[..runs]) {
        let block = PanelBlock::new::<F>(&packed[run / H::RUNS * F::BLOCK_WORDS..]);
        if run % H::RUNS == 0 {
            let factors = &mut target.factors[panel][(run - first) * H::FACTORS..][..H::FACTORS];
            write_factors::<_, F, H>(s, block, 0, factors);
            for multiplier in &mut factors[MULTIPLIERS..] {
                *multiplier = s.int_store(s.widen(s.int_load(multiplier)));
            }
        }
        unrolled!(quad in RUN_QUADS => {
            let bytes = operand::<_, F>(s, F::codes(s, block, run % H::RUNS, quad));
            unrolled!(variant in VARIANTS, 4 => {
                variants[quad][variant][panel] = s.int_store(s.xor(bytes, s.int_splat(COMPLEMENTS[variant])));
            });
        });
    }
}

#[inline(always)]
fn add_part<H: BlockShape>(
    s: Shorts,
    Weights { variants, factors }: &Weights,
    part: usize,
    runs: usize,
    inputs: &SignedInputs,
    kept: &mut [Vector; PANELS],
    sums: [&mut [f32; LANES]; PANELS],
) {
    let mut floats = [s.load(sums[0]), s.load(sums[1])];
    let mut totals = [s.int_splat(0); PANELS];
    if H::RUNS > 1 && part > 0 {
        totals = [s.int_load(&kept[0]), s.int_load(&kept[1])];
    }
    for (run, variants) in variants.iter().enumerate().take(runs) {
        let mut partials = [s.int_splat(inputs.starts[run]); PANELS];
        unrolled!(quad in RUN_QUADS => {
            let weights = &variants[quad][inputs.variant(run, quad)];
            unrolled!(panel in PANELS, 2 => {
                partials[panel] = s.add_signed(partials[panel], s.int_load(&weights[panel]), inputs, run, quad);
            });
        });
        unrolled!(panel in PANELS, 2 => {
            if const { H::RUNS > 1 } {
                let multiplier = s.int_load(&factors[panel][MULTIPLIERS + part % PARTS * RUNS + run]);
                totals[panel] = s.int_add(totals[panel], s.int_mul(partials[panel], multiplier));
            } else {
                let factors = &factors[panel][run * H::FACTORS..];
                floats[panel] = add_total(s, partials[panel], factors, inputs.scales[run], floats[panel]);
            }
        });
    }
    unrolled!(panel in PANELS, 2 => {
        if const { H::RUNS == 1 } {
            *sums[panel] = s.store(floats[panel]);
        } else if part + 1 < PARTS {
            kept[panel] = s.int_store(totals[panel]);
        } else {
            *sums[panel] = s.store(add_total(s, totals[panel], &factors[panel], inputs.scales[0], s.load(sums[panel])));
        }
    });
}
