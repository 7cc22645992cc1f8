//! The two kernels for attention, and the merging of spans.

use std::f32::consts::LOG2_E;

use hf2q_graph::{Error, KvType, LogShape, Mask, PAGE_ROWS, ValueId};
use minijinja::{Value, context};

use super::{Draft, Grid, Kernel, Resource, Scratch, Target, literal};
use crate::state::Side;
use crate::task::{Attend, Width};

/// How many ways a narrow step splits a row's entries. A wide step has enough rows to fill a GPU.
const NARROW_SPANS: usize = 32;
/// Four for each entry of a page.
const SPAN_THREADS: usize = 4 * PAGE_ROWS;
const LARGEST_HEAD: usize = 512;

pub(super) fn spans(target: Target, attend: &Attend) -> Result<Kernel, Error> {
    let mut draft = Draft::new(target, attend.q);
    let (_, shape) = target.graph.log_of(attend.log);
    if let Some(dim) =
        Side::BOTH.map(|side| side.dim(shape)).into_iter().find(|dim| dim % 4 != 0 || *dim > LARGEST_HEAD)
    {
        return Err(Error::Unsupported(format!(
            "attention heads of {dim} channels (it takes multiples of 4, up to {LARGEST_HEAD})"
        )));
    }
    let half = target.kv_type == KvType::F16;
    let (most, partials) = partials(&draft, attend);
    let arguments = context! {
        half,
        most_spans => most,
        slices => PAGE_ROWS.min(1 << (SPAN_THREADS / (shape.value_dim / 4)).ilog2()),
        partials => draft.write(partials, "f32"),
        ..inputs(&mut draft, attend, if half { "vec2<u32>" } else { "vec4<f32>" })
    };
    let across = shape.heads * (attend.attention.heads / shape.heads).div_ceil(4);
    Ok(draft.finish(
        "attend_span.wgsl",
        SPAN_THREADS,
        (Grid::Spans { most }, across),
        work(attend, shape),
        arguments,
    ))
}

/// The arguments with which `map.wgsl` merges what [`spans`] wrote.
pub(super) fn merge(draft: &mut Draft, attend: &Attend) -> Value {
    let (most_spans, partials) = partials(draft, attend);
    context! { most_spans, partials => draft.read(partials, "f32"), ..sizes(draft.target, attend) }
}

pub(super) fn tiles(target: Target, attend: &Attend, result: ValueId) -> Kernel {
    let mut draft = Draft::new(target, attend.q);
    let matrix = target.abilities.matrix.expect("tiles are chosen only where there are matrices");
    let arguments = context! {
        matrix => matrix.size,
        packed_tiles => target.abilities.packed_tiles,
        result => draft.write(Resource::Value(result), "f32"),
        ..inputs(&mut draft, attend, "vec4<f16>")
    };
    let work = work(attend, target.graph.log_of(attend.log).1);
    draft.finish(
        "attend_matrix.wgsl",
        4 * matrix.subgroup,
        (Grid::QueryTiles, attend.attention.heads),
        work,
        arguments,
    )
}

/// The most spans of a row, and the buffer for their results.
fn partials(draft: &Draft, attend: &Attend) -> (usize, Resource) {
    let spans = if draft.width() == Width::Wide { 1 } else { NARROW_SPANS };
    let (_, shape) = draft.target.graph.log_of(attend.log);
    let values = draft.target.capacity(draft.rows) * attend.attention.heads * spans * (shape.value_dim + 2);
    (spans, Resource::Scratch(Scratch::Partials, 4 * values))
}

fn inputs(draft: &mut Draft, attend: &Attend, log_element: &str) -> Value {
    let (log, _) = draft.target.graph.log_of(attend.log);
    context! {
        q => draft.read(Resource::Value(attend.q), "f32"),
        keys => draft.read(Resource::Log(log, Side::Keys), log_element),
        values => draft.read(Resource::Log(log, Side::Values), log_element),
        scale => literal(attend.attention.scale * LOG2_E),
        ..sizes(draft.target, attend)
    }
}

fn sizes(target: Target, attend: &Attend) -> Value {
    let (_, LogShape { heads: log_heads, key_dim, value_dim, .. }) = target.graph.log_of(attend.log);
    let window = match attend.attention.mask {
        Mask::Causal => None,
        Mask::Window(entries) => u32::try_from(entries).ok(),
        _ => unreachable!("`supported` has passed the graph"),
    };
    context! { heads => attend.attention.heads, log_heads, key_dim, value_dim, window }
}

fn work(attend: &Attend, shape: LogShape) -> usize {
    attend.attention.heads * (shape.key_dim + shape.value_dim)
}
