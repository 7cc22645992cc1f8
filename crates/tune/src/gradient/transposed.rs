//! The gradient of a matmul's input, which the device computes as a matmul by the transposed weight.

use std::iter::zip;

use hf2q_graph::{
    Batch, Device, Graph, KvType, Op, PAGE_ROWS, Plan, PlanLimits, StateLayout, ValueId, Weight,
};
use hf2q_quant::BlockType;
use rayon::prelude::*;

use super::add_scaled;
use crate::Result;
use crate::layers::STEP_ROWS;
use crate::tile::dot;

const TYPE: BlockType = BlockType::Q8_0;
const BLOCK: usize = 32;
/// They hold nothing, but a step's rows must have some.
const PAGES: usize = STEP_ROWS.div_ceil(PAGE_ROWS);

pub struct Transposed {
    plan: Box<dyn Plan>,
    /// The outputs of one matrix, and how many matrices a row goes through.
    height: usize,
    chosen: usize,
    columns: usize,
    /// That of the matmul's input, which is one for all the chosen matrices or one for each.
    input_width: usize,
    batch: Batch,
}

/// Each expert's matrix transposed, with zeros up to a whole block.
fn transpose(weight: &Weight, experts: usize) -> Weight {
    let (height, columns) = (weight.rows() / experts, weight.columns());
    let bands = height.div_ceil(BLOCK);
    let block_bytes = TYPE.block_bytes();
    let encode_band = |nth: usize| {
        let first = nth % bands * BLOCK;
        let count = BLOCK.min(height - first);
        let first = nth / bands * height + first;
        let mut rows = vec![0.0; BLOCK * columns];
        weight.ty().decode(weight.bytes_of(first..first + count), &mut rows[..count * columns]);
        weight.release_rows(first..first + count);
        let mut turned = vec![[0.0; BLOCK]; columns];
        for (column, block) in turned.iter_mut().enumerate() {
            *block = std::array::from_fn(|row| rows[row * columns + column]);
        }
        let mut bytes = vec![0; columns * block_bytes];
        TYPE.encode(turned.as_flattened(), &mut bytes);
        bytes
    };
    let encoded: Vec<Vec<u8>> = (0..experts * bands).into_par_iter().map(encode_band).collect();
    let mut bytes = vec![0; experts * columns * bands * block_bytes];
    bytes.par_chunks_mut(bands * block_bytes).enumerate().for_each(|(row, bytes)| {
        for (block, band) in zip(bytes.chunks_mut(block_bytes), &encoded[row / columns * bands..]) {
            block.copy_from_slice(&band[row % columns * block_bytes..][..block_bytes]);
        }
    });
    Weight::new(weight.name(), TYPE, [experts * columns, bands * BLOCK], bytes)
}

impl Transposed {
    /// `id` is a matmul, routed or not.
    pub fn plan(graph: &Graph, id: ValueId, device: &dyn Device) -> Result<Self> {
        let (x, weight, experts) = match &graph.node(id).op {
            Op::Matmul { x, weight } => (*x, weight, None),
            Op::RoutedMatmul { x, weight, experts, .. } => (*x, weight, Some(*experts)),
            _ => unreachable!("only a matmul is transposed"),
        };
        let height = weight.rows() / experts.unwrap_or(1);
        let chosen = graph.node(id).width / height;
        let turned = transpose(weight, experts.unwrap_or(1));
        let runs = chosen * turned.columns();
        let product = Graph::build(|builder| match experts {
            None => builder.input(runs).matmul(&turned),
            Some(experts) => {
                let row = builder.input(runs + 2 * chosen);
                row.slice(0..runs).routed_matmul(row.slice(runs..row.width()).as_route(experts), &turned)
            }
        });
        let state =
            device.state(&StateLayout { pages: PAGES, ..StateLayout::empty(&product, KvType::F16) })?;
        let limits = PlanLimits { rows: STEP_ROWS, outputs: STEP_ROWS, sequences: 1 };
        Ok(Self {
            plan: device.plan(&product, &state, limits)?,
            height,
            chosen,
            columns: weight.columns(),
            input_width: graph.node(x).width,
            batch: Batch::default(),
        })
    }

    /// `routes` is empty unless the matmul is routed.
    pub fn run(&mut self, gradient: &[f32], routes: &[f32]) -> Result<Vec<f32>> {
        let Self { height, chosen, columns, input_width, .. } = *self;
        let count = gradient.len() / (chosen * height);
        let route_width = routes.len() / count;
        let padded = height.next_multiple_of(BLOCK);
        let mut result = vec![0.0; count * input_width];
        let mut ready = vec![0.0; chosen * padded + route_width];
        for first in (0..count).step_by(STEP_ROWS) {
            let mut sizes = Vec::new();
            self.batch.clear();
            self.batch.begin_sequence(0, &std::array::from_fn::<_, PAGES, _>(|page| page as u32));
            for row in first..count.min(first + STEP_ROWS) {
                let runs = gradient[row * chosen * height..].chunks(height).take(chosen);
                // Gradients span more than the range of the 16-bit floats that a device may use.
                for (run, ready) in zip(runs, ready.chunks_mut(padded)) {
                    let size = (dot(run, run) / height as f32).sqrt().max(1e-18);
                    let gain = size.recip();
                    zip(ready, run).for_each(|(ready, each)| *ready = each * gain);
                    sizes.push(size);
                }
                ready[chosen * padded..].copy_from_slice(&routes[row * route_width..][..route_width]);
                self.batch.push_ready(&ready, 0, true);
            }
            let runs = zip(self.plan.run(&self.batch)?.chunks(columns), sizes);
            for (nth, (run, size)) in runs.enumerate() {
                let at = (first + nth / chosen) * input_width + nth % chosen * columns % input_width;
                add_scaled(&mut result[at..], size, run);
            }
        }
        Ok(result)
    }
}
