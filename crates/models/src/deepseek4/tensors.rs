//! The tensors: source name, GGUF name, shape as [outputs, inputs], and role.

use hf2q_graph::Rope;

use super::DeepSeek4;
use super::config::{INDEXED_RATIO, LayerConfig};
use crate::Error;
use crate::blocks::{ExpertLayout, Experts, LmHead, Mlp};
use crate::origin::Map;
use crate::spec::TensorRole::{Bias, ExpertTable, Matrix, Norm, Router};
use crate::tensors::Tensors;

const EXPERTS: ExpertLayout = ExpertLayout {
    source: "ffn.experts",
    matrices: ExpertLayout::NUMBERED_MATRICES,
    packed: false,
    fused: false,
    ..ExpertLayout::USUAL
};
const SHARED_EXPERT: [&str; 3] = ["ffn.shared_experts.w1", "ffn.shared_experts.w3", "ffn.shared_experts.w2"];

pub struct Weights<W> {
    pub compressed_rope: Rope,
    pub head: LmHead<W>,
    pub head_connection: HyperWeights<W>,
    pub blocks: Vec<Block<W>>,
}

/// What decides how the streams are read and written.
pub struct HyperWeights<W> {
    pub logits: W,
    pub base: W,
    pub scales: W,
}

pub struct Block<W> {
    pub attn_connection: HyperWeights<W>,
    pub attn_norm: W,
    pub attn: AttentionWeights<W>,
    pub ffn_connection: HyperWeights<W>,
    pub ffn_norm: W,
    pub ffn: Ffn<W>,
}

pub struct AttentionWeights<W> {
    pub q_a: W,
    pub q_norm: W,
    pub q_b: W,
    pub kv: W,
    pub kv_norm: W,
    pub sinks: W,
    pub out_a: W,
    pub out_b: W,
    pub compressor: Option<Compressor<W>>,
    pub indexer: Option<Indexer<W>>,
}

pub struct Compressor<W> {
    pub values: W,
    pub scores: W,
    /// Added to a token's scores, by its place in its block.
    pub place_scores: W,
    pub norm: W,
}

pub struct Indexer<W> {
    pub q: W,
    pub shares: W,
    pub compressor: Compressor<W>,
}

pub struct Ffn<W> {
    pub router: W,
    pub choice: ExpertChoice<W>,
    pub experts: Experts<W>,
    pub shared: Mlp<W>,
}

pub enum ExpertChoice<W> {
    ByToken { table: W },
    ByScore { bias: W },
}

pub fn weights<W>(t: &mut Tensors<W>, c: &DeepSeek4) -> Result<Weights<W>, Error> {
    // The draft block has a file of its own. The others belong to an image tower.
    for part in ["mtp.", "vision.", "aligner.", "image_"] {
        t.skip(part);
    }
    // transformers saves these names.
    t.alias("embed.", "embed_tokens.");
    t.alias("hc_head_", "hc_head.hc_");
    t.alias("attn.kv_norm.", "attn.norm.");
    t.alias("", "model.");
    Ok(Weights {
        compressed_rope: c.compressed_rope.resolve(t)?,
        head: c.trunk.head_from(t, ["embed", "head"], ["norm", "output_norm"], Map::Keep)?,
        head_connection: connection(t, c, "hc_head", "output_hc", false)?,
        blocks: t.repeat(c.trunk.layers, "layers", "blk", |t| block(t, c, c.layers[t.layer()]))?,
    })
}

pub fn block<W>(t: &mut Tensors<W>, c: &DeepSeek4, layer: LayerConfig) -> Result<Block<W>, Error> {
    Ok(Block {
        attn_connection: connection(t, c, "hc_attn", "hc_attn", true)?,
        attn_norm: t.weight("attn_norm", "attn_norm", [c.trunk.hidden], Norm)?,
        attn: attention(t, c, layer.ratio)?,
        ffn_connection: connection(t, c, "hc_ffn", "hc_ffn", true)?,
        ffn_norm: t.weight("ffn_norm", "ffn_norm", [c.trunk.hidden], Norm)?,
        ffn: ffn(t, c, layer)?,
    })
}

/// One that `writes` also has shares for its block's result, and for carrying each stream into each.
#[rustfmt::skip]
pub fn connection<W>(t: &mut Tensors<W>, c: &DeepSeek4, source: &str, name: &str, writes: bool) -> Result<HyperWeights<W>, Error> {
    let n = c.streams.count;
    let wide = c.streams.count * c.trunk.hidden;
    let (shares, scales) = if writes { (n * (n + 2), 3) } else { (n, 1) };
    Ok(HyperWeights {
        logits: t.exact(&format!("{source}_fn"),    &format!("{name}_fn.weight"),    [shares, wide], Matrix)?,
        base:   t.exact(&format!("{source}_base"),  &format!("{name}_base.weight"),  [shares],       Bias)?,
        scales: t.exact(&format!("{source}_scale"), &format!("{name}_scale.weight"), [scales],       Norm)?,
    })
}

