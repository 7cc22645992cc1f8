//! A reranker's head, which takes the first row or the mean of them all.

use hf2q_graph::{Activation, Graph, Weight};

use crate::Error;
use crate::bert::{EncoderTrunk, labels};
use crate::embedding::score_activation;
use crate::keys::Keys;
use crate::origin::Transform::Keep;
use crate::outline::Pooling;
use crate::spec::TensorRole::{Matrix, Norm, Unquantized};
use crate::tensors::{Linear, Tensors};

const ACTIVATION: (&str, &str) = ("classifier_activation", "classifier.activation");
const POOLING: (&str, &str) = ("classifier_pooling", "classifier.pooling_type");
/// The numbers of the two ways to pool in a GGUF file.
const MEAN: usize = 1;
const FIRST: usize = 2;

pub struct Classifier {
    pub pooling: Pooling,
    labels: usize,
    activation: Activation,
    biased: bool,
    score_activation: Option<Activation>,
}

pub struct Weights<W> {
    dense: Linear<W>,
    norm: W,
    output: Linear<W>,
}

impl Classifier {
    /// `None` for an embedder, whose GGUF file has the classifier's keys all the same.
    pub fn read(k: &mut Keys, hidden: usize) -> Result<Option<Self>, Error> {
        let activation = k.get_or(ACTIVATION.0, ACTIVATION.1, "gelu".to_owned())?;
        let pooling = match k.config_only::<String>(POOLING.0)?.as_deref() {
            Some("mean") => MEAN,
            Some("cls") => FIRST,
            Some(other) => return Err(k.invalid(POOLING.0, POOLING.1, other, "`cls` or `mean`")),
            // llama.cpp's older files are of a reranker that takes the mean.
            None => k.gguf_only(POOLING.1)?.unwrap_or(if k.is_gguf() { MEAN } else { FIRST }),
        };
        k.record(POOLING.1, pooling);
        let Some(labels) = labels(k, hidden)? else { return Ok(None) };
        let first = Pooling::rank(k);
        Ok(Some(Classifier {
            pooling: match pooling {
                MEAN => Pooling::MeanRank,
                FIRST => first,
                other => return Err(k.invalid(POOLING.0, POOLING.1, other, "1 or 2")),
            },
            labels,
            activation: activation_named(&activation)?,
            biased: k.is_on("classifier_bias")?,
            score_activation: score_activation(k)?,
        }))
    }

    pub fn describe<W>(&self, t: &mut Tensors<W>, d: usize) -> Result<Weights<W>, Error> {
        // `llama-quantize` takes a matrix of one row for a vector.
        let role = if self.labels == 1 { Unquantized } else { Matrix };
        Ok(Weights {
            dense: t.linear("head.dense", "cls", [d, d], Matrix, Keep, self.biased)?,
            norm: t.weight("head.norm", "cls.norm", [d], Norm)?,
            output: t.linear("classifier", "cls.output", [self.labels, d], role, Keep, true)?,
        })
    }

    pub fn graph(&self, trunk: &EncoderTrunk, w: &Weights<Weight>) -> Graph {
        Graph::build(|g| {
            let h = w.dense.apply(g.input(trunk.hidden)).activate(self.activation);
            let scores = w.output.apply(h.layer_norm(&w.norm, None, trunk.eps));
            self.score_activation.map_or(scores, |activation| scores.activate(activation))
        })
    }
}

pub fn activation_named(name: &str) -> Result<Activation, Error> {
    match name {
        "gelu" => Ok(Activation::Gelu),
        "silu" | "swish" => Ok(Activation::Silu),
        other => Err(Error::unsupported(format!("the activation {other:?}"))),
    }
}
