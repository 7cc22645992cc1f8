//! The tensors: source name, GGUF name, shape as [outputs, inputs], role and transform.

use hf2q_graph::Rope;

use super::Llama;
use crate::Error;
use crate::blocks::{LmHead, Mlp, Projections, Variation};
use crate::origin::Transform::PairHalves;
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
    pub ffn_norm: W,
    pub ffn: Mlp<W>,
}

#[rustfmt::skip]
pub fn weights<W>(t: &mut Tensors<W>, c: &Llama) -> Result<Weights<W>, Error> {
    let d = c.trunk.hidden;
    let biased = c.attention_bias;
    let variation = Variation { order: PairHalves(c.heads.dim), biased, biased_output: biased, gated: false };
    Ok(Weights {
        rope: c.rope.resolve(t)?,
        head: c.trunk.head(t)?,
        blocks: t.repeat(c.trunk.layers, "model.layers", "blk", |t| Ok(Block {
            attn_norm: t.weight("input_layernorm", "attn_norm", [d], Norm)?,
            attn:      Projections::describe(t, d, c.heads, variation)?,
            ffn_norm:  t.weight("post_attention_layernorm", "ffn_norm", [d], Norm)?,
            ffn:       Mlp::dense(t, d, c.ffn, c.ffn_bias)?,
        }))?,
    })
}
