//! The kernels that choose by rank: experts, a log's entries, and the greedy token.

use hf2q_graph::{Error, PAGE_ROWS, Routing, Score, ValueId};
use minijinja::context;

use super::{Draft, Grid, Kernel, Resource, Scratch, Target, attention, literal, require_at_most};
use crate::state::Side;
use crate::task::{NARROW_ROWS, Width};

/// A workgroup's memory has a word for each expert, and two for each chosen one.
pub(super) const MOST_EXPERTS: usize = 4096;
const MOST_CHOSEN: usize = 1024;
/// The workgroups that score one row's entries in a narrow step.
const SCORING_LAYERS: usize = 1024;
/// The rows that a wide step scores at a time, and the memory that their scores may take.
const SCORED_ROWS: usize = 512;
const SCORE_BYTES: usize = 128 << 20;
/// The workgroups among which a row is shared in the search for its maximum.
const GREEDY_SHARES: usize = 64;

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
    let arguments = context! {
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
    let threads = experts.next_power_of_two().clamp(16, 256);
    Ok(draft.finish("route.wgsl", threads, (Grid::Rows { each: 1 }, 1), [experts * experts, 0], arguments))
}

pub(super) fn select(
    target: Target,
    id: ValueId,
    [q, shares, log]: [ValueId; 3],
) -> Result<Vec<Kernel>, Error> {
    let (log, shape) = target.setting.graph.log_of(log);
    attention::require_head(shape.key_dim)?;
    let most_entries = (target.setting.pages * PAGE_ROWS / shape.stride).max(1);
    let is_wide = Draft::new(target, id).width() == Width::Wide;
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
            log => draft.read(Resource::Log(log, Side::Keys), draft.log_element()),
            merits => draft.write(merits, "u32"),
            result => chooses.then(|| draft.store(id)),
        };
        let grid = if chooses { Grid::RowsUpTo(lines) } else { Grid::Spans { most: layers, each_page: 1 } };
        draft.finish("select.wgsl", 256, (grid, 1), [0, target.width_of(q) / shape.stride], arguments)
    };
    Ok(if is_wide { vec![kernel(true, true)] } else { vec![kernel(true, false), kernel(false, true)] })
}

pub(super) fn greedy(target: Target) -> [Kernel; 2] {
    let output = target.setting.graph.output();
    let (mut first, mut second) = (Draft::new(target, output), Draft::new(target, output));
    let (width, rows, shares) = (target.width_of(output), first.capacity(), GREEDY_SHARES);
    let winners = || Resource::Scratch(Scratch::Winners, 8 * shares * rows);
    let of_values =
        context! { shares, width, x => first.input(output), winners => first.write(winners(), "vec2<u32>") };
    let of_winners = context! {
        shares,
        winners => second.read(winners(), "vec2<u32>"),
        choices => second.write(Resource::Scratch(Scratch::Choices, 4 * rows), "u32"),
    };
    [
        first.finish("greedy.wgsl", 256, (Grid::Rows { each: 1 }, shares), [width, 0], of_values),
        second.finish("greedy.wgsl", shares, (Grid::Rows { each: 1 }, 1), [shares, 0], of_winners),
    ]
}
