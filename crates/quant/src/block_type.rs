//! The table of block types.

use std::fmt;
use std::str::FromStr;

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
    F8E4M3,
    Q2K,
    Q3K,
    IQ4NL,
    IQ4XS,
    IQ3S,
    IQ3XXS,
    IQ2S,
    IQ2XS,
    IQ2XXS,
    IQ1M,
    IQ1S,
    TQ1_0,
    TQ2_0,
    Q1_0,
    Q2_0,
    MXFP4,
    NVFP4,
    /// Whole numbers, for tables such as a token's experts. Never the type of a matmul.
    I32,
}

struct BlockLayout {
    name: &'static str,
    id: u32,
    len: usize,
    bytes: usize,
}

impl BlockType {
    /// Every type that weights can have, which leaves out [`BlockType::I32`].
    pub const ALL: [BlockType; 29] = {
        use BlockType::*;
        [
            F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4K, Q5K, Q6K, F8E4M3, Q2K, Q3K, IQ4NL, IQ4XS,
            IQ3S, IQ3XXS, IQ2S, IQ2XS, IQ2XXS, IQ1M, IQ1S, TQ1_0, TQ2_0, Q1_0, Q2_0, MXFP4, NVFP4,
        ]
    };

    const fn layout(self) -> BlockLayout {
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
            Self::F8E4M3 => ("f8_e4m3", 43, 1, 1),
            Self::Q2K => ("q2_k", 10, 256, 84),
            Self::Q3K => ("q3_k", 11, 256, 110),
            Self::IQ4NL => ("iq4_nl", 20, 32, 18),
            Self::IQ4XS => ("iq4_xs", 23, 256, 136),
            Self::IQ3S => ("iq3_s", 21, 256, 110),
            Self::IQ3XXS => ("iq3_xxs", 18, 256, 98),
            Self::IQ2S => ("iq2_s", 22, 256, 82),
            Self::IQ2XS => ("iq2_xs", 17, 256, 74),
            Self::IQ2XXS => ("iq2_xxs", 16, 256, 66),
            Self::IQ1M => ("iq1_m", 29, 256, 56),
            Self::IQ1S => ("iq1_s", 19, 256, 50),
            Self::TQ1_0 => ("tq1_0", 34, 256, 54),
            Self::TQ2_0 => ("tq2_0", 35, 256, 66),
            Self::Q1_0 => ("q1_0", 41, 128, 18),
            Self::Q2_0 => ("q2_0", 42, 64, 18),
            Self::MXFP4 => ("mxfp4", 39, 32, 17),
            Self::NVFP4 => ("nvfp4", 40, 64, 36),
            Self::I32 => ("i32", 26, 1, 4),
        };
        BlockLayout { name, id, len, bytes }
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
        if id == Self::I32.id() { Some(Self::I32) } else { None }
    }

    /// Whether column importances change the encoding.
    pub const fn uses_imatrix(self) -> bool {
        use BlockType::*;
        self.needs_imatrix()
            || matches!(self, Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q2K | Q3K | Q4K | Q5K | Q6K | IQ4NL | IQ4XS | IQ3S)
    }

    /// Whether the type is too coarse to be of use without column importances. It still encodes.
    pub const fn needs_imatrix(self) -> bool {
        use BlockType::*;
        matches!(self, IQ3XXS | IQ2S | IQ2XS | IQ2XXS | IQ1M | IQ1S)
    }
}

impl fmt::Display for BlockType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A name that is no [`BlockType`]'s.
#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not a tensor type: use one of {names}", names = BlockType::ALL.map(BlockType::name).join(", "))]
pub struct UnknownBlockType(pub String);

impl FromStr for BlockType {
    type Err = UnknownBlockType;

    /// Reads the name of one of [`BlockType::ALL`], in any letter case.
    fn from_str(text: &str) -> Result<BlockType, UnknownBlockType> {
        let named = |ty: &BlockType| ty.name().eq_ignore_ascii_case(text.trim());
        BlockType::ALL.into_iter().find(named).ok_or_else(|| UnknownBlockType(text.to_owned()))
    }
}
