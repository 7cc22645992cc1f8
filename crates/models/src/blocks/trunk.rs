//! What every decoder has: its main sizes, an embedding, and an output head.

use hf2q_graph::{Tap, Value, Weight};

use super::rms_norm::RmsNorm;
use crate::Error;
use crate::keys::{Keys, MAX_LAYERS, MAX_WIDTH};
use crate::origin::Map;
use crate::outline::{Outline, Pooling};
use crate::spec::TensorRole::{Embedding, Output};
use crate::tensors::Tensors;

/// The output rows after the last norm.
pub const NORMED: Tap = Tap::Named("norm");

#[derive(Clone, Copy, Debug)]
pub struct Trunk {
    pub layers: usize,
    pub context: usize,
    pub hidden: usize,
    pub vocab: usize,
    pub eps: f32,
    /// Whether the model must have an output head of its own.
    untied: bool,
    /// A decoder that has one is an embedder, and stops before its head.
    pub pooling: Option<Pooling>,
}

/// The embedding, and the head that may be tied to it.
pub struct LmHead<W> {
    pub embed: W,
    norm: RmsNorm<W>,
    output: Option<W>,
    embeds: bool,
}

impl Trunk {
    pub fn read(k: &mut Keys, default_context: usize) -> Result<Trunk, Error> {
        Self::read_as(k, default_context, None)
    }

    /// `known` is the pooling, if the family has found it itself.
    pub fn read_as(k: &mut Keys, default_context: usize, known: Option<Pooling>) -> Result<Trunk, Error> {
        require_causal(k)?;
        let untied = !k.config_only("tie_word_embeddings")?.unwrap_or(k.is_gguf());
        Ok(Trunk {
            layers: k.count("num_hidden_layers", "block_count", None, MAX_LAYERS)?,
            context: k.count(
                "max_position_embeddings",
                "context_length",
                Some(default_context),
                u32::MAX as usize,
            )?,
            hidden: k.count("hidden_size", "embedding_length", None, MAX_WIDTH)?,
            vocab: k.vocab_size()?,
            eps: k.get_or("rms_norm_eps", "attention.layer_norm_rms_epsilon", 1e-6)?,
            untied,
            pooling: match known {
                Some(known) => Some(known.record(k)),
                None => pooling(k, untied)?,
            },
        })
    }

    pub fn outline(&self) -> Outline {
        Outline {
            trained_context: self.context,
            vocab_size: self.vocab,
            pooling: self.pooling,
            ..Outline::default()
        }
    }

    /// For each of the first `layers`, whether it is of the kind `special` and not `full_attention`.
    /// A GGUF file has the answers as a list. It is not recorded.
    pub fn kinds(k: &Keys, special: &str, gguf: &str, layers: usize) -> Result<Option<Vec<bool>>, Error> {
        if k.is_gguf() {
            return k.by_layer("", gguf, layers);
        }
        let kinds = k.by_layer::<String>("layer_types", "", layers)?;
        let is_special = |kind: String| match kind.as_str() {
            "full_attention" => Ok(false),
            kind if kind == special => Ok(true),
            kind => Err(Error::unsupported(format!("a layer of the kind {kind:?}"))),
        };
        kinds.map(|kinds| kinds.into_iter().map(is_special).collect()).transpose()
    }

    /// The head under its usual names.
    pub fn head<W>(&self, t: &mut Tensors<W>) -> Result<LmHead<W>, Error> {
        self.head_with_gain(t, Map::Keep)
    }

    pub fn head_with_gain<W>(&self, t: &mut Tensors<W>, gain: Map) -> Result<LmHead<W>, Error> {
        self.head_with_norm(t, ["model.norm", "output_norm"], gain)
    }

    /// From here on, the layers may also lie beside an image tower, or be saved without the model around them.
    pub fn head_with_norm<W>(
        &self,
        t: &mut Tensors<W>,
        norm: [&str; 2],
        gain: Map,
    ) -> Result<LmHead<W>, Error> {
        t.alias("model.", "model.language_model.");
        t.alias("model.", "");
        self.head_from(t, ["model.embed_tokens", "lm_head"], norm, gain)
    }

    /// The embedding, and the output head unless it is tied or unused. `sources` name them in a checkpoint.
    pub fn tables<W>(&self, t: &mut Tensors<W>, sources: [&str; 2]) -> Result<(W, Option<W>), Error> {
        let table = [self.vocab, self.hidden];
        let embed = t.weight(sources[0], "token_embd", table, Embedding)?;
        // A reranker keeps two rows of it.
        if self.pooling == Some(Pooling::Verdict) {
            return Ok((embed, None));
        }
        let required = self.untied && self.pooling.is_none();
        Ok((embed, t.claim_or_do_without(t.spec(sources[1], "output", table, Output), required)?))
    }

    pub fn head_from<W>(
        &self,
        t: &mut Tensors<W>,
        sources: [&str; 2],
        norm: [&str; 2],
        gain: Map,
    ) -> Result<LmHead<W>, Error> {
        let (embed, output) = self.tables(t, sources)?;
        let norm = RmsNorm::claim(t, norm, self.hidden, gain, self.eps)?;
        Ok(LmHead { embed, norm, output, embeds: self.pooling.is_some() })
    }
}

fn require_causal(k: &Keys) -> Result<(), Error> {
    const BIDIRECTIONAL: &str = "use_bidirectional_attention";
    // A family that attends both ways has said so.
    if k.recorded("attention.causal") == Some(false) {
        return Ok(());
    }
    // `vision` applies to an image's rows alone, and the tower reads it.
    let given = k.raw(BIDIRECTIONAL);
    if !(given.is_null() || *given == false || *given == "vision") {
        return Err(Error::unsupported(format!("attention that is not causal (`{BIDIRECTIONAL}`)")));
    }
    k.require("is_causal", "attention.causal", true)
}

/// A model that has no head of either kind can only embed. sentence-transformers then takes the mean.
fn pooling(k: &mut Keys, untied: bool) -> Result<Option<Pooling>, Error> {
    let stated = Pooling::read(k)?;
    let is_headless_class = k.raw("architectures")[0].as_str().is_some_and(|class| class.ends_with("Model"));
    let has_head = k.stored_names().iter().any(|name| name.ends_with("head.weight"));
    if stated.is_none() && is_headless_class && untied && !has_head {
        return Ok(Some(Pooling::Mean.record(k)));
    }
    Ok(stated)
}

impl LmHead<Weight> {
    pub fn logits<'g>(&self, x: Value<'g>) -> Value<'g> {
        self.project(self.normed(x))
    }

    pub fn normed<'g>(&self, x: Value<'g>) -> Value<'g> {
        self.norm.apply(x).tapped(NORMED)
    }

    pub fn project<'g>(&self, normed: Value<'g>) -> Value<'g> {
        if self.embeds { normed } else { normed.matmul(self.output.as_ref().unwrap_or(&self.embed)) }
    }
}
