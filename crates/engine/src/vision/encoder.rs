//! Runs a tower over one picture at a time, in slices that are short enough to go between a model's steps.
//!
//! The patches' rows stay on the host, and each stage takes them through one graph. A stage is planned when its
//! turn comes, so the buffers of only one are held, and a tower that is never used takes no memory.

use std::iter::zip;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hf2q_graph::{
    Batch, Buffers, Device, Error, Graph, KvType, PAGE_ROWS, Plan, PlanLimits, State, StateLayout,
};
use hf2q_models::towers::Tower;
use hf2q_vision::Patching;

use super::prompt_images::{Encoded, Picture};
use super::recent::Recent;
use super::{ImagePreprocessor, Projector};

/// The rows of a slice. Shorter ones would spend their time reading weights.
const SLICE_ROWS: Range<usize> = 32..768;
/// The rows of recent pictures serve an edited question, a second answer, and a request that was preempted.
const RECENT_BYTES: usize = 256 << 20;
const RECENT_IMAGES: usize = 8;
/// The work on images may take one part in so many of the memory. That cuts them to no fewer tokens than the limit.
const MEMORY_SHARE: u64 = 8;
const LEAST_LIMIT: usize = 1024;
/// Decoding may take as large a part again, up to this, which holds a photograph of 50 megapixels.
const MOST_DECODING_BYTES: u64 = 256 << 20;
const ONE_ROW: PlanLimits = PlanLimits { rows: 1, outputs: 1, sequences: 1 };

#[derive(Clone, Copy)]
enum TowerTask {
    Embed,
    Remember,
    Attend,
    /// Fills the result's rows from this channel on.
    Merge {
        first_channel: usize,
    },
}

impl TowerTask {
    fn kind(self) -> usize {
        match self {
            Self::Embed => 0,
            Self::Remember => 1,
            Self::Attend => 2,
            Self::Merge { .. } => 3,
        }
    }
}

struct TowerStage {
    task: TowerTask,
    graph: Graph,
    /// A plan that never runs, and keeps the weights packed on the device from one picture to the next.
    keeper: Option<Box<dyn Plan>>,
}

pub(crate) struct Encoder {
    device: Arc<dyn Device>,
    tower: Arc<Tower>,
    stages: Vec<TowerStage>,
    work: Option<Work>,
    recent: Recent<Encoded>,
    batch: Batch,
    finished: u64,
}

/// A picture on its way through the stages.
struct Work {
    picture: Arc<Picture>,
    state: Arc<dyn State>,
    pages: Vec<u32>,
    patches: Vec<f32>,
    result: Vec<f32>,
    stage: usize,
    plan: Option<Box<dyn Plan>>,
    /// The stage's rows that are done.
    done: usize,
    /// The last time of a row, for each kind of task.
    row_times: [Option<Duration>; 4],
}

fn stages(tower: &Tower) -> Vec<TowerStage> {
    let stage = |task, graph: &Graph| TowerStage { task, graph: graph.clone(), keeper: None };
    let mut stages = vec![stage(TowerTask::Embed, &tower.embed)];
    let mut first_channel = 0;
    for layer in &tower.layers {
        stages.extend([stage(TowerTask::Remember, &layer.remember), stage(TowerTask::Attend, &layer.attend)]);
        if let Some(feature) = &layer.feature {
            first_channel += feature.node(feature.output()).width;
            stages.push(stage(TowerTask::Merge { first_channel }, feature));
        }
    }
    stages.push(stage(TowerTask::Merge { first_channel: 0 }, &tower.merge));
    stages
}

/// The one KV cache, with room for this many patches.
fn layout(tower: &Tower, patches: usize) -> StateLayout {
    let kv_type = if tower.graphs().all(Graph::is_f32) { KvType::F32 } else { KvType::F16 };
    StateLayout {
        pages: patches.div_ceil(PAGE_ROWS),
        ..StateLayout::empty(&tower.layers[0].remember, kv_type)
    }
}

fn limits(rows: usize) -> PlanLimits {
    PlanLimits { rows: rows.min(SLICE_ROWS.end), ..ONE_ROW }
}

fn result_bytes(tower: &Tower, patching: &Patching) -> usize {
    size_of::<f32>() * patching.most_cells() * tower.row_width()
}

