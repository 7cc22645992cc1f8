//! The layers' tensors. The checkpoint stores a gain's distance from 1, in every norm but the DeltaNet's.

use hf2q_graph::Rope;

use super::config::Qwen35;
use super::delta_net::DeltaNet;
use crate::Error;
use crate::blocks::{Decoder, DraftBlock, DraftNames, Layer, LayerNorms, SelfAttention, Variation};
use crate::origin::Map::PlusOne;
use crate::tensors::Tensors;

pub enum Mixer<W> {
    Attention(SelfAttention<W>),
    DeltaNet(DeltaNet<W>),
}

impl<W> Mixer<W> {
    /// That of the layer being described. A draft block attends.
    pub fn describe(t: &mut Tensors<W>, c: &Qwen35, rope: &Rope) -> Result<Self, Error> {
        Ok(if c.recurrent.get(t.layer()) == Some(&true) {
            Mixer::DeltaNet(DeltaNet::describe(t, c)?)
        } else {
            Mixer::Attention(attention(t, c, rope)?)
        })
    }
}

pub fn weights<W>(t: &mut Tensors<W>, c: &Qwen35) -> Result<Decoder<W, Mixer<W>>, Error> {
    t.skip("visual.");
    let rope = c.rope.resolve(t)?;
    let head = c.trunk.head_with_gain(t, PlusOne)?;
    let decoder = Decoder::describe(t, c.trunk, head, |t| {
        let mixer = Mixer::describe(t, c, &rope)?;
        layer(t, c, mixer)
    })?;
    t.alias("mtp.", "model.mtp.");
    for number in 0..c.draft_blocks {
        draft_block(t, c, &rope, number)?;
    }
    Ok(decoder)
}

fn layer<W, M>(t: &mut Tensors<W>, c: &Qwen35, mixer: M) -> Result<Layer<W, M>, Error> {
    let ffn = c.ffn.describe(t, c.trunk.hidden, !c.is_next)?;
    Layer::describe(t, c.trunk, LayerNorms { map: PlusOne, ..LayerNorms::GLM }, mixer, ffn)
}

fn attention<W>(t: &mut Tensors<W>, c: &Qwen35, rope: &Rope) -> Result<SelfAttention<W>, Error> {
    let gated = Variation { gated: true, ..Variation::PLAIN };
    SelfAttention::describe(t, c.trunk.hidden, c.heads, gated, rope)?.with_head_norms(t, PlusOne, c.trunk.eps)
}

pub fn draft_block<W>(
    t: &mut Tensors<W>,
    c: &Qwen35,
    rope: &Rope,
    number: usize,
) -> Result<Option<DraftBlock<W>>, Error> {
    let names = DraftNames {
        modules: [format!("mtp.layers.{number}"), "mtp".into()],
        join: "fc",
        token_norm: "pre_fc_norm_embedding",
        state_norm: "pre_fc_norm_hidden",
        norm: "norm",
        output: "lm_head",
        map: PlusOne,
        has_tables: false,
    };
    DraftBlock::describe(t, c.trunk, number, &names, |t| {
        let attention = attention(t, c, rope)?;
        layer(t, c, attention)
    })
}
