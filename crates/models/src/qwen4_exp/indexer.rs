//! The indexer: it scores the mean key of each block of a few tokens, and attention sees the best blocks.

use hf2q_graph::{Key, KvCache, Rope, Value, Weight};
use hf2q_quant::BlockType;

use crate::Error;
use crate::blocks::{RmsNorm, Trunk};
use crate::heads::{MAX_HEAD_DIM, MAX_HEADS};
use crate::keys::Keys;
use crate::origin::Map::PlusOne;
use crate::qwen35::Qwen35;
use crate::spec::TensorRole::Unquantized;
use crate::tensors::Tensors;

const DIM: (&str, &str) = ("indexer_head_dim", "attention.indexer.key_length");
const BUDGET: (&str, &str) = ("indexer_budget", "attention.indexer.top_k");
const STRIDE: (&str, &str) = ("indexer_compress_ratio", "attention.compress_ratios");
const MAX_BUDGET: usize = 1 << 16;
const MAX_STRIDE: usize = 1 << 8;

pub struct IndexerSettings {
    heads: usize,
    dim: usize,
    /// The tokens in the blocks that a row sees.
    budget: usize,
    /// The tokens in a block, for each layer and draft block. With 0, attention sees every token.
    strides: Vec<usize>,
}

impl IndexerSettings {
    pub fn read(k: &mut Keys, base: &Qwen35) -> Result<Self, Error> {
        k.require("indexer_kv_heads", "", 1_usize)?;
        let heads = k.count("indexer_n_heads", "attention.indexer.head_count", None, MAX_HEADS)?;
        let dim = k.count(DIM.0, DIM.1, None, MAX_HEAD_DIM)?;
        let turned = k.recorded("rope.dimension_count").unwrap_or(base.heads.dim);
        if dim < turned {
            return Err(k.invalid(DIM.0, DIM.1, dim, format!("at least the rope's {turned} channels")));
        }
        let budget = k.count(BUDGET.0, BUDGET.1, None, MAX_BUDGET)?;
        let blocks = base.trunk.layers + base.draft_blocks;
        let mut strides = match k.by_layer::<usize>(STRIDE.0, STRIDE.1, blocks)? {
            None if k.is_gguf() => vec![0; blocks],
            given => given.ok_or_else(|| k.missing(STRIDE.0, STRIDE.1))?,
        };
        for (layer, stride) in strides.iter_mut().enumerate() {
            let is_valid = (2..=MAX_STRIDE).contains(stride) && budget.is_multiple_of(*stride);
            if base.recurrent.get(layer) == Some(&true) {
                *stride = 0;
            } else if !(is_valid || *stride == 0 && k.is_gguf()) {
                let expected = format!("from 2 to {MAX_STRIDE}, and a divisor of the budget of {budget}");
                return Err(k.invalid(STRIDE.0, STRIDE.1, stride, expected));
            }
        }
        Ok(IndexerSettings { heads, dim, budget, strides: k.record(STRIDE.1, strides) })
    }

    /// llama.cpp's converter gives every layer a stride of 0.
    pub fn warn_if_unused(&self, base: &Qwen35) {
        if base.recurrent.contains(&false)
            && self.strides[..base.trunk.layers].iter().all(|stride| *stride == 0)
        {
            tracing::warn!(
                "the file's `compress_ratios` turn the indexer off, so past {} tokens the model attends to more than it \
                 was trained to. Remake the file with `hf2q convert`",
                self.budget
            );
        }
    }
}

pub struct Indexer<W> {
    q: W,
    k: W,
    q_norm: RmsNorm<W>,
    k_norm: RmsNorm<W>,
    rope: Rope,
    stride: usize,
    chosen: usize,
}

impl<W> Indexer<W> {
    /// `None` if the layer has its tensors and does not use them.
    pub fn describe(
        t: &mut Tensors<W>,
        c: &IndexerSettings,
        trunk: Trunk,
        rope: &Rope,
    ) -> Result<Option<Self>, Error> {
        let queries = c.heads * c.dim;
        let mut part = |name: &str, rows: std::ops::Range<usize>| {
            let spec =
                t.spec("self_attn.indexer.index_qk_proj", name, [rows.len(), trunk.hidden], Unquantized);
            t.claim(spec.cut_from(&[queries + c.dim, trunk.hidden], [rows]))
        };
        let q = part("indexer.q_proj", 0..queries)?;
        let k = part("indexer.k_proj", queries..queries + c.dim)?;
        let mut norm = |names| RmsNorm::claim(t, names, c.dim, PlusOne, trunk.eps);
        let q_norm = norm(["self_attn.indexer.q_layernorm", "indexer.q_norm"])?;
        let k_norm = norm(["self_attn.indexer.k_layernorm", "indexer.k_norm"])?;
        let stride = c.strides[t.layer()];
        let chosen = c.budget.checked_div(stride);
        Ok(chosen.map(|chosen| Indexer { q, k, q_norm, k_norm, rope: rope.clone(), stride, chosen }))
    }
}

impl Indexer<Weight> {
    pub fn narrow(&self, h: Value, cache: KvCache) -> KvCache {
        let g = h.builder();
        let q = self.q_norm.apply(h.matmul(&self.q)).rope(&self.rope);
        let keys = h.matmul(&self.k);
        // Equal scores give the mean. A block has the position of its first token.
        let means = self.k_norm.apply(keys.compress(keys * 0.0, self.stride, false));
        let lagging = Rope { lag: self.stride as u32 - 1, ..self.rope.clone() };
        let blocks = g.latent_cache(means.rope(&lagging), self.stride);
        let heads = q.width() / keys.width();
        let shares = Weight::encode("ones", BlockType::F32, [1, heads], &vec![1.0; heads]);
        cache.among_blocks(q.select(g.look_up(&shares, Key::Phase), blocks, self.chosen), self.stride)
    }
}
