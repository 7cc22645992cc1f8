//! Runs a tower with all of a picture's patches in one step, so that they stay on the device from layer to layer.
//! A large card spends longer on planning a slice and copying its rows than on computing it.

use std::sync::Arc;

use hf2q_graph::{Batch, Buffers, Device, Error, Plan, PlanLimits};
use hf2q_models::towers::Tower;

use super::picture_rows::{PictureRows, TowerTask, layout, tasks};
use super::prompt_images::Picture;

/// Plans that last from one picture to the next.
pub(super) struct AtOnce {
    stages: Vec<(TowerTask, Box<dyn Plan>)>,
}

fn limits(tower: &Tower, task: TowerTask, patches: usize) -> PlanLimits {
    PlanLimits { rows: task.rows(tower, patches / tower.patching.cell_patches()), outputs: 1, sequences: 1 }
}

impl AtOnce {
    /// What [`AtOnce::new`] takes, beside the weights.
    pub fn bytes(tower: &Tower, patches: usize) -> u64 {
        let buffers = |(task, graph)| Buffers::unfused_bytes(graph, limits(tower, task, patches));
        layout(tower, patches).bytes() + tasks(tower, true).into_iter().map(buffers).sum::<u64>()
    }

    /// For pictures of up to this many patches.
    pub fn new(device: &dyn Device, tower: &Tower, patches: usize) -> Result<Self, Error> {
        let state = device.state(&layout(tower, patches))?;
        let mut stages = Vec::new();
        for (task, graph) in tasks(tower, true) {
            stages.push((task, device.plan(graph, &state, limits(tower, task, patches))?));
        }
        Ok(Self { stages })
    }

    pub fn encode(
        &mut self,
        tower: &Tower,
        picture: &Arc<Picture>,
        batch: &mut Batch,
    ) -> Result<Vec<f32>, Error> {
        let mut rows = PictureRows::new(tower, picture);
        for (task, plan) in &mut self.stages {
            rows.run(plan.as_mut(), batch, tower, *task, 0..task.rows(tower, picture.grid.cells()))?;
        }
        Ok(rows.result)
    }
}
