//! Matrix products: cuts them into items for the threads, and finishes each as the plan has fused it.

mod float;
mod formats;
mod inputs;
mod panels;
mod quantized;
mod regroup;

use std::iter::zip;
use std::ops::Range;

use half::{bf16, f16};
use hf2q_graph::{Activation, Error};
use hf2q_quant::BlockType;

use self::float::Float;
use self::formats::{AffineK, Nibbles, Q6K, Q8Bytes, Q8Nibbles};
use self::inputs::{RoundTile, Rounding, TILE_ROWS};
pub use self::panels::Panels;
use self::quantized::{Quantized, UNPACKED_VECTORS};
use crate::Machine;
use crate::memory::{Disjoint, Region};
use crate::simd::{Dispatch, Kernel, LANES, Simd, load_part, math, store_part};

/// A panel is unpacked this many columns at a time, which leaves room for the inputs in a first-level cache.
const SLAB_COLUMNS: usize = 512;
/// An item's rows of one slab stay in the second-level cache while its panels pass over them.
const ITEM_ROWS: usize = 256;
const ITEM_PANELS: usize = 8;

/// A vector of sums for each panel and row, a panel's rows together.
type Sums = [[f32; LANES]];

/// One item: adds the products of some panels with the first `rows` of `inputs` to `sums`.
struct Product<'a, T> {
    weights: &'a Panels,
    panels: Range<usize>,
    inputs: &'a [T],
    rows: usize,
    sums: &'a mut Sums,
}

/// One result of a job whose products all have the same input.
pub struct Part<'a> {
    pub weights: &'a Panels,
    pub finish: Finish<'a>,
    pub output: Disjoint<'a, f32>,
}

#[derive(Clone, Copy)]
pub enum Finish<'a> {
    Store,
    Add(&'a [f32]),
    /// The part's weights are the gate's.
    Gate {
        up: &'a Panels,
        activation: Activation,
    },
}

/// The memory that products work in.
pub struct Workspace {
    /// The input, for each [`Rounding`].
    rounded: [Region; 2],
    threads: Vec<Scratch>,
}

struct Scratch {
    unpacked: Region,
    sums: Region,
}

impl Workspace {
    pub fn new(threads: usize, rows: usize, columns: usize) -> Result<Self, Error> {
        let rounded =
            |by: Rounding| Region::new::<u32>(rows.div_ceil(TILE_ROWS) * by.tile_words(columns), "inputs");
        let scratch = |_| {
            let unpacked = Region::new::<[u32; LANES]>(UNPACKED_VECTORS, "unpacked weights")?;
            Ok(Scratch { unpacked, sums: Region::new::<[f32; LANES]>(2 * ITEM_PANELS * ITEM_ROWS, "sums")? })
        };
        let threads = (0..threads).map(scratch).collect::<Result<_, Error>>()?;
        Ok(Self { rounded: [rounded(Rounding::By32)?, rounded(Rounding::By256)?], threads })
    }

    /// Multiplies each row of `x` by every part's weights.
    pub fn multiply(&mut self, machine: &Machine, x: &[f32], parts: &[Part]) {
        let columns = parts[0].weights.columns;
        let rows = x.len() / columns;
        for (rounding, rounded) in zip(Rounding::ALL, &mut self.rounded) {
            if parts
                .iter()
                .flat_map(Part::matrices)
                .any(|weights| weights.ty.block_len() == rounding.columns())
            {
                round(machine, rounding, x, columns, rounded.view_mut());
            }
        }
        let inputs = Inputs { floats: x, rounded: self.rounded.each_ref().map(Region::view) };

        // Several items for each thread, so that a slow one holds up little.
        let row_items = rows.div_ceil(ITEM_ROWS);
        let panels: usize = parts.iter().map(|part| part.weights.count()).sum();
        let item_panels = (panels * row_items / (4 * machine.pool.threads())).clamp(1, ITEM_PANELS);
        let items_of = |part: &Part| part.weights.count().div_ceil(item_panels) * row_items;
        machine.pool.for_each(parts.iter().map(items_of).sum(), &mut self.threads, |scratch, mut item| {
            for part in parts {
                if item < items_of(part) {
                    let (panel, row) = (item / row_items * item_panels, item % row_items * ITEM_ROWS);
                    let panels = panel..part.weights.count().min(panel + item_panels);
                    return part.run(
                        machine.dispatch,
                        &inputs,
                        panels,
                        row..rows.min(row + ITEM_ROWS),
                        scratch,
                    );
                }
                item -= items_of(part);
            }
        });
    }
}

