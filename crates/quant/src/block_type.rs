//! The table of block types, and the choice of an encoder's instruction set.

use std::fmt;

use crate::{Isa, affine, float, q6_k, simple};

/// How the values of a row are stored. The layouts are GGML's, little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BlockType {
    F32,
    F16,
    BF16,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q4K,
    Q5K,
    Q6K,
}

struct Layout {
    name: &'static str,
    id: u32,
    len: usize,
    bytes: usize,
}

impl BlockType {
    pub const ALL: [BlockType; 11] = {
        use BlockType::*;
        [F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4K, Q5K, Q6K]
    };

    const fn layout(self) -> Layout {
        let (name, id, len, bytes) = match self {
            Self::F32 => ("f32", 0, 1, 4),
            Self::F16 => ("f16", 1, 1, 2),
            Self::BF16 => ("bf16", 30, 1, 2),
            Self::Q4_0 => ("q4_0", 2, 32, 18),
            Self::Q4_1 => ("q4_1", 3, 32, 20),
            Self::Q5_0 => ("q5_0", 6, 32, 22),
            Self::Q5_1 => ("q5_1", 7, 32, 24),
            Self::Q8_0 => ("q8_0", 8, 32, 34),
            Self::Q4K => ("q4_k", 12, 256, 144),
            Self::Q5K => ("q5_k", 13, 256, 176),
            Self::Q6K => ("q6_k", 14, 256, 210),
        };
        Layout { name, id, len, bytes }
    }

    /// The name in lower case, such as `q4_k`.
    pub const fn name(self) -> &'static str {
        self.layout().name
    }

    /// The values in one block.
    pub const fn block_len(self) -> usize {
        self.layout().len
    }

    /// The bytes of one block.
    pub const fn block_bytes(self) -> usize {
        self.layout().bytes
    }

    /// The bytes of `columns` values, which must be whole blocks.
    pub const fn row_bytes(self, columns: usize) -> usize {
        columns / self.block_len() * self.block_bytes()
    }

    /// Whether each value is stored by itself, with no shared scale.
    pub const fn is_float(self) -> bool {
        self.block_len() == 1
    }

    /// The type's number in a GGUF file.
    pub const fn id(self) -> u32 {
        self.layout().id
    }

    /// The type with this number in a GGUF file, if it is one of ours.
    pub const fn from_id(id: u32) -> Option<BlockType> {
        let mut index = 0;
        while index < Self::ALL.len() {
            if Self::ALL[index].id() == id {
                return Some(Self::ALL[index]);
            }
            index += 1;
        }
        None
    }

    /// Decodes whole blocks, at any alignment.
    ///
    /// # Panics
    /// If the two slices do not hold the same number of whole blocks.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        self.assert_whole_blocks(values.len(), bytes.len());
        match self {
            Self::F32 => float::decode_f32(bytes, values),
            Self::F16 => float::decode_f16(bytes, values),
            Self::BF16 => float::decode_bf16(bytes, values),
            Self::Q4_0 => simple::decode_centred::<4>(bytes, values),
            Self::Q4_1 => simple::decode_offset::<4>(bytes, values),
            Self::Q5_0 => simple::decode_centred::<5>(bytes, values),
            Self::Q5_1 => simple::decode_offset::<5>(bytes, values),
            Self::Q8_0 => simple::decode_q8_0(bytes, values),
            Self::Q4K => affine::decode::<4>(bytes, values),
            Self::Q5K => affine::decode::<5>(bytes, values),
            Self::Q6K => q6_k::decode(bytes, values),
        }
    }

    /// Encodes whole blocks, at any alignment.
    ///
    /// # Panics
    /// If the two slices do not hold the same number of whole blocks.
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        self.encode_capped(None, values, bytes);
    }

    /// [`BlockType::encode`], with no vectors wider than `cap`'s. The bytes are the same.
    #[allow(unsafe_code)]
    pub fn encode_capped(self, cap: Option<Isa>, values: &[f32], bytes: &mut [u8]) {
        self.assert_whole_blocks(values.len(), bytes.len());
        match Isa::best(cap) {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `Isa::best` returns only a supported level, and these two include AVX2.
            Isa::Avx2 | Isa::Avx2Vnni => unsafe { self.encode_avx2(values, bytes) },
            #[cfg(target_arch = "x86_64")]
            // SAFETY: `Isa::best` returns only a supported level, and these two include F, BW and VL.
            Isa::Avx512 | Isa::Avx512Vnni => unsafe { self.encode_avx512(values, bytes) },
            _ => self.encode_inline(values, bytes),
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn encode_avx2(self, values: &[f32], bytes: &mut [u8]) {
        self.encode_inline(values, bytes);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512bw,avx512vl")]
    fn encode_avx512(self, values: &[f32], bytes: &mut [u8]) {
        self.encode_inline(values, bytes);
    }

    // Out of line, this and all that it calls would be compiled without the caller's features.
    #[inline(always)]
    fn encode_inline(self, values: &[f32], bytes: &mut [u8]) {
        match self {
            Self::F32 => float::encode_f32(values, bytes),
            Self::F16 => float::encode_f16(values, bytes),
            Self::BF16 => float::encode_bf16(values, bytes),
            Self::Q4_0 => simple::encode_centred::<4>(values, bytes),
            Self::Q4_1 => simple::encode_offset::<4>(values, bytes),
            Self::Q5_0 => simple::encode_centred::<5>(values, bytes),
            Self::Q5_1 => simple::encode_offset::<5>(values, bytes),
            Self::Q8_0 => simple::encode_q8_0(values, bytes),
            Self::Q4K => affine::encode::<4>(values, bytes),
            Self::Q5K => affine::encode::<5>(values, bytes),
            Self::Q6K => q6_k::encode(values, bytes),
        }
    }

    fn assert_whole_blocks(self, values: usize, bytes: usize) {
        assert!(
            values.is_multiple_of(self.block_len()) && bytes == self.row_bytes(values),
            "{values} values and {bytes} bytes are not the same whole blocks of {self}"
        );
    }
}

impl fmt::Display for BlockType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
