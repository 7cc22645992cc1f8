//! Where mlx-lm's tensors differ from the checkpoint's.

use crate::blocks::ExpertLayout;
use crate::mlx::{MlxExperts, MlxLayout};

pub const LAYOUT: MlxLayout = MlxLayout {
    experts: Some(MlxExperts {
        source: "block_sparse_moe.experts",
        stack: "block_sparse_moe.switch_mlp",
        matrices: ExpertLayout::NUMBERED_MATRICES,
    }),
    routers: &["block_sparse_moe.gate.weight"],
    precise: &["e_score_correction_bias"],
    uncomputed: &[("minimax-m2.rope.scaling.type", "`rope_scaling` in MiniMax")],
    ..MlxLayout::PLAIN
};
