//! The rows of a picture on the host, and the tasks that take them through a tower's graphs.

use std::iter::zip;
use std::ops::Range;
use std::sync::Arc;

use hf2q_graph::{Batch, Error, Graph, KvType, PAGE_ROWS, Plan, StateLayout};
use hf2q_models::towers::Tower;

use super::prompt_images::Picture;

#[derive(Clone, Copy)]
pub(super) enum TowerTask {
    Embed,
    Remember,
    Attend,
    /// Fills the result's rows from this channel on.
    Merge {
        first_channel: usize,
    },
}

impl TowerTask {
    /// Its rows in a picture of this many cells.
    pub fn rows(self, tower: &Tower, cells: usize) -> usize {
        if let Self::Merge { .. } = self { cells } else { cells * tower.patching.cell_patches() }
    }

    pub fn kind(self) -> usize {
        match self {
            Self::Embed => 0,
            Self::Remember => 1,
            Self::Attend => 2,
            Self::Merge { .. } => 3,
        }
    }
}

/// In their order. Tasks that are `at_once` need all their rows in one step.
pub(super) fn tasks(tower: &Tower, at_once: bool) -> Vec<(TowerTask, &Graph)> {
    let mut tasks = vec![(TowerTask::Embed, &tower.embed)];
    let mut first_channel = 0;
    for run in &tower.runs {
        if at_once {
            tasks.push((TowerTask::Attend, &run.whole));
        } else {
            for layer in &run.layers {
                tasks.extend([(TowerTask::Remember, &layer.remember), (TowerTask::Attend, &layer.attend)]);
            }
        }
        if let Some(feature) = &run.feature {
            first_channel += feature.node(feature.output()).width;
            tasks.push((TowerTask::Merge { first_channel }, feature));
        }
    }
    tasks.push((TowerTask::Merge { first_channel: 0 }, &tower.merge));
    tasks
}

/// The one KV cache, with room for this many patches.
pub(super) fn layout(tower: &Tower, patches: usize) -> StateLayout {
    let kv_type = if tower.graphs().all(Graph::is_f32) { KvType::F32 } else { KvType::F16 };
    StateLayout { pages: patches.div_ceil(PAGE_ROWS), ..StateLayout::empty(tower.widest_step(), kv_type) }
}

pub(super) struct PictureRows {
    pub picture: Arc<Picture>,
    pages: Vec<u32>,
    patches: Vec<f32>,
    pub result: Vec<f32>,
}

impl PictureRows {
    pub fn new(tower: &Tower, picture: &Arc<Picture>) -> Self {
        let cells = picture.grid.cells();
        let patches = cells * tower.patching.cell_patches();
        Self {
            picture: picture.clone(),
            pages: (0..patches.div_ceil(PAGE_ROWS) as u32).collect(),
            patches: vec![0.0; patches * tower.width()],
            result: vec![0.0; cells * tower.row_width()],
        }
    }

    /// Takes some rows through the plan of a task.
    pub fn run(
        &mut self,
        plan: &mut dyn Plan,
        batch: &mut Batch,
        tower: &Tower,
        task: TowerTask,
        rows: Range<usize>,
    ) -> Result<(), Error> {
        self.fill(batch, tower, task, rows.clone());
        self.take(plan.run(batch)?, tower, task, rows);
        Ok(())
    }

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
                    if let Some(positions) = &tower.positions {
                        positions.add(patching.place(grid, row), extent, patch);
                    }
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
