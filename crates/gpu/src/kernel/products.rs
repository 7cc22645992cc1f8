//! The kernels for products, and those that prepare what they read.

use std::ops::Range;

use hf2q_graph::{Error, ValueId, Weight};
use hf2q_quant::BlockType;
use minijinja::{Value, context};

use super::choices::MOST_EXPERTS;
use super::{Draft, Grid, Kernel, Resource, Scratch, Target, literal, require_at_most};
use crate::format::{codebook_of, format_of, has_codebook};
use crate::in_place::{self, Layout};
use crate::task::{Form, NARROW_ROWS, Operand, Precision, Products, Routed, Tail, Width};
use crate::tiles::{Share, Tile};
use crate::weights::{self, SPAN, TILE_ROWS};

/// The most spans that a narrow kernel takes side by side. It decides the order of sums.
const TURN_SPANS: usize = 16;
/// One row of a product with at most these outputs needs a thread for each chain to fill a GPU.
const FEW_OUTPUTS: usize = 2048;
/// Several rows of a product with more outputs than these fill a GPU with half the threads, and so in fewer waves.
pub const MANY_OUTPUTS: usize = 4096;
/// The outputs of a workgroup, and the chains of each, where a matrix is thin.
const THIN_TILE: (usize, usize) = (2, 128);
/// The columns that the plain tiled kernel takes at a time.
const DEPTH: usize = 32;
/// Every kernel's tile divides this, so that it reads whole tiles of its operand.
const OPERAND_ROW_STEP: usize = 128;

const MATRIX: &str = "matmul_matrix.wgsl";
const SLIM: &str = "matmul_slim.wgsl";
const SLIM_ROWS: usize = 32;

/// A kernel, and the rows and outputs that one of its workgroups makes.
struct Tiling {
    template: &'static str,
    threads: usize,
    rows: usize,
    outputs: usize,
    arguments: Value,
}

impl Tiling {
    fn narrow(draft: &Draft, form: Form, kind: Products, all_outputs: usize, types: &[BlockType]) -> Self {
        let share = if kind.routed().is_some() { Share { rows: 1, outputs: 1 } } else { draft.share() };
        // Chains take equal shares of the spans.
        let spans = form.columns.div_ceil(SPAN);
        let ((outputs, chains), link, each) = match kind {
            Products::Thin => (THIN_TILE, if 16 * spans > THIN_TILE.1 { 2 } else { 1 }, 1),
            _ => ((TILE_ROWS, 4 * spans.div_ceil(spans.div_ceil(TURN_SPANS))), 4, share.outputs),
        };
        // The f32 kernels are Apple's, whose workgroups may be smaller.
        let most_threads = if form.precision == Precision::Int8 { 512 } else { 256 };
        let is_small =
            share.rows == 1 && all_outputs <= FEW_OUTPUTS && outputs / each * chains <= most_threads;
        let joined = if is_small || kind == Products::Thin { 1 } else { 4 };
        let is_halved =
            share.rows > 1 && all_outputs > MANY_OUTPUTS && joined == 4 && chains.is_multiple_of(8);
        let rounds = if is_halved { 2 } else { 1 };
        let is_int8 = form.precision == Precision::Int8;
        // A whole span of floats does not fit in registers. One of a codebook type takes long to fetch as code,
        // if that runs only once.
        let has_floats = share.rows == 1 && joined == 4 && types.iter().all(|ty| ty.is_float());
        let has_long_code = is_int8 && spans <= TURN_SPANS && types.iter().any(|&ty| has_codebook(ty));
        let arguments = context! {
            in_passes => share.rows > 1 || has_floats || has_long_code,
            is_staged => (is_int8 && link == 4) || has_floats,
            rounds,
            chains,
            link,
            each,
            joined,
            int8 => is_int8,
            span_words => span_words(form.precision),
        };
        // Sixteen threads finish each row.
        let threads = (outputs / each * chains / joined / rounds).max(16 * share.rows);
        Self { template: "matvec.wgsl", threads, rows: share.rows, outputs, arguments }
    }

