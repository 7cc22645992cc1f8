//! Describes a batch to the kernels, in the words that `common.wgsl` reads.
//!
//! Eight words come first: the counts of rows and of output rows, and where the lists of output rows,
//! of query tiles and of segments start. Then each row has eleven: its index; where its rope's turns start;
//! where its sequence's pages start, and its slot; the same two for window pages; its segment; the last
//! index that it sees through a window; its position; its token type; and the last that it sees without one.

use std::sync::Arc;

use hf2q_graph::{Batch, Graph, Mask, Op, PAGE_ROWS, PlanLimits, Rope, Rows};

use crate::device::adapter::Abilities;
use crate::device::upload::fill_rows;

const HEADER_WORDS: usize = 8;
const ROW_WORDS: usize = 11;
const SEGMENT_WORDS: usize = 4;

/// All that the sizes of a step's dispatches depend on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StepShape {
    pub rows: usize,
    pub outputs: usize,
    /// The most pages that any row sees.
    pub pages: usize,
    pub query_tiles: usize,
    pub segments: usize,
}

impl StepShape {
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
    /// The most rows whose lines `flash_attention.wgsl` cuts into tiles together.
    pub query_tile: usize,
}

impl StepLayout {
    pub fn new(graph: &Graph, abilities: Abilities) -> Self {
        let mut ropes: Vec<Arc<Rope>> = Vec::new();
        for node in graph.nodes() {
            if let Op::Rope { rope, .. } = &node.op
                && !ropes.iter().any(|other| turn_alike(other, rope))
            {
                ropes.push(rope.clone());
            }
        }
        Self { ropes, query_tile: abilities.matrix.map_or(PAGE_ROWS, |matrix| 8 * matrix.size) }
    }

    /// The place of a rope's first turn among a row's.
    pub fn first_turn(&self, rope: &Rope) -> usize {
        self.ropes
            .iter()
            .take_while(|other| !turn_alike(other, rope))
            .map(|other| other.frequencies.len())
            .sum()
    }

    fn turn_words(&self) -> usize {
        self.ropes.iter().map(|rope| 2 * rope.frequencies.len()).sum()
    }

    pub fn most_words(&self, limits: PlanLimits, pages: usize) -> usize {
        // A row may also be an output, and a tile of its own.
        HEADER_WORDS
            + limits.rows * (ROW_WORDS + self.turn_words() + 3)
            + limits.sequences * (2 * pages + SEGMENT_WORDS)
    }

    pub fn describe(&self, batch: &Batch, words: &mut Vec<u32>) -> StepShape {
        let rows = batch.row_count(Rows::All);
        let outputs = batch.row_count(Rows::Output);
        let turns_at = HEADER_WORDS + rows * ROW_WORDS;
        let pages_at = turns_at + rows * self.turn_words();
        let outputs_at = pages_at + batch.pages().len();
        let segments_at = outputs_at + outputs;
        let tiles_at = segments_at + batch.segments().len() * SEGMENT_WORDS;
        words.clear();
        words.extend([rows, outputs, outputs_at, tiles_at, segments_at, 0, 0, 0].map(|word| word as u32));

        for (nth, segment) in batch.segments().iter().enumerate() {
            for row in segment.rows.clone() {
                let index = segment.index_of(row);
                words.extend([index, turns_at + row * self.turn_words()].map(|word| word as u32));
                for list in [&segment.pages, &segment.window_pages] {
                    let page =
                        batch.pages()[list.clone()].get(index / PAGE_ROWS).map_or(0, |&page| page as usize);
                    words.extend(
                        [pages_at + list.start, page * PAGE_ROWS + index % PAGE_ROWS].map(|word| word as u32),
                    );
                }
                words.extend([nth, segment.seen(row, Mask::Window(1)).end - 1].map(|word| word as u32));
                words.extend([batch.positions()[row], batch.token_types()[row]]);
                words.push(segment.seen(row, Mask::Causal).end as u32 - 1);
            }
        }
        words.resize(pages_at, 0);
        let turns: &mut [u8] = bytemuck::cast_slice_mut(&mut words[turns_at..]);
        fill_rows(turns.into(), self.turn_words(), |row, mut rest| {
            for rope in &self.ropes {
                let turns =
                    rest.split_off_mut(..2 * rope.frequencies.len()).expect("a row has every rope's turns");
                rope.turns_at(batch.place(row), bytemuck::cast_slice_mut(turns));
            }
        });
        words.extend_from_slice(batch.pages());
        words.extend_from_slice(batch.outputs());
        for segment in batch.segments() {
            words.extend([
                segment.rows.start as u32,
                segment.rows.len() as u32,
                segment.slots.from,
                segment.slots.to,
            ]);
        }
        for segment in batch.segments() {
            // The latest rows have the most work, so they start first.
            for first in segment.rows.clone().step_by(self.query_tile).rev() {
                words.extend([first as u32, self.query_tile.min(segment.rows.end - first) as u32]);
            }
        }
        let longest = batch.segments().iter().map(|segment| segment.end_index()).max().unwrap_or(0);
        let pages = longest.div_ceil(PAGE_ROWS);
        let segments = batch.segments().len();
        StepShape { rows, outputs, pages, query_tiles: (words.len() - tiles_at) / 2, segments }
    }
}

/// Whether two ropes have the same turns, whichever channels they apply them to.
fn turn_alike(a: &Rope, b: &Rope) -> bool {
    (&a.frequencies, a.gain, a.lag, &a.axes) == (&b.frequencies, b.gain, b.lag, &b.axes)
}
