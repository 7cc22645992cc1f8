//! The tensors: source name, GGUF name, shape as [outputs, inputs], and role.

use hf2q_graph::{Mask, Rope};

use super::Gemma4;
use super::config::LayerConfig;
use crate::Error;
use crate::blocks::{ExpertLayout, Experts, FUSED_QKV, LmHead, Mixture, Mlp};
use crate::spec::TensorRole::{AttnK, AttnOut, AttnQ, AttnV, Embedding, Matrix, Norm, Router, Unquantized};
use crate::tensors::Tensors;

const EXPERTS: ExpertLayout = ExpertLayout {
    source: "experts",
    matrices: ExpertLayout::MATRICES,
    packed: true,
    fused: true,
    ..ExpertLayout::USUAL
};

pub struct Weights<W> {
    pub full_rope: Rope,
    pub head: LmHead<W>,
    pub per_layer: Option<PerLayerEmbedding<W>>,
    pub blocks: Vec<Block<W>>,
}

pub struct PerLayerEmbedding<W> {
    pub table: W,
    pub projection: W,
    pub norm: W,
}

pub struct Block<W> {
    pub attn_norm: W,
    pub q: W,
    pub q_norm: W,
    pub kv_source: KvSource<W>,
    pub out: W,
    pub post_attn_norm: W,
    pub ffn_norm: W,
    pub ffn: Mlp<W>,
    pub experts: Option<ExpertBranch<W>>,
    pub post_ffn_norm: W,
    pub per_layer: Option<PerLayerInput<W>>,
    pub scale: Option<W>,
}

/// Where a layer's keys and values come from.
pub enum KvSource<W> {
    Own { k: W, k_norm: W, v: Option<W> },
    Borrowed { layer: usize },
}

/// Experts beside the dense network. Each of the two has a norm of its own behind it.
pub struct ExpertBranch<W> {
    pub router_gain: W,
    pub router: W,
    pub scales: W,
    pub norm: W,
    pub experts: Experts<W>,
    pub post_dense_norm: W,
    pub post_norm: W,
    pub chosen: usize,
}

pub struct PerLayerInput<W> {
    pub gate: W,
    pub out: W,
    pub norm: W,
}

pub fn weights<W>(t: &mut Tensors<W>, c: &Gemma4) -> Result<Weights<W>, Error> {
    for tower in ["vision_tower.", "vision_embedder.", "embed_vision.", "audio_tower.", "embed_audio."] {
        t.skip(tower);
    }
    Ok(Weights {
        full_rope: c.full_rope.resolve(t)?,
        head: c.trunk.head(t)?,
        per_layer: (c.per_layer > 0).then(|| per_layer_embedding(t, c)).transpose()?,
        blocks: t.repeat(c.trunk.layers, "model.layers", "blk", |t| block(t, c, c.layers[t.layer()]))?,
    })
}

#[rustfmt::skip]
fn block<W>(t: &mut Tensors<W>, c: &Gemma4, layer: LayerConfig) -> Result<Block<W>, Error> {
    let d = c.trunk.hidden;
    let h = layer.heads.dim;
    let q = layer.heads.q * layer.heads.dim;
    let (queries, kv_source) = queries_and_kv_source(t, c, layer)?;
    Ok(Block {
        q: queries,
        kv_source,
        attn_norm:      t.weight("input_layernorm",            "attn_norm",           [d],    Norm)?,
        q_norm:         t.weight("self_attn.q_norm",           "attn_q_norm",         [h],    Norm)?,
        out:            t.weight("self_attn.o_proj",           "attn_output",         [d, q], AttnOut)?,
        post_attn_norm: t.weight("post_attention_layernorm",   "post_attention_norm", [d],    Norm)?,
        ffn_norm:       t.weight("pre_feedforward_layernorm",  "ffn_norm",            [d],    Norm)?,
        post_ffn_norm:  t.weight("post_feedforward_layernorm", "post_ffw_norm",       [d],    Norm)?,
        scale:          t.claim_if_there(t.exact_spec("layer_scalar", "layer_output_scale.weight", &[1], Norm), true)?,
        ffn:            Mlp::dense(t, d, layer.ffn, false)?,
        experts:        c.mixture.map(|mixture| expert_branch(t, mixture, d)).transpose()?,
        per_layer:      (c.per_layer > 0).then(|| per_layer_input(t, d, c.per_layer)).transpose()?,
    })
}

