//! The tensors: source name, GGUF name, shape as [outputs, inputs] and role.

use std::iter::once;

use hf2q_graph::Rope;

use super::Bert;
use crate::Error;
use crate::blocks::LayerNorm;
use crate::origin::Transform::Keep;
use crate::spec::TensorRole::{
    AttnK, AttnOut, AttnQ, AttnV, Embedding, FfnDown, FfnUp, Matrix, Precise, Unquantized,
};
use crate::tensors::{Linear, Tensors};

pub struct Weights<W> {
    pub embed: W,
    pub token_types: Option<W>,
    pub positions: Positions<W>,
    pub embed_norm: LayerNorm<W>,
    pub blocks: Vec<Block<W>>,
    pub classifier: Option<Classifier<W>>,
}

pub enum Positions<W> {
    Table(W),
    Rope(Rope),
}

pub struct Block<W> {
    pub qkv: Qkv<W>,
    pub out: Linear<W>,
    pub attn_norm: LayerNorm<W>,
    pub gate: Option<W>,
    pub up: Linear<W>,
    pub down: Linear<W>,
    pub ffn_norm: LayerNorm<W>,
}

pub enum Qkv<W> {
    Apart([Linear<W>; 3]),
    Fused(Linear<W>),
}

pub struct Classifier<W> {
    pub pooler: Linear<W>,
    pub output: Linear<W>,
}

#[rustfmt::skip]
pub fn weights<W>(t: &mut Tensors<W>, bert: &Bert) -> Result<Weights<W>, Error> {
    let c = &bert.trunk;
    let d = c.hidden;
    let f = c.ffn;
    let unused = bert.unused_positions;
    let is_roberta = unused > 0;
    t.alias("", if is_roberta { "roberta." } else { "bert." });
    t.alias(".weight", ".gamma");
    t.alias(".bias", ".beta");
    // A buffer of 0, 1, 2…, and the heads of pre-training.
    for skipped in ["embeddings.position_ids", "lm_head.", "cls.predictions.", "cls.seq_relationship.", "pooler.dense."] {
        t.skip(skipped);
    }
    let positions = t.spec("embeddings.position_embeddings", "position_embd", [c.context, d], Precise)
        .cut_from(&[unused + c.context, d], once(unused..unused + c.context));
    Ok(Weights {
        embed:       t.weight("embeddings.word_embeddings", "token_embd", [c.vocab, d], Embedding)?,
        token_types: Some(t.weight("embeddings.token_type_embeddings", "token_types", [bert.token_types, d], Precise)?),
        positions:   Positions::Table(t.claim(positions)?),
        embed_norm: LayerNorm::claim(t, "embeddings.LayerNorm", "token_embd_norm", d)?,
        blocks: t.repeat(c.layers, "encoder.layer", "blk", |t| Ok(Block {
            qkv: if t.has_form(&t.spec("", "attn_qkv", [3 * d, d], AttnV), false) {
                Qkv::Fused(t.linear("", "attn_qkv", [3 * d, d], AttnV, Keep, true)?)
            } else {
                Qkv::Apart([
                    t.linear("attention.self.query", "attn_q", [d, d], AttnQ, Keep, true)?,
                    t.linear("attention.self.key",   "attn_k", [d, d], AttnK, Keep, true)?,
                    t.linear("attention.self.value", "attn_v", [d, d], AttnV, Keep, true)?,
                ])
            },
            out:  t.linear("attention.output.dense", "attn_output", [d, d], AttnOut, Keep, true)?,
            gate: None,
            up:   t.linear("intermediate.dense",     "ffn_up",      [f, d], FfnUp,   Keep, true)?,
            down: t.linear("output.dense",           "ffn_down",    [d, f], FfnDown, Keep, true)?,
            attn_norm: LayerNorm::claim(t, "attention.output.LayerNorm", "attn_output_norm",  d)?,
            ffn_norm:  LayerNorm::claim(t, "output.LayerNorm",           "layer_output_norm", d)?,
        }))?,
        classifier: bert.labels.map(|labels| classifier(t, d, labels, is_roberta)).transpose()?,
    })
}

fn classifier<W>(
    t: &mut Tensors<W>,
    d: usize,
    labels: usize,
    is_roberta: bool,
) -> Result<Classifier<W>, Error> {
    let [pooler, output] =
        if is_roberta { ["classifier.dense", "classifier.out_proj"] } else { ["pooler.dense", "classifier"] };
    if !t.has_form(&t.spec(pooler, "cls", [d, d], Matrix), true) {
        return Err(Error::NoPooler);
    }
    let pooler = t.linear(pooler, "cls", [d, d], Matrix, Keep, true)?;
    // `llama-quantize` takes a matrix of one row for a vector.
    let role = if labels == 1 { Unquantized } else { Matrix };
    Ok(Classifier { pooler, output: t.linear(output, "cls.output", [labels, d], role, Keep, true)? })
}
