//! The tensors: source name, GGUF name, shape as [outputs, inputs], role and transform.

use hf2q_graph::Rope;

use super::Llama;
use crate::Error;
use crate::origin::Transform::{Keep, PairHalves};
use crate::row::Role::{AttnK, AttnOut, AttnQ, AttnV, Embedding, FfnDown, FfnGate, FfnUp, Norm, Output};
use crate::tensors::{Linear, Tensors};

pub struct Weights<W> {
    pub rope: Rope,
    pub embed: W,
    pub blocks: Vec<Block<W>>,
    pub norm: W,
    pub head: Option<W>,
}

pub struct Block<W> {
    pub attn_norm: W,
    pub q: Linear<W>,
    pub k: Linear<W>,
    pub v: Linear<W>,
    pub out: Linear<W>,
    pub ffn_norm: W,
    pub gate: Linear<W>,
    pub up: Linear<W>,
    pub down: Linear<W>,
}

#[rustfmt::skip]
pub fn weights<W>(t: &mut Tensors<W>, c: &Llama) -> Result<Weights<W>, Error> {
    let (d, f, h) = (c.hidden, c.ffn, c.heads.dim);
    let (q, kv) = (c.heads.q * h, c.heads.kv * h);
    // Old checkpoints saved the frequencies, which follow from the config.
    t.skip(".rotary_emb.inv_freq");
    Ok(Weights {
        rope: c.rope.resolve(t)?,
        embed: t.weight("model.embed_tokens", "token_embd", [c.vocab, d], Embedding)?,
        blocks: t.repeat(c.layers, "model.layers", "blk", |t| Ok(Block {
            attn_norm: t.weight("input_layernorm",          "attn_norm",   [d],     Norm)?,
            q:         t.linear("self_attn.q_proj",         "attn_q",      [q, d],  AttnQ,   PairHalves(h), c.attention_bias)?,
            k:         t.linear("self_attn.k_proj",         "attn_k",      [kv, d], AttnK,   PairHalves(h), c.attention_bias)?,
            v:         t.linear("self_attn.v_proj",         "attn_v",      [kv, d], AttnV,   Keep, c.attention_bias)?,
            out:       t.linear("self_attn.o_proj",         "attn_output", [d, q],  AttnOut, Keep, c.attention_bias)?,
            ffn_norm:  t.weight("post_attention_layernorm", "ffn_norm",    [d],     Norm)?,
            gate:      t.linear("mlp.gate_proj",            "ffn_gate",    [f, d],  FfnGate, Keep, c.ffn_bias)?,
            up:        t.linear("mlp.up_proj",              "ffn_up",      [f, d],  FfnUp,   Keep, c.ffn_bias)?,
            down:      t.linear("mlp.down_proj",            "ffn_down",    [d, f],  FfnDown, Keep, c.ffn_bias)?,
        }))?,
        norm: t.weight("model.norm", "output_norm", [d], Norm)?,
        head: if c.untied {
            Some(t.weight("lm_head", "output", [c.vocab, d], Output)?)
        } else {
            t.optional("lm_head", "output", [c.vocab, d], Output)?
        },
    })
}