fn queries_and_kv_source<W>(
    t: &mut Tensors<W>,
    c: &Gemma4,
    layer: LayerConfig,
) -> Result<(W, KvSource<W>), Error> {
    let shape = |heads: usize| [heads * layer.heads.dim, c.trunk.hidden];
    let specs = [
        t.spec("self_attn.q_proj", "attn_q", shape(layer.heads.q), AttnQ),
        t.spec("self_attn.k_proj", "attn_k", shape(layer.heads.kv), AttnK),
        t.spec("self_attn.v_proj", "attn_v", shape(layer.heads.kv), AttnV),
    ];
    // A layer that borrows may have these all the same. Like llama.cpp, we keep them and do not use them.
    let needs_keys = layer.borrows_from.is_none();
    let needs_values = needs_keys && (!c.keys_as_values || layer.mask != Mask::Causal);
    let (q, k, v) = match t.claim_fused(&specs, &format!("{FUSED_QKV}.weight"), false)? {
        Some([q, k, v]) => (q, Some(k), Some(v)),
        None => {
            let [q, k, v] = specs;
            (t.claim(q)?, t.claim_or_do_without(k, needs_keys)?, t.claim_or_do_without(v, needs_values)?)
        }
    };
    let k_norm = t.spec("self_attn.k_norm", "attn_k_norm", [layer.heads.dim], Norm);
    let k_norm = t.claim_or_do_without(k_norm, needs_keys)?;
    let kv_source = match layer.borrows_from {
        Some(layer) => KvSource::Borrowed { layer },
        None => KvSource::Own { k: k.expect("it was required"), k_norm: k_norm.expect("it was required"), v },
    };
    Ok((q, kv_source))
}

#[rustfmt::skip]
fn expert_branch<W>(t: &mut Tensors<W>, mixture: Mixture, d: usize) -> Result<ExpertBranch<W>, Error> {
    let n = mixture.experts;
    Ok(ExpertBranch {
        router_gain:     t.exact("router.scale",                  "ffn_gate_inp.scale",  [d],    Norm)?,
        scales:          t.exact("router.per_expert_scale",       "ffn_down_exps.scale", [n],    Norm)?,
        router:          t.weight("router.proj",                  "ffn_gate_inp",        [n, d], Router)?,
        norm:            t.weight("pre_feedforward_layernorm_2",  "pre_ffw_norm_2",      [d],    Norm)?,
        post_dense_norm: t.weight("post_feedforward_layernorm_1", "post_ffw_norm_1",     [d],    Norm)?,
        post_norm:       t.weight("post_feedforward_layernorm_2", "post_ffw_norm_2",     [d],    Norm)?,
        experts:         Experts::describe(t, &EXPERTS, mixture, d)?,
        chosen:          mixture.chosen,
    })
}

#[rustfmt::skip]
fn per_layer_embedding<W>(t: &mut Tensors<W>, c: &Gemma4) -> Result<PerLayerEmbedding<W>, Error> {
    let d = c.trunk.hidden;
    let p = c.per_layer;
    let all = c.trunk.layers * c.per_layer;
    Ok(PerLayerEmbedding {
        table:      t.weight("model.embed_tokens_per_layer",     "per_layer_token_embd", [c.trunk.vocab, all], Embedding)?,
        projection: t.weight("model.per_layer_model_projection", "per_layer_model_proj", [all, d], Unquantized)?,
        norm:       t.weight("model.per_layer_projection_norm",  "per_layer_proj_norm",  [p], Norm)?,
    })
}

#[rustfmt::skip]
fn per_layer_input<W>(t: &mut Tensors<W>, d: usize, p: usize) -> Result<PerLayerInput<W>, Error> {
    Ok(PerLayerInput {
        gate: t.weight("per_layer_input_gate",      "inp_gate",  [p, d], Matrix)?,
        out:  t.weight("per_layer_projection",      "proj",      [d, p], Matrix)?,
        norm: t.weight("post_per_layer_input_norm", "post_norm", [d],    Norm)?,
    })
}
