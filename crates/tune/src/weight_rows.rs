//! Where in the file a graph's weight lies.

use std::ops::Range;

use hf2q_formats::gguf;
use hf2q_graph::Weight;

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
