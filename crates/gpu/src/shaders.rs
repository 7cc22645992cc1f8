//! Renders the templates in `wgsl`, and compiles each distinct kernel once.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::thread;

use hf2q_graph::Error;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, UndefinedBehavior, Value, context};

use crate::context::Context;
use crate::kernel::{Kernel, PAIR, renamed};
use crate::stored::PipelineFile;

macro_rules! files {
    ($($name:literal),* $(,)?) => { [$(($name, include_str!(concat!("wgsl/", $name)))),*] };
}

/// Each is rendered after `PRELUDE`.
const KERNELS: &[(&str, &str)] = &files![
    "attend_matrix.wgsl",
    "attend_span.wgsl",
    "delta.wgsl",
    "delta_chunked.wgsl",
    "draw.wgsl",
    "group.wgsl",
    "hyper_shares.wgsl",
    "map.wgsl",
    "matmul_matrix.wgsl",
    "matmul_plain.wgsl",
    "matmul_slim.wgsl",
    "matvec.wgsl",
    "norm.wgsl",
    "route.wgsl",
    "select.wgsl",
    "stage.wgsl",
];
const PRELUDE: &str = concat!(
    include_str!("wgsl/common.wgsl"),
    include_str!("wgsl/functions.wgsl"),
    include_str!("wgsl/formulas.wgsl"),
    include_str!("wgsl/tail.wgsl")
);
const INCLUDES: &[(&str, &str)] = &files![
    "blocks/affine.wgsl",
    "blocks/f32.wgsl",
    "blocks/f8.wgsl",
    "blocks/fp4.wgsl",
    "blocks/half.wgsl",
    "blocks/iq1.wgsl",
    "blocks/iq4.wgsl",
    "blocks/pairs.wgsl",
    "blocks/q6_k.wgsl",
    "blocks/q8_0.wgsl",
    "blocks/signed_grid.wgsl",
    "blocks/simple.wgsl",
    "blocks/tiny.wgsl",
    "blocks/tq1_0.wgsl",
    "entries.wgsl",
    "halves.wgsl",
    "head_columns.wgsl",
    "history.wgsl",
    "in_place.wgsl",
    "lines.wgsl",
    "packed.wgsl",
    "pair.wgsl",
    "parts.wgsl",
    "picks.wgsl",
    "reduce.wgsl",
    "scan.wgsl",
    "spans.wgsl",
    "weights.wgsl",
];

static TEMPLATES: LazyLock<Result<Environment, minijinja::Error>> = LazyLock::new(|| {
    let mut templates = Environment::new();
    templates.set_syntax(SyntaxConfig::builder().line_statement_prefix("#").build()?);
    templates.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    for &(name, source) in INCLUDES {
        templates.add_template(name, source)?;
    }
    for &(name, source) in KERNELS {
        templates.add_template_owned(name, [PRELUDE, source].concat())?;
    }
    Ok(templates)
});

/// The text of every template.
pub fn sources() -> impl Iterator<Item = &'static str> {
    KERNELS.iter().chain(INCLUDES).map(|(_, source)| *source).chain([PRELUDE])
}

pub fn source_of(kernel: &Kernel) -> Result<String, Error> {
    let failed =
        |error: &minijinja::Error| Error::Failed(format!("a kernel's template is faulty: {error:#}"));
    let templates = TEMPLATES.as_ref().map_err(failed)?;
    let render = |template: &str, arguments: &Value| templates.get_template(template)?.render(arguments);
    let whole = || {
        if kernel.template != PAIR {
            return render(kernel.template, &kernel.arguments);
        }
        let mut sources = Vec::new();
        for (half, suffix) in kernel.arguments.get_attr("halves")?.try_iter()?.zip(["_first", "_second"]) {
            sources.push(renamed(&render(&half.get_attr("template")?.to_string(), &half)?, suffix));
        }
        render(PAIR, &context! { sources, ..kernel.arguments.clone() })
    };
    whole().map_err(|error| failed(&error))
}

#[derive(Clone)]
pub struct Pipeline {
    pub pipeline: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
}

/// An entry is locked while its kernel compiles.
#[derive(Default)]
pub struct Shaders(Mutex<HashMap<String, Arc<Mutex<Option<Pipeline>>>>>);

impl Shaders {
    pub fn pipeline(&self, context: &Context, kernel: &Kernel) -> Result<Pipeline, Error> {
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
        let pipeline = context.checked("a kernel", bytes, || Ok(compile(context, kernel, source)))?;
        Ok(compiled.insert(pipeline).clone())
    }

    pub fn knows(&self, kernel: &Kernel) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).contains_key(&kernel.key)
    }

    /// Runs `work` while other threads compile `kernels`. A fault comes out when `work` asks for that kernel.
    pub fn compiling<'k, T>(
        &self,
        context: &Context,
        kernels: impl Iterator<Item = &'k Kernel>,
        work: impl FnOnce() -> T,
    ) -> T {
        let mut seen = HashSet::new();
        let distinct: Vec<&Kernel> =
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
        context.pipelines.iter().filter(|_| !distinct.is_empty()).for_each(PipelineFile::save);
        done
    }
}

fn compile(context: &Context, kernel: &Kernel, source: String) -> Pipeline {
    let (device, label) = (&context.device, Some(kernel.template));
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
        cache: context.pipelines.as_ref().map(PipelineFile::cache),
    });
    Pipeline { pipeline, layout }
}
