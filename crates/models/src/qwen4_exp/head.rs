//! The MTP block: one layer that reads a token beside each of the streams at the token before.
//! Its entry for that pair has the token's index. It attends to every entry, since blocks would start one entry off.

use hf2q_graph::{Graph, Key, KvCache, Mask, Tap, Value, Weight};

use super::block::{Block, Settings};
use super::ngrams::NgramSettings;
use super::streams::{Reader, StreamNorm};
use crate::Error;
use crate::blocks::RmsNorm;
use crate::class::Class;
use crate::drafting::{DraftStyle, DraftTarget, DrafterFamily, Drafting, NEXT_STATE};
use crate::keys::Keys;
use crate::origin::Map::PlusOne;
use crate::outline::Outline;
use crate::qwen35::Mixer;
use crate::spec::TensorRole::Matrix;
use crate::tensors::Tensors;

const STREAMS: Tap = Tap::Named("streams");

pub struct DraftHead(Settings);

pub struct Weights<W> {
    token_norm: RmsNorm<W>,
    state_norm: StreamNorm<W>,
    join: W,
    block: Block<W>,
    reader: Reader<W>,
}

/// `None` if the model has no block, or a tool has stripped it from a GGUF file and left its count.
pub fn describe<W>(t: &mut Tensors<W>, c: &Settings) -> Result<Option<Weights<W>>, Error> {
    let trunk = c.base.trunk;
    let d = trunk.hidden;
    t.alias("mtp.", "model.mtp.");
    let join = t.within(trunk.layers, "mtp", "blk", |t| {
        let halves = ["fc_embedding.weight", "fc_hidden.weight"].map(|half| t.part(half, &[d, d]));
        t.spec("", "nextn.eh_proj", [d, 2 * d], Matrix).abreast(halves.into())
    });
    if c.base.draft_blocks > 1 {
        return Err(Error::unsupported("Flash-Next with several MTP blocks"));
    }
    if c.base.draft_blocks == 0 || !t.has_form(&join, true) && !t.has(&join, true) {
        return Ok(None);
    }
    let rope = c.base.rope.resolve(t)?;
    let mut block = t.within(trunk.layers, "mtp.layers.0", "blk", |t| Block::describe(t, c, &rope))?;
    block.indexer = None;
    if let Mixer::Attention(attention) = &mut block.mixer {
        attention.mask = Mask::PastFirst;
    }
    t.within(trunk.layers, "mtp", "blk", |t| {
        Ok(Some(Weights {
            block,
            join: t.claim(join)?,
            token_norm: RmsNorm::claim(t, ["pre_fc_norm_embedding", "nextn.enorm"], d, PlusOne, trunk.eps)?,
            state_norm: c.streams.norm(t, ["pre_fc_norm_hidden", "nextn.hnorm"])?,
            reader: Reader::describe(t, c.streams, ["hyper_connection_mixer", "nextn.hc_head"])?,
        }))
    })
}

impl DrafterFamily for DraftHead {
    const CLASSES: &'static [Class] = &[];
    type Weights<W> = Option<Weights<W>>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        let settings = Settings::read(k)?;
        NgramSettings::read(k, &settings.base)?;
        Ok(Self(settings))
    }

    fn outline(&self) -> Outline {
        self.0.base.trunk.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        // The rest of the file is the model's.
        t.skip("");
        describe(t, &self.0)
    }

    fn attach(&self, w: &Self::Weights<Weight>, target: DraftTarget) -> Result<Option<Drafting>, Error> {
        let Some(w) = w else { return Ok(None) };
        let streams = self.0.streams;
        let last = Tap::Block(self.0.base.trunk.layers - 1);
        let [embed, output] = target.tables(streams.hidden)?;
        target.require(last, streams.width())?;
        let extended = target.graph.extended(target.apart, |target| {
            let g = target.builder;
            let x = target.tapped(last).expect("required");
            g.tap(STREAMS, x.output_rows());
            // Only the keys and values survive pruning.
            self.link(w, g.look_up(embed, Key::Token), x.previous(), |k, v| g.kv_cache(k, v));
        });
        let draft = Graph::build(|g| {
            let cache = g.kv_caches_of(&extended)[target.graph.kv_caches().len()];
            let x = g.input(streams.width()).tapped(Tap::Named("input_hidden"));
            let e = g.look_up(embed, Key::Token).tapped(Tap::Named("input_embed"));
            let next = self.link(w, e, x, |k, v| g.append(cache, k, v)).output_rows().tapped(NEXT_STATE);
            w.reader.apply(next).matmul(output)
        });
        let style = DraftStyle::Chain { state: STREAMS, advances: true };
        Ok(Some(Drafting { target: extended, draft, style }))
    }
}

impl DraftHead {
    fn link<'g>(
        &self,
        w: &Weights<Weight>,
        e: Value<'g>,
        x: Value<'g>,
        store: impl FnOnce(Value, Value) -> KvCache,
    ) -> Value<'g> {
        let e = w.token_norm.apply(e);
        let x = w.state_norm.apply(x);
        let d = e.width();
        let joined =
            (0..x.width()).step_by(d).map(|first| e.concat(x.slice(first..first + d)).matmul(&w.join));
        let x = joined.reduce(Value::concat).expect("there is a stream");
        w.block.apply(x, self.0.base.trunk.layers, store)
    }
}
