//! The tensors: source name, GGUF name, shape as [outputs, inputs], and role.

use hf2q_graph::Rope;

use super::MiniMax;
use crate::Error;
use crate::blocks::{ExpertLayout, Experts, LmHead, Projections, Variation};
use crate::spec::TensorRole::{Bias, Norm, Router};
use crate::tensors::Tensors;

const EXPERTS: ExpertLayout = ExpertLayout {
    source: "block_sparse_moe.experts",
    matrices: ExpertLayout::NUMBERED_MATRICES,
    packed: false,
    fused: false,
};

pub struct Weights<W> {
    pub rope: Rope,
    pub head: LmHead<W>,
    pub blocks: Vec<Block<W>>,
}

pub struct Block<W> {
    pub attn_norm: W,
    pub attn: Projections<W>,
    pub q_norm: W,
    pub k_norm: W,
    pub ffn_norm: W,
    pub router: W,
    pub bias: W,
    pub experts: Experts<W>,
}

#[rustfmt::skip]
pub fn weights<W>(t: &mut Tensors<W>, c: &MiniMax) -> Result<Weights<W>, Error> {
    let d = c.trunk.hidden;
    let n = c.mixture.experts;
    let q = c.heads.q * c.heads.dim;
    let kv = c.heads.kv * c.heads.dim;
    Ok(Weights {
        rope: c.rope.resolve(t)?,
        head: c.trunk.head(t)?,
        blocks: t.repeat(c.trunk.layers, "model.layers", "blk", |t| Ok(Block {
            attn_norm: t.weight("input_layernorm",          "attn_norm",    [d],    Norm)?,
            q_norm:    t.weight("self_attn.q_norm",         "attn_q_norm",  [q],    Norm)?,
            k_norm:    t.weight("self_attn.k_norm",         "attn_k_norm",  [kv],   Norm)?,
            ffn_norm:  t.weight("post_attention_layernorm", "ffn_norm",     [d],    Norm)?,
            router:    t.weight("block_sparse_moe.gate",    "ffn_gate_inp", [n, d], Router)?,
            bias:      t.exact("block_sparse_moe.e_score_correction_bias", "exp_probs_b.bias", [n], Bias)?,
            attn:      Projections::describe(t, d, c.heads, Variation::PLAIN)?,
            experts:   Experts::describe(t, &EXPERTS, c.mixture, d)?,
        }))?,
    })
}
