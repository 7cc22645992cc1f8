//! The tensors: source name, GGUF name, shape as [outputs, inputs], and role.

use hf2q_graph::Rope;

use super::Qwen3;
use crate::Error;
use crate::blocks::{FeedForward, LmHead, Projections, Variation};
use crate::spec::TensorRole::Norm;
use crate::tensors::Tensors;

pub struct Weights<W> {
    pub rope: Rope,
    pub head: LmHead<W>,
    pub blocks: Vec<Block<W>>,
}

pub struct Block<W> {
    pub attn_norm: W,
    pub attn: Projections<W>,
    pub q_norm: Option<W>,
    pub k_norm: Option<W>,
    pub ffn_norm: W,
    pub ffn: FeedForward<W>,
}

#[rustfmt::skip]
pub fn weights<W>(t: &mut Tensors<W>, c: &Qwen3) -> Result<Weights<W>, Error> {
    let d = c.trunk.hidden;
    let h = c.heads.dim;
    let variation = Variation { biased: c.attention_bias || !c.normed, biased_output: c.attention_bias, ..Variation::PLAIN };
    t.skip("visual.");
    Ok(Weights {
        rope: c.rope.resolve(t)?,
        head: c.trunk.head(t)?,
        blocks: t.repeat(c.trunk.layers, "model.layers", "blk", |t| Ok(Block {
            attn_norm: t.weight("input_layernorm", "attn_norm", [d], Norm)?,
            attn:      Projections::describe(t, d, c.heads, variation)?,
            q_norm:    c.normed.then(|| t.weight("self_attn.q_norm", "attn_q_norm", [h], Norm)).transpose()?,
            k_norm:    c.normed.then(|| t.weight("self_attn.k_norm", "attn_k_norm", [h], Norm)).transpose()?,
            ffn_norm:  t.weight("post_attention_layernorm", "ffn_norm", [d], Norm)?,
            ffn:       c.ffn.describe(t, d, false)?,
        }))?,
    })
}
