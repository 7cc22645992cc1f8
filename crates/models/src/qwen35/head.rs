//! The MTP head: one attention layer that reads a token beside the model's state at the token before.
//! Its entry for that pair has the token's index, so a page depends on no token after it.

use hf2q_graph::{Graph, Key, KvCache, Mask, Rope, Tap, Value, Weight};

use super::tensors::{DraftBlock, Mixer, draft_block};
use super::{Qwen35, config, forward};
use crate::Error;
use crate::blocks::NORMED;
use crate::class::Class;
use crate::drafting::{DraftStyle, DraftTarget, DrafterFamily, Drafting, NEXT_STATE};
use crate::keys::Keys;
use crate::outline::Outline;
use crate::spec::TensorRole::Norm;
use crate::tensors::Tensors;

pub struct DraftHead(Qwen35);

pub struct Weights<W> {
    rope: Rope,
    draft: DraftBlock<W>,
    model_norm: W,
}

impl DrafterFamily for DraftHead {
    const CLASSES: &'static [Class] = &[];
    type Weights<W> = Option<Weights<W>>;

    fn config(keys: &mut Keys) -> Result<Self, Error> {
        config::config(keys).map(Self)
    }

    fn outline(&self) -> Outline {
        self.0.trunk.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Option<Weights<W>>, Error> {
        let Self(c) = self;
        // The rest of the file is the model's.
        t.skip("");
        let Some(draft) = draft_block(t, c, 0)? else { return Ok(None) };
        let model_norm = t.weight("model.norm", "output_norm", [c.trunk.hidden], Norm)?;
        Ok(Some(Weights { rope: c.rope.resolve(t)?, draft, model_norm }))
    }

    fn attach(
        &self,
        weights: &Option<Weights<Weight>>,
        target: DraftTarget,
    ) -> Result<Option<Drafting>, Error> {
        let Some(w) = weights else { return Ok(None) };
        let hidden = self.0.trunk.hidden;
        let [embed, output] = target.tables(hidden)?;
        target.require(Tap::Embedding, hidden)?;
        target.require(NORMED, hidden)?;
        let extended = target.graph.extended(target.apart, |target| {
            let g = target.builder;
            let [e, h] = [Tap::Embedding, NORMED].map(|tap| target.tapped(tap).expect("required"));
            let e = w.draft.embed.as_ref().map_or(e, |own| g.look_up(own, Key::Token));
            // Only the keys and values survive pruning.
            self.link(w, e, h.previous(), |k, v| g.kv_cache(k, v));
        });
        let draft = Graph::build(|g| {
            let cache = g.kv_caches_of(&extended)[target.graph.kv_caches().len()];
            let h = g.input(hidden).tapped(Tap::Named("input_hidden"));
            let e = g
                .look_up(w.draft.embed.as_ref().unwrap_or(embed), Key::Token)
                .tapped(Tap::Named("input_embed"));
            let next = self.link(w, e, h, |k, v| g.append(cache, k, v)).output_rows().tapped(NEXT_STATE);
            next.matmul(w.draft.output.as_ref().unwrap_or(output))
        });
        Ok(Some(Drafting {
            target: extended,
            draft,
            style: DraftStyle::Chain { state: NORMED, advances: true },
        }))
    }
}

impl DraftHead {
    fn link<'g>(
        &self,
        w: &Weights<Weight>,
        e: Value<'g>,
        h: Value<'g>,
        store: impl FnOnce(Value, Value) -> KvCache,
    ) -> Value<'g> {
        let Self(c) = self;
        let d = &w.draft;
        let b = &w.draft.block;
        let Mixer::Attention(mixer) = &b.mixer else { unreachable!("a draft block attends") };
        let normed = |x: Value<'g>, gain, name| x.rms_norm(gain, c.trunk.eps).tapped(Tap::Named(name));
        let pair = normed(e, &d.token_norm, "enorm_out").concat(normed(h, &d.state_norm, "hnorm_out"));
        let mut x = pair.matmul(&d.join).tapped(Tap::Named("eh_proj_out"));
        let h = normed(x, &b.mixer_norm, "attn_norm_out");
        x += forward::attention(h, c, mixer, &w.rope, Mask::PastFirst, store).tapped(Tap::Named("attn_out"));
        x += b.ffn.apply(normed(x, &b.ffn_norm, "post_attn_norm_out"));
        normed(
            x.tapped(Tap::Named("ffn_out")),
            d.norm.as_ref().unwrap_or(&w.model_norm),
            "shared_head_norm_out",
        )
    }
}