fn round(machine: &Machine, rounding: Rounding, x: &[f32], columns: usize, rounded: &mut [u32]) {
    let tile_words = rounding.tile_words(columns);
    let rounded = &mut rounded[..x.len().div_ceil(TILE_ROWS * columns) * tile_words];
    machine.pool.for_each_chunk(rounded, tile_words, |index, tile| {
        let rows = &x[index * TILE_ROWS * columns..x.len().min((index + 1) * TILE_ROWS * columns)];
        machine.dispatch.run(RoundTile { rounding, rows, columns, tile });
    });
}

struct Inputs<'a> {
    floats: &'a [f32],
    rounded: [&'a [u32]; 2],
}

impl Part<'_> {
    fn matrices(&self) -> impl Iterator<Item = &Panels> {
        let up = if let Finish::Gate { up, .. } = self.finish { Some(up) } else { None };
        [self.weights].into_iter().chain(up)
    }

    fn run(
        &self,
        dispatch: Dispatch,
        inputs: &Inputs,
        panels: Range<usize>,
        rows: Range<usize>,
        scratch: &mut Scratch,
    ) {
        let count = panels.len() * rows.len();
        let sums = &mut scratch.sums.view_mut()[..2 * count];
        for (weights, sums) in zip(self.matrices(), sums.chunks_exact_mut(count)) {
            sums.fill([0.0; LANES]);
            let floats = &inputs.floats[rows.start * weights.columns..];
            let product = Product { weights, panels: panels.clone(), inputs: floats, rows: rows.len(), sums };
            let tile = rows.start / TILE_ROWS;
            let rounded =
                |by: Rounding| &inputs.rounded[by as usize][tile * by.tile_words(weights.columns)..];
            product.run(dispatch, rounded, scratch.unpacked.view_mut());
        }
        dispatch.run(Finishing { part: self, panels, rows, sums });
    }
}

impl<'a> Product<'a, f32> {
    fn run(self, dispatch: Dispatch, rounded: impl Fn(Rounding) -> &'a [u32], unpacked: &mut [[u32; LANES]]) {
        macro_rules! quantized {
            ($narrow:ty $(, $wide:ty)?) => {{
                let Self { weights, panels, rows, sums, .. } = self;
                let inputs = rounded(<$narrow as formats::Format>::ROUNDING);
                dispatch.run(Quantized::<$narrow $(, $wide)?>::new(Product { weights, panels, inputs, rows, sums }, unpacked))
            }};
        }
        match self.weights.ty {
            BlockType::F32 => dispatch.run(Float::<f32>::new(self)),
            BlockType::F16 => dispatch.run(Float::<f16>::new(self)),
            BlockType::BF16 => dispatch.run(Float::<bf16>::new(self)),
            BlockType::Q4_0 => quantized!(Nibbles<4, false>),
            BlockType::Q4_1 => quantized!(Nibbles<4, true>),
            BlockType::Q5_0 => quantized!(Nibbles<5, false>),
            BlockType::Q5_1 => quantized!(Nibbles<5, true>),
            BlockType::Q8_0 => quantized!(Q8Nibbles, Q8Bytes),
            BlockType::Q4K => quantized!(AffineK<4>),
            BlockType::Q5K => quantized!(AffineK<5>),
            BlockType::Q6K => quantized!(Q6K),
            _ => unreachable!("packing refuses it"),
        }
    }
}

/// Writes an item's sums to its place in the output. A gate's are followed by those of its `up`.
struct Finishing<'a> {
    part: &'a Part<'a>,
    panels: Range<usize>,
    rows: Range<usize>,
    sums: &'a Sums,
}

impl Kernel for Finishing<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let width = self.part.weights.rows;
        let (sums, ups) = self.sums.split_at(self.sums.len() / 2);
        for (nth_row, row) in self.rows.clone().enumerate() {
            for (nth_panel, panel) in self.panels.clone().enumerate() {
                let (at, len) = (row * width + panel * LANES, LANES.min(width - panel * LANES));
                let index = nth_panel * self.rows.len() + nth_row;
                let sum = s.load(&sums[index]);
                let result = match self.part.finish {
                    Finish::Store => sum,
                    Finish::Add(residual) => s.add(sum, load_part(s, &residual[at..at + len])),
                    Finish::Gate { activation, .. } => math::gated(s, activation, sum, s.load(&ups[index])),
                };
                // SAFETY: an item is the only one with these rows of these panels.
                store_part(s, result, unsafe { self.part.output.part(at, len) });
            }
        }
    }
}
