//! Runs a planned graph. A step looks nothing up by name, and allocates nothing unless experts are cached.

use std::iter::zip;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use hf2q_graph::{Batch, BatchRules, ChosenBlocks, Error, Graph, Op, Plan, PlanLimits, State, Tap, ValueId};

use crate::Machine;
use crate::attention::latent::{self, LatentJob};
use crate::attention::paged::{self, PagedJob};
use crate::attention::select::{self, Ranks};
use crate::attention::{DecodedTerms, Partials, StepBlocks, flash};
use crate::matmul::{self, Epilogue, ExpertCache, ExpertChoices, Fetched, FusedMatmul, MAX_FUSED, Panels};
use crate::memory::{Disjoint, Region};
use crate::planner::{MatmulSource, PlannedEpilogue, PlannedMatmul, Prepared, Task, Tasks};
use crate::recurrent::delta::{self, DeltaJob};
use crate::recurrent::scan::{self, ScanJob};
use crate::recurrent::{compress, convolve};
use crate::rows::{RopeAngles, RowJob};
use crate::simd::{LANES, Vector};
use crate::step::StepContext;
use crate::store::Store;
use crate::values::{IdleBuffers, Values};

pub struct Program {
    machine: Arc<Machine>,
    experts: Option<Arc<ExpertCache>>,
    store: Arc<Store>,
    rules: BatchRules,
    tasks: Vec<Task>,
    values: Values,
    angles: Vec<RopeAngles>,
    matmuls: Arc<Mutex<matmul::Workspace>>,
    ranks: Ranks,
    partials: Partials,
    scratch: Vec<Region>,
}

/// What the plans that take turns have in common.
pub struct SharedMemory {
    matmuls: Arc<Mutex<matmul::Workspace>>,
    idle: IdleBuffers,
}

impl SharedMemory {
    pub fn new(
        threads: usize,
        graphs: &[&Graph],
        planned: &[Tasks],
        limits: PlanLimits,
    ) -> Result<Self, Error> {
        let mut jobs = Vec::new();
        for (graph, planned) in zip(graphs, planned) {
            jobs.extend(planned.tasks.iter().filter_map(|task| matmul_size(graph, limits, task)));
        }
        Ok(Self {
            matmuls: Arc::new(Mutex::new(matmul::Workspace::new(threads, &jobs)?)),
            idle: Arc::default(),
        })
    }
}

impl Program {
    pub fn new(
        machine: Arc<Machine>,
        experts: Option<Arc<ExpertCache>>,
        graph: &Graph,
        planned: Tasks,
        store: Arc<Store>,
        limits: PlanLimits,
        shared: &SharedMemory,
    ) -> Result<Self, Error> {
        let threads = machine.pool.threads();
        let vectors = graph.nodes().iter().map(|node| scratch_vectors(graph, &node.op)).max().unwrap_or(0);
        let ranked = graph.nodes().iter().filter_map(|node| match node.op {
            Op::Select { cache, .. } => Some(graph.kv_cache_of(cache).1),
            _ => None,
        });
        Ok(Self {
            rules: BatchRules::new(graph, store.layout(), limits)?,
            values: Values::new(graph, limits, &planned, shared.idle.clone())?,
            matmuls: shared.matmuls.clone(),
            ranks: Ranks::new(store.layout(), ranked)?,
            partials: Partials::new()?,
            scratch: (0..threads)
                .map(|_| Region::new::<Vector>(vectors, "scratch"))
                .collect::<Result<_, _>>()?,
            angles: planned.ropes.into_iter().map(|rope| RopeAngles::new(rope, limits.rows)).collect(),
            tasks: planned.tasks,
            machine,
            experts,
            store,
        })
    }
}

fn scratch_vectors(graph: &Graph, op: &Op) -> usize {
    let shape = |cache| graph.kv_cache_of(cache).1;
    match *op {
        Op::Attend { cache, .. } => flash::scratch_vectors(shape(cache)),
        Op::AttendLatent { recent, .. } => latent::scratch_vectors(shape(recent).key_dim),
        Op::Select { shares, cache, .. } => {
            select::scratch_vectors(graph.node(shares).width, shape(cache).key_dim)
        }
        Op::Delta { ref rule, .. } => delta::scratch_vectors(rule),
        Op::Scan { ref scan, .. } => scan::scratch_vectors(scan),
        Op::Route { logits, .. } => 2 * graph.node(logits).width.div_ceil(LANES),
        _ => 0,
    }
}