fn recent_bytes(tower: &Tower, patching: &Patching) -> usize {
    RECENT_BYTES.min(RECENT_IMAGES * result_bytes(tower, patching))
}

/// What a memory plan with this ceiling keeps free for decoding one image.
pub(crate) fn decoding_reserve(ceiling: u64) -> u64 {
    MOST_DECODING_BYTES.min(ceiling / MEMORY_SHARE)
}

impl Projector {
    /// What its largest image and the recent ones take, beside its weights.
    fn working_bytes(&self, device: &dyn Device) -> u64 {
        let tower = &*self.tower;
        let patching = &self.patching;
        let patches = patching.most_cells() * patching.cell_patches();
        let buffers = tower.graphs().map(|graph| Buffers::unfused_bytes(graph, limits(patches))).max();
        let on_host = size_of::<f32>() * patches * tower.width()
            + result_bytes(tower, patching)
            + recent_bytes(tower, patching)
            + ImagePreprocessor::recent_bytes(patching);
        layout(tower, patches).bytes()
            + buffers.unwrap_or(0)
            + if device.uses_host_memory() { on_host as u64 } else { 0 }
    }

    /// The same projector, with images that are small enough for a device of which a model may use `memory`.
    /// Also gives all that it then takes there.
    pub(crate) fn fitted(mut self, device: &dyn Device, memory: u64) -> (Self, u64) {
        let empty = layout(&self.tower, 0);
        let patches = device.max_pages(&empty.kv_caches, empty.kv_type).saturating_mul(PAGE_ROWS);
        let tokens = self.most_tokens().min(patches / self.patching.cell_patches());
        self = self.with_tokens(tokens);
        while self.working_bytes(device) > memory / MEMORY_SHARE && self.most_tokens() > LEAST_LIMIT {
            let half = (self.most_tokens() / 2).max(LEAST_LIMIT);
            self = self.with_tokens(half);
        }
        let weights: u64 = self.tower.graphs().map(|graph| device.weight_bytes(graph)).sum();
        let decoding = if device.uses_host_memory() { decoding_reserve(memory) } else { 0 };
        let bytes = weights + self.working_bytes(device) + decoding;
        (self, bytes)
    }
}

impl Encoder {
    pub fn new(projector: &Projector, device: Arc<dyn Device>) -> Self {
        let tower = projector.tower.clone();
        let recent = Recent::new(recent_bytes(&tower, &projector.patching));
        Self {
            device,
            stages: stages(&tower),
            tower,
            work: None,
            recent,
            batch: Batch::default(),
            finished: 0,
        }
    }

    /// How many pictures it has encoded.
    pub fn finished(&self) -> u64 {
        self.finished
    }

    pub fn remembered(&mut self, picture: &Picture) -> Option<Encoded> {
        self.recent.get(&picture.digest)
    }

    pub fn has_begun(&self, picture: &Picture) -> bool {
        self.work.as_ref().is_some_and(|work| work.picture.is_same(picture))
    }

    /// Drops the picture in progress.
    pub fn rest(&mut self) {
        self.work = None;
    }

    /// Works on a picture, in place of any other, for about `patience`. Gives its rows once they are done.
    pub fn advance(&mut self, picture: &Arc<Picture>, patience: Duration) -> Result<Option<Encoded>, Error> {
        let start = Instant::now();
        let begun = self.work.take().filter(|work| work.picture.is_same(picture));
        let mut work = begun.map_or_else(|| self.begin(picture), Ok)?;
        while work.stage < self.stages.len() {
            self.slice(&mut work, patience.saturating_sub(start.elapsed()))?;
            // What is left would take only a short slice.
            if start.elapsed() >= patience / 2 && work.stage < self.stages.len() {
                self.work = Some(work);
                return Ok(None);
            }
        }
        let rows = Arc::new(work.result);
        self.recent.put(picture.digest, size_of_val(&rows[..]), rows.clone());
        self.finished += 1;
        Ok(Some(rows))
    }

    /// All the work on a picture, at once.
    pub fn encode(&mut self, picture: &Arc<Picture>) -> Result<Encoded, Error> {
        loop {
            if let Some(rows) = self.advance(picture, Duration::MAX)? {
                return Ok(rows);
            }
        }
    }

