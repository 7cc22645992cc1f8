//! Times each kernel of a step, by the device's clock where it has one.

use std::time::{Duration, Instant};

use hf2q_graph::Error;
use wgpu::{BufferUsages, ComputePassDescriptor, ComputePassTimestampWrites};

use super::dispatch::Dispatch;
use super::program::GpuProgram;
use crate::device::context::Context;
use crate::device::readback::{self, Readback};
use crate::kernels::launch::Slice;
use crate::kernels::step::StepShape;

/// The dispatches that are timed in one submission.
const TIMED_TOGETHER: usize = 64;

/// Runs a step whose input is on the device. Kernels of one name are summed, in the order of their first use.
pub fn profile(
    context: &Context,
    program: &GpuProgram,
    shape: StepShape,
    timestamps: bool,
) -> Result<Vec<(String, Duration)>, Error> {
    let slices: Vec<_> = program.slices(shape, program.submission_work(context)).collect();
    let mut sums: Vec<(String, Duration)> = Vec::new();
    for slices in slices.chunks(TIMED_TOGETHER) {
        let times = if timestamps {
            by_the_device(context, slices)?
        } else {
            slices.iter().map(|slice| by_the_host(context, slice)).collect::<Result<_, _>>()?
        };
        for ((dispatch, _), time) in slices.iter().zip(times) {
            match sums.iter_mut().find(|(name, _)| *name == dispatch.name) {
                Some((_, sum)) => *sum += time,
                None => sums.push((dispatch.name.clone(), time)),
            }
        }
    }
    readback::confirm(context)?;
    Ok(sums)
}

/// Apple's GPUs read their clock only at the edges of a pass, so each dispatch has its own.
fn by_the_device(context: &Context, slices: &[(&Dispatch, Slice)]) -> Result<Vec<Duration>, Error> {
    let count = 2 * slices.len() as u32;
    let descriptor = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count };
    let query_set = &context.device.create_query_set(&descriptor);
    let mut encoder = context.queue.encoder();
    for (nth, (dispatch, slice)) in (0..).zip(slices) {
        let beginning_of_pass_write_index = Some(2 * nth);
        let end_of_pass_write_index = Some(2 * nth + 1);
        let writes =
            ComputePassTimestampWrites { query_set, beginning_of_pass_write_index, end_of_pass_write_index };
        let descriptor = ComputePassDescriptor { label: None, timestamp_writes: Some(writes) };
        dispatch.encode(&mut encoder.begin_compute_pass(&descriptor), slice);
    }
    context.queue.submit_copies(encoder);
    // On Metal, times that are resolved before their passes have ended are zeros.
    context.wait()?;

    let mut encoder = context.queue.encoder();
    let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
    let resolved = context.buffer("a step's times", 8 * u64::from(count), usage)?;
    encoder.resolve_query_set(query_set, 0..count, &resolved, 0);
    context.queue.submit_copies(encoder);
    let mut readback = Readback::default();
    readback.fetch(context, None, &[(resolved, 0..2 * count as usize)], || ())?;
    let period = f64::from(context.queue.timestamp_period());
    let time = |pair: &[u64]| Duration::from_nanos((pair[1].saturating_sub(pair[0]) as f64 * period) as u64);
    Ok(readback.parts(0..1).chunks(2).map(time).collect())
}

fn by_the_host(context: &Context, (dispatch, slice): &(&Dispatch, Slice)) -> Result<Duration, Error> {
    let pass = context.queue.encode_pass(|pass| dispatch.encode(pass, slice));
    let start = Instant::now();
    context.queue.submit_pass(pass);
    context.wait().map(|()| start.elapsed())
}
