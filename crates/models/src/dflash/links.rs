//! The settings and tensors of the two relatives' [`Linking`]: DFlash 2's selector and DSpark's Markov head.

use hf2q_graph::{Graph, Value, Weight};

use crate::Error;
use crate::drafting::wrong_target;
use crate::keys::{Keys, MAX_WIDTH};
use crate::linking::{Linking, Markov, Selector};
use crate::spec::TensorRole::Matrix;
use crate::tensors::Tensors;

const MAX_RANK: usize = 1 << 14;
const MAX_CANDIDATES: usize = 1 << 10;
const MAX_VOCAB: usize = 4 * MAX_WIDTH;

#[derive(Clone, Copy, Debug)]
pub struct LinkSettings {
    pub kind: LinkKind,
    pub vocab: usize,
    rank: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum LinkKind {
    Selector { candidates: usize },
    Markov { is_shifted: bool, has_confidence: bool },
}

pub struct LinkWeights<W> {
    predecessors: W,
    successors: W,
    /// The selector's, from a row to its state.
    projection: Option<W>,
    confidence: Option<(W, Option<W>)>,
}

/// A GGUF file has no keys for the sizes of a table, so there the tensor decides.
fn table_size(k: &Keys, setting: &str, table: &str, axis: usize, limit: usize) -> Result<usize, Error> {
    let stored = k.stored_shape(table).and_then(|shape| shape.get(axis).copied());
    match stored.or(k.config_only(setting)?) {
        Some(size) if (1..=limit).contains(&size) => Ok(size),
        Some(size) => Err(k.invalid(setting, table, size, format!("from 1 to {limit}"))),
        None if k.is_gguf() => Err(Error::MissingTensor { name: table.to_owned() }),
        None => Err(k.missing(setting, "")),
    }
}

impl LinkSettings {
    /// `None` for the first DFlash. All three have one architecture in GGUF, and are told by their tensors.
    pub fn read(k: &mut Keys) -> Result<Option<Self>, Error> {
        let has = |part: &str| k.stored_names().iter().any(|name| name.contains(part));
        if k.is_config_of("dspark") || has("markov_") {
            Self::of_markov(k).map(Some)
        } else if k.is_config_of("dflash2") || has("selector") {
            Self::of_selector(k).map(Some)
        } else {
            Ok(None)
        }
    }

    fn of_selector(k: &mut Keys) -> Result<Self, Error> {
        for name in ["conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"] {
            k.respell(&format!("dflash_config.{name}"), name);
        }
        let candidates = k.count("dflash_config.selector_top_k", "selector_top_k", None, MAX_CANDIDATES)?;
        Ok(Self {
            kind: LinkKind::Selector { candidates },
            vocab: table_size(k, "vocab_size", "selector_predecessor.weight", 0, MAX_VOCAB)?,
            rank: k.count("dflash_config.selector_rank", "selector_rank", None, MAX_RANK)?,
        })
    }

    fn of_markov(k: &mut Keys) -> Result<Self, Error> {
        const TABLE: &str = "markov_w1.weight";
        let names = k.stored_names();
        if names.contains(&"d2t") {
            return Err(Error::unsupported("a DSpark drafter with a smaller vocabulary than its model's"));
        }
        let has_confidence = if names.is_empty() {
            k.is_on("enable_confidence_head")?
        } else {
            names.iter().any(|name| name.contains("confidence_head.") || name.starts_with("conf_proj."))
        };
        for name in ["markov_rank", "markov_head_type"] {
            k.respell(name, &format!("dflash_config.{name}"));
        }
        k.require("markov_head_type", "", "vanilla".to_owned())?;
        k.optional::<bool>("", "has_confidence_head")?;
        let has_confidence = k.record("has_confidence_head", has_confidence);
        let is_shifted = k.get_or("sample_from_anchor", "sample_from_anchor", true)?;
        let vocab = table_size(k, "vocab_size", TABLE, 0, MAX_VOCAB)?;
        k.require("draft_vocab_size", "", vocab)?;
        let rank = table_size(k, "markov_rank", TABLE, 1, MAX_RANK)?;
        Ok(Self { kind: LinkKind::Markov { is_shifted, has_confidence }, vocab, rank })
    }

    #[rustfmt::skip]
    pub fn describe<W>(self, t: &mut Tensors<W>, d: usize) -> Result<LinkWeights<W>, Error> {
        let table = [self.vocab, self.rank];
        let LinkKind::Markov { has_confidence, .. } = self.kind else {
            // transformers adds the ending when it saves one.
            t.alias("_codebook", "_codebook.weight");
            return Ok(LinkWeights {
                predecessors: t.exact("candidate_selector.predecessor_codebook", "selector_predecessor.weight", table, Matrix)?,
                successors:   t.exact("candidate_selector.successor_codebook",   "selector_successor.weight",   table, Matrix)?,
                projection:   Some(t.weight("candidate_selector.hidden_projection", "selector_hidden", [self.rank, d], Matrix)?),
                confidence:   None,
            });
        };
        let confidence = |t: &mut Tensors<W>| {
            let spec = t.spec("confidence_head.proj", "conf_proj", [1, d + self.rank], Matrix);
            let bias = spec.bias();
            Ok::<_, Error>((t.claim(spec)?, t.claim_if_there(bias, true)?))
        };
        Ok(LinkWeights {
            predecessors: t.weight("markov_head.markov_w1", "markov_w1", table, Matrix)?,
            successors:   t.weight("markov_head.markov_w2", "markov_w2", table, Matrix)?,
            projection:   None,
            confidence:   has_confidence.then(|| confidence(t)).transpose()?,
        })
    }

    /// For a target with this many tokens.
    pub fn linking(self, w: &LinkWeights<Weight>, vocab: usize) -> Result<Linking, Error> {
        if self.vocab < vocab {
            return Err(wrong_target(format!(
                "a vocabulary of {} tokens, and the model's has {vocab}",
                self.vocab
            )));
        } else if w.predecessors.has_factors() || w.projection.is_some() && w.successors.has_factors() {
            return Err(Error::unsupported("a drafter's table of tokens with a scale of its own"));
        }
        let predecessors = w.predecessors.clone();
        Ok(match self.kind {
            LinkKind::Selector { candidates } => {
                Linking::Selector(Selector { candidates, predecessors, successors: w.successors.clone() })
            }
            LinkKind::Markov { .. } => Linking::Markov(Markov {
                bias: Graph::build(|g| g.embed(&predecessors).output_rows().matmul(&w.successors)),
                predecessors,
                confidence: w.confidence.as_ref().map(|(factors, bias)| {
                    (factors.decode(), bias.as_ref().map_or(0.0, |bias| bias.decode()[0]))
                }),
            }),
        })
    }
}

impl LinkWeights<Weight> {
    /// From the block's rows after the final norm.
    pub fn state<'g>(&self, rows: Value<'g>) -> Value<'g> {
        self.projection.as_ref().map_or(rows, |projection| rows.matmul(projection))
    }
}