    fn begin(&self, picture: &Arc<Picture>) -> Result<Work, Error> {
        let tower = &*self.tower;
        let cells = picture.grid.cells();
        let patches = cells * tower.patching.cell_patches();
        let layout = layout(tower, patches);
        Ok(Work {
            picture: picture.clone(),
            state: self.device.state(&layout)?,
            pages: (0..layout.pages as u32).collect(),
            patches: vec![0.0; patches * tower.width()],
            result: vec![0.0; cells * tower.row_width()],
            stage: 0,
            plan: None,
            done: 0,
            row_times: [None; 4],
        })
    }

    fn slice(&mut self, work: &mut Work, time: Duration) -> Result<(), Error> {
        let Self { device, tower, batch, stages, .. } = self;
        let stage = work.stage;
        let TowerStage { task, graph, keeper } = &mut stages[stage];
        let cells = work.picture.grid.cells();
        let total =
            if let TowerTask::Merge { .. } = task { cells } else { cells * tower.patching.cell_patches() };
        if keeper.is_none() {
            *keeper = Some(device.plan(graph, &device.state(&layout(tower, 1))?, ONE_ROW)?);
        }
        let mut plan = work.plan.take().map_or_else(|| device.plan(graph, &work.state, limits(total)), Ok)?;

        let fitting = work.row_times[task.kind()].map_or(0, |each| time.div_duration_f64(each) as usize);
        let left = total - work.done;
        // Equal slices leave no short one at the end.
        let count = left.div_ceil(left.div_ceil(fitting.clamp(SLICE_ROWS.start, SLICE_ROWS.end)));
        let rows = work.done..work.done + count;
        let start = Instant::now();
        work.fill(batch, tower, *task, rows.clone());
        work.take(plan.run(batch)?, tower, *task, rows.clone());
        work.row_times[task.kind()] = Some(start.elapsed() / count as u32);
        (work.stage, work.done, work.plan) =
            if rows.end == total { (stage + 1, 0, None) } else { (stage, rows.end, Some(plan)) };
        Ok(())
    }
}

impl Work {
    fn fill(&self, batch: &mut Batch, tower: &Tower, task: TowerTask, rows: Range<usize>) {
        let patching = &tower.patching;
        let width = tower.width();
        let Picture { grid, pixels, .. } = &*self.picture;
        let cell = width * patching.cell_patches();
        batch.clear();
        let first_index =
            if let TowerTask::Attend = task { self.patches.len() / width - rows.len() } else { rows.start };
        batch.begin_sequence(first_index, &self.pages);
        let mut scratch = vec![0.0; if let TowerTask::Embed = task { patching.width() } else { width }];
        for row in rows {
            let place = patching.place(*grid, row);
            let values = match (task, &tower.pooling) {
                (TowerTask::Embed, _) => {
                    patching.read(pixels, place, &mut scratch);
                    &scratch
                }
                (TowerTask::Merge { .. }, Some(pooling)) => {
                    pooling.apply(&self.patches[row * cell..][..cell], &mut scratch);
                    &scratch
                }
                (TowerTask::Merge { .. }, None) => &self.patches[row * cell..][..cell],
                (TowerTask::Remember | TowerTask::Attend, _) => &self.patches[row * width..][..width],
            };
            batch.push_ready(values, 0, false);
            batch.set_place([0, place[0] as u32, place[1] as u32]);
        }
    }

    fn take(&mut self, output: &[f32], tower: &Tower, task: TowerTask, rows: Range<usize>) {
        let patching = &tower.patching;
        let width = tower.width();
        let grid = self.picture.grid;
        match task {
            TowerTask::Remember => {}
            TowerTask::Attend => self.patches[rows.start * width..][..output.len()].copy_from_slice(output),
            TowerTask::Embed => {
                let extent = [grid.rows, grid.columns].map(|cells| cells * patching.merge);
                for (row, values) in zip(rows, output.chunks(width)) {
                    let patch = &mut self.patches[row * width..][..width];
                    patch.copy_from_slice(values);
                    tower.positions.add(patching.place(grid, row), extent, patch);
                }
            }
            TowerTask::Merge { first_channel } => {
                let whole = tower.row_width();
                let part = output.len() / rows.len();
                for (row, values) in zip(rows, output.chunks(part)) {
                    self.result[row * whole + first_channel..][..part].copy_from_slice(values);
                }
            }
        }
    }
}
