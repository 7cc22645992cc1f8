//! The three kernels for products, and the operands that they read.

use hf2q_graph::Weight;
use minijinja::{Value, context};

use super::rows::function_of;
use super::{Draft, Grid, Kernel, Resource, Scratch, Target, literal};
use crate::adapter::Abilities;
use crate::task::{Operand, Part, Precision, Width};
use crate::weights::{self, SPAN, TILE_ROWS};

/// The rows that a thread sums in a step of a few.
const FEW_ROWS: usize = 4;
/// The most threads among which a narrow step divides one output's sum.
const MOST_SPLITS: usize = 16;
/// The columns that a wide kernel takes at a time.
const DEPTH: usize = 32;
/// Every wide kernel's tile divides this, so that it reads whole tiles of its operand.
const OPERAND_ROW_STEP: usize = 128;

/// A kernel, and the rows and outputs that one of its workgroups makes.
struct Tiling {
    template: &'static str,
    threads: usize,
    rows: usize,
    outputs: usize,
    arguments: Value,
}

impl Tiling {
    fn narrow(width: Width, precision: Precision, spans: usize) -> Self {
        let rows = if width == Width::One { 1 } else { FEW_ROWS };
        // Splits take equal shares, and there is one for each row to finish.
        let splits = spans.div_ceil(spans.div_ceil(MOST_SPLITS)).max(FEW_ROWS);
        let arguments =
            context! { rows, int8 => precision == Precision::Int8, span_words => span_words(precision) };
        Self { template: "matvec.wgsl", threads: TILE_ROWS * splits, rows, outputs: TILE_ROWS, arguments }
    }

    fn plain() -> Self {
        Self { template: "matmul_plain.wgsl", threads: 256, rows: 64, outputs: 64, arguments: context! {} }
    }

    fn matrix(abilities: Abilities) -> Self {
        let matrix = abilities.matrix.expect("operands are f16 only where there are matrices");
        // The tile, and the share of it that a subgroup holds.
        let ([rows, outputs], [down, across]) = match (matrix.size, matrix.subgroup) {
            (16, 32) => ([128, 128], [64, 32]),
            (_, 32) => ([64, 64], [32, 32]),
            _ => ([32, 32], [16, 16]),
        };
        let arguments = context! {
            matrix => matrix.size,
            subgroup => matrix.subgroup,
            packed_tiles => abilities.packed_tiles,
            tile_rows => rows,
            tile_outputs => outputs,
            down => down / matrix.size,
            across => across / matrix.size,
        };
        let threads = rows / down * (outputs / across) * matrix.subgroup;
        Self { template: "matmul_matrix.wgsl", threads, rows, outputs, arguments }
    }
}

/// One kernel for the first pieces of all the parts, one for their second pieces, and so on.
pub(super) fn products(target: Target, operand: &Operand, parts: &[Part]) -> Vec<Kernel> {
    let piece_count = |part: &Part| weights::pieces(&part.weight, target.abilities.binding_bytes).len();
    let count = parts.iter().map(piece_count).max().unwrap_or(0);
    (0..count).map(|piece| products_of_piece(target, operand, parts, piece)).collect()
}

fn products_of_piece(target: Target, operand: &Operand, parts: &[Part], piece: usize) -> Kernel {
    let mut draft = Draft::new(target, operand.x);
    let columns = target.graph.node(operand.x).width;
    let spans = columns.div_ceil(SPAN);
    let tiling = match (draft.width(), operand.precision) {
        (Width::Wide, Precision::F16) => Tiling::matrix(target.abilities),
        (Width::Wide, _) => Tiling::plain(),
        (width, precision) => Tiling::narrow(width, precision, spans),
    };

    let (mut all_weights, mut part_arguments) = (Vec::new(), Vec::new());
    let (mut tiles, mut work) = (0, 0);
    for part in parts {
        let pieces = weights::pieces(&part.weight, target.abilities.binding_bytes);
        let Some(outputs) = pieces.get(piece) else { continue };
        let mut names = Vec::new();
        for weight in [&part.weight].into_iter().chain(part.up.as_ref().map(|(up, _)| up)) {
            let name = draft.read(Resource::Piece(weight.clone(), piece), "vec4<u32>");
            all_weights.push(weight_arguments(weight, &name));
            names.push(name);
            work += outputs.len() * columns;
        }
        let first_tile = tiles;
        tiles += outputs.len().div_ceil(tiling.outputs);
        part_arguments.push(context! {
            weights => names,
            activation => part.up.as_ref().map(|(_, activation)| function_of(*activation)),
            first_output => outputs.start,
            outputs => outputs.len(),
            first_tile,
            end_tile => tiles,
        });
        draft.add_tail(&part.tail);
    }

    let arguments = context! {
        columns,
        spans,
        steps => columns.div_ceil(DEPTH),
        eps => operand.norm.as_ref().map(|norm| literal(norm.eps)),
        operand => draft.read(buffer_of(&draft, operand), "vec4<u32>"),
        operand_rows => operand_rows(&draft),
        factors => (draft.width() == Width::Wide).then(|| draft.read(factors(&draft), "f32")),
        weights => all_weights,
        parts => part_arguments,
        ..tiling.arguments
    };
    draft.finish(tiling.template, tiling.threads, (Grid::Rows { each: tiling.rows }, tiles), work, arguments)
}

