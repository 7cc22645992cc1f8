//! Where mlx-lm's tensors differ from the checkpoint's.

use crate::mlx::{MlxExperts, MlxLayout};

pub const LAYOUT: MlxLayout = MlxLayout {
    wrapped: &[
        ("qwen3_5", "qwen3_5"),
        ("qwen3_5_text", "qwen3_5"),
        ("qwen3_5_moe", "qwen3_5_moe"),
        ("qwen3_5_moe_text", "qwen3_5_moe"),
    ],
    dropped: &["mtp.", "vision_tower."],
    experts: Some(MlxExperts::USUAL),
    convolutions: &["conv1d.weight"],
    centred_gains: &["_layernorm.weight", "model.norm.weight", "q_norm.weight", "k_norm.weight"],
    routers: &["mlp.gate.weight", "shared_expert_gate.weight"],
    precise: &["A_log"],
    ..MlxLayout::PLAIN
};
