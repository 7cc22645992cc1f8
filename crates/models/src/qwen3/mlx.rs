//! Where mlx-lm's tensors differ from the checkpoint's.

use crate::mlx::{MlxExperts, MlxLayout};

pub const LAYOUT: MlxLayout = MlxLayout {
    wrapped: &[("qwen3_vl", "qwen3_vl"), ("qwen3_vl_moe", "qwen3_vl_moe")],
    dropped: &["vision_tower."],
    experts: Some(MlxExperts::USUAL),
    routers: &["mlp.gate.weight"],
    plain_routers: &["qwen2_moe"],
    uncomputed: &[
        (&["qwen2moe.rope.scaling.type"], "`rope_scaling` in a mixture of experts"),
        (&["qwen3moe.rope.scaling.type"], "`rope_scaling` in a mixture of experts"),
        (&["qwen3vlmoe.rope.scaling.type"], "`rope_scaling` in a mixture of experts"),
        (&["qwen2moe.expert_weights_norm"], "`norm_topk_prob` in Qwen2"),
    ],
    ..MlxLayout::PLAIN
};