    /// `shape` is the outputs of all the kernel's weights, and their columns.
    fn tiled(draft: &Draft, precision: Precision, routed: Option<Routed>, shape: [usize; 2]) -> Self {
        let abilities = draft.target.setting.abilities;
        let Some(matrix) = abilities.matrix.filter(|_| precision == Precision::F16) else {
            return Self {
                template: "matmul_plain.wgsl",
                threads: 256,
                rows: 64,
                outputs: 64,
                arguments: context! {},
            };
        };
        let units = context! {
            matrix => matrix.size,
            subgroup => matrix.subgroup,
            packed_tiles => abilities.packed_tiles,
        };
        let [all_outputs, columns] = shape;
        if routed.is_none() && draft.width() == Width::Medium {
            let subgroups = if all_outputs > MANY_OUTPUTS { 4 } else { matrix.size / 2 };
            let threads = subgroups * matrix.subgroup;
            return Self {
                template: SLIM,
                threads,
                rows: SLIM_ROWS,
                outputs: matrix.subgroup,
                arguments: units,
            };
        }
        let tile = match routed {
            Some(routed) => {
                abilities.tiles.for_experts(matrix, draft.most_rows() * routed.chosen / routed.experts)
            }
            None if abilities.is_large => {
                abilities.tiles.for_large_card(matrix, [draft.most_rows(), all_outputs, columns])
            }
            None => abilities.tiles.wide,
        };
        let Tile { whole: [rows, outputs], each: [down, across] } = tile;
        let depth = tile.depth(matrix);
        // Writing out a span's steps pays where rows are long, and steps deep enough that they are few.
        let span_steps = if routed.is_none() && depth == 64 { SPAN / depth } else { 1 };
        let arguments = context! {
            depth,
            round_steps => span_steps.min(1 << columns.div_ceil(depth).trailing_zeros()),
            down => down / matrix.size,
            across => across / matrix.size,
            ..units
        };
        let threads = rows / down * (outputs / across) * matrix.subgroup;
        Self { template: MATRIX, threads, rows, outputs, arguments }
    }
}

fn weight_of(target: Target<'_>, product: ValueId) -> &Weight {
    target.op(product).weight().expect("a product has a weight")
}

/// One kernel for the first pieces of all the weights, one for their second pieces, and so on.
pub(super) fn products(
    target: Target,
    operand: &Operand,
    kind: Products,
    tails: &[Tail],
) -> Result<Vec<Kernel>, Error> {
    let binding_bytes = target.setting.abilities.binding_bytes;
    let piece_count = |tail: &Tail| weights::pieces(weight_of(target, tail.origins[0]), binding_bytes).len();
    let count = tails.iter().map(piece_count).max().unwrap_or(0);
    (0..count).map(|piece| products_of_piece(target, operand, kind, tails, piece)).collect()
}

