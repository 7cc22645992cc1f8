//! The tensors: source name, GGUF name, shape as [outputs, inputs], role and transform.

use hf2q_graph::Rope;

use super::Qwen35;
use super::config::DeltaNetConfig;
use crate::Error;
use crate::blocks::{FeedForward, LmHead, Projections, Variation};
use crate::origin::Map::{NegatedExp, PlusOne};
use crate::origin::Transform::{Deal, Keep};
use crate::spec::TensorRole::{AttnV, Bias, Decay, Matrix, Norm, Precise};
use crate::tensors::Tensors;

pub struct Weights<W> {
    pub rope: Rope,
    pub head: LmHead<W>,
    pub blocks: Vec<Block<W>>,
}

pub struct Block<W> {
    pub mixer_norm: W,
    pub mixer: Mixer<W>,
    pub ffn_norm: W,
    pub ffn: FeedForward<W>,
}

/// What joins a token to the trunk's state, and an attention layer.
pub struct DraftBlock<W> {
    pub token_norm: W,
    pub state_norm: W,
    pub join: W,
    pub block: Block<W>,
    /// Without these three, it uses the model's.
    pub norm: Option<W>,
    pub embed: Option<W>,
    pub output: Option<W>,
}

pub enum Mixer<W> {
    Attention(AttentionWeights<W>),
    DeltaNet(DeltaNet<W>),
}

pub struct AttentionWeights<W> {
    pub projections: Projections<W>,
    pub q_norm: W,
    pub k_norm: W,
}

pub struct DeltaNet<W> {
    pub qkv: W,
    pub gate: W,
    pub beta: W,
    pub alpha: W,
    pub conv: W,
    pub decay_rate: W,
    pub decay_bias: W,
    pub norm: W,
    pub out: W,
}

pub fn weights<W>(t: &mut Tensors<W>, c: &Qwen35) -> Result<Weights<W>, Error> {
    t.skip("visual.");
    let weights = Weights {
        rope: c.rope.resolve(t)?,
        head: c.trunk.head_with_gain(t, PlusOne)?,
        blocks: t.repeat(c.trunk.layers, "model.layers", "blk", |t| block(t, c, c.recurrent[t.layer()]))?,
    };
    t.alias("mtp.", "model.mtp.");
    for number in 0..c.draft_blocks {
        draft_block(t, c, number)?;
    }
    Ok(weights)
}

/// The checkpoint stores a gain's distance from 1, in every norm but the DeltaNet's.
fn norm<W>(t: &mut Tensors<W>, source: &str, name: &str, len: usize) -> Result<W, Error> {
    t.claim(t.spec(source, name, [len], Norm).mapped(PlusOne))
}

fn block<W>(t: &mut Tensors<W>, c: &Qwen35, recurrent: bool) -> Result<Block<W>, Error> {
    let d = c.trunk.hidden;
    Ok(Block {
        mixer_norm: norm(t, "input_layernorm", "attn_norm", d)?,
        mixer: if recurrent { Mixer::DeltaNet(delta_net(t, c)?) } else { Mixer::Attention(attention(t, c)?) },
        ffn_norm: norm(t, "post_attention_layernorm", "post_attention_norm", d)?,
        ffn: c.ffn.describe(t, d, true)?,
    })
}

fn attention<W>(t: &mut Tensors<W>, c: &Qwen35) -> Result<AttentionWeights<W>, Error> {
    let gated = Variation { gated: true, ..Variation::PLAIN };
    Ok(AttentionWeights {
        projections: Projections::describe(t, c.trunk.hidden, c.heads, gated)?,
        q_norm: norm(t, "self_attn.q_norm", "attn_q_norm", c.heads.dim)?,
        k_norm: norm(t, "self_attn.k_norm", "attn_k_norm", c.heads.dim)?,
    })
}

