//! The forward pass. It runs once, at load.

use hf2q_graph::{Builder, Mask, Tap, Value, Weight};

use super::Qwen3;
use super::tensors::Weights;
use crate::blocks::{ATTENTION, FFN};

pub fn forward<'g>(g: &'g Builder, c: &Qwen3, w: &Weights<Weight>) -> Value<'g> {
    let eps = c.trunk.eps;
    let norm = |heads: Value<'g>, gain: &Option<Weight>| {
        gain.as_ref().map_or(heads, |gain| heads.rms_norm(gain, eps))
    };
    // An image's row holds its embedding, and then the tower's features.
    let input = g.embed_with(&w.head.embed, c.features * c.trunk.hidden);
    let hidden = c.trunk.hidden;
    let part =
        |nth: usize| if c.features > 0 { input.slice(nth * hidden..(nth + 1) * hidden) } else { input };
    let mut x = part(0).tapped(Tap::Embedding);
    for (i, b) in w.blocks.iter().enumerate() {
        let (q, k, v) = b.attn.apply(x.rms_norm(&b.attn_norm, eps));
        let q = norm(q.heads(c.heads.q), &b.q_norm).rope(&w.rope);
        let k = norm(k.heads(c.heads.kv), &b.k_norm).rope(&w.rope);
        let attended = q.attend(g.kv_cache(k, v.heads(c.heads.kv)), Mask::Causal);
        x += b.attn.out.apply(attended).tapped(Tap::Stage(i, ATTENTION));

        x += b.ffn.apply(x.rms_norm(&b.ffn_norm, eps)).tapped(Tap::Stage(i, FFN));
        g.tap(Tap::Block(i), x);
        if i < c.features {
            x += part(i + 1);
        }
    }
    w.head.logits(x.output_rows())
}