fn products_of_piece(
    target: Target,
    operand: &Operand,
    kind: Products,
    tails: &[Tail],
    piece: usize,
) -> Result<Kernel, Error> {
    let (mut draft, form, routed) = (Draft::new(target, operand.x), operand.form, kind.routed());
    let outputs_of =
        |tail: &Tail| target.width_of(tail.origins[0]) / routed.map_or(1, |routed| routed.chosen);
    let all_outputs = tails.iter().map(outputs_of).sum();
    let types: Vec<BlockType> = tails.iter().map(|tail| weight_of(target, tail.origins[0]).ty()).collect();
    let tiling = match form.is_tiled {
        true => Tiling::tiled(&draft, form.precision, routed, [all_outputs, form.columns]),
        false => Tiling::narrow(&draft, form, kind, all_outputs, &types),
    };
    draft.takes_fours =
        tiling.template == MATRIX && tails.iter().all(|tail| outputs_of(tail).is_multiple_of(4));

    let (mut weights, mut parts, mut shapes) = (Vec::new(), Vec::new(), Vec::new());
    let (mut tiles, mut work, mut starts) = (0, 0, Vec::new());
    for tail in tails {
        let first = weight_of(target, tail.origins[0]);
        let pieces = weights::pieces(first, target.setting.abilities.binding_bytes);
        let Some(rows) = pieces.get(piece) else { continue };
        let mut names = Vec::new();
        for weight in tail.origins.iter().map(|&origin| weight_of(target, origin)) {
            let (name, arguments) = bind_weight(&mut draft, weight, (piece, rows), &mut starts)?;
            weights.push(arguments);
            names.push(name);
            work += routed.map_or(rows.len(), |routed| rows.len() * routed.chosen / routed.experts)
                * form.columns;
        }
        let (first_tile, outputs) =
            (tiles, routed.map_or(rows.len(), |routed| first.rows() / routed.experts));
        shapes.extend(names.iter().map(|_| format!("{outputs} {}", first.ty())));
        tiles += outputs.div_ceil(tiling.outputs);
        parts.push(context! { weights => names, first_row => rows.start, end_row => rows.end, outputs, first_tile, end_tile => tiles });
        draft.add_tail(tail, &["source", "twin"]);
    }

    let (grid, picks) = match routed {
        None => (Grid::Rows { each: tiling.rows }, context! {}),
        Some(routed) if form.is_tiled => {
            let groups = draft.read(groups(&draft, routed, tiling.rows).1, "u32");
            (Grid::Groups { routed, each: tiling.rows }, context! { groups, ..picks(routed, None) })
        }
        Some(routed) => (Grid::Picks(routed), picks(routed, Some(draft.input(routed.route)))),
    };
    let element = match (tiling.template, target.setting.abilities.packed_tiles) {
        (SLIM, true) => "vec4<f16>",
        (SLIM, false) => "f16",
        _ => "vec4<u32>",
    };
    let of_experts = if routed.is_some() { " of experts" } else { "" };
    draft.detail = format!("{}{of_experts}, from {}", shapes.join(" + "), form.columns);
    draft.is_divisible = true;
    draft.can_pair = !form.is_tiled && draft.has_few_rows();
    let own = context! {
        weights,
        parts,
        starts => (!starts.is_empty()).then(|| draft.read(Resource::Constants(starts), "u32")),
        tile_rows => tiling.rows,
        tile_outputs => tiling.outputs,
        columns => form.columns,
        runs => form.runs,
        spans => form.columns.div_ceil(SPAN),
        steps => form.columns.div_ceil(DEPTH),
        eps => operand.norm.as_ref().map(|norm| literal(norm.eps)),
        operand => draft.read(buffer_of(&draft, operand), element),
        operand_rows => operand_rows(&draft, form),
        operand_depth => form.depth,
        factors => form.is_tiled.then(|| draft.read(factors(&draft, operand), "f32")),
        ..picks
    };
    Ok(draft.finish(
        tiling.template,
        tiling.threads,
        (grid, tiles),
        [work, 0],
        context! { ..own, ..tiling.arguments },
    ))
}

/// The name and the arguments of a weight's piece. If it is read in place, its start joins `starts`.
fn bind_weight(
    draft: &mut Draft,
    weight: &Weight,
    (piece, rows): (usize, &Range<usize>),
    starts: &mut Vec<u32>,
) -> Result<(String, Value), Error> {
    let (ty, in_place) = (weight.ty(), in_place::is_read(weight, draft.target.setting.abilities));
    let layout = in_place.then(|| Layout::of(weight)).transpose()?;
    let element = layout.as_ref().map_or("vec4<u32>", Layout::element);
    let name = draft.read(Resource::Piece { weight: weight.clone(), piece, in_place }, element);
    let arguments = context! {
        name => &name,
        ty => ty.name(),
        is_float => ty.is_float(),
        snippet => format_of(weight)?.snippet,
        span_bytes => ty.row_bytes(SPAN),
        codebook => codebook_of(ty).map(|(entries, entry)| draft.read(Resource::Constants(entries), entry)),
        in_place => layout.map(|layout| layout.arguments(weight, starts.len())),
    };
    starts.extend(in_place.then(|| in_place::start_of(weight, rows) as u32));
    Ok((name, arguments))
}

/// The arguments of `picks.wgsl`.
fn picks(routed: Routed, route: Option<String>) -> Value {
    context! { routed => context! { route, chosen => routed.chosen, experts => routed.experts } }
}

