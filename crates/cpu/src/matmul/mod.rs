//! Matmuls, plain and routed: cuts them into items for the threads, and applies the epilogue that the
//! plan has fused into each.

mod expert_cache;
mod float;
mod formats;
mod inputs;
mod int16;
mod panels;
mod quantized;
mod shapes;
mod sorting;

use std::iter::{repeat_n, zip};
use std::ops::Range;

use arrayvec::ArrayVec;
use hf2q_graph::{Activation, Error};

pub use self::expert_cache::{ExpertCache, Fetched};
use self::inputs::{InputRounding, RoundTile, TILE_ROWS};
use self::panels::Method;
pub use self::panels::Panels;
use self::quantized::{SCRATCH_VECTORS, STREAMS, TILE_PANELS};
use self::sorting::{BUNDLE_ROWS, Bundle, SortedRows};
use crate::Machine;
use crate::float_tile::CONSECUTIVE_ROWS;
use crate::memory::{Disjoint, Region, carve};
use crate::simd::{IsaDispatch, Kernel, LANES, Simd, Vector, load_part, math, store_part};

/// The most results of one job.
pub const MAX_FUSED: usize = 4;

const ITEM_PANELS: usize = 16;

/// An item of one tile of rows is larger, since memory gives its full speed only to long streams.
const STREAMED_ITEM_PANELS: usize = 64;

/// A vector of sums for each panel and row, a panel's rows together.
type PanelSums = [[f32; LANES]];

/// Adds the matmul of some panels with some rows to `sums`, in which each panel has an equal share.
struct PanelMatmul<'a> {
    weights: &'a Panels,
    panels: Range<usize>,
    rows: usize,
    sums: &'a mut PanelSums,
}

/// One of the matmuls of a job, which all have the same input.
pub struct FusedMatmul<'a> {
    pub weights: &'a Panels,
    /// Added before the epilogue. It fills whole panels.
    pub bias: Option<&'a [Vector]>,
    pub epilogue: Epilogue<'a>,
    pub output: Disjoint<'a, f32>,
}

#[derive(Clone, Copy)]
pub enum Epilogue<'a> {
    Store,
    Add(&'a [f32]),
    Activate(Activation),
    /// The matmul's own weights are the gate's.
    Gate {
        up: &'a Panels,
        activation: Activation,
    },
}

/// The value of a `ExpertChoices` node.
#[derive(Clone, Copy)]
pub struct ExpertChoices<'a> {
    pub rows: &'a [f32],
    pub chosen: usize,
}

/// The memory that matmuls work in.
pub struct Workspace {
    sorted: SortedRows,
    /// The input, in each rounding that a job needs.
    rounded: Region,
    threads: Vec<MatmulScratch>,
}

struct MatmulScratch {
    unpacked: Region,
    sums: Region,
}

impl Workspace {
    /// Each job is given as the most slots that it can have, and its weights.
    pub fn new(threads: usize, jobs: &[(usize, Vec<&Panels>)]) -> Result<Self, Error> {
        let mut most_places = 0;
        let mut matrices = 0;
        let mut words = 0;
        for (slots, weights) in jobs {
            let places = SortedRows::most_places(*slots, weights[0].matrices);
            let roundings = roundings(weights.iter().copied());
            let tile_words: usize = roundings.iter().map(|by| by.tile_words(weights[0].columns)).sum();
            most_places = places.max(most_places);
            matrices = weights[0].matrices.max(matrices);
            words = (places / TILE_ROWS * tile_words).max(words);
        }
        let scratch = |_| {
            let unpacked = Region::new::<[u32; LANES]>(SCRATCH_VECTORS, "unpacked weights")?;
            Ok(MatmulScratch {
                unpacked,
                sums: Region::new::<[f32; LANES]>(2 * ITEM_PANELS * BUNDLE_ROWS, "sums")?,
            })
        };
        Ok(Self {
            sorted: SortedRows::new(most_places, matrices),
            rounded: Region::new::<u32>(words, "inputs")?,
            threads: (0..threads).map(scratch).collect::<Result<_, Error>>()?,
        })
    }

