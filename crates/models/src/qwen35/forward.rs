//! The forward pass. It runs once, at load.

use hf2q_graph::{Activation, Builder, DeltaRule, KvCache, Mask, Rope, Tap, Value, Weight};

use super::Qwen35;
use super::config::DeltaNetConfig;
use super::tensors::{AttentionWeights, DeltaNet, Mixer, Weights};
use crate::blocks::{ATTENTION, FFN};

pub fn forward<'g>(g: &'g Builder, c: &Qwen35, w: &Weights<Weight>) -> Value<'g> {
    let mut x = g.embed(&w.head.embed).tapped(Tap::Embedding);
    for (i, b) in w.blocks.iter().enumerate() {
        let h = x.rms_norm(&b.mixer_norm, c.trunk.eps);
        let mixed = match &b.mixer {
            Mixer::Attention(mixer) => attention(h, c, mixer, &w.rope, Mask::Causal, |k, v| g.kv_cache(k, v)),
            Mixer::DeltaNet(mixer) => delta_net(h, c, mixer),
        };
        x += mixed.tapped(Tap::Stage(i, ATTENTION));
        x += b.ffn.apply(x.rms_norm(&b.ffn_norm, c.trunk.eps)).tapped(Tap::Stage(i, FFN));
        g.tap(Tap::Block(i), x);
    }
    w.head.logits(x.output_rows())
}

/// `store` puts the keys and values into a KV cache.
pub fn attention<'g>(
    h: Value<'g>,
    c: &Qwen35,
    w: &AttentionWeights<Weight>,
    rope: &Rope,
    mask: Mask,
    store: impl FnOnce(Value, Value) -> KvCache,
) -> Value<'g> {
    let dim = c.heads.dim;
    let eps = c.trunk.eps;
    let (q_and_gate, k, v) = w.projections.apply(h);
    let q_and_gate = q_and_gate.heads(c.heads.q);
    let q = q_and_gate.slice(0..dim).rms_norm(&w.q_norm, eps).rope(rope);
    let k = k.heads(c.heads.kv).rms_norm(&w.k_norm, eps).rope(rope);
    let attended = q.attend(store(k, v.heads(c.heads.kv)), mask);
    w.projections.out.apply(q_and_gate.slice(dim..2 * dim).gate(Activation::Sigmoid, attended))
}

fn delta_net<'g>(h: Value<'g>, c: &Qwen35, w: &DeltaNet<Weight>) -> Value<'g> {
    let DeltaNetConfig { key_heads, value_heads, key_dim, value_dim, .. } = c.delta;
    let decay_rate = w.decay_rate.clone();
    let decay_bias = w.decay_bias.clone();
    let rule = DeltaRule { key_heads, value_heads, key_dim, value_dim, decay_rate, decay_bias };
    let [qkv, gate, alpha, beta] = [&w.qkv, &w.gate, &w.alpha, &w.beta].map(|weight| h.matmul(weight));
    let recalled = qkv.conv_silu(&w.conv).delta_rule(alpha, beta, rule);
    gate.gate(Activation::Silu, recalled.rms_norm(&w.norm, c.trunk.eps)).matmul(&w.out)
}