/// The most tiles of picks, and the buffer that `group.wgsl` fills.
fn groups(draft: &Draft, routed: Routed, tile_rows: usize) -> (usize, Resource) {
    let tiles = Grid::most_groups(routed, draft.capacity(), tile_rows);
    (tiles, Resource::Scratch(Scratch::Groups, 4 * (3 * tiles + draft.capacity() * routed.chosen)))
}

pub(super) fn group(target: Target, routed: Routed, precision: Precision) -> Result<Kernel, Error> {
    require_at_most(routed.experts, MOST_EXPERTS, "experts")?;
    let mut draft = Draft::new(target, routed.route);
    let tile_rows = Tiling::tiled(&draft, precision, Some(routed), [1, 1]).rows;
    let (most_tiles, groups) = groups(&draft, routed, tile_rows);
    let route = draft.input(routed.route);
    let arguments = context! { tile_rows, most_tiles, groups => draft.write(groups, "u32"), ..picks(routed, Some(route)) };
    Ok(draft.finish("group.wgsl", 256, (Grid::Once, 1), [routed.chosen, 0], arguments))
}

/// The arguments with which a tail writes an operand that is not tiled.
pub(super) fn narrow_writer(draft: &mut Draft, operand: &Operand) -> Value {
    let Form { precision, columns, .. } = operand.form;
    context! {
        columns,
        name => draft.write(buffer_of(draft, operand), "u32"),
        gain => operand.norm.as_ref().map(|norm| draft.vector(&norm.gain)),
        int8 => precision == Precision::Int8,
        spans => columns.div_ceil(SPAN),
        span_words => span_words(precision),
    }
}

pub(super) fn stage(target: Target, operand: &Operand) -> Kernel {
    let mut draft = Draft::new(target, operand.x);
    let Form { precision, columns: width, runs, .. } = operand.form;
    let half = precision == Precision::F16;
    draft.takes_fours = width.is_multiple_of(4);
    let element = if width.is_multiple_of(4) { "vec4<f32>" } else { "f32" };
    let input = match width.is_multiple_of(4) && !target.inlined[operand.x.0] {
        true => context! { fours => draft.read(Resource::Value(operand.x), element) },
        false => context! { x => draft.input(operand.x) },
    };
    let arguments = context! {
        width,
        runs,
        half,
        gain => operand.norm.as_ref().map(|norm| draft.read(Resource::Vector(norm.gain.clone()), element)),
        eps => operand.norm.as_ref().map(|norm| literal(norm.eps)),
        operand => draft.write(buffer_of(&draft, operand), if half { "vec2<u32>" } else { "vec4<f32>" }),
        operand_rows => operand_rows(&draft, operand.form),
        operand_depth => operand.form.depth,
        factors => draft.write(factors(&draft, operand), "f32"),
        ..input
    };
    let threads = width.div_ceil(16).next_power_of_two().clamp(16, 256);
    draft.detail = format!("of {}", runs * width);
    draft.finish("stage.wgsl", threads, (Grid::Rows { each: 1 }, runs), [runs * width, 0], arguments)
}

/// The 16-byte words in a span of a narrow operand, as `matvec.wgsl` describes it.
fn span_words(precision: Precision) -> usize {
    if precision == Precision::Int8 { 16 + 8 + 4 } else { 64 + 4 }
}

fn operand_rows(draft: &Draft, form: Form) -> usize {
    (draft.capacity() * form.runs).next_multiple_of(if form.is_tiled {
        OPERAND_ROW_STEP
    } else {
        NARROW_ROWS
    })
}

fn buffer_of(draft: &Draft, operand: &Operand) -> Resource {
    let form = operand.form;
    let row_bytes = match (form.is_tiled, form.precision) {
        (true, Precision::F16) => 2 * form.columns.next_multiple_of(SPAN),
        (true, _) => 4 * form.columns.next_multiple_of(DEPTH),
        (false, precision) => 16 * span_words(precision) * form.columns.div_ceil(SPAN),
    };
    Resource::Scratch(Scratch::Operand(form, operand.slot), operand_rows(draft, form) * row_bytes)
}

fn factors(draft: &Draft, operand: &Operand) -> Resource {
    Resource::Scratch(Scratch::Factors(operand.form, operand.slot), 4 * operand_rows(draft, operand.form))
}
