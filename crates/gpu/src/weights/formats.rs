//! How each block type is laid out on the device, and which file of `blocks` reads it.

use hf2q_graph::{Error, Weight};
use hf2q_quant::{BlockType, codebook};

pub struct BlockFormat {
    pub snippet: &'static str,
    /// The start and end of each field of a block, in the order that a span has them. With none, a
    /// span is as it is in the file.
    pub fields: &'static [(usize, usize)],
}

pub fn format_of(weight: &Weight) -> Result<BlockFormat, Error> {
    use BlockType::*;
    let (snippet, fields): (_, &[_]) = match weight.ty() {
        F32 => ("f32.wgsl", &[]),
        F16 | BF16 => ("half.wgsl", &[]),
        F8E4M3 => ("f8.wgsl", &[]),
        Q4_0 => ("simple.wgsl", &[(0, 2), (2, 18)]),
        Q4_1 => ("simple.wgsl", &[(0, 4), (4, 20)]),
        Q5_0 => ("simple.wgsl", &[(0, 2), (2, 6), (6, 22)]),
        Q5_1 => ("simple.wgsl", &[(0, 4), (4, 8), (8, 24)]),
        Q8_0 => ("q8_0.wgsl", &[(0, 2), (2, 34)]),
        Q2K | Q3K | TQ2_0 => ("pairs.wgsl", &[]),
        Q4K | Q5K => ("affine.wgsl", &[]),
        Q6K => ("q6_k.wgsl", &[]),
        IQ4NL => ("iq4.wgsl", &[(0, 2), (2, 18)]),
        IQ4XS => ("iq4.wgsl", &[(8, 136), (0, 8)]),
        IQ3S => ("signed_grid.wgsl", &[(2, 66), (74, 106), (66, 74), (106, 110), (0, 2)]),
        IQ3XXS => ("signed_grid.wgsl", &[(2, 98), (0, 2)]),
        IQ2S => ("signed_grid.wgsl", &[(2, 82), (0, 2)]),
        IQ2XS => ("signed_grid.wgsl", &[(2, 74), (0, 2)]),
        IQ2XXS => ("signed_grid.wgsl", &[(2, 66), (0, 2)]),
        IQ1M => ("iq1.wgsl", &[]),
        IQ1S => ("iq1.wgsl", &[(2, 50), (0, 2)]),
        TQ1_0 => ("tq1_0.wgsl", &[]),
        Q1_0 | Q2_0 => ("tiny.wgsl", &[(2, 18), (0, 2)]),
        MXFP4 => ("fp4.wgsl", &[(1, 17), (0, 1)]),
        NVFP4 => ("fp4.wgsl", &[(0, 4), (4, 36)]),
        I32 => return Err(Error::Unsupported(format!("a matmul with the integers of {}", weight.name()))),
    };
    Ok(BlockFormat { snippet, fields })
}

/// Whether its `decode` can give a code below zero.
pub fn has_signed_codes(ty: BlockType) -> bool {
    use BlockType::*;
    matches!(ty, Q8_0 | IQ4NL | IQ4XS | IQ3S | IQ3XXS | IQ2S | IQ2XS | IQ2XXS | MXFP4 | NVFP4)
}

/// Whether [`codebook_of`] gives a table.
pub fn has_codebook(ty: BlockType) -> bool {
    ty.name().starts_with("iq")
}

/// The table in which a type's codes are looked up, and the WGSL type of an entry.
pub fn codebook_of(ty: BlockType) -> Option<(Vec<u32>, &'static str)> {
    // The first four levels are the low nibbles of the word's bytes, and the others the high ones.
    let levels = |levels: [u8; 8]| u32::from_le_bytes([0, 1, 2, 3].map(|i| levels[i] | levels[i + 4] << 4));
    let iq3 = |points: &[[u8; 4]]| points.iter().copied().map(u32::from_le_bytes).collect();
    let iq2 = |points: &[[u8; 8]]| iq3(points.as_flattened().as_chunks().0);
    let iq4 = |nibble: usize| u32::from(codebook::IQ4[nibble].cast_unsigned());
    let words = match ty {
        BlockType::IQ4NL | BlockType::IQ4XS => {
            (0..256).map(|pair| iq4(pair % 16) | iq4(pair / 16) << 8).collect()
        }
        BlockType::IQ3S => iq3(&codebook::IQ3_S),
        BlockType::IQ3XXS => iq3(&codebook::IQ3_XXS),
        BlockType::IQ2S => iq2(&codebook::IQ2_S),
        BlockType::IQ2XS => iq2(&codebook::IQ2_XS),
        BlockType::IQ2XXS => iq2(&codebook::IQ2_XXS),
        BlockType::IQ1M | BlockType::IQ1S => {
            codebook::IQ1.iter().map(|point| levels(point.map(|sign| (sign + 1).cast_unsigned()))).collect()
        }
        _ => return None,
    };
    let has_pairs = matches!(ty, BlockType::IQ2S | BlockType::IQ2XS | BlockType::IQ2XXS);
    Some((words, if has_pairs { "vec2<u32>" } else { "u32" }))
}
