//! The buffers that hold a step's values.

use hf2q_graph::{Batch, Buffers, Error, Graph, Op, PlanLimits, Rows, ValueId};

use crate::memory::Region;
use crate::planner::Tasks;

pub struct Values {
    graph: Graph,
    homes: Buffers,
    is_view: Vec<bool>,
    /// A buffer is taken out while a task writes it, so that no task can read it at the same time.
    buffers: Vec<Option<Region>>,
    all_rows: usize,
    output_rows: usize,
}

impl Values {
    pub fn new(graph: &Graph, limits: PlanLimits, planned: &Tasks) -> Result<Self, Error> {
        let homes = Buffers::assign(graph, limits, &planned.accesses);
        let buffers = homes.lengths.iter().map(|&len| Region::new::<f32>(len, "a value").map(Some));
        let buffers = buffers.collect::<Result<_, _>>()?;
        Ok(Self {
            graph: graph.clone(),
            homes,
            is_view: planned.is_view.clone(),
            buffers,
            all_rows: 0,
            output_rows: 0,
        })
    }

    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub fn begin_step(&mut self, batch: &Batch) {
        self.all_rows = batch.row_count(Rows::All);
        self.output_rows = batch.row_count(Rows::Output);
    }

    fn len(&self, id: ValueId) -> usize {
        let node = self.graph.node(id);
        node.width * if node.rows == Rows::All { self.all_rows } else { self.output_rows }
    }

    pub fn get(&self, id: ValueId) -> &[f32] {
        &self.buffers[self.homes.home(id)].as_ref().expect("no task reads what it writes").view()
            [..self.len(id)]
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
