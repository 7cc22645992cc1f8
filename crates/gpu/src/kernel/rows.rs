//! The kernels that take each row by itself.

use hf2q_graph::{Error, HyperConnection, Op, ValueId};
use minijinja::context;

use super::{Draft, Grid, Kernel, Target, attention, literal, recurrent};
use crate::task::{Tail, norm_threads};

pub(super) fn map(target: Target, tail: &Tail) -> Result<Kernel, Error> {
    let mut draft = Draft::new(target, tail.value);
    let (layers, source) = match tail.origins.first().map(|&origin| (origin, target.op(origin))) {
        None => (1, context! {}),
        Some((origin, Op::Attend { .. } | Op::AttendLatent { .. })) => {
            (1, attention::merge(&mut draft, origin)?)
        }
        Some((origin, _)) => recurrent::history(&mut draft, origin),
    };
    draft.add_tail(tail, &["source"]);
    let width = target.width_of(tail.value);
    draft.detail = match tail.origins.first().map(|&origin| target.op(origin)) {
        None => format!("of {width}"),
        Some(Op::Conv { .. }) => "that convolves".to_owned(),
        Some(Op::Compress { .. }) => "that compresses".to_owned(),
        Some(_) => "that merges spans".to_owned(),
    };
    let cut = tail.cut.unwrap_or(width);
    // A narrow step needs small workgroups to spread over the GPU.
    let threads = if draft.width().is_narrow() { 64 } else { 256 };
    let tiling = (Grid::Layers(layers), width / cut * cut.div_ceil(threads));
    Ok(draft.finish("map.wgsl", threads, tiling, [width, 0], context! { cut, ..source }))
}

pub(super) fn norms(target: Target, tails: &[Tail]) -> Kernel {
    let mut draft = Draft::new(target, tails[0].value);
    let norm_of = |tail: &Tail| match target.op(tail.origins[0]) {
        Op::RmsNorm { x, gain, eps } => (*x, gain, *eps, false),
        Op::LayerNorm { x, gain, eps } => (*x, gain, *eps, true),
        _ => unreachable!("the origin of a norm's tail is a norm"),
    };
    let threads = norm_threads(norm_of(&tails[0]).1.columns());

    let (mut parts, mut tiles, mut work) = (Vec::new(), 0, 0);
    for (nth, tail) in tails.iter().enumerate() {
        let ((x, gain, eps, is_centred), width) = (norm_of(tail), target.width_of(tail.value));
        let length = gain.columns();
        // In a narrow step, several workgroups each measure a long head and finish a share of it.
        let turns = if draft.width().is_narrow() { 1 } else { length.div_ceil(threads) };
        let first_tile = tiles;
        tiles += width / length * length.div_ceil(turns * threads);
        work += width;
        parts.push(context! {
            x => draft.input(x),
            gain => draft.vector(gain),
            eps => literal(eps),
            is_centred,
            length,
            turns,
            first_tile,
            end_tile => tiles,
        });
        draft.add_tail(tail, &[&format!("source_{nth}")]);
    }
    draft.detail = format!("of {work}");
    draft.finish("norm.wgsl", threads, (Grid::Rows { each: 1 }, tiles), [work, 0], context! { parts })
}

pub(super) fn hyper_shares(
    target: Target,
    id: ValueId,
    logits: ValueId,
    connection: &HyperConnection,
) -> Kernel {
    const THREADS: usize = 32;
    let (mut draft, width) = (Draft::new(target, id), target.width_of(id));
    let arguments = context! {
        width,
        streams => connection.streams,
        iterations => connection.iterations,
        eps => literal(connection.eps),
        logits => draft.input(logits),
        scales => draft.vector(&connection.scales),
        base => draft.vector(&connection.base),
        result => draft.store(id),
    };
    let work = [2 * width * connection.iterations, 0];
    draft.finish("hyper_shares.wgsl", THREADS, (Grid::Rows { each: THREADS }, 1), work, arguments)
}