#[rustfmt::skip]
fn attention<W>(t: &mut Tensors<W>, c: &DeepSeek4, ratio: usize) -> Result<AttentionWeights<W>, Error> {
    let d = c.trunk.hidden;
    let r = c.q_rank;
    let h = c.heads.dim;
    let all = c.heads.q * c.heads.dim;
    let narrow = c.output_groups * c.output_rank;
    let group = all / c.output_groups;
    Ok(AttentionWeights {
        q_a:        t.weight("attn.wq_a",     "attn_q_a",          [r, d],          Matrix)?,
        q_norm:     t.weight("attn.q_norm",   "attn_q_a_norm",     [r],             Norm)?,
        q_b:        t.weight("attn.wq_b",     "attn_q_b",          [all, r],        Matrix)?,
        kv:         t.weight("attn.wkv",      "attn_kv",           [h, d],          Matrix)?,
        kv_norm:    t.weight("attn.kv_norm",  "attn_kv_a_norm",    [h],             Norm)?,
        sinks:      t.exact("attn.attn_sink", "attn_sinks.weight", [c.heads.q],     Bias)?,
        out_a:      t.weight("attn.wo_a",     "attn_output_a",     [narrow, group], Matrix)?,
        out_b:      t.weight("attn.wo_b",     "attn_output_b",     [d, narrow],     Matrix)?,
        compressor: (ratio > 0).then(|| compressor(t, ["attn.compressor", "attn_compressor"], d, h, ratio)).transpose()?,
        indexer:    (ratio == INDEXED_RATIO).then(|| indexer(t, c)).transpose()?,
    })
}

#[rustfmt::skip]
fn compressor<W>(t: &mut Tensors<W>, names: [&str; 2], d: usize, h: usize, ratio: usize) -> Result<Compressor<W>, Error> {
    let [source, name] = names;
    let width = if ratio == INDEXED_RATIO { 2 * h } else { h };
    Ok(Compressor {
        values:       t.weight(&format!("{source}.wkv"),   &format!("{name}_kv"),         [width, d],     Matrix)?,
        scores:       t.weight(&format!("{source}.wgate"), &format!("{name}_gate"),       [width, d],     Matrix)?,
        place_scores: t.exact(&format!("{source}.ape"),    &format!("{name}_ape.weight"), [ratio, width], Matrix)?,
        norm:         t.weight(&format!("{source}.norm"),  &format!("{name}_norm"),       [h],            Norm)?,
    })
}

#[rustfmt::skip]
fn indexer<W>(t: &mut Tensors<W>, c: &DeepSeek4) -> Result<Indexer<W>, Error> {
    let d = c.trunk.hidden;
    let n = c.indexer.heads;
    let h = c.indexer.dim;
    Ok(Indexer {
        q:          t.weight("attn.indexer.wq_b",         "indexer.attn_q_b", [n * h, c.q_rank], Matrix)?,
        shares:     t.weight("attn.indexer.weights_proj", "indexer.proj",     [n, d],            Matrix)?,
        compressor: compressor(t, ["attn.indexer.compressor", "indexer_compressor"], d, h, INDEXED_RATIO)?,
    })
}

fn ffn<W>(t: &mut Tensors<W>, c: &DeepSeek4, layer: LayerConfig) -> Result<Ffn<W>, Error> {
    let d = c.trunk.hidden;
    let m = c.mixture;
    // Only image tokens use this bias.
    t.claim_if_there(t.exact_spec("ffn.gate.bias_vl", "exp_probs_b_vl.bias", &[m.experts], Bias), false)?;
    let choice = if layer.hashed {
        t.skip(format!("layers.{}.ffn.gate.bias", t.layer()));
        let shape = [c.trunk.vocab, m.chosen];
        let role = ExpertTable { experts: m.experts };
        ExpertChoice::ByToken { table: t.exact("ffn.gate.tid2eid", "ffn_gate_tid2eid.weight", shape, role)? }
    } else {
        ExpertChoice::ByScore { bias: t.claim(t.bias_spec("ffn.gate", "exp_probs_b", m.experts))? }
    };
    Ok(Ffn {
        router: t.weight("ffn.gate", "ffn_gate_inp", [m.experts, d], Router)?,
        choice,
        experts: Experts::describe(t, &EXPERTS, m, d)?,
        shared: Mlp::shared(t, SHARED_EXPERT, d, c.shared_experts * m.width)?,
    })
}
