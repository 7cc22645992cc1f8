//! The pieces that several families share. Each has its settings, its tensors and its arithmetic.

mod attention;
mod experts;
mod feed_forward;
mod mlp;
mod trunk;

pub use attention::{FUSED_QKV, Projections, Variation};
pub use experts::{ExpertLayout, Experts, Mixture};
pub use feed_forward::{FeedForward, FeedForwardSettings};
pub use mlp::{Gating, Mlp};
pub use trunk::{Head, NORMED, Trunk};

/// The taps inside a layer: what its attention and its feed-forward part give, before any norm that follows.
pub const ATTENTION: &str = "attention";
pub const FFN: &str = "ffn";
