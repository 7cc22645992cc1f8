//! The forward pass. It runs once, at load.

use hf2q_graph::{Builder, Tap, Value, Weight};

use super::Llama;
use super::tensors::Weights;
use crate::blocks::{ATTENTION, FFN, Gating};

pub fn forward<'g>(g: &'g Builder, c: &Llama, w: &Weights<Weight>) -> Value<'g> {
    let mut x = g.embed(&w.head.embed).tapped(Tap::Embedding);
    for (i, b) in w.blocks.iter().enumerate() {
        let (q, k, v) = b.attn.apply(x.rms_norm(&b.attn_norm, c.trunk.eps));
        let q = q.heads(c.heads.q).rope(&w.rope);
        let k = k.heads(c.heads.kv).rope(&w.rope);
        let attended = q.attend(g.kv_cache(k, v.heads(c.heads.kv)), c.mask);
        x += b.attn.out.apply(attended).tapped(Tap::Stage(i, ATTENTION));

        x += b.ffn.apply(x.rms_norm(&b.ffn_norm, c.trunk.eps), Gating::SILU).tapped(Tap::Stage(i, FFN));
        g.tap(Tap::Block(i), x);
    }
    w.head.logits(x.output_rows())
}
