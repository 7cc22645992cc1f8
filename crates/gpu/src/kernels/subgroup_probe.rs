//! Asks a compiled kernel how many lanes its subgroups have. A kernel on matrix units is written for one number, and
//! a driver that reports a range chooses for each kernel.

use hf2q_graph::Error;

use super::GpuKernel;
use crate::device::context::Context;
use crate::device::readback::Readback;

/// The `first_across` at which a kernel writes that number to its last binding, and does nothing else.
const PROBE: u32 = u32::MAX;

/// Refuses a pipeline whose subgroups are not the size that its kernel needs.
pub fn require_size(
    context: &Context,
    kernel: &GpuKernel,
    pipeline: &wgpu::ComputePipeline,
) -> Result<(), Error> {
    let Some(wanted) = kernel.probed_subgroup else { return Ok(()) };
    let mut buffers = Vec::new();
    for _ in &kernel.bindings {
        buffers.push(context.storage("a probe", 16)?);
    }
    let entries: Vec<_> = (0..)
        .zip(&buffers)
        .map(|(binding, buffer)| wgpu::BindGroupEntry { binding, resource: buffer.as_entire_binding() })
        .collect();
    let layout = &pipeline.get_bind_group_layout(0);
    let bindings = context.device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout,
        entries: &entries,
    });
    let pass = context.queue.encode_pass(|pass| {
        pass.set_pipeline(pipeline);
        pass.set_bind_group(0, &bindings, &[]);
        pass.set_immediates(0, &PROBE.to_ne_bytes());
        pass.dispatch_workgroups(1, 1, 1);
    });
    let mut readback = Readback::default();
    readback.fetch(context, Some(pass), &[(buffers[buffers.len() - 1].clone(), 0..1)], || ())?;
    match readback.parts::<u32>(0..1)[0] as usize {
        found if found == wanted => Ok(()),
        found => Err(Error::Unsupported(format!("{} with {found} lanes (it takes {wanted})", kernel.name))),
    }
}