/// A matmul task, as [`matmul::Workspace::new`] takes it.
fn matmul_size<'a>(graph: &Graph, limits: PlanLimits, task: &'a Task) -> Option<(usize, Vec<&'a Panels>)> {
    let Task::Matmul { input, fused, .. } = task else { return None };
    let each = input.route.map_or(1, |route| graph.node(route).width / 2);
    let weights = fused.iter().flat_map(PlannedMatmul::matrices).collect();
    Some((limits.row_count(graph.node(input.x).rows) * each, weights))
}

impl Program {
    /// Calls `done` after each task.
    fn step(&mut self, batch: &Batch, mut done: impl FnMut(&Graph, &Task)) -> Result<(), Error> {
        self.rules.check(batch)?;
        let Self { machine, experts, store, values, angles, matmuls, ranks, partials, scratch, .. } = self;
        let matmuls = &mut *matmuls.lock().unwrap_or_else(PoisonError::into_inner);
        values.begin_step(batch)?;
        for angles in angles.iter_mut() {
            angles.begin_step(machine, batch);
        }
        for task in &self.tasks {
            match *task {
                Task::Matmul { input, ref fused, is_rounded } => {
                    multiply(machine, experts.as_deref(), values, matmuls, input, is_rounded, fused)?
                }
                Task::Node { id, result, ref prepared } if !prepared.roundings.is_empty() => {
                    values.write(result, |values, target| {
                        let node = values.graph().node(id);
                        let job = RowJob { node, constants: &prepared.constants, values, angles: None };
                        matmuls.fill_and_round(
                            machine,
                            target,
                            node.width,
                            &prepared.roundings,
                            |row, target| {
                                job.run_row(machine.dispatch, batch, row, &mut [], target);
                            },
                        );
                    })
                }
                Task::Node { id, result, ref prepared } => match values.graph().node(id).op {
                    Op::KvCache { append: None, .. } => {}
                    Op::KvCache { cache, append: Some((keys, entries)) } => {
                        store.write(cache).append(machine, batch, values.get(keys), values.get(entries));
                    }
                    _ => values.write(result, |values, target| {
                        let job = NodeJob { id, prepared, values, store, angles };
                        job.run(StepContext { machine, batch, scratch }, ranks, partials, target);
                    }),
                },
            }
            done(values.graph(), task);
        }
        Ok(())
    }
}

impl Plan for Program {
    fn run(&mut self, batch: &Batch) -> Result<&[f32], Error> {
        self.step(batch, |_, _| {})?;
        Ok(self.values.get(self.values.graph().output()))
    }

    fn profile(&mut self, batch: &Batch) -> Result<Vec<(String, Duration)>, Error> {
        let mut times = Vec::new();
        let mut start = Instant::now();
        self.step(batch, |graph, task| {
            let time = start.elapsed();
            times.push((task.name(graph), time));
            start = Instant::now();
        })?;
        Ok(times)
    }

    fn end_turn(&mut self) {
        self.values.end_turn();
    }

    fn tap(&mut self, tap: Tap) -> Result<&[f32], Error> {
        Ok(self.values.get(self.values.graph().tapped(tap).ok_or(Error::NoSuchTap(tap))?))
    }
}

fn choices(values: &Values, route: ValueId) -> ExpertChoices<'_> {
    ExpertChoices { rows: values.get(route), chosen: values.graph().node(route).width / 2 }
}

