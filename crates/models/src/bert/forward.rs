//! The forward pass. It runs once, at load.

use hf2q_graph::{Activation, Builder, Key, Mask, ScoreTerms, Tap, Value, Weight};

use super::{EncoderTrunk, Positions, Qkv, Weights};
use crate::blocks::LayerNorm;

/// `relative_bias` is that of [`ScoreTerms`], for every layer.
pub fn forward<'g>(
    g: &'g Builder,
    c: &EncoderTrunk,
    w: &Weights<Weight>,
    relative_bias: Option<&Weight>,
) -> Value<'g> {
    let norm = |x: Value<'g>, n: &LayerNorm<Weight>| n.apply(x, c.eps);
    let mut x = g.embed(&w.embed);
    if let Some(table) = &w.token_types {
        x += g.look_up(table, Key::TokenType);
    }
    if let Positions::Table(table) = &w.positions {
        x += g.look_up(table, Key::Position);
    }
    x = norm(x, &w.embed_norm).tapped(Tap::Embedding);
    for (i, b) in w.blocks.iter().enumerate() {
        let parts = match &b.qkv {
            Qkv::Apart(parts) => parts.each_ref().map(|part| part.apply(x)),
            Qkv::Fused(all) => {
                let all = all.apply(x);
                [0, 1, 2].map(|part| all.slice(part * c.hidden..(part + 1) * c.hidden))
            }
        };
        let [mut q, mut k, v] = parts.map(|part| part.heads(c.heads));
        if let Positions::Rope(rope) = &w.positions {
            q = q.rope(rope);
            k = k.rope(rope);
        }
        let terms = ScoreTerms { sinks: None, relative_bias: relative_bias.cloned() };
        x = norm(x + b.out.apply(q.attend_with(g.kv_cache(k, v), Mask::Whole, None, terms)), &b.attn_norm);

        let h = match &b.gate {
            Some(gate) => x.matmul(gate).gate(c.activation, b.up.apply(x)),
            None => b.up.apply(x).activate(c.activation),
        };
        x = norm(x + b.down.apply(h), &b.ffn_norm).tapped(Tap::Block(i));
    }
    let x = x.output_rows();
    let Some(head) = &w.classifier else { return x };
    let x = x.tapped(Tap::Named("embeddings"));
    head.output.apply(head.pooler.apply(x).activate(Activation::Tanh))
}
