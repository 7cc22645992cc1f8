//! Moves a GGUF block's code bits so that each group of quads has words of its own, which a kernel
//! takes apart with the same few constant shifts. The block keeps its size.
//!
//! | bits | a group's words |
//! | --- | --- |
//! | 4 | four, in which word `j` has quad `j` in its low nibbles and quad `j + 4` in its high ones |
//! | 5 | one with quad `j`'s fifth bits at bit `j` of each byte, then as for 4 |
//! | 6 | three, each with a quad in its low six bits and a third of the fourth quad above them |

use std::array::from_fn;

use hf2q_quant::BlockType;

/// The most words that a block has, apart from its f16 fields.
pub const MAX_WORDS: usize = 52;

const EACH_BYTE: u32 = 0x0101_0101;

#[inline(always)]
pub fn regroup(ty: BlockType, words: &mut [u32; MAX_WORDS]) {
    match ty {
        BlockType::F32 | BlockType::F16 | BlockType::BF16 | BlockType::Q4_0 | BlockType::Q4_1 => {}
        BlockType::Q5_0 | BlockType::Q5_1 => words[0] = fifth_bits_by_quad(words[0]),
        // Kernels take unsigned codes, so these get 128 added.
        BlockType::Q8_0 => words[..8].iter_mut().for_each(|word| *word ^= 0x80 * EACH_BYTE),
        BlockType::Q4K => affine_k::<4>(words),
        BlockType::Q5K => affine_k::<5>(words),
        BlockType::Q6K => q6_k(words),
        _ => {}
    }
}

/// Moves column `4q + b`'s bit to bit `q` of byte `b`.
#[inline(always)]
fn fifth_bits_by_quad(bits: u32) -> u32 {
    u32::from_le_bytes(from_fn(|byte| {
        let every_fourth = bits >> byte & 0x1111_1111;
        let pairs = (every_fourth | every_fourth >> 3) & 0x0303_0303;
        let fours = (pairs | pairs >> 6) & 0x000f_000f;
        (fours | fours >> 12) as u8
    }))
}

/// GGUF has three words of scales, any eight of fifth bits, then eight words for each two groups.
#[inline(always)]
fn affine_k<const BITS: usize>(words: &mut [u32; MAX_WORDS]) {
    let stored = *words;
    let nibbles_at = 3 + 8 * (BITS - 4);
    for (group, target) in words[3..].as_chunks_mut::<BITS>().0[..8].iter_mut().enumerate() {
        let nibbles =
            |quad: usize| stored[nibbles_at + group / 2 * 8 + quad] >> (group % 2 * 4) & (0xf * EACH_BYTE);
        target[BITS - 4..]
            .copy_from_slice(&from_fn::<_, 4, _>(|quad| nibbles(quad) | nibbles(quad + 4) << 4));
        if BITS == 5 {
            target[0] = (0..8).fold(0, |bits, quad| bits | (stored[3 + quad] >> group & EACH_BYTE) << quad);
        }
    }
}

/// GGUF has 32 words of low nibbles and 16 of top bit pairs. The scales after them move to the
/// front, since a kernel reads them first.
#[inline(always)]
fn q6_k(words: &mut [u32; MAX_WORDS]) {
    let stored = *words;
    words[..4].copy_from_slice(&stored[48..]);
    for (group, target) in words[4..].as_chunks_mut::<3>().0.iter_mut().enumerate() {
        let quads: [u32; 4] = from_fn(|quad| {
            let low = stored[group / 8 * 16 + group % 4 * 4 + quad] >> (group / 4 % 2 * 4);
            let top = stored[32 + group / 8 * 8 + group % 2 * 4 + quad] >> (group % 8 / 2 * 2);
            low & (0xf * EACH_BYTE) | (top & (3 * EACH_BYTE)) << 4
        });
        *target = from_fn(|word| quads[word] | (quads[3] >> (2 * word) & (3 * EACH_BYTE)) << 6);
    }
}
