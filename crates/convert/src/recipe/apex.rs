//! The APEX tiers, by mudler and the LocalAI team: in a mixture of experts, the routed experts in the
//! middle of the stack get the fewest bits, and what every token passes through gets the most.

use hf2q_models::{TensorRole, WeightSpec};
use hf2q_quant::BlockType::{self, *};

use super::is_routed;
use super::preset::Preset as P;

/// Each list runs from the ends of the stack inwards.
pub struct Tier {
    /// Less than 5 blocks from an end, less than 10, and the rest.
    routed: [BlockType; 3],
    /// Less than 5 blocks from an end, and the rest.
    shared: [BlockType; 2],
    /// A block's other matrices: less than 3 blocks from an end, and the rest.
    attention: [BlockType; 2],
    pub needs_imatrix: bool,
}

impl Tier {
    pub fn of(preset: P) -> Option<Tier> {
        let (routed, shared, attention) = match preset {
            P::ApexQuality | P::ApexIQuality => ([Q6K, Q5K, IQ4XS], [Q8_0, Q8_0], [Q6K, Q6K]),
            P::ApexBalanced | P::ApexIBalanced => ([Q6K, Q5K, Q5K], [Q8_0, Q8_0], [Q6K, Q6K]),
            P::ApexCompact | P::ApexICompact => ([Q4K, Q3K, Q3K], [Q6K, Q6K], [Q4K, Q4K]),
            P::ApexMini => ([Q3K, Q3K, IQ2S], [Q5K, Q4K], [Q4K, Q3K]),
            P::ApexNano => ([Q3K, IQ2S, IQ2XXS], [Q5K, Q4K], [Q4K, Q3K]),
            P::ApexMicro => ([Q3K, IQ2XS, IQ1M], [Q5K, Q4K], [Q4K, Q3K]),
            _ => return None,
        };
        let needs_imatrix = !matches!(preset, P::ApexQuality | P::ApexBalanced | P::ApexCompact);
        Some(Tier { routed, shared, attention, needs_imatrix })
    }

    /// The type of a matrix in a stack of `blocks`, before any fallback.
    pub fn wanted(&self, spec: &WeightSpec, blocks: usize) -> BlockType {
        let Some(block) = spec.layer else { return Q6K };
        let distance = block.min(blocks.saturating_sub(block + 1));
        match spec.role {
            _ if is_routed(spec) => self.routed[(distance / 5).min(2)],
            TensorRole::SharedGate | TensorRole::SharedUp | TensorRole::SharedDown => {
                self.shared[usize::from(distance >= 5)]
            }
            _ => self.attention[usize::from(distance >= 3)],
        }
    }
}
