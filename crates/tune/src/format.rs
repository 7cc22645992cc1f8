//! What a matrix is rounded to.

use hf2q_quant::mlx::{Affine, Groups};
use hf2q_quant::{BlockType, Isa};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TargetFormat {
    Block(BlockType),
    /// MLX's groups, each as its codes and then its scale and its bias in this float type.
    Affine(Affine, BlockType),
}

impl TargetFormat {
    pub fn block_len(self) -> usize {
        match self {
            Self::Block(ty) => ty.block_len(),
            Self::Affine(ty, _) => ty.group(),
        }
    }

    pub fn row_bytes(self, values: usize) -> usize {
        match self {
            Self::Block(ty) => ty.row_bytes(values),
            Self::Affine(ty, float) => values / 8 * ty.bits() + 2 * float.row_bytes(values / ty.group()),
        }
    }

    /// Rounds each value by itself, as a conversion that is not tuned does.
    pub(crate) fn encode(self, cap: Option<Isa>, values: &[f32], importance: Option<&[f32]>, out: &mut [u8]) {
        let (ty, float) = match self {
            Self::Block(ty) => return ty.encode_weighted(cap, values, importance, out),
            Self::Affine(ty, float) => (ty, float),
        };
        let mut groups = Groups::default();
        let code_bytes = ty.group() / 8 * ty.bits();
        ty.encode(cap, values, &mut groups);
        for (nth, block) in out.chunks_exact_mut(self.row_bytes(ty.group())).enumerate() {
            block[..code_bytes].copy_from_slice(&groups.codes[nth * code_bytes..][..code_bytes]);
            float.encode(&[groups.scales[nth], groups.biases[nth]], &mut block[code_bytes..]);
        }
    }

    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        let (ty, float) = match self {
            Self::Block(ty) => return ty.decode(bytes, values),
            Self::Affine(ty, float) => (ty, float),
        };
        let mut groups = Groups::default();
        let mut line = [0.0; 2];
        for block in bytes.chunks_exact(self.row_bytes(ty.group())) {
            let (codes, numbers) = block.split_at(ty.group() / 8 * ty.bits());
            float.decode(numbers, &mut line);
            groups.codes.extend(codes);
            groups.scales.push(line[0]);
            groups.biases.push(line[1]);
        }
        ty.decode(&groups, values);
    }

    pub(crate) fn is_finite(self, bytes: &[u8]) -> bool {
        match self {
            Self::Block(ty) => ty.is_finite(bytes),
            Self::Affine(ty, float) => bytes
                .chunks_exact(self.row_bytes(ty.group()))
                .all(|block| float.is_finite(&block[ty.group() / 8 * ty.bits()..])),
        }
    }
}
