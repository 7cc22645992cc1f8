//! Compiles each distinct kernel once.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use hf2q_graph::Error;

use super::templates::source_of;
use super::{GpuKernel, subgroup_probe};
use crate::device::context::Context;
use crate::device::stored::PipelineFile;

#[derive(Clone)]
pub struct Pipeline {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

/// An entry is locked while its kernel compiles.
#[derive(Default)]
pub struct Pipelines(Mutex<HashMap<String, Arc<Mutex<Option<Pipeline>>>>>);

impl Pipelines {
    pub fn pipeline(&self, context: &Context, kernel: &GpuKernel) -> Result<Pipeline, Error> {
        let entry = self
            .0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(kernel.key.clone())
            .or_default()
            .clone();
        let mut compiled = entry.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(pipeline) = &*compiled {
            return Ok(pipeline.clone());
        }
        let source = source_of(kernel)?;
        let bytes = source.len() as u64;
        let pipeline = context.checked("a kernel", bytes, || {
            let compiled = compile(context, kernel, source);
            subgroup_probe::require_size(context, kernel, &compiled.pipeline)?;
            Ok(compiled)
        })?;
        Ok(compiled.insert(pipeline).clone())
    }

    pub fn knows(&self, kernel: &GpuKernel) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).contains_key(&kernel.key)
    }

    /// Runs `work` while other threads compile `kernels`. A fault comes out when `work` asks for that kernel.
    pub fn compiling<'k, T>(
        &self,
        context: &Context,
        kernels: impl Iterator<Item = &'k GpuKernel>,
        work: impl FnOnce() -> T,
    ) -> T {
        let mut seen = HashSet::new();
        let distinct: Vec<&GpuKernel> =
            kernels.filter(|kernel| !self.knows(kernel) && seen.insert(&kernel.key)).collect();
        let next = AtomicUsize::new(0);
        let done = thread::scope(|scope| {
            for _ in 0..thread::available_parallelism().map_or(1, usize::from).min(distinct.len()) {
                scope.spawn(|| {
                    while let Some(kernel) = distinct.get(next.fetch_add(1, Ordering::Relaxed)) {
                        _ = self.pipeline(context, kernel);
                    }
                });
            }
            work()
        });
        if !distinct.is_empty()
            && let Some(file) = &context.pipeline_file
        {
            file.save();
        }
        done
    }
}

fn compile(context: &Context, kernel: &GpuKernel, source: String) -> Pipeline {
    let device = &context.device;
    let label = Some(kernel.template);
    let descriptor = wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(source.into()) };
    #[allow(unsafe_code)]
    // SAFETY: the source is our own. Its indices follow from the sizes that its buffers are made with and
    // from a batch that `BatchRules` passed, its loops are bounded by the same, and no divisor is zero.
    let module =
        unsafe { device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked()) };

    let entries: Vec<_> = (0..)
        .zip(&kernel.bindings)
        .map(|(binding, bound)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: !bound.is_written },
                has_dynamic_offset: false,
                // Stated here, it is not checked at each dispatch.
                min_binding_size: wgpu::BufferSize::new(16),
            },
            count: None,
        })
        .collect();
    let layout =
        device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
    let immediate_size = if kernel.launch.is_divisible { 4 } else { 0 };
    let layouts =
        wgpu::PipelineLayoutDescriptor { label, bind_group_layouts: &[Some(&layout)], immediate_size };
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&device.create_pipeline_layout(&layouts)),
        module: &module,
        entry_point: None,
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache: context.pipeline_file.as_ref().map(PipelineFile::cache),
    });
    Pipeline { pipeline, layout }
}
