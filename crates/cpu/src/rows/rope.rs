//! A rope's angles, computed once a step for all the nodes that use it.

use std::iter::zip;
use std::sync::Arc;

use hf2q_graph::{Batch, Pairs, Rope};

use crate::Machine;

const ITEM_ROWS: usize = 8;

pub struct RopeAngles {
    rope: Arc<Rope>,
    /// `[cos, sin]` for each row and pair.
    angles: Vec<[f32; 2]>,
}

impl RopeAngles {
    pub fn new(rope: Arc<Rope>, rows: usize) -> Self {
        Self { angles: vec![[0.0; 2]; rows * rope.frequencies.len()], rope }
    }

    pub fn begin_step(&mut self, machine: &Machine, batch: &Batch) {
        let pairs = self.rope.frequencies.len();
        let rows = batch.positions().len();
        machine.pool.for_each_chunk(
            &mut self.angles[..rows * pairs],
            ITEM_ROWS * pairs.max(1),
            |item, rows| {
                for (angles, row) in zip(rows.chunks_exact_mut(pairs), item * ITEM_ROWS..) {
                    self.rope.turns_at(batch.place(row), angles);
                }
            },
        );
    }

    #[inline(always)]
    pub fn rotate(&self, row: usize, head: &mut [f32]) {
        let pairs = self.rope.frequencies.len();
        let angles = &self.angles[row * pairs..][..pairs];
        let channels = &mut head[self.rope.first_channel..];
        let turn = |a: f32, b: f32, [cos, sin]: [f32; 2]| [a * cos - b * sin, a * sin + b * cos];
        match self.rope.pairs {
            Pairs::Adjacent => {
                for (pair, by) in zip(channels.as_chunks_mut::<2>().0, angles) {
                    *pair = turn(pair[0], pair[1], *by);
                }
            }
            Pairs::Halves => {
                let (firsts, seconds) = channels.split_at_mut(pairs);
                for ((a, b), by) in zip(zip(firsts, seconds), angles) {
                    [*a, *b] = turn(*a, *b, *by);
                }
            }
        }
    }
}
