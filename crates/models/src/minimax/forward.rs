//! The forward pass. It runs once, at load.

use hf2q_graph::{Builder, Mask, Routing, Score, Tap, Value, Weight};

use super::MiniMax;
use super::tensors::Weights;
use crate::blocks::{ATTENTION, FFN, Gating};

pub fn forward<'g>(g: &'g Builder, c: &MiniMax, w: &Weights<Weight>) -> Value<'g> {
    let eps = c.trunk.eps;
    let mut x = g.embed(&w.head.embed).tapped(Tap::Embedding);
    for (i, b) in w.blocks.iter().enumerate() {
        let (q, k, v) = b.attn.apply(x.rms_norm(&b.attn_norm, eps));
        // These norms span all the heads.
        let q = q.rms_norm(&b.q_norm, eps).heads(c.heads.q).rope(&w.rope);
        let k = k.rms_norm(&b.k_norm, eps).heads(c.heads.kv).rope(&w.rope);
        let attended = q.attend(g.kv_cache(k, v.heads(c.heads.kv)), Mask::Causal);
        x += b.attn.out.apply(attended).tapped(Tap::Stage(i, ATTENTION));

        let h = x.rms_norm(&b.ffn_norm, eps);
        let routing =
            Routing { score: Score::Sigmoid, bias: Some(b.bias.clone()), ..Routing::top(c.mixture.chosen) };
        x += b.experts.apply(h, h.matmul(&b.router).route(routing), Gating::SILU).tapped(Tap::Stage(i, FFN));
        g.tap(Tap::Block(i), x);
    }
    w.head.logits(x.output_rows())
}
