//! KV caches, and the operations that read them.

use std::sync::Arc;

use super::{Builder, Value, assert_vector};
use crate::{
    Attention, ChosenBlocks, Graph, KvCacheId, KvCacheShape, LatentAttention, Mask, Node, Op, Rope, Rows,
    ScoreTerms, ValueId, Weight,
};

/// Keys and values that queries can attend to.
#[derive(Clone, Copy)]
pub struct KvCache {
    node: ValueId,
    id: KvCacheId,
    shape: KvCacheShape,
    chosen: Option<ChosenBlocks>,
}

impl KvCache {
    pub fn shape(self) -> KvCacheShape {
        self.shape
    }

    /// The cache as causal attention sees it through a [`Value::select`] among its blocks of `stride` entries.
    pub fn among_blocks(self, selected: Value, stride: usize) -> Self {
        assert!(!self.shape.is_latent() && stride > 0, "blocks of a plain KV cache");
        Self { chosen: Some(ChosenBlocks { numbers: selected.id, stride }), ..self }
    }
}

/// The compressed entries that latent attention sees beside its window.
#[derive(Clone, Copy)]
pub enum Compressed<'g> {
    None,
    All(KvCache),
    /// Those that [`Value::select`] gave.
    Chosen(KvCache, Value<'g>),
}

impl Builder {
    /// A new KV cache, to which each step appends. Both values must have been cut into [`Value::heads`].
    /// If it is only read through windows, it keeps no more than the widest.
    pub fn kv_cache(&self, keys: Value, values: Value) -> KvCache {
        assert_eq!(keys.heads, values.heads, "key and value heads");
        assert!(keys.rows == Rows::All && values.rows == Rows::All, "a KV cache holds every row");
        let shape = KvCacheShape::new(keys.heads, keys.head_dim(), values.head_dim());
        self.push_kv_cache(shape, Some((keys.id, values.id)))
    }

    /// A new latent cache, with the last of each `stride` rows.
    pub fn latent_cache(&self, entries: Value, stride: usize) -> KvCache {
        self.push_latent_cache(entries, entries.width, stride)
    }

    /// A new latent cache for [`Value::attend`]. Its entries are the keys, and their first `values` channels the values.
    pub fn latent_kv_cache(&self, entries: Value, values: usize) -> KvCache {
        self.push_latent_cache(entries, values, 1)
    }

    fn push_latent_cache(&self, entries: Value, latent_values: usize, stride: usize) -> KvCache {
        assert!(entries.rows == Rows::All && stride > 0, "a KV cache is offered every row");
        assert!((1..=entries.width).contains(&latent_values), "the values are part of an entry");
        let shape = KvCacheShape { latent_values, stride, ..KvCacheShape::new(1, entries.width, 0) };
        self.push_kv_cache(shape, Some((entries.id, entries.id)))
    }

    /// The KV caches of `writer`, for a graph that is planned on that graph's state.
    pub fn kv_caches_of(&self, writer: &Graph) -> Vec<KvCache> {
        assert!(self.kv_caches.borrow().is_empty(), "another graph's KV caches come first");
        self.inherited_caches.set(writer.kv_caches().len());
        writer.kv_caches().iter().map(|&shape| self.push_kv_cache(shape, None)).collect()
    }

    /// Writes this step's rows into one of [`Builder::kv_caches_of`]. A latent cache takes its entries as both.
    pub fn append(&self, cache: KvCache, keys: Value, values: Value) -> KvCache {
        let KvCacheShape { heads, key_dim, value_dim, .. } = cache.shape;
        keys.assert_shape(heads * key_dim, Rows::All);
        values.assert_shape(heads * if cache.shape.is_latent() { key_dim } else { value_dim }, Rows::All);
        let op = Op::KvCache { cache: cache.id, append: Some((keys.id, values.id)) };
        KvCache { node: self.push(op, 0, Rows::All).id, ..cache }
    }

    fn push_kv_cache(&self, shape: KvCacheShape, append: Option<(ValueId, ValueId)>) -> KvCache {
        let cache = KvCacheId(self.kv_caches.borrow().len());
        self.kv_caches.borrow_mut().push(shape);
        KvCache {
            node: self.push(Op::KvCache { cache, append }, 0, Rows::All).id,
            id: cache,
            shape,
            chosen: None,
        }
    }
}

impl<'g> Value<'g> {
    pub fn rope(self, rope: &Rope) -> Self {
        let end = rope.first_channel + 2 * rope.frequencies.len();
        assert!(end <= self.head_dim() && rope.first_channel.is_multiple_of(2), "rope fits in a head");
        assert_eq!(self.rows, Rows::All, "rope needs each row's position");
        self.same_shape(Op::Rope { x: self.id, head_dim: self.head_dim(), rope: Arc::new(rope.clone()) })
    }