#[rustfmt::skip]
fn delta_net<W>(t: &mut Tensors<W>, c: &Qwen35) -> Result<DeltaNet<W>, Error> {
    let DeltaNetConfig { key_heads, value_heads: n, key_dim, value_dim, taps } = c.delta;
    let d = c.trunk.hidden;
    let qk = 2 * key_heads * key_dim;
    let v = n * value_dim;
    // The checkpoint groups the value heads by their key head, and a GGUF file cycles through the key heads.
    let dealt = |size| if n == key_heads { Keep } else { Deal { groups: key_heads, members: n / key_heads, size } };
    let heads = dealt(value_dim);
    let gates = dealt(1);

    let qkv   = t.spec("linear_attn.in_proj_qkv", "attn_qkv",   [qk + v, d],    AttnV).reordered(qk, heads);
    let gate  = t.spec("linear_attn.in_proj_z",   "attn_gate",  [v, d],         Matrix).reordered(0, heads);
    let beta  = t.spec("linear_attn.in_proj_b",   "ssm_beta",   [n, d],         Matrix).reordered(0, gates);
    let alpha = t.spec("linear_attn.in_proj_a",   "ssm_alpha",  [n, d],         Matrix).reordered(0, gates);
    let conv  = t.spec("linear_attn.conv1d",      "ssm_conv1d", [qk + v, taps], Precise).reordered(qk, heads);
    let out   = t.spec("linear_attn.out_proj",    "ssm_out",    [d, v],         Matrix).with_columns(heads);
    let rate  = t.exact_spec("linear_attn.A_log",   "ssm_a",       &[n], Decay).reordered(0, gates);
    let bias  = t.exact_spec("linear_attn.dt_bias", "ssm_dt.bias", &[n], Bias).reordered(0, gates);

    let [qkv, gate] = t.claim_joined([qkv, gate], "attn_qkv_gate", c.fuse)?;
    let [beta, alpha] = t.claim_joined([beta, alpha], "ssm_beta_alpha", c.fuse)?;
    Ok(DeltaNet {
        qkv, gate, beta, alpha,
        conv:       t.claim(conv.reshaped_from(&[qk + v, 1, taps]))?,
        decay_rate: t.claim(rate.mapped(NegatedExp))?,
        decay_bias: t.claim(bias)?,
        norm:       t.weight("linear_attn.norm", "ssm_norm", [value_dim], Norm)?,
        out:        t.claim(out)?,
    })
}

/// An attention layer after the last one. Only the first is whole, and is returned.
pub fn draft_block<W>(t: &mut Tensors<W>, c: &Qwen35, number: usize) -> Result<Option<DraftBlock<W>>, Error> {
    let d = c.trunk.hidden;
    let layer = c.trunk.layers + number;
    let source = format!("mtp.layers.{number}");
    // Some tools strip the block from a GGUF file and leave its count.
    if !t.within(layer, &source, "blk", |t| t.has_form(&t.spec("", "attn_norm", [d], Norm), true)) {
        return Ok(None);
    }
    let block = t.within(layer, &source, "blk", |t| block(t, c, false))?;
    if number > 0 {
        return Ok(None);
    }
    t.within(layer, "mtp", "blk", |t| {
        Ok(Some(DraftBlock {
            block,
            join: t.weight("fc", "nextn.eh_proj", [d, 2 * d], Matrix)?,
            token_norm: norm(t, "pre_fc_norm_embedding", "nextn.enorm", d)?,
            state_norm: norm(t, "pre_fc_norm_hidden", "nextn.hnorm", d)?,
            norm: t
                .claim_if_there(t.spec("norm", "nextn.shared_head_norm", [d], Norm).mapped(PlusOne), true)?,
            embed: t.optional("embed_tokens", "nextn.embed_tokens", [c.trunk.vocab, d], Matrix)?,
            output: t.optional("lm_head", "nextn.shared_head_head", [c.trunk.vocab, d], Matrix)?,
        }))
    })
}
