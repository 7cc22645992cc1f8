//! A layer: Qwen3.5's mixer and experts, each behind a hyper-connection.

use hf2q_graph::{Activation, KvCache, Rope, Tap, Value, Weight};

use super::indexer::{Indexer, IndexerSettings};
use super::streams::{Connection, Streams};
use crate::Error;
use crate::blocks::{ATTENTION, FFN, FeedForward};
use crate::keys::Keys;
use crate::qwen35::{Mixer, Qwen35};
use crate::tensors::Tensors;

pub struct Settings {
    pub base: Qwen35,
    pub streams: Streams,
    pub indexer: IndexerSettings,
}

impl Settings {
    pub fn read(k: &mut Keys) -> Result<Self, Error> {
        // transformers saves the layers that attend under another name than they are published with.
        if let Some(kinds) = k.config_only::<Vec<String>>("layer_types")? {
            let published = kinds.iter().map(|kind| kind.replace("indexed_attention", "full_attention"));
            k.replace("layer_types", published.collect::<Vec<_>>());
        }
        k.assume("output_gate_type", "silu");
        k.require("output_gate_type", "", "sigmoid".to_owned())?;
        k.require("norm_topk_prob", "", true)?;
        let base = Qwen35::read(k, true, Activation::Sigmoid)?;
        Ok(Settings { streams: Streams::read(k, &base)?, indexer: IndexerSettings::read(k, &base)?, base })
    }
}

pub struct Block<W> {
    pub mixer: Mixer<W>,
    pub indexer: Option<Indexer<W>>,
    ffn: FeedForward<W>,
    /// The mixer's, then the experts'.
    connections: [Connection<W>; 2],
}

impl<W> Block<W> {
    pub fn describe(t: &mut Tensors<W>, c: &Settings, rope: &Rope) -> Result<Self, Error> {
        let mixer = Mixer::describe(t, &c.base, rope)?;
        let attends = matches!(mixer, Mixer::Attention(_));
        Ok(Block {
            mixer,
            indexer: if attends { Indexer::describe(t, &c.indexer, c.base.trunk, rope)? } else { None },
            ffn: c.base.ffn.describe(t, c.base.trunk.hidden, true)?,
            connections: [
                Connection::describe(t, c.streams, ["attn_hyper_connection", "hc_attn"])?,
                Connection::describe(t, c.streams, ["mlp_hyper_connection", "hc_ffn"])?,
            ],
        })
    }
}

impl Block<Weight> {
    /// `store` puts keys and values into a KV cache.
    pub fn apply<'g>(
        &self,
        x: Value<'g>,
        i: usize,
        store: impl FnOnce(Value, Value) -> KvCache,
    ) -> Value<'g> {
        let x = self.connections[0].around(x, |h| self.mix(h, store).tapped(Tap::Stage(i, ATTENTION)));
        self.connections[1].around(x, |h| self.ffn.apply(h).tapped(Tap::Stage(i, FFN))).tapped(Tap::Block(i))
    }

    fn mix<'g>(&self, h: Value<'g>, store: impl FnOnce(Value, Value) -> KvCache) -> Value<'g> {
        match (&self.mixer, &self.indexer) {
            (Mixer::DeltaNet(net), _) => net.apply(h),
            (Mixer::Attention(attention), None) => attention.apply_with(h, None, store),
            (Mixer::Attention(attention), Some(indexer)) => {
                attention.apply_with(h, None, |k, v| indexer.narrow(h, store(k, v)))
            }
        }
    }
}
