//! Multi-head latent attention, in its absorbed form. The KV cache has one entry for a token: a *latent*, and then a
//! key for the rope that all heads share. A head's query is taken into the latent's space, and its result out again.

use hf2q_graph::{KvCache, Mask, Rope, Value, Weight};

use super::rms_norm::RmsNorm;
use crate::Error;
use crate::heads::{Heads, KV_HEADS, MAX_HEAD_DIM};
use crate::keys::{Keys, MAX_WIDTH};
use crate::origin::Map::Keep;
use crate::rope::{CHANNELS, RopeSettings};
use crate::spec::TensorRole::{AttnOut, AttnQ, Matrix};
use crate::tensors::Tensors;

/// transformers gives both latents' norms this, whatever `rms_norm_eps` says.
const EPS: f32 = 1e-6;

pub struct LatentSettings {
    heads: usize,
    /// The width that the queries pass through, if they do.
    query_rank: Option<usize>,
    rank: usize,
    /// A query's channels before those that the rope turns.
    still_dim: usize,
    turned_dim: usize,
    value_dim: usize,
    pub rope: RopeSettings,
    scale: f32,
}

impl LatentSettings {
    pub fn read(k: &mut Keys, context: usize) -> Result<Self, Error> {
        const TURNED: &str = "qk_rope_head_dim";
        const QUERY_DIM: (&str, &str) = ("qk_head_dim", "attention.key_length_mla");
        const RANK: (&str, &str) = ("kv_lora_rank", "attention.kv_lora_rank");
        const QUERY_RANK: (&str, &str) = ("q_lora_rank", "attention.q_lora_rank");
        if k.stored_names().iter().any(|name| name.ends_with(".attn_kv_b.weight")) {
            return Err(Error::unsupported("`attn_kv_b`, which newer converters split for latent attention"));
        }
        k.require("rope_interleave", "", true)?;
        k.require("attention_bias", "", false)?;
        k.pass_over("head_dim", "");
        let heads = Heads::queries(k)?;
        let rank = k.count(RANK.0, RANK.1, None, MAX_HEAD_DIM)?;
        let turned_dim = k.get(TURNED, CHANNELS)?;
        if let Some(still_dim) = k.config_only::<usize>("qk_nope_head_dim")? {
            k.replace(QUERY_DIM.0, still_dim + turned_dim);
        }
        let query_dim = k.count(QUERY_DIM.0, QUERY_DIM.1, None, MAX_HEAD_DIM)?;
        RopeSettings::channels(k, TURNED, turned_dim, query_dim - 1)?;
        for (config, gguf, size) in [(RANK.0, RANK.1, rank), (QUERY_DIM.0, QUERY_DIM.1, query_dim)] {
            if !size.is_multiple_of(2) {
                return Err(k.invalid(config, gguf, size, "even, since the rope turns pairs of channels"));
            }
        }
        // These describe the KV cache.
        k.pass_over(KV_HEADS.0, "");
        for (key, size) in
            [(KV_HEADS.1, 1), ("attention.key_length", rank + turned_dim), ("attention.value_length", rank)]
        {
            k.require("", key, size)?;
            k.record(key, size);
        }
        let has_rank = k.peek::<usize>(QUERY_RANK.0, QUERY_RANK.1)?.is_some_and(|rank| rank > 0);
        let (rope, score_factor) = RopeSettings::with_score_factor(k, turned_dim, context)?;
        Ok(Self {
            heads,
            query_rank: has_rank.then(|| k.count(QUERY_RANK.0, QUERY_RANK.1, None, MAX_WIDTH)).transpose()?,
            rank,
            still_dim: query_dim - turned_dim,
            turned_dim,
            value_dim: k.count("v_head_dim", "attention.value_length_mla", None, MAX_HEAD_DIM)?,
            rope,
            scale: score_factor / (query_dim as f32).sqrt(),
        })
    }
}

pub struct LatentAttention<W> {
    heads: usize,
    query_latent: Option<(W, RmsNorm<W>)>,
    queries: W,
    entry: W,
    latent_norm: RmsNorm<W>,
    /// Each has a matrix for each head.
    into_latent: W,
    out_of_latent: W,
    out: W,
    rope: Rope,
    scale: f32,
    pub mask: Mask,
}

impl<W> LatentAttention<W> {
    /// The checkpoint's `kv_b_proj` is already split as mlx-lm has it.
    #[rustfmt::skip]
    pub fn describe(t: &mut Tensors<W>, c: &LatentSettings, d: usize, rope: &Rope) -> Result<Self, Error> {
        let LatentSettings { heads, rank, still_dim, turned_dim, value_dim, .. } = *c;
        let q = heads * (still_dim + turned_dim);
        let mut query_latent = None;
        let queries = if let Some(rank) = c.query_rank {
            let down = t.weight("self_attn.q_a_proj", "attn_q_a", [rank, d], Matrix)?;
            query_latent = Some((down, RmsNorm::claim(t, ["self_attn.q_a_layernorm", "attn_q_a_norm"], rank, Keep, EPS)?));
            t.weight("self_attn.q_b_proj", "attn_q_b", [q, rank], Matrix)?
        } else {
            t.weight("self_attn.q_proj", "attn_q", [q, d], AttnQ)?
        };
        Ok(LatentAttention {
            heads,
            query_latent,
            queries,
            entry:         t.weight("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", [rank + turned_dim, d], Matrix)?,
            latent_norm:   RmsNorm::claim(t, ["self_attn.kv_a_layernorm", "attn_kv_a_norm"], rank, Keep, EPS)?,
            into_latent:   t.weight("self_attn.embed_q",     "attn_k_b",    [heads, rank, still_dim], Matrix)?,
            out_of_latent: t.weight("self_attn.unembed_out", "attn_v_b",    [heads, value_dim, rank], Matrix)?,
            out:           t.weight("self_attn.o_proj",      "attn_output", [d, heads * value_dim],   AttnOut)?,
            rope:          rope.clone(),
            scale:         c.scale,
            mask:          Mask::Causal,
        })
    }
}

impl LatentAttention<Weight> {
    pub fn apply<'g>(&self, h: Value<'g>) -> Value<'g> {
        self.apply_with(h, |entries| h.builder().latent_kv_cache(entries, self.out_of_latent.columns()))
    }

    /// `store` puts the entries into a latent cache.
    pub fn apply_with<'g>(&self, h: Value<'g>, store: impl FnOnce(Value) -> KvCache) -> Value<'g> {
        let rank = self.out_of_latent.columns();
        let still_dim = self.into_latent.columns();
        let turned_dim = 2 * self.rope.frequencies.len();
        let turn_from = |x: Value<'g>, first_channel| x.rope(&Rope { first_channel, ..self.rope.clone() });

        let entry = turn_from(h.matmul(&self.entry), rank);
        let source = self.query_latent.as_ref().map_or(h, |(down, norm)| norm.apply(h.matmul(down)));
        let q = turn_from(source.matmul(&self.queries).heads(self.heads), still_dim);
        let latent = self.latent_norm.apply(entry.slice(0..rank));
        let cache = store(latent.concat(entry.slice(rank..rank + turned_dim)));

        let by_head = h.builder().each_group(self.heads);
        let absorbed = q.slice(0..still_dim).routed_matmul(by_head, &self.into_latent);
        let q = absorbed.concat_heads(q.slice(still_dim..still_dim + turned_dim));
        let attended = q.attend_scaled(cache, self.mask, self.scale);
        attended.routed_matmul(by_head, &self.out_of_latent).matmul(&self.out)
    }
}
