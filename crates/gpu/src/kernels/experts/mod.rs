//! The kernels that choose each row's experts, and that sort those picks by expert for tiled matmuls.

pub(super) mod cache;
pub(super) mod misses;

use hf2q_graph::{Error, Routing, Score, ValueId};
use minijinja::{Value, context};

use super::builder::KernelBuilder;
use super::launch::Grid;
use super::task::Routed;
use super::{FusedGraph, GpuKernel, Resource, ScratchBuffer, literal, require_at_most};

/// A workgroup's memory has a word for each expert, and two for each chosen one.
const MOST_EXPERTS: usize = 4096;
const MOST_CHOSEN: usize = 1024;
const MOST_PAIRED_EXPERTS: usize = 512;

pub(super) fn route(
    fused: FusedGraph,
    id: ValueId,
    logits: ValueId,
    fixed: Option<ValueId>,
    routing: &Routing,
) -> Result<GpuKernel, Error> {
    let mut builder = KernelBuilder::new(fused, id);
    let experts = fused.width_of(logits);
    require_at_most(experts, MOST_EXPERTS, "experts")?;
    require_at_most(routing.chosen, MOST_CHOSEN, "chosen experts")?;
    let score = match routing.score {
        Score::Softmax => "softmax",
        Score::Sigmoid => "sigmoid",
        Score::SqrtSoftplus => "sqrt_softplus",
    };
    // Its grid is that of the matmuls which it may join.
    let rows_across = if builder.has_few_rows() { builder.share().rows } else { 1 };
    builder.can_pair = builder.has_few_rows() && experts <= MOST_PAIRED_EXPERTS;
    let arguments = context! {
        rows_across,
        experts,
        score,
        chosen => routing.chosen,
        runs => routing.groups.map(|groups| context! { count => groups.count, kept => groups.kept }),
        normalise => routing.normalise,
        scale => literal(routing.scale),
        sum_floor => literal(Routing::SUM_FLOOR),
        logits => builder.input(logits),
        fixed => fixed.map(|fixed| builder.input(fixed)),
        bias => routing.bias.as_ref().map(|bias| builder.vector(bias)),
        expert_scales => routing.expert_scales.as_ref().map(|scales| builder.vector(scales)),
        result => builder.store(id),
    };
    let threads = experts.next_power_of_two().clamp(32, 256);
    let tiling = (Grid::Rows { each: rows_across }, rows_across);
    Ok(builder.finish("route.wgsl", threads, tiling, [experts * experts, 0], arguments))
}

/// The arguments of `picks.wgsl`.
pub(super) fn picks(routed: Routed, route: Option<String>) -> Value {
    context! { routed => context! { route, chosen => routed.chosen, experts => routed.experts } }
}

/// The most tiles of picks, and the buffer that `group.wgsl` fills.
pub(super) fn groups(builder: &KernelBuilder, routed: Routed, tile_rows: usize) -> (usize, Resource) {
    let tiles = Grid::most_groups(routed, builder.capacity(), tile_rows);
    (tiles, Resource::Scratch(ScratchBuffer::Groups, 4 * (3 * tiles + builder.capacity() * routed.chosen)))
}

pub(super) fn group(fused: FusedGraph, routed: Routed, tile_rows: usize) -> Result<GpuKernel, Error> {
    require_at_most(routed.experts, MOST_EXPERTS, "experts")?;
    let mut builder = KernelBuilder::new(fused, routed.route);

    let (most_tiles, groups) = groups(&builder, routed, tile_rows);
    let route = builder.input(routed.route);
    let groups = builder.write(groups, "u32");
    let arguments = context! { tile_rows, most_tiles, groups, ..picks(routed, Some(route)) };
    Ok(builder.finish("group.wgsl", 256, (Grid::Once, 1), [routed.chosen, 0], arguments))
}
