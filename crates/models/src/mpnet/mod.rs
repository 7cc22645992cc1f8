//! MPNet: BERT with no token types, whose scores get a bias by the distance from query to key.

use std::iter::once;

use hf2q_graph::{Activation, Builder, Value, Weight};
use hf2q_quant::BlockType;

use crate::Error;
use crate::bert::{self, Block, EncoderTrunk, Positions, Qkv, Weights};
use crate::blocks::LayerNorm;
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::origin::Transform::Keep;
use crate::outline::{Outline, Pooling};
use crate::spec::TensorRole::{AttnK, AttnOut, AttnQ, AttnV, Embedding, FfnDown, FfnUp, Precise};
use crate::tensors::Tensors;

/// Half are for keys up to the query, and half for later ones. transformers uses this many, whatever the config says.
const BUCKETS: usize = 32;
/// Each distance below this has a bucket of its own.
const EXACT_DISTANCES: usize = BUCKETS / 4;
const MAX_DISTANCE: isize = 128;
/// The rows of a checkpoint's table that come before the first position's.
const UNUSED_POSITIONS: usize = 2;

pub struct MpNet {
    trunk: EncoderTrunk,
    pooling: Pooling,
}

/// T5's buckets, for a key that is `offset` places after its query. Past the exact ones, two span a doubling.
fn bucket(offset: isize) -> usize {
    let distance = offset.unsigned_abs();
    let within_half = if distance < EXACT_DISTANCES {
        distance
    } else {
        let half_doublings = (distance.pow(2) / EXACT_DISTANCES.pow(2)).ilog2() as usize;
        (EXACT_DISTANCES + half_doublings).min(BUCKETS / 2 - 1)
    };
    if offset > 0 { BUCKETS / 2 + within_half } else { within_half }
}

/// From a row for each bucket to the graph's form, which has a row for each head and a column for each offset.
fn by_offset(buckets: &Weight) -> Weight {
    let heads = buckets.columns();
    let biases = buckets.decode();
    let mut table = Vec::new();
    for head in 0..heads {
        table.extend((-MAX_DISTANCE..=MAX_DISTANCE).map(|offset| biases[bucket(offset) * heads + head]));
    }
    Weight::encode(buckets.name(), BlockType::F32, [heads, table.len() / heads], &table)
}

impl Family for MpNet {
    const CLASSES: &'static [Class] = &[
        Class { name: "MPNetModel", model_type: "mpnet", architecture: "mpnet" },
        Class { name: "MPNetForMaskedLM", model_type: "mpnet", architecture: "mpnet" },
    ];
    type Weights<W> = (Weights<W>, W);

    fn config(k: &mut Keys) -> Result<Self, Error> {
        k.require("hidden_act", "hidden_activation", "gelu".to_owned())?;
        k.require("relative_attention_num_buckets", "attention.relative_buckets_count", BUCKETS)?;
        k.record("attention.relative_buckets_count", BUCKETS);
        if !k.is_gguf() {
            bert::leave_out_positions(k, UNUSED_POSITIONS)?;
        }
        let trunk = EncoderTrunk::read(k, 512, Activation::Gelu)?;
        Ok(MpNet { trunk, pooling: Pooling::read(k)?.unwrap_or(Pooling::Mean) })
    }

    fn outline(&self) -> Outline {
        self.trunk.outline(self.pooling)
    }

    #[rustfmt::skip]
    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        let c = &self.trunk;
        let d = c.hidden;
        let f = c.ffn;
        t.alias("", "mpnet.");
        // A buffer of 0, 1, 2…, and the heads that an embedding does not use.
        for skipped in ["embeddings.position_ids", "lm_head.", "pooler.dense."] {
            t.skip(skipped);
        }
        let rows = UNUSED_POSITIONS + c.context;
        let positions = t.spec("embeddings.position_embeddings", "position_embd", [c.context, d], Precise)
            .cut_from(&[rows, d], once(UNUSED_POSITIONS..rows));
        let encoder = Weights {
            embed: t.weight("embeddings.word_embeddings", "token_embd", [c.vocab, d], Embedding)?,
            token_types: None,
            positions: Positions::Table(t.claim(positions)?),
            embed_norm: LayerNorm::claim(t, "embeddings.LayerNorm", "token_embd_norm", d)?,
            blocks: t.repeat(c.layers, "encoder.layer", "blk", |t| Ok(Block {
                qkv: Qkv::Apart([
                    t.linear("attention.attn.q", "attn_q", [d, d], AttnQ, Keep, true)?,
                    t.linear("attention.attn.k", "attn_k", [d, d], AttnK, Keep, true)?,
                    t.linear("attention.attn.v", "attn_v", [d, d], AttnV, Keep, true)?,
                ]),
                out:  t.linear("attention.attn.o",   "attn_output", [d, d], AttnOut, Keep, true)?,
                gate: None,
                up:   t.linear("intermediate.dense", "ffn_up",      [f, d], FfnUp,   Keep, true)?,
                down: t.linear("output.dense",       "ffn_down",    [d, f], FfnDown, Keep, true)?,
                attn_norm: LayerNorm::claim(t, "attention.LayerNorm", "attn_output_norm",  d)?,
                ffn_norm:  LayerNorm::claim(t, "output.LayerNorm",    "layer_output_norm", d)?,
            }))?,
            classifier: None,
        };
        Ok((encoder, t.weight("encoder.relative_attention_bias", "attn_rel_b", [BUCKETS, c.heads], Precise)?))
    }

    fn forward<'g>(&self, g: &'g Builder, (encoder, buckets): &Self::Weights<Weight>) -> Value<'g> {
        bert::forward(g, &self.trunk, encoder, Some(&by_offset(buckets)))
    }
}
