//! Where mlx-lm's tensors differ from the checkpoint's.

use crate::mlx::{MlxExperts, MlxLayout};

pub const LAYOUT: MlxLayout = MlxLayout {
    wrapped: &[("qwen3_vl", "qwen3_vl"), ("qwen3_vl_moe", "qwen3_vl_moe")],
    dropped: &["vision_tower."],
    experts: Some(MlxExperts::USUAL),
    routers: &["mlp.gate.weight"],
    plain_routers: &["qwen2_moe"],
    ..MlxLayout::PLAIN
};