    /// Has `fill` write each row of `x`, and rounds it for the next matmul while it is still in cache.
    pub fn fill_and_round(
        &mut self,
        machine: &Machine,
        x: &mut [f32],
        columns: usize,
        roundings: &Roundings,
        fill: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let tiles = x.len().div_ceil(TILE_ROWS * columns);
        let rounded = Disjoint::new(self.rounded.view_mut());
        machine.pool.for_each_chunk(x, TILE_ROWS * columns, |index, x| {
            for (row, target) in zip(index * TILE_ROWS.., x.chunks_exact_mut(columns)) {
                fill(row, target);
            }
            let mut start = 0;
            for &rounding in roundings {
                let words = rounding.tile_words(columns);
                // SAFETY: an item is the only one with this tile of each rounding.
                let tile = unsafe { rounded.part(start + index * words, words) };
                machine.dispatch.run(RoundTile {
                    rounding,
                    x,
                    columns,
                    rows: &CONSECUTIVE_ROWS[..x.len() / columns],
                    tile,
                });
                start += tiles * words;
            }
        });
    }

    /// Multiplies each row of `x` by each matmul's weights, or by those of the experts on its route.
    /// `is_rounded` says that [`fill_and_round`](Self::fill_and_round) has just written it.
    pub fn multiply(
        &mut self,
        machine: &Machine,
        x: &[f32],
        is_rounded: bool,
        route: Option<ExpertChoices>,
        fused: &[FusedMatmul],
    ) {
        let Self { sorted, rounded, threads } = self;
        let Panels { matrices, columns, .. } = *fused[0].weights;
        if x.is_empty() {
            return;
        }
        match route {
            None => sorted.sort(1, repeat_n(0, x.len() / columns), 1),
            Some(ExpertChoices { rows, chosen }) => {
                let experts = rows.chunks_exact(2 * chosen).flat_map(|row| &row[..chosen]);
                let fan_out = rows.len() / 2 / (x.len() / columns);
                sorted.sort(matrices, experts.map(|&expert| expert as usize), fan_out);
            }
        }

        let mut inputs = JobInputs { sorted, floats: x, rounded: ArrayVec::new() };
        let mut room = rounded.view_mut::<u32>();
        for rounding in roundings(fused.iter().flat_map(FusedMatmul::matrices)) {
            let tile_words = rounding.tile_words(columns);
            let tiles = sorted.sources.as_chunks::<TILE_ROWS>().0;
            let words = carve(&mut room, tiles.len() * tile_words);
            if !is_rounded {
                machine.pool.for_each_chunk(words, tile_words, |index, tile| {
                    machine.dispatch.run(RoundTile { rounding, x, columns, rows: &tiles[index], tile });
                });
            }
            inputs.rounded.push((rounding, words));
        }

        // Several items for each thread, so that a slow one holds up little.
        let bundles = &sorted.bundles;
        let panels: usize = fused.iter().map(|matmul| matmul.weights.count()).sum();
        let is_streamed = bundles.iter().all(|bundle| bundle.places.len() <= TILE_ROWS);
        let [each, most, multiple] =
            if is_streamed { [2, STREAMED_ITEM_PANELS, STREAMS] } else { [4, ITEM_PANELS, TILE_PANELS] };
        let item_panels = (panels * bundles.len() / (each * machine.pool.threads())).clamp(1, most);
        let item_panels = item_panels.next_multiple_of(item_panels.min(multiple));
        let items_of = |matmul: &FusedMatmul| matmul.weights.count().div_ceil(item_panels);
        let bundle_items: usize = fused.iter().map(items_of).sum();
        machine.pool.for_each(bundles.len() * bundle_items, threads, |scratch, item| {
            let bundle = &bundles[item / bundle_items];
            let mut item = item % bundle_items;
            for matmul in fused {
                if item < items_of(matmul) {
                    let panels = item * item_panels..matmul.weights.count().min((item + 1) * item_panels);
                    return matmul.run(machine.dispatch, &inputs, bundle, panels, scratch);
                }
                item -= items_of(matmul);
            }
        });
    }
}

pub type Roundings = ArrayVec<InputRounding, { 2 * MAX_FUSED }>;

/// Each that these weights need, once.
pub fn roundings<'a>(weights: impl Iterator<Item = &'a Panels>) -> Roundings {
    let mut roundings = ArrayVec::new();
    for rounding in weights.filter_map(Panels::rounding) {
        if !roundings.contains(&rounding) {
            roundings.push(rounding);
        }
    }
    roundings
}

