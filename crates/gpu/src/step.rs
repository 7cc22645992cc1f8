//! Describes a batch to the kernels, in the words that `common.wgsl` reads.
//!
//! Four words come first: the counts of rows and of output rows, and where the lists of output rows
//! and of query tiles start. Then each row has four: its index, where its sequence's pages start, its
//! slot, and where its rope's turns start.

use std::sync::Arc;

use hf2q_graph::{Batch, Graph, Op, PAGE_ROWS, PlanLimits, Rope, Rows};

use crate::adapter::Abilities;

const HEADER_WORDS: usize = 4;
const ROW_WORDS: usize = 4;

/// All that the sizes of a step's dispatches depend on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    pub rows: usize,
    pub outputs: usize,
    /// The most pages that any row sees.
    pub pages: usize,
    pub query_tiles: usize,
}

impl Shape {
    pub fn row_count(self, rows: Rows) -> usize {
        match rows {
            Rows::All => self.rows,
            Rows::Output => self.outputs,
        }
    }
}

pub struct StepLayout {
    /// Each distinct rope of the graph. A row has the turns of one after another.
    ropes: Vec<Arc<Rope>>,
    /// The most rows that a workgroup of `attend_matrix.wgsl` takes.
    query_tile: usize,
}

impl StepLayout {
    pub fn new(graph: &Graph, abilities: Abilities) -> Self {
        let mut ropes = Vec::new();
        for node in graph.nodes() {
            if let Op::Rope { rope, .. } = &node.op
                && !ropes.contains(rope)
            {
                ropes.push(rope.clone());
            }
        }
        Self { ropes, query_tile: abilities.matrix.map_or(PAGE_ROWS, |matrix| 4 * matrix.size) }
    }

    /// The place of a rope's first turn among a row's.
    pub fn first_turn(&self, rope: &Arc<Rope>) -> usize {
        self.ropes.iter().take_while(|other| *other != rope).map(|other| other.frequencies.len()).sum()
    }

    fn turn_words(&self) -> usize {
        self.ropes.iter().map(|rope| 2 * rope.frequencies.len()).sum()
    }

    pub fn most_words(&self, limits: PlanLimits, pages: usize) -> usize {
        // A row may also be an output, and a tile of its own.
        HEADER_WORDS + limits.rows * (ROW_WORDS + self.turn_words() + 3) + limits.sequences * pages
    }

    pub fn describe(&self, batch: &Batch, words: &mut Vec<u32>) -> Shape {
        let (rows, outputs) = (batch.row_count(Rows::All), batch.row_count(Rows::Output));
        let turns_at = HEADER_WORDS + rows * ROW_WORDS;
        let pages_at = turns_at + rows * self.turn_words();
        let outputs_at = pages_at + batch.pages().len();
        let tiles_at = outputs_at + outputs;
        words.clear();
        words.extend([rows, outputs, outputs_at, tiles_at].map(|word| word as u32));

        let mut pages = 0;
        for segment in batch.segments() {
            for row in segment.rows.clone() {
                let index = segment.index_of(row);
                let own_turns = turns_at + row * self.turn_words();
                let record =
                    [index, pages_at + segment.pages.start, batch.slot_of(segment, index), own_turns];
                words.extend(record.map(|word| word as u32));
                pages = pages.max(index / PAGE_ROWS + 1);
            }
        }
        for &position in batch.positions() {
            for rope in &self.ropes {
                let start = words.len();
                words.resize(start + 2 * rope.frequencies.len(), 0);
                rope.turns(position, bytemuck::cast_slice_mut(&mut words[start..]));
            }
        }
        words.extend_from_slice(batch.pages());
        words.extend_from_slice(batch.outputs());
        for segment in batch.segments() {
            // The latest rows have the most work, so they start first.
            for first in segment.rows.clone().step_by(self.query_tile).rev() {
                words.extend([first as u32, self.query_tile.min(segment.rows.end - first) as u32]);
            }
        }
        Shape { rows, outputs, pages, query_tiles: (words.len() - tiles_at) / 2 }
    }
}
