//! Moves four-bit floats into GGUF's blocks, which pair each code with the one half a group later.

use std::iter::zip;

use hf2q_quant::BlockType;

pub const MXFP4: Option<BlockType> = BlockType::from_id(39);
pub const NVFP4: Option<BlockType> = BlockType::from_id(40);
pub const E4M3: Option<BlockType> = BlockType::from_id(43);

/// A block is a scale, then 32 codes.
pub fn mxfp4(codes: &[u8], scales: &[u8], out: &mut [u8]) {
    for (block, (codes, scale)) in zip(out.as_chunks_mut::<17>().0, zip(codes.as_chunks::<16>().0, scales)) {
        block[0] = *scale;
        block[1..].copy_from_slice(&pair_halves(codes));
    }
}

/// A block is four scales without a sign, then four groups of 16 codes.
pub fn nvfp4(codes: &[u8], scales: &[u8], out: &mut [u8]) {
    let groups = zip(codes.as_chunks::<32>().0, scales.as_chunks::<4>().0);
    for (block, (codes, scales)) in zip(out.as_chunks_mut::<36>().0, groups) {
        for (index, (codes, scale)) in zip(codes.as_chunks::<8>().0, scales).enumerate() {
            let signs = (scale >> 7) * 0x88;
            block[index] = scale & 0x7f;
            block[4 + 8 * index..][..8].copy_from_slice(&pair_halves(codes).map(|pair| pair ^ signs));
        }
    }
}

#[inline(always)]
fn pair_halves<const BYTES: usize>(codes: &[u8; BYTES]) -> [u8; BYTES] {
    let (mut paired, (first, second)) = ([0; BYTES], codes.split_at(BYTES / 2));
    for (two, (first, second)) in zip(paired.as_chunks_mut().0, zip(first, second)) {
        *two = [first & 0x0f | second << 4, first >> 4 | second & 0xf0];
    }
    paired
}
