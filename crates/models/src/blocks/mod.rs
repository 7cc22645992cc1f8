//! The pieces that several families share. Each has its settings, its tensors and its arithmetic.

mod attention;
mod decoder;
mod experts;
mod feed_forward;
mod latent_attention;
mod layer_norm;
mod mamba;
mod mlp;
mod mtp;
mod projections;
mod rms_norm;
mod sigmoid_experts;
mod trunk;
pub mod windows;

pub use attention::{Gate, QK_NORMS, SelfAttention};
pub use decoder::{ATTENTION, Decoder, FFN, Layer, LayerNorms};
pub use experts::{ExpertLayout, Experts, Mixture};
pub use feed_forward::{FeedForward, FeedForwardSettings, SparseFfn};
pub use latent_attention::{LatentAttention, LatentSettings};
pub use layer_norm::LayerNorm;
pub use mamba::{Mamba, MambaNames, MambaSettings};
pub use mlp::{Gating, Mlp};
pub use mtp::{DraftBlock, DraftNames, HasDraftBlock, MtpHead, count_draft_blocks, count_further_layers};
pub use projections::{FUSED_QKV, Projections, Variation};
pub use rms_norm::RmsNorm;
pub use sigmoid_experts::{DeepSeekFfn, SigmoidRouter};
pub use trunk::{LmHead, NORMED, Trunk};
