//! Finds the banks whose misses a step shares with the host, and binds what `misses.wgsl` needs for them.

use hf2q_graph::Weight;
use minijinja::{Value, context};

use crate::kernels::builder::KernelBuilder;
use crate::kernels::task::{FusedTask, Routed, Width};
use crate::kernels::{KernelSetting, Resource};
use crate::weights::expert_cache::host::{can_sum, mailbox};
use crate::weights::expert_cache::{CacheBuffer, expert_bytes, orders};
use crate::weights::{TILE_ROWS, WORD, packed_bytes};

/// A look at the host's answer takes a quarter of a microsecond. The card gives up after so many, and one more for each so
/// many bytes that the host might have to read.
const LEAST_POLLS: usize = 4096;
const POLL_BYTES: usize = 4 << 10;

/// For each bank, whether its matmuls take their own misses. They must then follow each admission, and take each
/// weight once and in order: together they fill the slot, and a weight's number tells their requests apart.
pub(in crate::kernels) fn shared_banks(setting: KernelSetting, tasks: &[FusedTask]) -> Vec<bool> {
    let KernelSetting { graph, abilities, mode, experts, .. } = setting;
    let can_share = abilities.int8_dots && abilities.volatile;
    let mut shared: Vec<bool> = experts
        .banks
        .iter()
        .map(|bank| can_share && bank.weights.iter().all(|weight| can_sum(weight.ty())))
        .collect();
    for tasks in tasks.chunk_by(|_, next| !matches!(next, FusedTask::Fetch(..))) {
        let FusedTask::Fetch(routed, bank) = tasks[0] else { continue };
        let mut taken = Vec::new();
        for task in tasks.iter().filter(|task| matches!(task, FusedTask::Matmuls { .. })) {
            let origins = task.epilogues().iter().flat_map(|epilogue| &epilogue.origins);
            let first = taken.len();
            taken.extend(origins.filter_map(|&id| experts.place_of(graph.node(id).op.weight()?)));
            taken[first..].sort_unstable();
        }
        // With more rows, several would often copy the same miss.
        let width = mode.width(graph.node(routed.route).rows);
        shared[bank] &= width <= Width::Few
            && width.most_rows() * routed.chosen <= mailbox::MOST_PICKS
            && taken.into_iter().eq((0..experts.banks[bank].weights.len()).map(|weight| (bank, weight)));
    }
    shared
}

/// The arguments with which `admit.wgsl` writes the orders, and `misses.wgsl` reads them.
pub(super) fn bind_orders(builder: &mut KernelBuilder) -> Value {
    context! {
        orders => builder.write(Resource::Experts(CacheBuffer::Orders), "u32"),
        parts => mailbox::PARTS,
        most_picks => mailbox::MOST_PICKS,
        share_at => orders::SHARE_AT,
        stamp_at => orders::STAMP_AT,
        asks_at => orders::ASKS_AT,
        orders_at => orders::PICKS_AT,
    }
}

/// The arguments for one weight of a kernel.
pub(in crate::kernels) fn bind_home(
    builder: &mut KernelBuilder,
    matrix: &Weight,
    (bank, weight): (usize, usize),
) -> Value {
    context! {
        name => builder.read(Resource::Experts(CacheBuffer::Home { bank, weight }), "vec4<u32>"),
        tile_words => packed_bytes(matrix, TILE_ROWS) / WORD,
        first_answer => mailbox::first_answer(&builder.fused.setting.experts.banks[bank], weight),
    }
}

/// The arguments of a kernel that takes these of a bank's weights.
pub(in crate::kernels) fn bind(
    builder: &mut KernelBuilder,
    routed: Routed,
    bank: usize,
    weights: &[usize],
) -> Value {
    let layout = builder.fused.setting.experts;
    let experts = &layout.banks[bank];
    let bytes: usize = weights.iter().map(|&weight| expert_bytes(experts, &experts.weights[weight])).sum();
    let is_last = weights.contains(&(experts.weights.len() - 1));
    let tenants = Resource::Experts(CacheBuffer::Tenants { pool: layout.pool_of(bank) });
    context! {
        requests => builder.share_with_host(Resource::Experts(CacheBuffer::Requests), "vec2<u32>"),
        answers => builder.share_with_host(Resource::Experts(CacheBuffer::Answers), "atomic<u32>"),
        tenants => is_last.then(|| builder.write(tenants, "u32")),
        weights => weights.iter().map(|weight| 1 << weight).sum::<u32>(),
        first_weight => weights.iter().min(),
        polls => LEAST_POLLS + builder.most_rows() * routed.chosen * bytes / POLL_BYTES,
        head_at => mailbox::HEAD_AT,
        late_at => mailbox::LATE_AT,
        picks_at => mailbox::PICKS_AT,
        lines_at => mailbox::LINES_AT,
        ..bind_orders(builder)
    }
}
