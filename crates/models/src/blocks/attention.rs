//! Self-attention. It starts plain, and a family sets the fields in which its own differs.

use hf2q_graph::{Activation, KvCache, Mask, Rope, ScoreTerms, Value, Weight};

use super::projections::{Projections, Variation};
use super::rms_norm::RmsNorm;
use crate::Error;
use crate::heads::Heads;
use crate::origin::Map;
use crate::tensors::Tensors;

/// The usual names of the queries' norm and the keys' in a checkpoint.
pub const QK_NORMS: [&str; 2] = ["self_attn.q_norm", "self_attn.k_norm"];

pub struct SelfAttention<W> {
    projections: Projections<W>,
    heads: Heads,
    pub rope: Option<Rope>,
    pub mask: Mask,
    /// What multiplies the scores, if that is not `1 / sqrt(head size)`.
    pub scale: Option<f32>,
    /// For queries and for keys, before the rope.
    pub norms: Option<[RmsNorm<W>; 2]>,
    pub gate: Option<Gate<W>>,
    /// For each head, a score that takes a share of the softmax and has no value.
    pub sinks: Option<W>,
}

/// Where the values come from whose sigmoid multiplies the heads' results.
pub enum Gate<W> {
    /// They follow each head's query.
    InQueries,
    Own(W),
}

impl<W> SelfAttention<W> {
    pub fn new(projections: Projections<W>, heads: Heads, rope: &Rope) -> Self {
        SelfAttention { rope: Some(rope.clone()), ..Self::without_rope(projections, heads) }
    }

    pub fn without_rope(projections: Projections<W>, heads: Heads) -> Self {
        SelfAttention {
            projections,
            heads,
            rope: None,
            mask: Mask::Causal,
            scale: None,
            norms: None,
            gate: None,
            sinks: None,
        }
    }

    pub fn describe(
        t: &mut Tensors<W>,
        d: usize,
        heads: Heads,
        variation: Variation,
        rope: &Rope,
    ) -> Result<Self, Error> {
        let plain = Self::new(Projections::describe(t, d, heads, variation)?, heads, rope);
        Ok(SelfAttention { gate: variation.gated.then_some(Gate::InQueries), ..plain })
    }

    /// Adds a norm of each query head and each key head, under the usual names.
    pub fn with_head_norms(self, t: &mut Tensors<W>, map: Map, eps: f32) -> Result<Self, Error> {
        let widths = [self.heads.dim; 2];
        self.with_norms(t, QK_NORMS, widths, map, eps)
    }

    /// Adds a norm of the queries and one of the keys. `sources` name them in a checkpoint.
    pub fn with_norms(
        self,
        t: &mut Tensors<W>,
        sources: [&str; 2],
        widths: [usize; 2],
        map: Map,
        eps: f32,
    ) -> Result<Self, Error> {
        let q = RmsNorm::claim(t, [sources[0], "attn_q_norm"], widths[0], map, eps)?;
        let k = RmsNorm::claim(t, [sources[1], "attn_k_norm"], widths[1], map, eps)?;
        Ok(SelfAttention { norms: Some([q, k]), ..self })
    }
}

impl SelfAttention<Weight> {
    pub fn apply<'g>(&self, h: Value<'g>) -> Value<'g> {
        self.apply_with(h, None, |k, v| h.builder().kv_cache(k, v))
    }

    /// `temperature` has a factor for each row's queries. `store` puts the keys and values into a KV cache.
    pub fn apply_with<'g>(
        &self,
        h: Value<'g>,
        temperature: Option<Value<'g>>,
        store: impl FnOnce(Value, Value) -> KvCache,
    ) -> Value<'g> {
        let Heads { q: q_heads, kv: kv_heads, dim } = self.heads;
        let (projected, k, v) = self.projections.apply(h);
        let projected = projected.heads(q_heads);
        let q = if matches!(self.gate, Some(Gate::InQueries)) { projected.slice(0..dim) } else { projected };
        let [q_norm, k_norm] = self.norms.as_ref().map_or([None; 2], |norms| norms.each_ref().map(Some));
        let mut q = self.normed_and_turned(q, q_norm, q_heads);
        let k = self.normed_and_turned(k, k_norm, kv_heads);
        if let Some(temperature) = temperature {
            q = q.mix(temperature).heads(q_heads);
        }
        let cache = store(k, v.heads(kv_heads));
        let terms = ScoreTerms { sinks: self.sinks.clone(), relative_bias: None };
        let attended = q.attend_with(cache, self.mask, self.scale, terms);
        self.projections.out.apply(match &self.gate {
            None => attended,
            Some(Gate::InQueries) => projected.slice(dim..2 * dim).gate(Activation::Sigmoid, attended),
            Some(Gate::Own(gate)) => h.matmul(gate).gate(Activation::Sigmoid, attended),
        })
    }

    fn normed_and_turned<'g>(&self, x: Value<'g>, norm: Option<&RmsNorm<Weight>>, heads: usize) -> Value<'g> {
        let x = norm.map_or(x, |norm| norm.apply(x)).heads(heads);
        self.rope.as_ref().map_or(x, |rope| x.rope(rope))
    }
}
