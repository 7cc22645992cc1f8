//! The pieces that several families share. Each has its settings, its tensors and its arithmetic.

mod attention;
mod decoder;
mod experts;
mod feed_forward;
mod layer_norm;
mod mlp;
mod mtp;
mod projections;
mod rms_norm;
mod trunk;
pub mod windows;

pub use attention::{Gate, QK_NORMS, SelfAttention};
pub use decoder::{ATTENTION, Decoder, FFN, Layer, LayerNorms};
pub use experts::{ExpertLayout, Experts, Mixture};
pub use feed_forward::{FeedForward, FeedForwardSettings, SparseFfn};
pub use layer_norm::LayerNorm;
pub use mlp::{Gating, Mlp};
pub use mtp::{DraftBlock, DraftNames, HasDraftBlock, MtpHead, count_draft_blocks};
pub use projections::{FUSED_QKV, Projections, Variation};
pub use rms_norm::RmsNorm;
pub use trunk::{LmHead, NORMED, Trunk};