    /// Attends with scores scaled by `1 / sqrt(head size)`.
    pub fn attend(self, cache: KvCache, mask: Mask) -> Self {
        self.attend_with(cache, mask, None, ScoreTerms::default())
    }

    pub fn attend_scaled(self, cache: KvCache, mask: Mask, scale: f32) -> Self {
        self.attend_with(cache, mask, Some(scale), ScoreTerms::default())
    }

    /// Without a `scale`, it takes that of [`Value::attend`].
    pub fn attend_with(self, cache: KvCache, mask: Mask, scale: Option<f32>, terms: ScoreTerms) -> Self {
        self.assert_queries(cache);
        assert_eq!(cache.shape.stride, 1, "each row has an entry");
        assert_ne!(mask, Mask::Window(0), "a row sees at least itself");
        if let Some(sinks) = &terms.sinks {
            assert_vector(sinks, self.heads);
        }
        if let Some(bias) = &terms.relative_bias {
            assert!(bias.rows() == self.heads && bias.columns() % 2 == 1, "{bias:?}");
        }
        let is_plain = mask == Mask::Causal && terms.relative_bias.is_none();
        assert!(cache.chosen.is_none() || is_plain, "chosen blocks are seen in no other way");
        let attention = Attention { heads: self.heads, scale: scale.unwrap_or(self.usual_scale()), mask };
        let op = Op::Attend { q: self.id, cache: cache.node, attention, terms, chosen: cache.chosen };
        self.then(op, self.heads * cache.shape.result_dim())
    }

    /// See [`LatentAttention`]. The result keeps the heads.
    pub fn attend_latent(
        self,
        recent: KvCache,
        window: usize,
        compressed: Compressed<'g>,
        sinks: &Weight,
    ) -> Self {
        let (compressed, chosen) = match compressed {
            Compressed::None => (None, None),
            Compressed::All(cache) => (Some(cache), None),
            Compressed::Chosen(cache, chosen) => (Some(cache), Some(chosen.id)),
        };
        self.assert_latent_queries(recent);
        if let Some(cache) = compressed {
            self.assert_latent_queries(cache);
        }
        assert!(window > 0 && recent.shape.stride == 1, "a row sees at least itself");
        assert_vector(sinks, self.heads);
        let attention =
            LatentAttention { heads: self.heads, scale: self.usual_scale(), window, sinks: sinks.clone() };
        let compressed = compressed.map(|cache| cache.node);
        self.same_shape(Op::AttendLatent { q: self.id, recent: recent.node, compressed, chosen, attention })
    }

    /// The `most` entries of a latent cache that these query heads score highest: see [`Op::Select`].
    pub fn select(self, shares: Self, cache: KvCache, most: usize) -> Self {
        self.assert_latent_queries(cache);
        shares.assert_shape(self.heads, Rows::All);
        assert!(most > 0, "something is selected");
        self.then(Op::Select { q: self.id, shares: shares.id, cache: cache.node }, most)
    }

    fn usual_scale(self) -> f32 {
        (self.head_dim() as f64).powf(-0.5) as f32
    }

    fn assert_latent_queries(self, cache: KvCache) {
        assert_eq!(cache.shape.latent_values, cache.shape.key_dim, "a latent cache of whole values");
        self.assert_queries(cache);
    }

    fn assert_queries(self, cache: KvCache) {
        assert_eq!(self.head_dim(), cache.shape.key_dim, "query and key size");
        assert!(self.heads.is_multiple_of(cache.shape.heads), "query heads divide among key heads");
        assert_eq!(self.rows, Rows::All, "attention needs each row's index");
    }
}

/// Gives each KV cache that the graph writes the widest window of its readers, if all of them have one.
pub(super) fn find_windows(nodes: &[Node], kv_caches: &mut [KvCacheShape], inherited: usize) {
    const UNBOUNDED: usize = usize::MAX;
    let mut reach = vec![0; nodes.len()];
    for node in nodes {
        for input in node.op.inputs() {
            let window = match &node.op {
                Op::Attend { attention: Attention { mask: Mask::Window(window), .. }, .. } => *window,
                Op::AttendLatent { recent, attention, .. } if *recent == input => attention.window,
                _ => UNBOUNDED,
            };
            reach[input.0] = window.max(reach[input.0]);
        }
    }
    for (node, reach) in nodes.iter().zip(reach) {
        match node.op {
            Op::KvCache { cache, append: Some(_) } if cache.0 >= inherited => {
                kv_caches[cache.0].window = (1..UNBOUNDED).contains(&reach).then_some(reach)
            }
            Op::KvCache { cache, .. } => {
                assert!(kv_caches[cache.0].window.is_none_or(|kept| reach <= kept), "a KV cache's window")
            }
            _ => {}
        }
    }
}
