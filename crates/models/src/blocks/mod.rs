//! The pieces that several families share. Each has its settings, its tensors and its arithmetic.

mod attention;
mod experts;
mod feed_forward;
mod layer_norm;
mod mlp;
mod trunk;

pub use attention::{FUSED_QKV, Projections, Variation};
pub use experts::{ExpertLayout, Experts, Mixture};
pub use feed_forward::{FeedForward, FeedForwardSettings};
pub use layer_norm::LayerNorm;
pub use mlp::{Gating, Mlp};
pub use trunk::{LmHead, NORMED, Trunk};

/// The taps inside a layer: what its attention and its feed-forward part give, before any norm that follows.
pub const ATTENTION: &str = "attention";
pub const FFN: &str = "ffn";
