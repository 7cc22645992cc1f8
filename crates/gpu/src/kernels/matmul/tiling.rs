//! Chooses a matmul's template, and how its work is cut into workgroups and threads.

use hf2q_quant::BlockType;
use minijinja::{Value, context};

use crate::device::tiles::{MANY_OUTPUTS, Matrix, ThreadShare, Tile};
use crate::kernels::builder::KernelBuilder;
use crate::kernels::operand::span_words;
use crate::kernels::task::{MatmulKind, OperandForm, Precision, Routed, Width};
use crate::weights::formats::has_codebook;
use crate::weights::{SPAN, TILE_ROWS, TURN_SPANS, fours_of};

/// One row of a matmul with at most these outputs needs a thread for each chain to fill a GPU.
const FEW_OUTPUTS: usize = 2048;
/// The outputs of a workgroup, and the chains of each, where a matrix is thin.
const THIN_OUTPUTS: usize = 2;
const THIN_CHAINS: usize = 128;
/// Threads that lie along a weight's row have different inputs, so each uses its own for this many outputs.
const OUTPUTS_ALONG_ROWS: usize = 4;
/// What a thread takes where it loops over its runs: its outputs, and the runs of each in one pass of the loop.
/// Without int8 dot products an input is four times the bytes, so it serves more outputs.
const LOOPED_IN_F32: [usize; 2] = [4, 1];
const LOOPED_IN_INT8: [usize; 2] = [2, 2];

pub(super) const MATRIX: &str = "matmul_matrix.wgsl";
pub(super) const SLIM: &str = "matmul_slim.wgsl";
const SLIM_ROWS: usize = 32;

/// A kernel, and the rows and outputs that one of its workgroups makes.
pub(super) struct Tiling {
    pub template: &'static str,
    pub threads: usize,
    pub rows: usize,
    pub outputs: usize,
    pub arguments: Value,
}

/// How a workgroup of `matvec.wgsl` divides its sums, in the words of that file's head.
struct Chains {
    outputs: usize,
    /// The chains of each output.
    chains: usize,
    /// The runs in a link.
    link: usize,
    /// The outputs of each thread.
    each: usize,
}

impl Chains {
    fn of(kind: MatmulKind, spans: usize, share: ThreadShare) -> Self {
        if kind == MatmulKind::Thin {
            let link = if 16 * spans > THIN_CHAINS { 2 } else { 1 };
            return Self { outputs: THIN_OUTPUTS, chains: THIN_CHAINS, link, each: 1 };
        }
        Self { outputs: TILE_ROWS, chains: 4 * fours_of(spans), link: 4, each: share.outputs }
    }
}

