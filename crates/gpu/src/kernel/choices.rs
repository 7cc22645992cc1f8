//! The kernels that choose by rank: experts, a KV cache's entries, and the next token.

use hf2q_graph::{Error, PAGE_ROWS, Routing, Score, ValueId};
use minijinja::context;

use super::{Draft, Grid, Kernel, Resource, Scratch, Target, attention, literal, require_at_most};
use crate::state::Side;
use crate::task::NARROW_ROWS;

/// A workgroup's memory has a word for each expert, and two for each chosen one.
pub(super) const MOST_EXPERTS: usize = 4096;
const MOST_CHOSEN: usize = 1024;
const MOST_PAIRED_EXPERTS: usize = 512;
/// The workgroups that score one row's entries in a narrow step.
const SCORING_LAYERS: usize = 1024;
/// The rows that a wide step scores at a time, and the memory that their scores may take.
const SCORED_ROWS: usize = 512;
const SCORE_BYTES: usize = 128 << 20;
/// The workgroups among which a row of logits is shared, and the bins into which its scores are counted.
const DRAW_SHARES: usize = 64;
const DRAW_BINS: usize = 256;
/// The size of a row's `Draw` in `draw.wgsl`.
pub const DRAW_WORDS: usize = 5;

pub(super) fn route(
    target: Target,
    id: ValueId,
    logits: ValueId,
    fixed: Option<ValueId>,
    routing: &Routing,
) -> Result<Kernel, Error> {
    let (mut draft, experts) = (Draft::new(target, id), target.width_of(logits));
    require_at_most(experts, MOST_EXPERTS, "experts")?;
    require_at_most(routing.chosen, MOST_CHOSEN, "chosen experts")?;
    let score = match routing.score {
        Score::Softmax => "softmax",
        Score::Sigmoid => "sigmoid",
        Score::SqrtSoftplus => "sqrt_softplus",
    };
    // Its grid is that of the products which it may join.
    let rows_across = if draft.has_few_rows() { draft.share().rows } else { 1 };
    draft.can_pair = draft.has_few_rows() && experts <= MOST_PAIRED_EXPERTS;
    let arguments = context! {
        rows_across,
        experts,
        score,
        chosen => routing.chosen,
        normalise => routing.normalise,
        scale => literal(routing.scale),
        sum_floor => literal(Routing::SUM_FLOOR),
        logits => draft.input(logits),
        fixed => fixed.map(|fixed| draft.input(fixed)),
        bias => routing.bias.as_ref().map(|bias| draft.vector(bias)),
        expert_scales => routing.expert_scales.as_ref().map(|scales| draft.vector(scales)),
        result => draft.store(id),
    };
    let threads = experts.next_power_of_two().clamp(32, 256);
    let tiling = (Grid::Rows { each: rows_across }, rows_across);
    Ok(draft.finish("route.wgsl", threads, tiling, [experts * experts, 0], arguments))
}

pub(super) fn select(
    target: Target,
    id: ValueId,
    [q, shares, cache]: [ValueId; 3],
) -> Result<Vec<Kernel>, Error> {
    let (cache, shape) = target.setting.graph.kv_cache_of(cache);
    attention::require_head(shape.key_dim)?;
    let most_entries = (target.setting.pages * PAGE_ROWS / shape.stride).max(1);
    let is_wide = !Draft::new(target, id).width().is_narrow();
    let lines = if is_wide { (SCORE_BYTES / (4 * most_entries)).clamp(1, SCORED_ROWS) } else { NARROW_ROWS };
    let kernel = |scores: bool, chooses: bool| {
        let mut draft = Draft::new(target, id);
        let layers = if chooses { 1 } else { SCORING_LAYERS };
        let merits = Resource::Scratch(Scratch::Merits, 4 * lines.min(draft.capacity()) * most_entries);
        let arguments = context! {
            scores,
            layers,
            lines,
            most_entries,
            heads => target.width_of(shares),
            dim => shape.key_dim,
            stride => shape.stride,
            most => target.width_of(id),
            kv => draft.kv_type(),
            q => draft.input(q),
            shares => draft.input(shares),
            cache => draft.read(Resource::KvCache(cache, Side::Keys), draft.cache_element()),
            merits => draft.write(merits, "u32"),
            result => chooses.then(|| draft.store(id)),
        };
        let grid = if chooses { Grid::RowsUpTo(lines) } else { Grid::Spans { most: layers, each_page: 1 } };
        draft.finish("select.wgsl", 256, (grid, 1), [0, target.width_of(q) / shape.stride], arguments)
    };
    Ok(if is_wide { vec![kernel(true, true)] } else { vec![kernel(true, false), kernel(false, true)] })
}

/// The words that have a bit for each of a row's logits.
pub fn ban_words(width: usize) -> usize {
    width.div_ceil(32)
}

/// A greedy step needs only the first and the last.
pub(super) fn draw(target: Target) -> [Kernel; 4] {
    let output = target.setting.graph.output();
    let width = target.width_of(output);
    ["peaks", "bins", "noise", "verdict"].map(|round| {
        let mut draft = Draft::new(target, output);
        let rows = draft.capacity();
        let mut bind = |scratch, row_bytes: usize, element, is_written| {
            let resource = Resource::Scratch(scratch, rows * row_bytes);
            if is_written { draft.write(resource, element) } else { draft.read(resource, element) }
        };
        let is_last = round == "verdict";
        let counter = if round == "bins" { "atomic<u32>" } else { "u32" };
        let arguments = context! {
            round,
            width,
            shares => DRAW_SHARES,
            bins => DRAW_BINS,
            peaks => bind(Scratch::Peaks, 8 * DRAW_SHARES, "vec2<u32>", round == "peaks"),
            counts => bind(Scratch::Counts, 8 * DRAW_BINS, counter, true),
            leaders => bind(Scratch::Leaders, 16 * DRAW_SHARES, "vec4<f32>", !is_last),
            choices => is_last.then(|| draft.write(target.setting.choices(), "u32")),
            draws => draft.read(Resource::Draws, "u32"),
            x => (!is_last).then(|| draft.input(output)),
        };
        let (threads, across) = if is_last { (DRAW_SHARES, 1) } else { (DRAW_BINS, DRAW_SHARES) };
        draft.finish("draw.wgsl", threads, (Grid::Rows { each: 1 }, across), [width, 0], arguments)
    })
}
