//! The settings, from either file. The defaults are those of transformers.

use hf2q_graph::{HyperConnection, Pairs, Rope, Score};

use super::{saved, template};
use crate::Error;
use crate::blocks::{Gating, Mixture, Trunk};
use crate::heads::{Heads, MAX_HEAD_DIM, MAX_HEADS};
use crate::keys::{Keys, MAX_WIDTH};
use crate::rope::{self, RopeSettings};

/// Blocks of this many tokens overlap, and an indexer chooses among them.
pub const INDEXED_RATIO: usize = 4;
const RATIOS: [usize; 3] = [0, INDEXED_RATIO, 128];
const MAX_SELECTED: usize = 1 << 14;
const MAX_SMALL_COUNT: usize = 1 << 8;

#[derive(Debug)]
pub struct DeepSeek4 {
    pub trunk: Trunk,
    pub layers: Vec<LayerConfig>,
    pub streams: Streams,
    pub heads: Heads,
    pub q_rank: usize,
    pub output_groups: usize,
    pub output_rank: usize,
    pub window: usize,
    /// For layers that have only their window.
    pub window_rope: Rope,
    pub compressed_rope: RopeSettings,
    pub indexer: IndexerConfig,
    pub mixture: Mixture,
    pub shared_experts: usize,
    pub normalise: bool,
    pub expert_scale: f32,
}

#[derive(Clone, Copy, Debug)]
pub struct LayerConfig {
    /// The tokens in a compressed entry, or 0 if there are none.
    pub ratio: usize,
    /// Whether a table gives each token its experts.
    pub hashed: bool,
    pub routed_gating: Gating,
    pub shared_gating: Gating,
}

#[derive(Clone, Copy, Debug)]
pub struct Streams {
    pub count: usize,
    pub iterations: usize,
    pub eps: f32,
}

#[derive(Clone, Copy, Debug)]
pub struct IndexerConfig {
    pub heads: usize,
    pub dim: usize,
    pub selected: usize,
}

/// A GGUF file that has `draft_blocks` counts them among its layers.
pub fn config(k: &mut Keys, draft_blocks: usize) -> Result<DeepSeek4, Error> {
    const GROUPS: (&str, &str) = ("o_groups", "attention.output_group_count");
    k.assume("head_dim", 512);
    k.assume("swiglu_limit", 10.0);
    saved::respell(k)?;
    let template = template::of(k)?;
    k.record_key("tokenizer.chat_template", template);
    k.require("topk_method", "", "noaux_tc".to_owned())?;
    // A model's file may count a draft block that it lacks. One that it has is refused by its tensors.
    k.pass_over("", "nextn_predict_layers");
    Gating::SILU.require(k, "hidden_act")?;
    Mixture::require_score(k, Score::SqrtSoftplus)?;

    let mut trunk = Trunk::read(k, 1 << 20)?;
    if !k.is_gguf() {
        trunk.layers = k.record("block_count", trunk.layers + draft_blocks);
    }
    let heads = Heads::read(k, trunk.hidden, Some(1))?;
    if heads.kv != 1 {
        return Err(Error::unsupported(format!("latent attention with {} key heads", heads.kv)));
    }
    let output_groups = k.count(GROUPS.0, GROUPS.1, Some(8), MAX_HEADS)?;
    if !(heads.q * heads.dim).is_multiple_of(output_groups) {
        return Err(k.invalid(GROUPS.0, GROUPS.1, output_groups, "a divisor of the width of all the heads"));
    }
    let streams = streams(k)?;
    let indexer = indexer(k)?;
    let width = k.record("embedding_length_out", streams.count * trunk.hidden);
    k.require("", "embedding_length_out", width)?;
    let (window_rope, compressed_rope) = ropes(k, heads.dim.min(indexer.dim), trunk.context)?;
    Ok(DeepSeek4 {
        trunk,
        layers: layers(k, trunk.layers)?,
        streams,
        heads,
        q_rank: k.count("q_lora_rank", "attention.q_lora_rank", Some(1024), MAX_WIDTH)?,
        output_groups,
        output_rank: k.count("o_lora_rank", "attention.output_lora_rank", Some(1024), MAX_WIDTH)?,
        window: k.count("sliding_window", "attention.sliding_window", Some(128), MAX_SELECTED)?,
        window_rope,
        compressed_rope,
        indexer,
        mixture: Mixture::read(k, ["n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"])?,
        shared_experts: k.count("n_shared_experts", "expert_shared_count", Some(1), MAX_SMALL_COUNT)?,
        normalise: k.get_or("norm_topk_prob", "expert_weights_norm", true)?,
        expert_scale: k.get_or("routed_scaling_factor", "expert_weights_scale", 1.5)?,
    })
}

