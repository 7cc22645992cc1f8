//! Runs a tower over one picture at a time, in slices that are short enough to go between a model's steps.
//!
//! The patches' rows stay on the host, and each stage takes them through one graph. A stage is planned when its
//! turn comes, so the buffers of only one are held, and a tower that is never used takes no memory.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hf2q_graph::{Batch, Buffers, Device, Error, Graph, PAGE_ROWS, Plan, PlanLimits, State};
use hf2q_models::towers::Tower;
use hf2q_vision::Patching;

use super::at_once::AtOnce;
use super::picture_rows::{PictureRows, TowerTask, layout, tasks};
use super::prompt_images::{Encoded, Picture};
use super::recent::Recent;
use super::{ImagePreprocessor, Projector};

/// The rows of a slice. Shorter ones would spend their time reading weights.
const SLICE_ROWS: Range<usize> = 32..768;
/// A square of 1,024 pixels has these.
const AT_ONCE_PATCHES: usize = 4096;
/// The rows of recent pictures serve an edited question, a second answer, and a request that was preempted.
const RECENT_BYTES: usize = 256 << 20;
const RECENT_IMAGES: usize = 8;
/// The work on images may take one part in so many of the memory. That cuts them to no fewer tokens than the limit.
const MEMORY_SHARE: u64 = 8;
const LEAST_LIMIT: usize = 1024;
/// Decoding may take as large a part again, up to this, which holds a photograph of 50 megapixels.
const MOST_DECODING_BYTES: u64 = 256 << 20;
const ONE_ROW: PlanLimits = PlanLimits { rows: 1, outputs: 1, sequences: 1 };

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
    at_once_patches: Option<usize>,
    /// Planned for the first picture that takes it.
    at_once: Option<AtOnce>,
    work: Option<Work>,
    recent: Recent<Encoded>,
    batch: Batch,
    finished: u64,
}

/// A picture on its way through the stages.
struct Work {
    rows: PictureRows,
    state: Arc<dyn State>,
    stage: usize,
    plan: Option<Box<dyn Plan>>,
    /// The stage's rows that are done.
    done: usize,
    /// The last time of a row, for each kind of task.
    row_times: [Option<Duration>; 4],
}