fn multiply(
    machine: &Machine,
    experts: Option<&ExpertCache>,
    values: &mut Values,
    workspace: &mut matmul::Workspace,
    input: MatmulSource,
    is_rounded: bool,
    tasks: &[PlannedMatmul],
) -> Result<(), Error> {
    let fetched = match (experts, input.route, tasks[0].weights.cached) {
        (Some(cache), Some(route), Some((bank, _))) => {
            let is_new =
                tasks.iter().flat_map(PlannedMatmul::matrices).any(|own| own.cached == Some((bank, 0)));
            Some(cache.fetch(&machine.pool, bank, choices(values, route), is_new)?)
        }
        _ => None,
    };
    let held = |own| fetched.as_ref().map_or(own, |fetched| fetched.panels(own));
    let mut buffers: ArrayVec<Region, MAX_FUSED> =
        tasks.iter().map(|task| values.take(task.result)).collect();
    let fused = zip(tasks, &mut buffers).map(|(task, buffer)| {
        let epilogue = match &task.epilogue {
            PlannedEpilogue::Store => Epilogue::Store,
            PlannedEpilogue::Add(residual) => Epilogue::Add(values.get(*residual)),
            PlannedEpilogue::Activate(activation) => Epilogue::Activate(*activation),
            PlannedEpilogue::Gate { up, activation } => {
                Epilogue::Gate { up: held(up), activation: *activation }
            }
        };
        let bias = task.bias.as_ref().map(|bias| bias.as_chunks().0);
        FusedMatmul { weights: held(&task.weights), bias, epilogue, output: Disjoint::new(buffer.view_mut()) }
    });
    let route = fetched.as_ref().map(Fetched::route).or(input.route.map(|route| choices(values, route)));
    let x = values.get(input.x);
    workspace.multiply(machine, x, is_rounded, route, &fused.collect::<ArrayVec<FusedMatmul, MAX_FUSED>>());
    for (task, buffer) in zip(tasks, buffers) {
        values.put_back(task.result, buffer);
    }
    Ok(())
}

struct NodeJob<'a> {
    id: ValueId,
    prepared: &'a Prepared,
    values: &'a Values,
    store: &'a Store,
    angles: &'a [RopeAngles],
}

impl NodeJob<'_> {
    fn run(self, step: StepContext, ranks: &mut Ranks, partials: &mut Partials, target: &mut [f32]) {
        let Self { id, prepared, values, store, angles } = self;
        let node = values.graph().node(id);
        let constants = &prepared.constants;
        let get = |id| values.get(id);
        let read = |cache| store.read(values.graph().kv_cache_of(cache).0);
        match node.op {
            Op::Attend { q, cache, attention, chosen, .. } => {
                let terms = DecodedTerms::of(constants);
                let blocks = chosen.map(|ChosenBlocks { numbers, stride }| StepBlocks {
                    numbers: get(numbers),
                    most: values.graph().node(numbers).width,
                    stride,
                });
                let job = PagedJob { attention, terms, cache: &read(cache), queries: get(q), blocks };
                paged::attend(step, partials, job, target)
            }
            Op::AttendLatent { q, recent: own, compressed, chosen, ref attention } => {
                // One thread must not lock a KV cache twice.
                let recent = &*read(own);
                let other = compressed.filter(|&cache| cache != own).map(read);
                let compressed = if compressed == Some(own) { Some(recent) } else { other.as_deref() };
                LatentJob {
                    attention,
                    sinks: &constants[0],
                    queries: get(q),
                    recent,
                    compressed,
                    chosen: chosen.map(get),
                }
                .run(step, target);
            }
            Op::Select { q, shares, cache } => {
                select::select(step, ranks, &read(cache), get(q), get(shares), target)
            }
            Op::Conv { x, silu, state, .. } => store
                .with_recurrent_state(state, |state| convolve(step, state, get(x), constants, silu, target)),
            Op::Compress { values, scores, compression } => {
                store.with_recurrent_state(compression.state, |state| {
                    compress(step, state, [values, scores].map(get), compression, target);
                })
            }
            Op::Delta { qkv, alpha, beta, ref rule, state } => {
                let [qkv, alpha, beta] = [qkv, alpha, beta].map(get);
                let delta =
                    DeltaJob { rule, decay_rate: &constants[0], decay_bias: &constants[1], qkv, alpha, beta };
                store.with_recurrent_state(state, |state| delta.run(step, state, target));
            }
            Op::Scan { inputs, time, ref scan, state } => {
                let job = ScanJob { scan, constants, inputs: get(inputs), time: get(time) };
                store.with_recurrent_state(state, |state| job.run(step, state, target));
            }
            _ => RowJob { node, constants, values, angles: angles.get(prepared.rope) }.run(step, target),
        }
    }
}