fn weight_arguments(weight: &Weight, name: &str) -> Value {
    let ty = weight.ty();
    context! {
        name,
        ty => ty.name(),
        is_float => ty.is_float(),
        snippet => weights::format_of(ty).0,
        tile_words => weights::tile_words(ty),
    }
}

/// The arguments with which a tail writes a narrow step's operand.
pub(super) fn narrow_writer(draft: &mut Draft, operand: &Operand) -> Value {
    context! {
        name => draft.write(buffer_of(draft, operand), "u32"),
        gain => operand.norm.as_ref().map(|norm| draft.read(Resource::Vector(norm.gain.clone()), "f32")),
        int8 => operand.precision == Precision::Int8,
        spans => draft.target.graph.node(operand.x).width.div_ceil(SPAN),
        span_words => span_words(operand.precision),
    }
}

pub(super) fn stage(target: Target, operand: &Operand) -> Kernel {
    let mut draft = Draft::new(target, operand.x);
    let width = target.graph.node(operand.x).width;
    let half = operand.precision == Precision::F16;
    let element = if width.is_multiple_of(4) { "vec4<f32>" } else { "f32" };
    let arguments = context! {
        width,
        half,
        element,
        x => draft.read(Resource::Value(operand.x), element),
        gain => operand.norm.as_ref().map(|norm| draft.read(Resource::Vector(norm.gain.clone()), element)),
        eps => operand.norm.as_ref().map(|norm| literal(norm.eps)),
        operand => draft.write(buffer_of(&draft, operand), if half { "vec2<u32>" } else { "vec4<f32>" }),
        operand_rows => operand_rows(&draft),
        factors => draft.write(factors(&draft), "f32"),
    };
    let threads = width.div_ceil(4).next_power_of_two().min(256);
    draft.finish("stage.wgsl", threads, (Grid::Rows { each: 1 }, 1), width, arguments)
}

/// The 16-byte words in a span of a narrow operand, as `matvec.wgsl` describes it.
fn span_words(precision: Precision) -> usize {
    if precision == Precision::Int8 { 16 + 8 + 4 } else { 64 + 4 }
}

fn operand_rows(draft: &Draft) -> usize {
    let rows = draft.target.capacity(draft.rows);
    if draft.width() == Width::Wide { rows.next_multiple_of(OPERAND_ROW_STEP) } else { rows }
}

fn buffer_of(draft: &Draft, operand: &Operand) -> Resource {
    let (width, is_wide) = (draft.target.graph.node(operand.x).width, draft.width() == Width::Wide);
    let row_bytes = match (is_wide, operand.precision) {
        (true, Precision::F16) => 2 * width.next_multiple_of(DEPTH),
        (true, _) => 4 * width.next_multiple_of(DEPTH),
        (false, precision) => 16 * span_words(precision) * width.div_ceil(SPAN),
    };
    // A wide operand has a kernel to itself, so one buffer is enough.
    let scratch =
        Scratch::Operand { precision: operand.precision, width, is_wide, turn: operand.turn && !is_wide };
    Resource::Scratch(scratch, operand_rows(draft) * row_bytes)
}

fn factors(draft: &Draft) -> Resource {
    Resource::Scratch(Scratch::Factors, 4 * operand_rows(draft))
}
