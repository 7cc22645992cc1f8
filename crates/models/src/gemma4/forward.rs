//! The forward pass. It runs once, at load.

use std::f32::consts::FRAC_1_SQRT_2;
use std::iter::zip;

use hf2q_graph::{Builder, Key, KvCache, Mask, Routing, Tap, Value, Weight};

use super::Gemma4;
use super::tensors::{ExpertBranch, KvSource, PerLayerEmbedding, Weights};
use crate::blocks::{ATTENTION, FFN, Gating};

pub fn forward<'g>(g: &'g Builder, c: &Gemma4, w: &Weights<Weight>) -> Value<'g> {
    let x = (g.embed(&w.head.embed) * root(c.trunk.hidden)).tapped(Tap::Embedding);
    let logits = w.head.logits(layers(x, c, w, Vec::new()).output_rows());
    match c.soft_cap {
        Some(cap) if c.trunk.pooling.is_none() => logits.soft_cap(cap),
        _ => logits,
    }
}

/// `kv_caches` is empty, or has another model's KV cache for each layer.
pub fn layers<'g>(
    mut x: Value<'g>,
    c: &Gemma4,
    w: &Weights<Weight>,
    mut kv_caches: Vec<KvCache>,
) -> Value<'g> {
    let g = x.builder();
    let eps = c.trunk.eps;
    let embeddings = w.per_layer.as_ref().map(|w| per_layer_embeddings(x, c, w));
    for (i, (layer, b)) in zip(&c.layers, &w.blocks).enumerate() {
        let rope = if layer.mask == Mask::Causal { &w.full_rope } else { &c.sliding_rope };
        let h = x.rms_norm(&b.attn_norm, eps);
        let q = h.matmul(&b.q);
        kv_caches.push(match &b.kv_source {
            KvSource::Borrowed { layer } => kv_caches[*layer],
            KvSource::Own { k, k_norm, v } => {
                let k = h.matmul(k).heads(layer.heads.kv);
                let v = v.as_ref().map_or(k, |v| h.matmul(v).heads(layer.heads.kv));
                g.kv_cache(k.rms_norm(k_norm, eps).rope(rope), v.rms(eps))
            }
        });
        let q = q.heads(layer.heads.q).rms_norm(&b.q_norm, eps).rope(rope);
        let attended = q.attend_scaled(kv_caches[i], layer.mask, 1.0).matmul(&b.out);
        x += attended.tapped(Tap::Stage(i, ATTENTION)).rms_norm(&b.post_attn_norm, eps);

        let mut f = b.ffn.apply(x.rms_norm(&b.ffn_norm, eps), Gating::GELU).tapped(Tap::Stage(i, FFN));
        if let Some(branch) = &b.experts {
            let routed = experts(x, branch, eps).tapped(Tap::Stage(i, "experts"));
            f = f.rms_norm(&branch.post_dense_norm, eps) + routed.rms_norm(&branch.post_norm, eps);
        }
        x += f.rms_norm(&b.post_ffn_norm, eps);

        if let Some(input) = &b.per_layer
            && let Some(embeddings) = embeddings
        {
            let own = embeddings.slice(i * c.per_layer..(i + 1) * c.per_layer);
            x += Gating::GELU.apply(x.matmul(&input.gate), own).matmul(&input.out).rms_norm(&input.norm, eps);
        }
        x = x * b.scale.as_ref().map_or(1.0, |scale| scale.decode()[0]);
        g.tap(Tap::Block(i), x);
    }
    x
}

/// The router reads the residual, and not the experts' input.
fn experts<'g>(x: Value<'g>, w: &ExpertBranch<Weight>, eps: f32) -> Value<'g> {
    let logits = x.rms_norm(&w.router_gain, eps).matmul(&w.router) * root(x.width()).recip();
    let route = logits.route(Routing { expert_scales: Some(w.scales.clone()), ..Routing::top(w.chosen) });
    w.experts.apply(x.rms_norm(&w.norm, eps), route, Gating::GELU)
}

/// Every layer's embedding, side by side: half from a table, and half from the token's main embedding.
fn per_layer_embeddings<'g>(x: Value<'g>, c: &Gemma4, w: &PerLayerEmbedding<Weight>) -> Value<'g> {
    let projected = x.matmul(&w.projection) * root(c.trunk.hidden).recip();
    let projected = projected.heads(c.trunk.layers).rms_norm(&w.norm, c.trunk.eps).heads(1);
    (projected + x.builder().look_up(&w.table, Key::Token) * root(c.per_layer)) * FRAC_1_SQRT_2
}

pub fn root(width: usize) -> f32 {
    (width as f32).sqrt()
}
