//! The kernels that carry a recurrent state from step to step.

use hf2q_graph::{DeltaRule, Error, Op, RecurrentId, SelectiveScan, ValueId};
use minijinja::{Value, context};

use super::builder::KernelBuilder;
use super::launch::Grid;
use super::{FusedGraph, GpuKernel, Resource, literal, require_at_most};

/// The values of a recurrent state that one thread writes in a wide step, where most rows' workgroups write none.
const WIDE_COPIES: usize = 16;
const MOST_LAYERS: usize = 128;
/// The columns of a head's matrix that a workgroup takes, as in `head_columns.wgsl`.
const HEAD_COLUMNS: usize = 32;
const LARGEST_KEY: usize = 512;
/// A workgroup's memory has room for a chunk of keys and queries of this size.
const LARGEST_CHUNKED_KEY: usize = 128;
const LARGEST_SCAN_STATE: usize = 256;

/// The layers of workgroups, and the arguments, with which `map.wgsl` convolves or pools.
pub(super) fn history(builder: &mut KernelBuilder, id: ValueId) -> (usize, Value) {
    let fused = builder.fused;
    let op = builder.fused.op(id);
    let (depth, state, own) = match op {
        Op::Conv { taps, bias, silu, state, .. } => {
            let bias = bias.as_ref().map(|bias| builder.vector(bias));
            (taps.columns() - 1, *state, context! { silu, bias, taps => builder.vector(taps) })
        }
        Op::Compress { compression, .. } => {
            (compression.reach() - 1, compression.state, context! { stride => compression.stride })
        }
        _ => unreachable!("no other operation looks back"),
    };
    let copies = fused.setting.graph.recurrent_states()[state.0] / fused.width_of(id);
    let layers = copies.div_ceil(if builder.width().is_narrow() { 1 } else { WIDE_COPIES }).min(MOST_LAYERS);
    let history = context! {
        depth,
        layers,
        input_width => fused.width_of(op.inputs()[0]),
        inputs => op.inputs().into_iter().map(|x| builder.input(x)).collect::<Value>(),
        state => builder.write(Resource::Recurrent(state), "f32"),
        ..own
    };
    (layers, context! { history })
}

pub(super) fn delta(
    fused: FusedGraph,
    id: ValueId,
    inputs: [ValueId; 3],
    rule: &DeltaRule,
    state: RecurrentId,
) -> Result<GpuKernel, Error> {
    let DeltaRule { key_heads, value_heads, key_dim, value_dim, .. } = *rule;
    require_at_most(key_dim, LARGEST_KEY, "channels in a key of the delta rule")?;
    let mut builder = KernelBuilder::new(fused, id);
    let [qkv, alpha, beta] = inputs.map(|x| builder.input(x));
    let arguments = context! {
        key_heads,
        neighbours => rule.neighbours(),
        value_heads,
        key_dim,
        value_dim,
        own => key_dim.div_ceil(32),
        first_key => 0,
        first_value => 2 * key_heads * key_dim,
        qkv,
        alpha,
        beta,
        eps => literal(DeltaRule::EPS),
        decay_rate => builder.vector(&rule.decay_rate),
        decay_bias => builder.vector(&rule.decay_bias),
        state => builder.write(Resource::Recurrent(state), "f32"),
        result => builder.store(id),
    };
    let tiling = (Grid::Segments, value_heads * value_dim.div_ceil(HEAD_COLUMNS));
    let has_prompts = !fused.setting.mode.is_decoding();
    let (template, threads) = if has_prompts && key_dim <= LARGEST_CHUNKED_KEY {
        ("delta_chunked.wgsl", 4 * HEAD_COLUMNS)
    } else {
        ("delta.wgsl", 8 * HEAD_COLUMNS)
    };
    Ok(builder.finish(template, threads, tiling, [4 * value_heads * key_dim * value_dim, 0], arguments))
}

pub(super) fn scan(
    fused: FusedGraph,
    id: ValueId,
    [inputs, time]: [ValueId; 2],
    scan: &SelectiveScan,
    state: RecurrentId,
) -> Result<GpuKernel, Error> {
    let SelectiveScan { heads, head_dim, groups, state_dim, .. } = *scan;
    require_at_most(state_dim, LARGEST_SCAN_STATE, "channels in the state of a selective scan")?;
    let mut builder = KernelBuilder::new(fused, id);
    let arguments = context! {
        key_heads => groups,
        neighbours => heads / groups,
        value_heads => heads,
        key_dim => state_dim,
        value_dim => head_dim,
        own => state_dim.div_ceil(32),
        first_key => heads * head_dim,
        first_value => 0,
        has_prompts => !fused.setting.mode.is_decoding(),
        qkv => builder.input(inputs),
        alpha => builder.input(time),
        decay_rate => builder.vector(&scan.decay_rate),
        decay_bias => builder.vector(&scan.time_bias),
        skip => builder.vector(&scan.skip),
        state => builder.write(Resource::Recurrent(state), "f32"),
        result => builder.store(id),
    };
    let tiling = (Grid::Segments, heads * head_dim.div_ceil(HEAD_COLUMNS));
    let work = [3 * heads * state_dim * head_dim, 0];
    Ok(builder.finish("scan_heads.wgsl", 8 * HEAD_COLUMNS, tiling, work, arguments))
}