impl Tiling {
    pub fn narrow(
        builder: &KernelBuilder,
        form: OperandForm,
        kind: MatmulKind,
        all_outputs: usize,
        types: &[BlockType],
    ) -> Self {
        let mut share =
            if kind.routed().is_some() { ThreadShare { rows: 1, outputs: 1 } } else { builder.share() };
        let tiles = builder.fused.setting.abilities.tiles;
        let is_quantized = !types.iter().any(|ty| ty.is_float());
        let is_one_row = share.rows == 1 && kind != MatmulKind::Thin;
        let is_int8 = form.precision == Precision::Int8;
        let has_codebooks = types.iter().any(|&ty| has_codebook(ty));
        // Where a weight takes several instructions, many threads with a short loop beat a few with long code.
        let looped = match is_int8 {
            _ if !is_one_row || !is_quantized => None,
            false => Some(LOOPED_IN_F32),
            true => {
                let has_few_tiles = (FEW_OUTPUTS + 1..=MANY_OUTPUTS).contains(&all_outputs);
                (has_codebooks && has_few_tiles).then_some(LOOPED_IN_INT8)
            }
        };
        let along_rows = tiles.in_place && !tiles.lanes_across_rows && is_one_row && is_quantized;
        share.outputs = match looped {
            Some([outputs, _]) => outputs,
            None if along_rows => OUTPUTS_ALONG_ROWS,
            None => share.outputs,
        };
        let spans = form.columns.div_ceil(SPAN);
        let Chains { outputs, chains, link, each } = Chains::of(kind, spans, share);

        let threads_unjoined = outputs / each * chains;
        // The f32 kernels are Apple's, whose workgroups may be smaller.
        let most_threads = if is_int8 { 512 } else { 256 };
        let is_small = share.rows == 1 && all_outputs <= FEW_OUTPUTS && threads_unjoined <= most_threads;
        let joined =
            if is_small || along_rows || looped.is_some() || kind == MatmulKind::Thin { 1 } else { 4 };
        let is_halved =
            share.rows > 1 && all_outputs > MANY_OUTPUTS && joined == 4 && chains.is_multiple_of(8);
        let rounds = if is_halved { 2 } else { 1 };
        // Sixteen threads finish each row.
        let threads = (threads_unjoined / joined / rounds).max(16 * share.rows);

        // A whole span of floats does not fit in registers.
        let has_floats = share.rows == 1 && joined == 4 && types.iter().all(|ty| ty.is_float());
        // A span of a codebook type takes long to fetch as code, if that code runs only once.
        let has_long_code = is_int8 && spans <= TURN_SPANS && has_codebooks;
        let arguments = context! {
            in_passes => share.rows > 1 || has_floats || has_long_code,
            is_staged => (is_int8 && link == 4 && looped.is_none()) || has_floats,
            looped_runs => looped.map(|[_, runs]| runs),
            along_rows,
            rounds,
            chains,
            link,
            each,
            joined,
            int8 => is_int8,
            span_words => span_words(form),
        };
        Self { template: "matvec.wgsl", threads, rows: share.rows, outputs, arguments }
    }

    /// `all_outputs` are those of all the kernel's weights.
    pub fn tiled(
        builder: &KernelBuilder,
        precision: Precision,
        routed: Option<Routed>,
        [all_outputs, columns]: [usize; 2],
    ) -> Self {
        let abilities = builder.fused.setting.abilities;
        let matrix = match abilities.matrix {
            Some(matrix) if precision == Precision::F16 => matrix,
            _ => return Self::plain(),
        };
        let units = context! {
            matrix => matrix.size,
            subgroup => matrix.subgroup,
            packed_tiles => abilities.packed_tiles,
        };
        if routed.is_none() && builder.width() == Width::Medium {
            return Self::slim(matrix, all_outputs, units);
        }

        let tile = match routed {
            Some(routed) => {
                let rows_of_an_expert = builder.most_rows() * routed.chosen / routed.experts;
                abilities.tiles.for_experts(matrix, rows_of_an_expert)
            }
            None if abilities.is_large => {
                abilities.tiles.for_large_card(matrix, [builder.most_rows(), all_outputs, columns])
            }
            None => abilities.tiles.wide,
        };
        let Tile { whole: [rows, outputs], each: [down, across] } = tile;
        let depth = tile.depth(matrix);
        // Writing out a span's steps pays where rows are long, and steps deep enough that they are few.
        let span_steps = if routed.is_none() && depth == 64 { SPAN / depth } else { 1 };
        let steps = columns.div_ceil(depth);
        let arguments = context! {
            depth,
            round_steps => span_steps.min(1 << steps.trailing_zeros()),
            down => down / matrix.size,
            across => across / matrix.size,
            ..units
        };
        let subgroups = rows / down * (outputs / across);
        Self { template: MATRIX, threads: subgroups * matrix.subgroup, rows, outputs, arguments }
    }

    fn plain() -> Self {
        Self { template: "matmul_plain.wgsl", threads: 256, rows: 64, outputs: 64, arguments: context! {} }
    }

    fn slim(matrix: Matrix, all_outputs: usize, arguments: Value) -> Self {
        let subgroups = if all_outputs > MANY_OUTPUTS || matrix.subgroup == 64 { 4 } else { matrix.size / 2 };
        let threads = subgroups * matrix.subgroup;
        Self { template: SLIM, threads, rows: SLIM_ROWS, outputs: matrix.subgroup, arguments }
    }
}
