//! The MTP head: one layer with only a window, which reads a token beside the streams at the token before.
//! As in llama.cpp it has a file of its own, with a copy of the model's embedding and output head.

use hf2q_graph::{Graph, Key, KvCache, Tap, Value, Weight};

use super::config::{self, LayerConfig};
use super::tensors::{self, Block, HyperWeights};
use super::{DeepSeek4, forward};
use crate::Error;
use crate::class::Class;
use crate::drafting::{DraftStyle, DraftTarget, DrafterFamily, Drafting, NEXT_STATE};
use crate::keys::Keys;
use crate::origin::Map;
use crate::outline::Outline;
use crate::spec::TensorRole::{Matrix, Norm};
use crate::tensors::Tensors;

/// No checkpoint has this name. It stands for the head's part of one.
pub const CLASS: Class =
    Class { name: "DeepseekV4DraftHead", model_type: "deepseek_v4_mtp", architecture: "deepseek4" };
const STREAMS: Tap = Tap::Named("streams");

/// Whether a checkpoint's tensor shows that it has this head. A DSpark drafter has the same prefix.
pub fn marks_head(name: &str) -> bool {
    name == "mtp.0.h_proj.weight"
}

pub struct DraftHead {
    model: DeepSeek4,
    index: usize,
    layer: LayerConfig,
}

pub struct Weights<W> {
    token_norm: W,
    state_norm: W,
    join: W,
    block: Block<W>,
    connection: HyperWeights<W>,
    norm: W,
}

impl DrafterFamily for DraftHead {
    const CLASSES: &'static [Class] = &[CLASS];
    type Weights<W> = Weights<W>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        let model = config::config(k, 1)?;
        k.count("num_nextn_predict_layers", "nextn_predict_layers", Some(1), 1)?;
        let index = model.trunk.layers - 1;
        match model.layers[index] {
            layer @ LayerConfig { ratio: 0, .. } => {
                Ok(Self { model, index, layer: LayerConfig { hashed: false, ..layer } })
            }
            _ => Err(Error::unsupported("a draft block that compresses")),
        }
    }

    fn outline(&self) -> Outline {
        Outline { keeps_stored_types: true, ..self.model.trunk.outline() }
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Weights<W>, Error> {
        let c = &self.model;
        let d = self.model.trunk.hidden;
        for part in ["layers.", "hc_head_", "vision.", "aligner.", "image_"] {
            t.skip(part);
        }
        c.trunk.head_from(t, ["embed", "head"], ["norm", "output_norm"], Map::Keep)?;
        let connection = tensors::connection(t, c, "mtp.0.hc_head", "output_hc", false)?;
        t.within(self.index, "mtp.0", "blk", |t| {
            let halves = ["e_proj.weight", "h_proj.weight"].map(|half| t.part(half, &[d, d]));
            Ok(Weights {
                connection,
                token_norm: t.weight("enorm", "nextn.enorm", [d], Norm)?,
                state_norm: t.weight("hnorm", "nextn.hnorm", [d], Norm)?,
                join: t.claim(t.spec("", "nextn.eh_proj", [d, 2 * d], Matrix).abreast(halves.into()))?,
                block: tensors::block(t, c, self.layer)?,
                norm: t.weight("norm", "nextn.shared_head_norm", [d], Norm)?,
            })
        })
    }

    fn attach(&self, w: &Weights<Weight>, target: DraftTarget) -> Result<Option<Drafting>, Error> {
        let c = &self.model;
        let last = Tap::Block(self.index.saturating_sub(1));
        let [embed, output] = target.tables(c.trunk.hidden)?;
        let wide = c.streams.count * c.trunk.hidden;
        target.require(last, wide)?;
        let extended = target.graph.extended(target.apart, |target| {
            let g = target.builder;
            let streams = target.tapped(last).expect("required");
            g.tap(STREAMS, streams.output_rows());
            // Only the entries survive pruning.
            self.link(w, g.look_up(embed, Key::Token), streams.previous(), |entries| {
                g.latent_cache(entries, 1)
            });
        });
        let draft = Graph::build(|g| {
            let cache = g.kv_caches_of(&extended)[target.graph.kv_caches().len()];
            let h = g.input(wide).tapped(Tap::Named("input_hidden"));
            let e = g.look_up(embed, Key::Token).tapped(Tap::Named("input_embed"));
            let next = self
                .link(w, e, h, |entries| g.append(cache, entries, entries))
                .output_rows()
                .tapped(NEXT_STATE);
            forward::collapse(next, c, &w.connection).rms_norm(&w.norm, c.trunk.eps).matmul(output)
        });
        Ok(Some(Drafting {
            target: extended,
            draft,
            style: DraftStyle::Chain { state: STREAMS, advances: true },
        }))
    }
}

impl DraftHead {
    fn link<'g>(
        &self,
        w: &Weights<Weight>,
        e: Value<'g>,
        streams: Value<'g>,
        store: impl FnOnce(Value) -> KvCache,
    ) -> Value<'g> {
        let c = &self.model;
        let d = self.model.trunk.hidden;
        let e = e.rms_norm(&w.token_norm, c.trunk.eps);
        let h = streams.heads(c.streams.count).rms_norm(&w.state_norm, c.trunk.eps).heads(1);
        let joined =
            (0..c.streams.count).map(|nth| e.concat(h.slice(nth * d..(nth + 1) * d)).matmul(&w.join));
        let x = joined.reduce(Value::concat).expect("there is a stream");
        forward::block(x, c, (self.index, &self.layer), &w.block, &c.window_rope, store)
    }
}
