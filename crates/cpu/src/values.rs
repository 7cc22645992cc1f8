//! The buffers that hold a step's values.

use std::sync::{Arc, Mutex, PoisonError};

use hf2q_graph::{Batch, Buffers, Error, Graph, Op, PlanLimits, Rows, ValueId};

use crate::memory::Region;
use crate::planner::Tasks;

/// The buffers that none of the plans which take turns is holding.
pub type IdleBuffers = Arc<Mutex<Vec<Region>>>;

pub struct Values {
    graph: Graph,
    homes: Buffers,
    is_view: Vec<bool>,
    /// A buffer is taken out while a task writes it, so that no task can read it at the same time.
    buffers: Vec<Option<Region>>,
    idle: IdleBuffers,
    all_rows: usize,
    output_rows: usize,
}

impl Values {
    pub fn new(graph: &Graph, limits: PlanLimits, planned: &Tasks, idle: IdleBuffers) -> Result<Self, Error> {
        let mut values = Self {
            graph: graph.clone(),
            homes: Buffers::assign(graph, limits, &planned.accesses),
            is_view: planned.is_view.clone(),
            buffers: Vec::new(),
            idle,
            all_rows: 0,
            output_rows: 0,
        };
        // So that a lack of memory shows now, and not in a step.
        values.begin_turn()?;
        values.end_turn();
        Ok(values)
    }

    fn begin_turn(&mut self) -> Result<(), Error> {
        let mut idle = self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        for &length in &self.homes.lengths[self.buffers.len()..] {
            self.buffers.push(Some(
                match idle.iter().position(|buffer| buffer.view::<f32>().len() == length) {
                    Some(found) => idle.swap_remove(found),
                    None => Region::new::<f32>(length, "a value")?,
                },
            ));
        }
        Ok(())
    }

    /// Leaves its buffers to the other plans. Every value is then empty until the next step.
    pub fn end_turn(&mut self) {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner).extend(self.buffers.drain(..).flatten());
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub fn begin_step(&mut self, batch: &Batch) -> Result<(), Error> {
        self.all_rows = batch.row_count(Rows::All);
        self.output_rows = batch.row_count(Rows::Output);
        self.begin_turn()
    }

    fn len(&self, id: ValueId) -> usize {
        let node = self.graph.node(id);
        node.width * if node.rows == Rows::All { self.all_rows } else { self.output_rows }
    }

    pub fn get(&self, id: ValueId) -> &[f32] {
        let Some(buffer) = self.buffers.get(self.homes.home(id)) else { return &[] };
        &buffer.as_ref().expect("no task reads what it writes").view()[..self.len(id)]
    }

    pub fn row(&self, batch: &Batch, id: ValueId, row: usize) -> &[f32] {
        let node = self.graph.node(id);
        match node.op {
            Op::OutputRows { x } if self.is_view[id.0] => self.row(batch, x, batch.outputs()[row] as usize),
            _ => &self.get(id)[row * node.width..][..node.width],
        }
    }

    pub fn take(&mut self, id: ValueId) -> Region {
        self.buffers[self.homes.home(id)].take().expect("no two results share a buffer")
    }

    pub fn put_back(&mut self, id: ValueId, buffer: Region) {
        self.buffers[self.homes.home(id)] = Some(buffer);
    }

    pub fn write(&mut self, id: ValueId, write: impl FnOnce(&Self, &mut [f32])) {
        let mut buffer = self.take(id);
        write(self, &mut buffer.view_mut()[..self.len(id)]);
        self.put_back(id, buffer);
    }
}
