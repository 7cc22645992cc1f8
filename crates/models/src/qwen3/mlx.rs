//! Where mlx-lm's tensors differ from the checkpoint's.

use crate::mlx::{MlxExperts, MlxLayout};

pub const LAYOUT: MlxLayout = MlxLayout {
    experts: Some(MlxExperts::USUAL),
    routers: &["mlp.gate.weight"],
    plain_routers: &["qwen2_moe"],
    ..MlxLayout::PLAIN
};
