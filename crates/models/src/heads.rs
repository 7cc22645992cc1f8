//! The number and the size of a model's attention heads.

use crate::Error;
use crate::keys::Keys;

pub const MAX_HEADS: usize = 1 << 12;
pub const MAX_HEAD_DIM: usize = 1 << 12;
pub const KV_HEADS: (&str, &str) = ("num_key_value_heads", "attention.head_count_kv");

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub q: usize,
    pub kv: usize,
    pub dim: usize,
}

impl Heads {
    /// Without a setting of their own, there are `default_kv` key heads, or one for each query head.
    pub fn read(k: &mut Keys, hidden: usize, default_kv: Option<usize>) -> Result<Heads, Error> {
        let q = Self::queries(k)?;
        let kv = k.count(KV_HEADS.0, KV_HEADS.1, default_kv.or(Some(q)), MAX_HEADS)?;
        Self::with_counts(k, hidden, q, kv)
    }

    /// Which layers attend, and their heads. `listed` is what a config says of each layer. A GGUF file gives each
    /// layer's key heads, with 0 for the others.
    pub fn in_some_layers(
        k: &mut Keys,
        hidden: usize,
        listed: Vec<bool>,
        default_kv: Option<usize>,
    ) -> Result<(Vec<bool>, Heads), Error> {
        let layers = listed.len();
        let q = Self::queries(k)?;
        let counts =
            k.by_layer(KV_HEADS.0, KV_HEADS.1, layers)?.unwrap_or(vec![default_kv.unwrap_or(q); layers]);
        let attends = if k.is_gguf() { counts.iter().map(|count| *count > 0).collect() } else { listed };
        let kv = counts.iter().copied().max().unwrap_or(0);
        if !attends.contains(&true) || counts.iter().any(|count| ![0, kv].contains(count)) {
            return Err(Error::unsupported("attention in no layer, or with different key heads in each"));
        }
        let heads = Self::with_counts(k, hidden, q, kv)?;
        k.record(KV_HEADS.1, attends.iter().map(|&attends| if attends { kv } else { 0 }).collect::<Vec<_>>());
        Ok((attends, heads))
    }

    /// How many query heads there are.
    pub fn queries(k: &mut Keys) -> Result<usize, Error> {
        k.count("num_attention_heads", "attention.head_count", None, MAX_HEADS)
    }

    /// For a family that has read the numbers of heads itself.
    pub fn with_counts(k: &mut Keys, hidden: usize, q: usize, kv: usize) -> Result<Heads, Error> {
        const DIM: (&str, &str) = ("head_dim", "attention.key_length");
        if !q.is_multiple_of(kv) {
            return Err(k.invalid(KV_HEADS.0, KV_HEADS.1, kv, format!("a divisor of the {q} query heads")));
        }
        let dim = k.count(DIM.0, DIM.1, Some(hidden / q), MAX_HEAD_DIM)?;
        if !dim.is_multiple_of(2) {
            return Err(k.invalid(DIM.0, DIM.1, dim, "even, since the rope turns pairs of channels"));
        }
        match k.get_or(DIM.0, "attention.value_length", dim)? {
            value_dim if value_dim == dim => Ok(Heads { q, kv, dim }),
            value_dim => {
                Err(Error::unsupported(format!("keys of {dim} channels with values of {value_dim}")))
            }
        }
    }
}
