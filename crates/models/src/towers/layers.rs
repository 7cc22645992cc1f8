//! The graphs of a tower's layers.
//!
//! Every patch attends to every other, so one graph cannot be run in small steps. For those a layer is two graphs:
//! one puts the keys and values of some patches in a KV cache, and once all are there, the other takes any patches
//! through the rest of the layer. All layers use the same KV cache in turn.

use hf2q_graph::{Graph, KvCache, Value};

/// A layer's forward pass, cut where it writes the KV cache.
pub(super) trait TowerBlock {
    fn attention_input<'g>(&self, x: Value<'g>) -> Value<'g>;
    fn keys_and_values<'g>(&self, input: Value<'g>) -> [Value<'g>; 2];
    fn rest<'g>(&self, x: Value<'g>, input: Value<'g>, cache: KvCache) -> Value<'g>;
}

/// The layers up to a feature, or to the end. Their graphs take patches' rows, with the row and the column as
/// their second and third positions.
pub struct LayerRun {
    pub layers: Vec<TowerLayer>,
    /// All of those layers, for a step that has every patch.
    pub whole: Graph,
    /// From a cell's patches, joined, to a further part of its row in the text model.
    pub feature: Option<Graph>,
}

pub struct TowerLayer {
    pub remember: Graph,
    /// Its step must end at the image's last index, since that is how much of the KV cache it sees.
    pub attend: Graph,
}

impl LayerRun {
    /// `feature_after` gives the feature of the layer with that number, if it has one.
    pub(super) fn all(
        width: usize,
        blocks: &[impl TowerBlock],
        feature_after: impl Fn(usize) -> Option<Graph>,
    ) -> Vec<Self> {
        let mut runs = Vec::new();
        let mut first = 0;
        for last in 0..blocks.len() {
            let feature = feature_after(last);
            if feature.is_some() || last + 1 == blocks.len() {
                runs.push(Self::new(width, &blocks[first..=last], feature));
                first = last + 1;
            }
        }
        runs
    }

    fn new(width: usize, blocks: &[impl TowerBlock], feature: Option<Graph>) -> Self {
        let layers: Vec<TowerLayer> = blocks.iter().map(|block| TowerLayer::new(width, block)).collect();
        let whole = Graph::build(|g| {
            let cache = g.kv_caches_of(&layers[0].remember)[0];
            let mut x = g.input(width);
            for block in blocks {
                let input = block.attention_input(x);
                let [keys, values] = block.keys_and_values(input);
                x = block.rest(x, input, g.append(cache, keys, values));
            }
            x
        });
        Self { layers, whole, feature }
    }
}

impl TowerLayer {
    fn new(width: usize, block: &impl TowerBlock) -> Self {
        let remember = Graph::build(|g| {
            let x = g.input(width);
            let [keys, values] = block.keys_and_values(block.attention_input(x));
            g.kv_cache(keys, values);
            x.output_rows()
        });
        let attend = Graph::build(|g| {
            let cache = g.kv_caches_of(&remember)[0];
            let x = g.input(width);
            block.rest(x, block.attention_input(x), cache)
        });
        Self { remember, attend }
    }
}
