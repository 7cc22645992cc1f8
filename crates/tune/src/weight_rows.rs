//! The rows of a graph's weight: where in the file they lie, and a weight of others in their place.

use std::ops::Range;

use hf2q_formats::gguf;
use hf2q_graph::Weight;
use hf2q_quant::BlockType;
use rayon::prelude::*;

/// Writes the values of the row with this number. It is not generic, so that the parallel loops are compiled once.
pub type ReadRow<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

/// Some rows of a tensor of the file, as the graph has them.
#[derive(Clone)]
pub struct WeightRows {
    pub weight: Weight,
    pub rows: Range<usize>,
}

/// The number of the block that a tensor is in, and the rest of its name.
pub fn block_of(name: &str) -> Option<(usize, &str)> {
    let (number, rest) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((number.parse().ok()?, rest))
}

/// A weight like `like`, of this type, whose rows `read` gives.
pub fn encoded(like: &Weight, ty: BlockType, read: ReadRow) -> Weight {
    let width = like.columns();
    let mut bytes = vec![0; ty.row_bytes(like.rows() * width)];
    let rows = bytes.par_chunks_mut(ty.row_bytes(width)).enumerate();
    rows.for_each_init(
        || vec![0.0; width],
        |values, (row, bytes)| {
            read(row, values);
            ty.encode(values, bytes);
        },
    );
    Weight::new(like.name(), ty, [like.rows(), width], bytes)
}

impl WeightRows {
    /// `None` for a weight that the family has made itself.
    pub fn of(weight: &Weight, file: &gguf::File) -> Option<WeightRows> {
        let tensor =
            file.tensor(weight.name()).filter(|tensor| tensor.shape.last() == Some(&weight.columns()))?;
        let data = file.data(tensor);
        let offset = weight.bytes().as_ptr().addr().checked_sub(data.as_ptr().addr())?;
        if offset >= data.len() {
            return None;
        }
        let first = offset / weight.row_bytes();
        Some(WeightRows { weight: weight.clone(), rows: first..first + weight.rows() })
    }

    pub fn name(&self) -> &str {
        self.weight.name()
    }
}
