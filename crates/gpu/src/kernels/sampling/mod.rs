//! The kernels that choose each output row's token.

pub mod draws;

use minijinja::context;

use super::builder::KernelBuilder;
use super::launch::Grid;
use super::{FusedGraph, GpuKernel, Resource, ScratchBuffer};

/// The workgroups among which a row of logits is shared, and the bins into which its scores are counted.
const DRAW_SHARES: usize = 64;
const DRAW_BINS: usize = 256;
/// The size of a row's `Draw` in `draw.wgsl`.
const DRAW_WORDS: usize = 6;

/// The words that have a bit for each of a row's logits.
fn ban_words(width: usize) -> usize {
    width.div_ceil(32)
}

/// A greedy step needs only the first and the last.
pub(super) fn draw(fused: FusedGraph) -> [GpuKernel; 4] {
    let output = fused.setting.graph.output();
    let width = fused.width_of(output);
    ["peaks", "bins", "noise", "verdict"].map(|round| {
        let mut builder = KernelBuilder::new(fused, output);
        let rows = builder.capacity();
        let mut bind = |scratch, row_bytes: usize, element, is_written| {
            let resource = Resource::Scratch(scratch, rows * row_bytes);
            if is_written { builder.write(resource, element) } else { builder.read(resource, element) }
        };
        let is_last = round == "verdict";
        let counter = if round == "bins" || round == "noise" { "atomic<u32>" } else { "u32" };
        let arguments = context! {
            round,
            width,
            shares => DRAW_SHARES,
            bins => DRAW_BINS,
            peaks => bind(ScratchBuffer::Peaks, 8 * DRAW_SHARES, "vec2<u32>", round == "peaks"),
            counts => bind(ScratchBuffer::Counts, 4 * (2 * DRAW_BINS + 1 + DRAW_SHARES), counter, true),
            leaders => bind(ScratchBuffer::Leaders, 16 * DRAW_SHARES, "vec4<f32>", !is_last),
            choices => is_last.then(|| builder.write(fused.setting.choices(), "u32")),
            draws => builder.read(Resource::Draws, "u32"),
            x => builder.input(output),
        };
        let (threads, across) = if is_last { (DRAW_SHARES, 1) } else { (DRAW_BINS, DRAW_SHARES) };
        builder.finish("draw.wgsl", threads, (Grid::Rows { each: 1 }, across), [width, 0], arguments)
    })
}
