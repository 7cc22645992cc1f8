//! A tensor's entry in a file, and the sizes of all of GGML's types, including those we cannot decode.

use std::fmt;
use std::ops::Range;

use hf2q_quant::BlockType;

use crate::Error;

/// The number, name, values in a block and bytes in a block of each type that is no [`BlockType`].
#[rustfmt::skip]
const OTHER_TYPES: [(u32, &str, usize, usize); 25] = [
    (9, "q8_1", 32, 36),      (10, "q2_k", 256, 84),   (11, "q3_k", 256, 110),   (15, "q8_k", 256, 292),
    (16, "iq2_xxs", 256, 66), (17, "iq2_xs", 256, 74), (18, "iq3_xxs", 256, 98), (19, "iq1_s", 256, 50),
    (20, "iq4_nl", 32, 18),   (21, "iq3_s", 256, 110), (22, "iq2_s", 256, 82),   (23, "iq4_xs", 256, 136),
    (24, "i8", 1, 1),         (25, "i16", 1, 2),       (26, "i32", 1, 4),        (27, "i64", 1, 8),
    (28, "f64", 1, 8),        (29, "iq1_m", 256, 56),  (34, "tq1_0", 256, 54),   (35, "tq2_0", 256, 66),
    (39, "mxfp4", 32, 17),    (40, "nvfp4", 64, 36),   (41, "q1_0", 128, 18),    (42, "q2_0", 64, 18),
    (43, "f8_e4m3", 1, 1),
];

/// Any type that a GGUF tensor can have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TensorType {
    id: u32,
    name: &'static str,
    block_len: usize,
    block_bytes: usize,
}

impl TensorType {
    pub fn from_id(id: u32) -> Option<TensorType> {
        BlockType::from_id(id).map(TensorType::from).or_else(|| {
            let &(id, name, block_len, block_bytes) = OTHER_TYPES.iter().find(|row| row.0 == id)?;
            Some(TensorType { id, name, block_len, block_bytes })
        })
    }

    pub fn id(self) -> u32 {
        self.id
    }

    pub fn name(self) -> &'static str {
        self.name
    }

    /// The bytes of a tensor of this shape. `None` if a row is not whole blocks, or on overflow.
    pub fn bytes(self, shape: &[usize]) -> Option<usize> {
        let values = shape.iter().try_fold(1_usize, |count, axis| count.checked_mul(*axis))?;
        if !shape.last().unwrap_or(&1).is_multiple_of(self.block_len) {
            return None;
        }
        (values / self.block_len).checked_mul(self.block_bytes)
    }
}

impl From<BlockType> for TensorType {
    fn from(ty: BlockType) -> TensorType {
        TensorType { id: ty.id(), name: ty.name(), block_len: ty.block_len(), block_bytes: ty.block_bytes() }
    }
}

impl fmt::Display for TensorType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

/// Whether two shapes are equal but for outer axes of 1, which GGML's writers may add or drop.
pub fn same_shape(a: &[usize], b: &[usize]) -> bool {
    let is_padding = |axis: &&usize| **axis == 1;
    a.iter().skip_while(is_padding).eq(b.iter().skip_while(is_padding))
}

/// A tensor of an open [`File`](super::File).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    pub name: String,
    /// Outermost axis first, so a matrix is `[outputs, inputs]`. The file lists them the other way.
    pub shape: Vec<usize>,
    pub ty: TensorType,
    /// Which file of a split set holds it, and where.
    pub(super) part: usize,
    pub(super) range: Range<usize>,
}

impl TensorInfo {
    /// The number of values.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The size of the data.
    pub fn bytes(&self) -> usize {
        self.range.len()
    }

    /// The type, if hf2q can compute with it.
    pub fn block_type(&self) -> Result<BlockType, Error> {
        let unsupported = || Error::UnsupportedType { tensor: self.name.clone(), ty: self.ty.to_string() };
        BlockType::from_id(self.ty.id).ok_or_else(unsupported)
    }
}
