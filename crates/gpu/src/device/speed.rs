//! Times any device on a few layers of a Llama with random weights, and a GPU's memory.

use std::time::{Duration, Instant};

use hf2q_graph::{Device, Error, Graph, KvType, PAGE_ROWS, PlanLimits, StateLayout};
use serde::Serialize;

use super::context::Context;
use super::{readback, synthetic};

/// Half a gigabyte of them overflows any cache, and takes long enough that a submission's cost hardly counts.
const LAYERS: usize = 4;
const PREFILL_ROWS: usize = 512;
/// A slow device's prefill has fewer rows, but enough for the kernels of a wide step.
const LEAST_PREFILL_ROWS: usize = 80;
/// Each figure is the best of the runs in this time. An idle GPU takes about half of it to reach its full clock.
const TIMED_FOR: Duration = Duration::from_millis(1500);
/// The prompt tokens for each generated one, by which two devices are compared.
const PROMPT_RATIO: f64 = 8.0;
/// What is read to time a GPU's memory, and the size of each buffer of it.
const READ_BYTES: u64 = 512 << 20;
const BUFFER_BYTES: u64 = 64 << 20;
/// The bytes that a workgroup of `bandwidth.wgsl` reads.
const GROUP_BYTES: u64 = 256 * 16 * 16;

/// A device's speed on the synthetic model.
#[derive(Clone, Debug, Serialize)]
pub struct Speed {
    pub device: String,
    pub layers: usize,
    pub width: usize,
    pub weight_bytes: u64,
    pub decode_tps: f64,
    pub prefill_rows: usize,
    pub prefill_tps: f64,
    /// The seconds that each kind of kernel took in one step.
    pub decode_profile: Vec<(String, f64)>,
    pub prefill_profile: Vec<(String, f64)>,
}

impl Speed {
    /// The seconds for a generated token and its share of the prompt.
    pub fn turn_seconds(&self) -> f64 {
        1.0 / self.decode_tps + PROMPT_RATIO / self.prefill_tps
    }
}

pub struct SyntheticModel {
    graph: Graph,
    width: usize,
}

impl SyntheticModel {
    /// Four layers of Llama-3.1-8B's shape, in q4_k_m.
    pub fn usual() -> Self {
        Self::of_width(synthetic::WIDTH)
    }

    /// For a software renderer.
    pub fn small() -> Self {
        Self::of_width(synthetic::WIDTH / 8)
    }

    fn of_width(width: usize) -> Self {
        Self { graph: synthetic::llama_layers(LAYERS, width), width }
    }

    pub fn time(&self, device: &dyn Device) -> Result<Speed, Error> {
        let layout =
            StateLayout { pages: PREFILL_ROWS / PAGE_ROWS, ..StateLayout::empty(&self.graph, KvType::F16) };
        let limits = PlanLimits { rows: PREFILL_ROWS, outputs: PREFILL_ROWS, sequences: 1 };
        let mut plan = device.plan(&self.graph, &device.state(&layout)?, limits)?;
        let mut measure = |rows: usize| {
            let batch = synthetic::step(rows, self.width);
            let seconds = best_time(|| plan.run(&batch).map(drop))?.as_secs_f64();
            let profile = plan.profile(&batch)?.into_iter().map(|(name, time)| (name, time.as_secs_f64()));
            Ok::<_, Error>((rows as f64 / seconds, profile.collect::<Vec<_>>()))
        };
        let (decode_tps, decode_profile) = measure(1)?;
        let mut prefill_rows = LEAST_PREFILL_ROWS;
        let (mut prefill_tps, mut prefill_profile) = measure(prefill_rows)?;
        if prefill_tps * TIMED_FOR.as_secs_f64() > PREFILL_ROWS as f64 {
            prefill_rows = PREFILL_ROWS;
            (prefill_tps, prefill_profile) = measure(prefill_rows)?;
        }
        Ok(Speed {
            device: device.to_string(),
            layers: LAYERS,
            width: self.width,
            weight_bytes: self.graph.weight_bytes(),
            decode_tps,
            prefill_rows,
            prefill_tps,
            decode_profile,
            prefill_profile,
        })
    }
}

/// The first run, which may compile kernels or wire memory, is not counted.
fn best_time(mut run: impl FnMut() -> Result<(), Error>) -> Result<Duration, Error> {
    run()?;
    let began = Instant::now();
    let mut best = Duration::MAX;
    loop {
        let start = Instant::now();
        run()?;
        best = best.min(start.elapsed());
        if began.elapsed() > TIMED_FOR {
            return Ok(best);
        }
    }
}

/// The bytes a second that a kernel which does nothing else can read.
pub fn read_bandwidth(context: &Context) -> Result<f64, Error> {
    // Enough that the wait for the result hardly counts.
    const ROUNDS: u64 = 8;
    context.checked("a test of the GPU's memory", READ_BYTES, || {
        let device = &context.device;
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some("bandwidth.wgsl"),
            layout: None,
            module: &device.create_shader_module(wgpu::include_wgsl!("bandwidth.wgsl")),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        let mut all_bindings = Vec::new();
        for _ in 0..READ_BYTES / BUFFER_BYTES {
            let buffer = context.storage("a test of the GPU's memory", BUFFER_BYTES)?;
            all_bindings.push(device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout: &pipeline.get_bind_group_layout(0),
                entries: &[wgpu::BindGroupEntry { binding: 0, resource: buffer.as_entire_binding() }],
            }));
        }
        let read_all = || {
            for _ in 0..ROUNDS {
                context.queue.submit_pass(context.queue.encode_pass(|pass| {
                    pass.set_pipeline(&pipeline);
                    for bindings in &all_bindings {
                        pass.set_bind_group(0, bindings, &[]);
                        pass.dispatch_workgroups((BUFFER_BYTES / GROUP_BYTES) as u32, 1, 1);
                    }
                }));
            }
            readback::confirm(context)
        };
        Ok((ROUNDS * READ_BYTES) as f64 / best_time(read_all)?.as_secs_f64())
    })
}
