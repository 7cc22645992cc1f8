//! Nomic BERT: BERT with a rope in place of its table of positions, a gated FFN, and no biases.

use hf2q_graph::{Activation, Builder, Pairs, Rope, Value, Weight};
use serde_json::json;

use crate::Error;
use crate::bert::{self, Block, EncoderTrunk, Positions, Qkv, Weights};
use crate::blocks::LayerNorm;
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::origin::Transform::Keep;
use crate::outline::{Outline, Pooling};
use crate::spec::TensorRole::{AttnOut, AttnV, Embedding, FfnDown, FfnGate, FfnUp, Precise};
use crate::tensors::Tensors;

/// BERT's name for a setting, and GPT-2's. Nomic's `n_positions` is not the length that it was trained on.
const SPELLINGS: [(&str, &str); 7] = [
    ("num_hidden_layers", "n_layer"),
    ("hidden_size", "n_embd"),
    ("intermediate_size", "n_inner"),
    ("num_attention_heads", "n_head"),
    ("layer_norm_eps", "layer_norm_epsilon"),
    ("max_position_embeddings", "max_trained_positions"),
    ("rope_parameters.rope_theta", "rotary_emb_base"),
];

#[derive(Debug)]
pub struct NomicBert {
    trunk: EncoderTrunk,
    token_types: usize,
    rope: Rope,
    pooling: Pooling,
}

/// The publisher's code has switches that its embedders do not use.
fn refuse_variants(k: &Keys) -> Result<(), Error> {
    let usual = json!({
        "activation_function": "swiglu", "hidden_act": "silu", "prenorm": false, "causal": false,
        "parallel_block": false, "use_rms_norm": false, "moe_every_n_layers": 0, "rotary_emb_fraction": 1,
        "rotary_emb_interleaved": false, "rotary_emb_scale_base": null, "scale_attn_weights": true,
        "scale_attn_by_inverse_layer_idx": false,
    });
    for (name, usual) in usual.as_object().into_iter().flatten() {
        let found = k.raw(name);
        if !found.is_null() && found != usual && found.as_f64().is_none_or(|x| Some(x) != usual.as_f64()) {
            return Err(Error::unsupported(format!("Nomic BERT with `{name}` set to {found}")));
        }
    }
    // Dynamic scaling starts past the trained length, which no input passes.
    match k.raw("rope_parameters.rope_type").as_str() {
        None | Some("default" | "dynamic") => Ok(()),
        Some(other) => Err(Error::unsupported(format!("the rope scaling {other:?}"))),
    }
}

impl Family for NomicBert {
    const CLASSES: &'static [Class] =
        &[Class { name: "NomicBertModel", model_type: "nomic_bert", architecture: "nomic-bert" }];
    type Weights<W> = Weights<W>;

    fn config(k: &mut Keys) -> Result<NomicBert, Error> {
        const BASE: (&str, &str) = ("rope_parameters.rope_theta", "rope.freq_base");
        k.follow_publishers_code();
        refuse_variants(k)?;
        for (usual, other) in SPELLINGS.iter() {
            k.respell(usual, other);
        }
        let trunk = EncoderTrunk::read(k, 2048, Activation::Silu)?;
        let token_types = bert::token_types(k, trunk.hidden)?;
        let head = k.record("attention.key_length", trunk.hidden / trunk.heads);
        k.record("attention.value_length", head);
        k.require("head_dim", "rope.dimension_count", head)?;
        let base: f32 = k.get_or(BASE.0, BASE.1, 1000.0)?;
        if base < 1.0 {
            return Err(k.invalid(BASE.0, BASE.1, base, "at least 1"));
        }
        let pooling =
            Pooling::read(k)?.filter(|pooling| *pooling != Pooling::Mean).unwrap_or(Pooling::NestedMean);
        Ok(NomicBert { trunk, token_types, rope: Rope::new(Pairs::Halves, head, base), pooling })
    }

    fn outline(&self) -> Outline {
        self.trunk.outline(self.pooling)
    }

    #[rustfmt::skip]
    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Weights<W>, Error> {
        let c = &self.trunk;
        let d = c.hidden;
        let f = c.ffn;
        // The frequencies follow from the config, and an embedding does not use the pooler.
        t.skip(".rotary_emb.inv_freq");
        t.skip("pooler.dense.");
        Ok(Weights {
            embed:       t.weight("embeddings.word_embeddings", "token_embd", [c.vocab, d], Embedding)?,
            token_types: Some(t.weight("embeddings.token_type_embeddings", "token_types", [self.token_types, d], Precise)?),
            positions: Positions::Rope(self.rope.clone()),
            embed_norm: LayerNorm::claim(t, "emb_ln", "token_embd_norm", d)?,
            blocks: t.repeat(c.layers, "encoder.layers", "blk", |t| Ok(Block {
                qkv: Qkv::Fused(t.linear("attn.Wqkv",     "attn_qkv",    [3 * d, d], AttnV,   Keep, false)?),
                out:            t.linear("attn.out_proj", "attn_output", [d, d],     AttnOut, Keep, false)?,
                up:             t.linear("mlp.fc11",      "ffn_up",      [f, d],     FfnUp,   Keep, false)?,
                gate:      Some(t.weight("mlp.fc12",      "ffn_gate",    [f, d],     FfnGate)?),
                down:           t.linear("mlp.fc2",       "ffn_down",    [d, f],     FfnDown, Keep, false)?,
                attn_norm: LayerNorm::claim(t, "norm1", "attn_output_norm",  d)?,
                ffn_norm:  LayerNorm::claim(t, "norm2", "layer_output_norm", d)?,
            }))?,
            classifier: None,
        })
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Weights<Weight>) -> Value<'g> {
        bert::forward(g, &self.trunk, weights, None)
    }
}
