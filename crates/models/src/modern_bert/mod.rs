//! ModernBERT: a pre-norm encoder with a rope, a gated FFN and no biases. Two layers of three see only a window on both
//! sides.

mod classifier;
mod config;

pub use config::ModernBert;
use hf2q_graph::{Builder, Graph, Mask, Tap, Value, Weight};

use crate::Error;
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::outline::Outline;
use crate::spec::TensorRole::{AttnOut, AttnV, Embedding, FfnDown, FfnUp, Norm};
use crate::tensors::Tensors;

pub struct Weights<W> {
    embed: W,
    embed_norm: W,
    blocks: Vec<Block<W>>,
    norm: W,
    classifier: Option<classifier::Weights<W>>,
}

struct Block<W> {
    /// The first layer has none.
    attn_norm: Option<W>,
    qkv: [W; 3],
    out: W,
    ffn_norm: W,
    gate_up: [W; 2],
    down: W,
}

impl Family for ModernBert {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "ModernBertModel", model_type: "modernbert", architecture: "modern-bert" },
        Class { name: "ModernBertForMaskedLM", model_type: "modernbert", architecture: "modern-bert" },
        Class { name: "ModernBertForSequenceClassification", model_type: "modernbert", architecture: "modern-bert" },
    ];
    type Weights<W> = Weights<W>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        config::config(k)
    }

    fn outline(&self) -> Outline {
        self.trunk.outline(self.pooling)
    }

    #[rustfmt::skip]
    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Weights<W>, Error> {
        let c = &self.trunk;
        let d = c.hidden;
        let f = c.ffn;
        t.alias("", "model.");
        // The head of pre-training.
        for skipped in ["head.dense.", "head.norm.", "decoder."] {
            t.skip(skipped);
        }
        Ok(Weights {
            embed:      t.weight("embeddings.tok_embeddings", "token_embd",      [c.vocab, d], Embedding)?,
            embed_norm: t.weight("embeddings.norm",           "token_embd_norm", [d],          Norm)?,
            blocks: t.repeat(c.layers, "layers", "blk", |t| Ok(Block {
                attn_norm: (t.layer() > 0).then(|| t.weight("attn_norm", "attn_norm", [d], Norm)).transpose()?,
                qkv:      t.claim_split(t.spec("attn.Wqkv", "attn_qkv", [3 * d, d], AttnV), [d; 3])?,
                out:      t.weight("attn.Wo", "attn_output", [d, d], AttnOut)?,
                ffn_norm: t.weight("mlp_norm", "ffn_norm", [d], Norm)?,
                gate_up:  t.claim_split(t.spec("mlp.Wi", "ffn_up", [2 * f, d], FfnUp), [f; 2])?,
                down:     t.weight("mlp.Wo", "ffn_down", [d, f], FfnDown)?,
            }))?,
            norm: t.weight("final_norm", "output_norm", [d], Norm)?,
            classifier: self.classifier.as_ref().map(|classifier| classifier.describe(t, d)).transpose()?,
        })
    }

    fn after_pooling(&self, w: &Weights<Weight>) -> Option<Graph> {
        Some(self.classifier.as_ref()?.graph(&self.trunk, w.classifier.as_ref()?))
    }

    fn forward<'g>(&self, g: &'g Builder, w: &Weights<Weight>) -> Value<'g> {
        let c = &self.trunk;
        let norm = |x: Value<'g>, gain: &Weight| x.layer_norm(gain, None, c.eps);
        let mut x = norm(g.embed(&w.embed), &w.embed_norm).tapped(Tap::Embedding);
        for (i, b) in w.blocks.iter().enumerate() {
            let mask = self.masks[i];
            let rope = if mask == Mask::Whole { &self.full_rope } else { &self.sliding_rope };
            let h = b.attn_norm.as_ref().map_or(x, |gain| norm(x, gain));
            let [q, k, v] = b.qkv.each_ref().map(|matrix| h.matmul(matrix).heads(c.heads));
            x += q.rope(rope).attend(g.kv_cache(k.rope(rope), v), mask).matmul(&b.out);

            let h = norm(x, &b.ffn_norm);
            let [gate, up] = b.gate_up.each_ref().map(|matrix| h.matmul(matrix));
            x += gate.gate(c.activation, up).matmul(&b.down);
            g.tap(Tap::Block(i), x);
        }
        norm(x.output_rows(), &w.norm)
    }
}
