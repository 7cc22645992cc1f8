//! Qwen3.8-Flash-Next: Qwen3.5's layers between low-rank hyper-connections, with attention to the blocks that an
//! indexer picks, and hashed n-grams added before one layer.

mod block;
mod head;
mod indexer;
mod ngrams;
mod streams;

use hf2q_graph::{Builder, Tap, Value, Weight};

use self::block::{Block, Settings};
pub use self::head::DraftHead;
use self::ngrams::{NgramSettings, Ngrams};
use self::streams::Reader;
use crate::Error;
use crate::blocks::NORMED;
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::outline::Outline;
use crate::tensors::Tensors;

pub struct FlashNext {
    layers: Settings,
    ngrams: Option<NgramSettings>,
}

pub struct Weights<W> {
    embed: W,
    ngrams: Option<Ngrams<W>>,
    blocks: Vec<Block<W>>,
    reader: Reader<W>,
    output: Option<W>,
}

impl Family for FlashNext {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "Qwen4ExpForConditionalGeneration", model_type: "qwen4_exp", architecture: "qwen4exp" },
        Class { name: "Qwen4ExpForCausalLM", model_type: "qwen4_exp_text", architecture: "qwen4exp" },
    ];
    type Weights<W> = Weights<W>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        let layers = Settings::read(k)?;
        Ok(FlashNext { ngrams: NgramSettings::read(k, &layers.base)?, layers })
    }

    fn outline(&self) -> Outline {
        self.layers.base.trunk.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Weights<W>, Error> {
        let c = &self.layers;
        t.skip("visual.");
        t.alias("model.", "model.language_model.");
        t.alias("model.", "");
        let rope = c.base.rope.resolve(t)?;
        let (embed, output) = c.base.trunk.tables(t, ["model.embed_tokens", "lm_head"])?;
        let weights = Weights {
            embed,
            output,
            reader: Reader::describe(t, c.streams, ["model.hyper_connection_mixer", "output_hc"])?,
            ngrams: self.ngrams.as_ref().map(|own| Ngrams::describe(t, own, c.streams)).transpose()?,
            blocks: t.repeat(c.base.trunk.layers, "model.layers", "blk", |t| Block::describe(t, c, &rope))?,
        };
        head::describe(t, c)?;
        Ok(weights)
    }

    fn forward<'g>(&self, g: &'g Builder, w: &Weights<Weight>) -> Value<'g> {
        self.layers.indexer.warn_if_unused(&self.layers.base);
        let mut x = g.embed(&w.embed).repeat(self.layers.streams.count).tapped(Tap::Embedding);
        for (i, block) in w.blocks.iter().enumerate() {
            if let Some(ngrams) = w.ngrams.as_ref().filter(|ngrams| ngrams.layer == i) {
                x += ngrams.apply(x);
            }
            x = block.apply(x, i, |k, v| g.kv_cache(k, v));
        }
        let h = w.reader.apply(x.output_rows()).tapped(NORMED);
        if self.outline().pooling.is_some() { h } else { h.matmul(w.output.as_ref().unwrap_or(&w.embed)) }
    }
}
