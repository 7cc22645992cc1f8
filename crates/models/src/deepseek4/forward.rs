//! The forward pass. It runs once, at load.

use std::iter::zip;

use hf2q_graph::{
    Builder, Compressed, HyperConnection, Key, KvCache, Rope, Routing, Score, Shares, Tap, Value, Weight,
};

use super::DeepSeek4;
use super::config::{INDEXED_RATIO, LayerConfig, Streams};
use super::tensors::{AttentionWeights, Block, Compressor, ExpertChoice, Ffn, HyperWeights, Weights};
use crate::blocks::{ATTENTION, FFN};

pub fn forward<'g>(g: &'g Builder, c: &DeepSeek4, w: &Weights<Weight>) -> Value<'g> {
    let mut x = g.embed(&w.head.embed).repeat(c.streams.count).tapped(Tap::Embedding);
    for (i, (layer, b)) in zip(&c.layers, &w.blocks).enumerate() {
        let rope = if layer.ratio == 0 { &c.window_rope } else { &w.compressed_rope };
        x = block(x, c, (i, layer), b, rope, |entries| g.latent_cache(entries, 1));
    }
    w.head.logits(collapse(x.output_rows(), c, &w.head_connection))
}

/// `store` puts the recent entries into a KV cache.
pub fn block<'g>(
    x: Value<'g>,
    c: &DeepSeek4,
    (i, layer): (usize, &LayerConfig),
    b: &Block<Weight>,
    rope: &Rope,
    store: impl FnOnce(Value) -> KvCache,
) -> Value<'g> {
    let shares = connect(x, c, &b.attn_connection);
    let h = x.read_streams(shares).rms_norm(&b.attn_norm, c.trunk.eps);
    let attended = attention(h, c, &b.attn, layer.ratio, rope, store).tapped(Tap::Stage(i, ATTENTION));
    let x = x.write_streams(attended, shares);

    let shares = connect(x, c, &b.ffn_connection);
    let h = x.read_streams(shares).rms_norm(&b.ffn_norm, c.trunk.eps);
    x.write_streams(ffn(h, c, &b.ffn, layer).tapped(Tap::Stage(i, FFN)), shares).tapped(Tap::Block(i))
}

pub fn collapse<'g>(x: Value<'g>, c: &DeepSeek4, w: &HyperWeights<Weight>) -> Value<'g> {
    x.read_streams(connect(x, c, w))
}

fn connect<'g>(x: Value<'g>, c: &DeepSeek4, w: &HyperWeights<Weight>) -> Shares<'g> {
    let Streams { count: streams, iterations, eps } = c.streams;
    let connection =
        HyperConnection { streams, scales: w.scales.clone(), base: w.base.clone(), iterations, eps };
    x.rms(c.trunk.eps).matmul(&w.logits).hyper_shares(connection)
}

/// One vector for each token is the key and the value of every head.
fn attention<'g>(
    h: Value<'g>,
    c: &DeepSeek4,
    w: &AttentionWeights<Weight>,
    ratio: usize,
    rope: &Rope,
    store: impl FnOnce(Value) -> KvCache,
) -> Value<'g> {
    let eps = c.trunk.eps;
    let turn = at_end(rope, c.heads.dim);
    let low_rank = h.matmul(&w.q_a).rms_norm(&w.q_norm, eps);
    let kv = h.matmul(&w.kv);
    let q = low_rank.matmul(&w.q_b).heads(c.heads.q).rms(eps).rope(&turn);
    let recent = store(kv.rms_norm(&w.kv_norm, eps).rope(&turn));

    let compressed = match (w.compressor.as_ref().map(|w| compress(h, w, ratio, rope, eps)), &w.indexer) {
        (None, _) => Compressed::None,
        (Some(entries), None) => Compressed::All(entries),
        (Some(entries), Some(indexer)) => {
            let keys = compress(h, &indexer.compressor, ratio, rope, eps);
            let q = low_rank.matmul(&indexer.q).heads(c.indexer.heads).rope(&at_end(rope, c.indexer.dim));
            // The paper divides the scores by a constant, which changes no choice.
            Compressed::Chosen(entries, q.select(h.matmul(&indexer.shares), keys, c.indexer.selected))
        }
    };
    // The values were turned with the keys, so the result is turned back.
    let attended = q.attend_latent(recent, c.window, compressed, &w.sinks).rope(&turn.reversed());
    attended.grouped_matmul(c.output_groups, &w.out_a).matmul(&w.out_b)
}

/// Pools each block of `ratio` tokens into one entry, which has the position of the block's first token.
fn compress(h: Value, w: &Compressor<Weight>, ratio: usize, rope: &Rope, eps: f32) -> KvCache {
    let g = h.builder();
    let values = h.matmul(&w.values);
    let scores = h.matmul(&w.scores) + g.look_up(&w.place_scores, Key::Phase);
    let entries = values.compress(scores, ratio, ratio == INDEXED_RATIO).rms_norm(&w.norm, eps);
    g.latent_cache(entries.rope(&Rope { lag: ratio as u32 - 1, ..at_end(rope, entries.width()) }), ratio)
}

/// The rope on the last channels of a head.
fn at_end(rope: &Rope, head_dim: usize) -> Rope {
    Rope { first_channel: head_dim - 2 * rope.frequencies.len(), ..rope.clone() }
}

fn ffn<'g>(h: Value<'g>, c: &DeepSeek4, w: &Ffn<Weight>, layer: &LayerConfig) -> Value<'g> {
    let score = Score::SqrtSoftplus;
    let normalise = c.normalise;
    let scale = c.expert_scale;
    let routing = Routing { score, normalise, scale, ..Routing::top(c.mixture.chosen) };
    let route = match &w.choice {
        ExpertChoice::ByToken { table } => h.matmul(&w.router).route_by_token(table, routing),
        ExpertChoice::ByScore { bias } => {
            h.matmul(&w.router).route(Routing { bias: Some(bias.clone()), ..routing })
        }
    };
    w.experts.apply(h, route, layer.routed_gating) + w.shared.apply(h, layer.shared_gating)
}
