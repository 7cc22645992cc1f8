//! Where mlx-lm's tensors differ from the checkpoint's.

use crate::mlx::{MlxExperts, MlxLayout};

pub const LAYOUT: MlxLayout = MlxLayout {
    wrapped: &[("gemma4", "gemma4"), ("gemma4_unified", "gemma4_unified")],
    experts: Some(MlxExperts { source: "experts", stack: "experts.switch_glu", ..MlxExperts::USUAL }),
    routers: &["router.proj.weight"],
    ..MlxLayout::PLAIN
};
