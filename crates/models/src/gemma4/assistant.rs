//! Gemma 4's assistant: a narrow Gemma that has only queries, and attends to its target's keys and values.

use hf2q_graph::{Graph, Key, KvCacheShape, Mask, Tap, Weight};

use super::config::{self, LayerConfig};
use super::{Gemma4, forward, tensors};
use crate::Error;
use crate::blocks::NORMED;
use crate::class::Class;
use crate::drafting::{DraftStyle, DraftTarget, DrafterFamily, Drafting, NEXT_STATE, wrong_target};
use crate::keys::{Keys, MAX_WIDTH};
use crate::outline::Outline;
use crate::spec::TensorRole::Matrix;
use crate::tensors::Tensors;

pub struct Assistant {
    gemma: Gemma4,
    target_hidden: usize,
}

pub struct Weights<W> {
    gemma: tensors::Weights<W>,
    narrow: W,
    widen: W,
}

impl DrafterFamily for Assistant {
    const CLASSES: &'static [Class] = &[config::ASSISTANT];
    type Weights<W> = Weights<W>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        k.assume("hidden_size_per_layer_input", 0);
        k.respell("num_kv_shared_layers", "num_hidden_layers");
        let mut gemma = config::config(k)?;
        k.require("", "nextn_predict_layers", gemma.trunk.layers)?;
        k.record("nextn_predict_layers", gemma.trunk.layers);
        for layer in &mut gemma.layers {
            if layer.borrows_from.is_none() || layer.mask == Mask::Window(1) || gemma.per_layer > 0 {
                return Err(Error::unsupported("an assistant with a memory of its own"));
            }
            // Its own token takes a place in the window, and has no entry.
            if let Mask::Window(window) = &mut layer.mask {
                *window -= 1;
            }
        }
        let target_hidden = k.count("backbone_hidden_size", "embedding_length_out", Some(1536), MAX_WIDTH)?;
        Ok(Self { gemma, target_hidden })
    }

    fn outline(&self) -> Outline {
        self.gemma.trunk.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Weights<W>, Error> {
        // These only pick which logits to compute, and all are computed.
        t.skip("masked_emb");
        let own = self.gemma.trunk.hidden;
        let wide = self.target_hidden;
        Ok(Weights {
            gemma: tensors::weights(t, &self.gemma)?,
            narrow: t.weight("pre_projection", "nextn.pre_projection", [own, 2 * wide], Matrix)?,
            widen: t.weight("post_projection", "nextn.post_projection", [wide, own], Matrix)?,
        })
    }

    fn attach(&self, w: &Weights<Weight>, target: DraftTarget) -> Result<Option<Drafting>, Error> {
        let [embed, _] = target.tables(self.target_hidden)?;
        target.require(NORMED, self.target_hidden)?;
        let lender = |layer| lender(layer, target.graph.kv_caches());
        let lenders = self.gemma.layers.iter().map(lender).collect::<Result<Vec<_>, _>>()?;
        let draft = Graph::build(|g| {
            let kv_caches = g.kv_caches_of(target.graph);
            let h = g.input(self.target_hidden).tapped(Tap::Named("input_hidden"));
            let e = (g.look_up(embed, Key::Token) * forward::root(self.target_hidden))
                .tapped(Tap::Named("input_embed"));
            let lent = lenders.iter().map(|&lender| kv_caches[lender]).collect();
            let x = forward::layers(e.concat(h).matmul(&w.narrow), &self.gemma, &w.gemma, lent);
            let normed = w.gemma.head.normed(x.output_rows());
            g.tap(NEXT_STATE, normed.matmul(&w.widen));
            w.gemma.head.project(normed)
        });
        let style = DraftStyle::Chain { state: NORMED, advances: false };
        Ok(Some(Drafting { target: target.graph.clone(), draft, style }))
    }
}

/// The target's last KV cache of the layer's kind.
fn lender(layer: &LayerConfig, kv_caches: &[KvCacheShape]) -> Result<usize, Error> {
    let window = if let Mask::Window(window) = layer.mask { Some(window) } else { None };
    let q = layer.heads.q;
    let dim = layer.heads.dim;
    let fits = |cache: KvCacheShape| {
        [cache.key_dim, cache.value_dim] == [dim; 2]
            && q.is_multiple_of(cache.heads)
            && cache.window >= window
    };
    let last = kv_caches.iter().rposition(|cache| cache.window.is_some() == window.is_some());
    let kind = if window.is_some() { "sliding" } else { "full" };
    last.filter(|&last| fits(kv_caches[last]))
        .ok_or_else(|| wrong_target(format!("a Gemma 4 whose {kind} layers have heads of {dim} channels")))
}
