//! Stands in for `sums.rs` on processors for which the host has no kernel. The card then computes every miss.

use hf2q_quant::BlockType;

pub fn can_sum(_: BlockType) -> bool {
    false
}

pub fn tile_sums(ty: BlockType, _tile: &[u8], _line: &[u32]) -> [f32; 16] {
    unreachable!("the host is not asked for {ty}")
}

pub fn prefetch(_: &[u8]) {}
