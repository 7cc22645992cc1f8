//! The kernels that take each row by itself.

use hf2q_graph::{Error, HyperConnection, Op, ValueId};
use minijinja::context;

use super::builder::KernelBuilder;
use super::launch::Grid;
use super::task::{Epilogue, norm_threads};
use super::{FusedGraph, GpuKernel, attention, literal, recurrent};

pub(super) fn map(fused: FusedGraph, epilogue: &Epilogue) -> Result<GpuKernel, Error> {
    let mut builder = KernelBuilder::new(fused, epilogue.value);
    let origin = epilogue.origins.first().copied();
    // A narrow step needs small workgroups to spread over the GPU.
    let mut threads = if builder.width().is_narrow() { 64 } else { 256 };
    let (layers, source) = match origin {
        None => (1, context! {}),
        Some(origin) => match fused.op(origin) {
            Op::Attend { .. } | Op::AttendLatent { .. } => (1, attention::merge(&mut builder, origin)?),
            Op::Rotate { x, run, signs } => {
                threads = threads.min(*run);
                let x = builder.input(*x);
                (1, context! { hadamard => context! { x, ..builder.rotation(*run, signs.as_ref()) } })
            }
            _ => recurrent::history(&mut builder, origin),
        },
    };
    builder.add_epilogue(epilogue, &["source"]);
    let width = fused.width_of(epilogue.value);
    builder.detail = match origin.map(|origin| fused.op(origin)) {
        None => format!("of {width}"),
        Some(Op::Conv { .. }) => "that convolves".to_owned(),
        Some(Op::Compress { .. }) => "that compresses".to_owned(),
        Some(Op::Rotate { .. }) => "that rotates".to_owned(),
        Some(_) => "that merges spans".to_owned(),
    };
    let cut = epilogue.cut.unwrap_or(width);
    let tiling = (Grid::Layers(layers), width / cut * cut.div_ceil(threads));
    Ok(builder.finish("map.wgsl", threads, tiling, [width, 0], context! { cut, ..source }))
}

pub(super) fn norms(fused: FusedGraph, epilogues: &[Epilogue]) -> GpuKernel {
    let mut builder = KernelBuilder::new(fused, epilogues[0].value);
    let norm_of = |epilogue: &Epilogue| match fused.op(epilogue.origins[0]) {
        Op::RmsNorm { x, gain, eps } => (*x, gain, *eps, false),
        Op::LayerNorm { x, gain, eps } => (*x, gain, *eps, true),
        _ => unreachable!("the origin of a norm's epilogue is a norm"),
    };
    let threads = norm_threads(norm_of(&epilogues[0]).1.columns());

    let mut parts = Vec::new();
    let mut tiles = 0;
    let mut work = 0;
    for (nth, epilogue) in epilogues.iter().enumerate() {
        let (x, gain, eps, is_centred) = norm_of(epilogue);
        let width = fused.width_of(epilogue.value);
        let length = gain.columns();
        // In a narrow step, several workgroups each measure a long head and finish a share of it.
        let turns = if builder.width().is_narrow() { 1 } else { length.div_ceil(threads) };
        let first_tile = tiles;
        tiles += width / length * length.div_ceil(turns * threads);
        work += width;
        parts.push(context! {
            x => builder.input(x),
            gain => builder.vector(gain),
            gains => gain.rows() * length,
            eps => literal(eps),
            is_centred,
            length,
            turns,
            first_tile,
            end_tile => tiles,
        });
        builder.add_epilogue(epilogue, &[&format!("source_{nth}")]);
    }
    builder.detail = format!("of {work}");
    builder.finish("norm.wgsl", threads, (Grid::Rows { each: 1 }, tiles), [work, 0], context! { parts })
}

pub(super) fn hyper_shares(
    fused: FusedGraph,
    id: ValueId,
    logits: ValueId,
    connection: &HyperConnection,
) -> GpuKernel {
    const THREADS: usize = 32;
    let mut builder = KernelBuilder::new(fused, id);
    let width = fused.width_of(id);
    let arguments = context! {
        width,
        streams => connection.streams,
        iterations => connection.iterations,
        eps => literal(connection.eps),
        logits => builder.input(logits),
        scales => builder.vector(&connection.scales),
        base => builder.vector(&connection.base),
        result => builder.store(id),
    };
    let work = [2 * width * connection.iterations, 0];
    builder.finish("hyper_shares.wgsl", THREADS, (Grid::Rows { each: THREADS }, 1), work, arguments)
}
