//! Matrices that a projector's file holds in another form than a graph takes. Each is copied once, in f32.

use hf2q_graph::Weight;
use hf2q_quant::BlockType;

/// A convolution's kernels, with a row for each of its `outputs`.
pub fn flattened(kernels: &Weight, outputs: usize) -> Weight {
    let values = kernels.decode();
    Weight::encode(kernels.name(), BlockType::F32, [outputs, values.len() / outputs], &values)
}

/// Takes the values as matrices of `inner` rows and columns, transposes each, and gives them the `shape`.
pub fn transposed(stored: &Weight, inner: [usize; 2], shape: [usize; 2]) -> Weight {
    let [rows, columns] = inner;
    let values = stored.decode();
    let mut moved = Vec::with_capacity(values.len());
    for matrix in values.chunks(rows * columns) {
        for column in 0..columns {
            moved.extend(matrix[column..].iter().step_by(columns));
        }
    }
    Weight::encode(stored.name(), BlockType::F32, shape, &moved)
}