/// The most patches that this device takes in one step, if it is worth keeping plans for that.
fn at_once_patches(device: &dyn Device, tower: &Tower, patching: &Patching) -> Option<usize> {
    let filling = device.prefill_rows(tower.widest_step());
    filling.map(|_| AT_ONCE_PATCHES.min(patching.most_cells() * patching.cell_patches()))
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
        let at_once = at_once_patches(device, tower, patching).map_or(0, |most| AtOnce::bytes(tower, most));
        layout(tower, patches).bytes()
            + at_once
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
        let stage = |(task, graph): (_, &Graph)| TowerStage { task, graph: graph.clone(), keeper: None };
        Self {
            at_once_patches: at_once_patches(&*device, &tower, &projector.patching),
            at_once: None,
            device,
            stages: tasks(&tower, false).into_iter().map(stage).collect(),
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
        self.work.as_ref().is_some_and(|work| work.rows.picture.is_same(picture))
    }

    /// Drops the picture in progress.
    pub fn rest(&mut self) {
        self.work = None;
    }

    /// Works on a picture, in place of any other, for about `patience`. Gives its rows once they are done.
    pub fn advance(&mut self, picture: &Arc<Picture>, patience: Duration) -> Result<Option<Encoded>, Error> {
        let start = Instant::now();
        let begun = self.work.take().filter(|work| work.rows.picture.is_same(picture));
        let mut work = begun.map_or_else(|| self.begin(picture), Ok)?;
        while work.stage < self.stages.len() {
            self.slice(&mut work, patience.saturating_sub(start.elapsed()))?;
            // What is left would take only a short slice.
            if start.elapsed() >= patience / 2 && work.stage < self.stages.len() {
                self.work = Some(work);
                return Ok(None);
            }
        }
        Ok(Some(self.finish(picture, work.rows.result)))
    }

    /// Whether [`Encoder::encode`] takes this picture in one step, which is about as long as one of prefill.
    pub fn takes_at_once(&self, picture: &Picture) -> bool {
        let patches = TowerTask::Embed.rows(&self.tower, picture.grid.cells());
        self.at_once_patches.is_some_and(|most| patches <= most)
    }

    /// All the work on a picture.
    pub fn encode(&mut self, picture: &Arc<Picture>) -> Result<Encoded, Error> {
        if let Some(most) = self.at_once_patches
            && self.takes_at_once(picture)
        {
            self.rest();
            let at_once = match &mut self.at_once {
                Some(planned) => planned,
                unplanned => unplanned.insert(AtOnce::new(&*self.device, &self.tower, most)?),
            };
            let result = at_once.encode(&self.tower, picture, &mut self.batch)?;
            return Ok(self.finish(picture, result));
        }
        loop {
            if let Some(rows) = self.advance(picture, Duration::MAX)? {
                return Ok(rows);
            }
        }
    }

    fn begin(&self, picture: &Arc<Picture>) -> Result<Work, Error> {
        let patches = TowerTask::Embed.rows(&self.tower, picture.grid.cells());
        Ok(Work {
            rows: PictureRows::new(&self.tower, picture),
            state: self.device.state(&layout(&self.tower, patches))?,
            stage: 0,
            plan: None,
            done: 0,
            row_times: [None; 4],
        })
    }

    fn finish(&mut self, picture: &Picture, result: Vec<f32>) -> Encoded {
        let rows = Arc::new(result);
        self.recent.put(picture.digest, size_of_val(&rows[..]), rows.clone());
        self.finished += 1;
        rows
    }

    fn slice(&mut self, work: &mut Work, time: Duration) -> Result<(), Error> {
        let Self { device, tower, batch, stages, .. } = self;
        let stage = work.stage;
        let TowerStage { task, graph, keeper } = &mut stages[stage];
        let total = task.rows(tower, work.rows.picture.grid.cells());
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
        work.rows.run(plan.as_mut(), batch, tower, *task, rows.clone())?;
        work.row_times[task.kind()] = Some(start.elapsed() / count as u32);
        (work.stage, work.done, work.plan) =
            if rows.end == total { (stage + 1, 0, None) } else { (stage, rows.end, Some(plan)) };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Cursor;

    use hf2q_fixtures::{IMAGE_MARKERS, Tiny, VOCAB_SIZE};
    use hf2q_formats::gguf;
    use hf2q_graph::check::nmse;
    use hf2q_models::towers;
    use hf2q_vision::Image;
    use image::{ImageBuffer, ImageFormat, Rgb};
    use serde_json::json;

    use super::*;
    use crate::vision::beside;

    fn picture(patching: &Patching, [width, height]: [u32; 2]) -> Arc<Picture> {
        let mut file = Cursor::new(Vec::new());
        let drawn =
            ImageBuffer::from_fn(width, height, |x, y| Rgb([x * 3, y, x ^ y].map(|value| value as u8)));
        drawn.write_to(&mut file, ImageFormat::Png).unwrap();
        let image = Image::new(file.into_inner()).unwrap();
        let grid = patching.grid(image.size());
        Arc::new(Picture { digest: [width as u8; 32], grid, pixels: patching.pixels(&image, grid).unwrap() })
    }

    /// A smaller picture comes second, and so finds the keys of the first in the KV cache.
    fn one_step_gives_the_rows_of_slices(device: &Arc<dyn Device>) {
        let towers = [
            (
                "qwen3_vl",
                json!({"depth": 3, "num_heads": 2, "num_position_embeddings": 9, "deepstack_visual_indexes": [0]}),
            ),
            (
                "gemma4",
                json!({"num_hidden_layers": 2, "num_attention_heads": 2, "position_embedding_size": 240}),
            ),
        ];
        for (model_type, mut tower) in towers {
            tower["hidden_size"] = 16.into();
            tower["intermediate_size"] = 24.into();
            let config = json!({
                "model_type": model_type, "vision_config": tower, "vocab_size": VOCAB_SIZE + IMAGE_MARKERS.len(),
                "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2,
                "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 512, "eos_token_id": 258,
                "hidden_size_per_layer_input": 0,
            });
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("tiny.gguf");
            Tiny { config, ..Tiny::default() }.write_gguf(&path, "f32".parse().unwrap()).unwrap();
            let file = Arc::new(gguf::File::open(beside(&path)).unwrap());
            let tower = Arc::new(towers::load(&file).unwrap());
            let projector = Projector { file, patching: tower.patching, tower }.with_tokens(20);
            let mut sliced = Encoder { at_once_patches: None, ..Encoder::new(&projector, device.clone()) };
            let most = TowerTask::Embed.rows(&projector.tower, 20);
            let mut whole =
                Encoder { at_once_patches: Some(most), ..Encoder::new(&projector, device.clone()) };
            for size in [[160, 128], [96, 160]] {
                let picture = picture(&projector.patching, size);
                let error = nmse(&whole.encode(&picture).unwrap(), &sliced.encode(&picture).unwrap());
                assert!(error < 1e-10, "{model_type}, {size:?}: NMSE {error:e}");
            }
            assert!(whole.at_once.is_some() && whole.stages.iter().all(|stage| stage.keeper.is_none()));
        }
    }

    #[test]
    fn one_step_gives_the_rows_of_slices_on_the_cpu() {
        one_step_gives_the_rows_of_slices(&(Arc::new(hf2q_cpu::Cpu::new(None, Some(1))) as _));
    }

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn one_step_gives_the_rows_of_slices_on_a_gpu() {
        let gpu = hf2q_gpu::Gpu::open_with(true, hf2q_gpu::GpuOptions::default()).unwrap();
        one_step_gives_the_rows_of_slices(&(Arc::new(gpu) as _));
    }
}