struct JobInputs<'a> {
    sorted: &'a SortedRows,
    floats: &'a [f32],
    rounded: ArrayVec<(InputRounding, &'a [u32]), { 2 * MAX_FUSED }>,
}

impl JobInputs<'_> {
    /// The tiles from the one that starts at `place`.
    fn rounded_for(&self, weights: &Panels, place: usize) -> &[u32] {
        let found = self.rounded.iter().find(|(rounding, _)| Some(*rounding) == weights.rounding());
        let (rounding, words) = found.expect("the job rounded its input for each matmul");
        &words[place / TILE_ROWS * rounding.tile_words(weights.columns)..]
    }
}

impl FusedMatmul<'_> {
    fn matrices(&self) -> impl Iterator<Item = &Panels> {
        let up = if let Epilogue::Gate { up, .. } = self.epilogue { Some(up) } else { None };
        [self.weights].into_iter().chain(up)
    }

    fn run(
        &self,
        dispatch: IsaDispatch,
        inputs: &JobInputs,
        bundle: &Bundle,
        panels: Range<usize>,
        scratch: &mut MatmulScratch,
    ) {
        let places = bundle.places.clone();
        let first_panel = bundle.matrix * self.weights.count();
        let count = panels.len() * places.len().next_multiple_of(dispatch.tile_rows());
        let sums = &mut scratch.sums.view_mut()[..2 * count];
        for (weights, sums) in zip(self.matrices(), sums.chunks_exact_mut(count)) {
            sums.fill([0.0; LANES]);
            let panels = first_panel + panels.start..first_panel + panels.end;
            let matmul = PanelMatmul { weights, panels, rows: places.len(), sums };
            match weights.method() {
                Method::Float(multiply) => {
                    multiply(dispatch, matmul, inputs.floats, &inputs.sorted.sources[places.clone()]);
                }
                Method::Int16 => int16::multiply(dispatch, matmul, inputs.rounded_for(weights, places.start)),
                Method::Quantized(kernels) => {
                    let words = inputs.rounded_for(weights, places.start);
                    kernels.multiply(dispatch, matmul, words, scratch.unpacked.view_mut());
                }
            }
        }
        dispatch.run(ApplyEpilogue { matmul: self, panels, slots: &inputs.sorted.slots[places], sums });
    }
}

/// Writes an item's sums to its place in the output. A gate's are followed by those of its `up`.
struct ApplyEpilogue<'a> {
    matmul: &'a FusedMatmul<'a>,
    panels: Range<usize>,
    slots: &'a [u32],
    sums: &'a PanelSums,
}

impl Kernel for ApplyEpilogue<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        // In a narrow model the choice costs as much as the work, so an encoder's epilogues get loops of their own.
        match self.matmul.epilogue {
            Epilogue::Store => self.apply(s, Epilogue::Store),
            Epilogue::Add(residual) => self.apply(s, Epilogue::Add(residual)),
            Epilogue::Activate(Activation::Gelu) => self.apply(s, Epilogue::Activate(Activation::Gelu)),
            other => self.apply(s, other),
        }
    }
}

impl ApplyEpilogue<'_> {
    #[inline(always)]
    fn apply<S: Simd>(self, s: S, epilogue: Epilogue) {
        let bias = self.matmul.bias;
        let width = self.matmul.weights.rows;
        let (sums, ups) = self.sums.split_at(self.sums.len() / 2);
        let stride = sums.len() / self.panels.len();
        for (nth_row, &slot) in self.slots.iter().enumerate() {
            for (nth_panel, panel) in self.panels.clone().enumerate() {
                let at = slot as usize * width + panel * LANES;
                let len = LANES.min(width - panel * LANES);
                let index = nth_panel * stride + nth_row;
                let mut sum = s.load(&sums[index]);
                if let Some(bias) = bias {
                    sum = s.add(sum, s.load(&bias[panel]));
                }
                let result = match epilogue {
                    Epilogue::Store => sum,
                    Epilogue::Add(residual) => s.add(sum, load_part(s, &residual[at..at + len])),
                    Epilogue::Activate(activation) => math::activate(s, activation, sum),
                    Epilogue::Gate { activation, .. } => {
                        s.mul(math::activate(s, activation, sum), s.load(&ups[index]))
                    }
                };
                // SAFETY: an item is the only one with these slots of these panels.
                store_part(s, result, unsafe { self.matmul.output.part(at, len) });
            }
        }
    }
}