fn layers(k: &mut Keys, count: usize) -> Result<Vec<LayerConfig>, Error> {
    const KEYS: (&str, &str) = ("compress_ratios", "attention.compress_ratios");
    // The list goes on past the layers, with the draft block's ratio.
    k.get::<Vec<usize>>(KEYS.0, KEYS.1)?;
    let ratios: Vec<usize> = k.by_layer(KEYS.0, KEYS.1, count)?.unwrap_or_default();
    if let Some(ratio) = ratios.iter().find(|ratio| !RATIOS.contains(ratio)) {
        return Err(Error::unsupported(format!("a compression ratio of {ratio}")));
    }
    let hashed = k.peek("num_hash_layers", "hash_layer_count")?.unwrap_or(3).min(count);
    k.record("hash_layer_count", hashed);
    let mut limits = |gguf: &str, default: Vec<f32>| -> Result<Vec<f32>, Error> {
        let limits = k.by_layer("swiglu_limit", gguf, count)?.unwrap_or(default);
        Ok(k.record(gguf, limits))
    };
    let routed = limits("swiglu_clamp_exp", vec![0.0; count])?;
    let shared = limits("swiglu_clamp_shexp", routed.clone())?;
    let gating = |limit: f32| if limit > 0.0 { Gating::Limited(limit) } else { Gating::SILU };
    let layer = |index: usize| LayerConfig {
        ratio: ratios[index],
        hashed: index < hashed,
        routed_gating: gating(routed[index]),
        shared_gating: gating(shared[index]),
    };
    Ok((0..count).map(layer).collect())
}

fn streams(k: &mut Keys) -> Result<Streams, Error> {
    Ok(Streams {
        count: k.count("hc_mult", "hyper_connection.count", Some(4), HyperConnection::MAX_STREAMS)?,
        iterations: k.count(
            "hc_sinkhorn_iters",
            "hyper_connection.sinkhorn_iterations",
            Some(20),
            MAX_SMALL_COUNT,
        )?,
        eps: k.get_or("hc_eps", "hyper_connection.epsilon", 1e-6)?,
    })
}

fn indexer(k: &mut Keys) -> Result<IndexerConfig, Error> {
    const DIM: (&str, &str) = ("index_head_dim", "attention.indexer.key_length");
    let dim = k.count(DIM.0, DIM.1, Some(128), MAX_HEAD_DIM)?;
    if !dim.is_multiple_of(2) {
        return Err(k.invalid(DIM.0, DIM.1, dim, "even, since the rope turns pairs of channels"));
    }
    Ok(IndexerConfig {
        heads: k.count("index_n_heads", "attention.indexer.head_count", Some(64), MAX_HEADS)?,
        dim,
        selected: k.count("index_topk", "attention.indexer.top_k", Some(512), MAX_SELECTED)?,
    })
}

/// Only the layers that compress have a scaled rope.
fn ropes(k: &mut Keys, narrowest_head: usize, context: usize) -> Result<(Rope, RopeSettings), Error> {
    const CHANNELS: &str = "qk_rope_head_dim";
    let given = k.peek(CHANNELS, rope::CHANNELS)?.unwrap_or(64);
    let channels = RopeSettings::channels(k, CHANNELS, given, narrowest_head)?;
    let window = rope::finite(Rope::new(Pairs::Adjacent, channels, RopeSettings::base(k)?))?;
    k.require("rope_parameters.attention_factor", rope::YARN_GAIN, 1.0)?;
    let base = k.get_or("compress_rope_theta", "attention.compress_rope_freq_base", 160_000.0)?;
    Ok((window, RopeSettings::stretched(k, Pairs::Adjacent, channels, base, context)?))
}
