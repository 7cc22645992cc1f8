//! The forward pass. It runs once, at load.

use hf2q_graph::{Activation, Builder, Tap, Value, Weight};

use super::Llama;
use super::tensors::Weights;

pub fn forward<'g>(g: &'g Builder, c: &Llama, w: &Weights<Weight>) -> Value<'g> {
    let mut x = g.embed(&w.embed);
    g.tap(Tap::Embedding, x);
    for (i, b) in w.blocks.iter().enumerate() {
        let h = x.rms_norm(&b.attn_norm, c.eps);
        let (q, k, v) = (b.q.apply(h), b.k.apply(h), b.v.apply(h));
        let q = q.heads(c.heads.q).rope(&w.rope);
        let k = k.heads(c.heads.kv).rope(&w.rope);
        x += b.out.apply(q.attend(g.log(k, v.heads(c.heads.kv)), c.mask));

        let h = x.rms_norm(&b.ffn_norm, c.eps);
        x += b.down.apply(b.gate.apply(h).gate(Activation::Silu, b.up.apply(h)));
        g.tap(Tap::Block(i), x);
    }
    x.output_rows().rms_norm(&w.norm, c.eps).matmul(w.head.as_ref().unwrap_or(&w.embed))
}
