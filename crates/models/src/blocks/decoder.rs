//! The pre-norm decoder and its loop. A layer is a *mixer*, which is attention unless the family has its own, and then
//! a feed-forward part.

use hf2q_graph::{Builder, Tap, Value, Weight};

use super::attention::SelfAttention;
use super::feed_forward::FeedForward;
use super::rms_norm::RmsNorm;
use super::trunk::{LmHead, Trunk};
use crate::Error;
use crate::origin::Map;
use crate::tensors::Tensors;

/// The taps inside a layer: what its attention and its feed-forward part give, before any norm that follows.
pub const ATTENTION: &str = "attention";
pub const FFN: &str = "ffn";

/// A layer's norms, each by its names in a checkpoint and in a GGUF file: the mixer's, then the feed-forward part's.
#[derive(Clone, Copy)]
pub struct LayerNorms {
    pub before: [[&'static str; 2]; 2],
    pub after: Option<[[&'static str; 2]; 2]>,
    pub map: Map,
}

impl LayerNorms {
    const INPUT: [&str; 2] = ["input_layernorm", "attn_norm"];
    const POST_ATTENTION: [&str; 2] = ["post_attention_layernorm", "post_attention_norm"];

    pub const LLAMA: Self =
        Self { before: [Self::INPUT, ["post_attention_layernorm", "ffn_norm"]], after: None, map: Map::Keep };
    /// Llama's, where a GGUF file calls the second as the checkpoint does.
    pub const GLM: Self = Self { before: [Self::INPUT, Self::POST_ATTENTION], ..Self::LLAMA };
    /// One on each side of both parts. The checkpoint stores a gain's distance from 1.
    pub const GEMMA: Self = Self {
        before: [Self::INPUT, ["pre_feedforward_layernorm", "ffn_norm"]],
        after: Some([Self::POST_ATTENTION, ["post_feedforward_layernorm", "post_ffw_norm"]]),
        map: Map::PlusOne,
    };
}

pub struct Layer<W, M = SelfAttention<W>> {
    pub mixer: M,
    pub ffn: FeedForward<W>,
    /// The mixer's norm, then the feed-forward part's.
    pub before: [RmsNorm<W>; 2],
    pub after: Option<[RmsNorm<W>; 2]>,
}

impl<W, M> Layer<W, M> {
    pub fn describe(
        t: &mut Tensors<W>,
        trunk: Trunk,
        norms: LayerNorms,
        mixer: M,
        ffn: FeedForward<W>,
    ) -> Result<Self, Error> {
        let mut norm = |names| RmsNorm::claim(t, names, trunk.hidden, norms.map, trunk.eps);
        let mut pair =
            |[first, second]: [[&'static str; 2]; 2]| Ok::<_, Error>([norm(first)?, norm(second)?]);
        Ok(Layer { mixer, ffn, before: pair(norms.before)?, after: norms.after.map(pair).transpose()? })
    }
}

/// It starts plain, and a family sets the fields in which its own differs.
pub struct Decoder<W, M = SelfAttention<W>> {
    trunk: Trunk,
    head: LmHead<W>,
    pub layers: Vec<Layer<W, M>>,
    pub embedding_scale: f32,
    /// Whether embeddings pass through a norm with no gain.
    pub norms_embedding: bool,
    /// How many of the first layers are followed by a feature of the image tower.
    pub features: usize,
    /// What multiplies each part's result before it joins the residual.
    pub residual_scale: f32,
    pub logit_scale: f32,
    /// It follows `logit_scale`.
    pub soft_cap: Option<f32>,
}

impl<W, M> Decoder<W, M> {
    /// `layer` describes the one that [`Tensors::layer`] names.
    pub fn describe(
        t: &mut Tensors<W>,
        trunk: Trunk,
        head: LmHead<W>,
        layer: impl FnMut(&mut Tensors<W>) -> Result<Layer<W, M>, Error>,
    ) -> Result<Self, Error> {
        Ok(Decoder {
            trunk,
            head,
            layers: t.repeat(trunk.layers, "model.layers", "blk", layer)?,
            embedding_scale: 1.0,
            norms_embedding: false,
            features: 0,
            residual_scale: 1.0,
            logit_scale: 1.0,
            soft_cap: None,
        })
    }
}

impl<M> Decoder<Weight, M> {
    /// `mix` applies a layer's mixer to its normed input.
    pub fn forward<'g>(&self, g: &'g Builder, mix: impl Fn(&M, Value<'g>) -> Value<'g>) -> Value<'g> {
        // An image's row holds its embedding, and then the tower's features.
        let hidden = self.trunk.hidden;
        let input = g.embed_with(&self.head.embed, self.features * hidden);
        let part = |nth: usize| {
            if self.features > 0 { input.slice(nth * hidden..(nth + 1) * hidden) } else { input }
        };
        let mut x = part(0) * self.embedding_scale;
        if self.norms_embedding {
            x = x.rms(self.trunk.eps);
        }
        g.tap(Tap::Embedding, x);

        for (i, layer) in self.layers.iter().enumerate() {
            let update = |nth: usize, result: Value<'g>| {
                layer.after.as_ref().map_or(result, |norms| norms[nth].apply(result)) * self.residual_scale
            };
            x += update(0, mix(&layer.mixer, layer.before[0].apply(x)).tapped(Tap::Stage(i, ATTENTION)));
            x += update(1, layer.ffn.apply(layer.before[1].apply(x)).tapped(Tap::Stage(i, FFN)));
            g.tap(Tap::Block(i), x);
            if i < self.features {
                x += part(i + 1);
            }
        }

        let output = self.head.logits(x.output_rows());
        if self.trunk.pooling.is_some() {
            return output;
        }
        let logits = output * self.logit_scale;
        self.soft_cap.map_or(logits, |cap| logits.soft_cap(cap))
    }
}
