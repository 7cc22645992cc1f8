//! The kernels that carry a recurrent state from step to step.

use hf2q_graph::{DeltaRule, Error, Op, RecurrentId, ValueId};
use minijinja::{Value, context};

use super::builder::KernelBuilder;
use super::launch::Grid;
use super::{FusedGraph, GpuKernel, Resource, literal, require_at_most};

/// The values of a recurrent state that one thread writes in a wide step, where most rows' workgroups write none.
const WIDE_COPIES: usize = 16;
const MOST_LAYERS: usize = 128;
/// The columns of a head's matrix that a workgroup of `delta.wgsl` takes.
const DELTA_COLUMNS: usize = 32;
const LARGEST_KEY: usize = 512;
/// A workgroup's memory has room for a chunk of keys and queries of this size.
const LARGEST_CHUNKED_KEY: usize = 128;

/// The layers of workgroups, and the arguments, with which `map.wgsl` convolves or pools.
pub(super) fn history(builder: &mut KernelBuilder, id: ValueId) -> (usize, Value) {
    let fused = builder.fused;
    let op = builder.fused.op(id);
    let (depth, state, own) = match op {
        Op::Conv { taps, silu, state, .. } => {
            (taps.columns() - 1, *state, context! { silu, taps => builder.vector(taps) })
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
        qkv,
        alpha,
        beta,
        eps => literal(DeltaRule::EPS),
        decay_rate => builder.vector(&rule.decay_rate),
        decay_bias => builder.vector(&rule.decay_bias),
        state => builder.write(Resource::Recurrent(state), "f32"),
        result => builder.store(id),
    };
    let tiling = (Grid::Segments, value_heads * value_dim.div_ceil(DELTA_COLUMNS));
    let has_prompts = !fused.setting.mode.is_decoding();
    let (template, threads) = if has_prompts && key_dim <= LARGEST_CHUNKED_KEY {
        ("delta_chunked.wgsl", 4 * DELTA_COLUMNS)
    } else {
        ("delta.wgsl", 8 * DELTA_COLUMNS)
    };
    Ok(builder.finish(template, threads, tiling, [4 * value_heads * key_dim * value_dim, 0], arguments))
}
