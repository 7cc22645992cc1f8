//! BERT, RoBERTa and XLM-R: a post-norm encoder whose rows are pooled into an embedding, or scored by a classifier.

mod config;
mod forward;
mod tensors;

use hf2q_graph::{Builder, Value, Weight};

pub use self::config::{Bert, EncoderTrunk, labels, leave_out_positions, token_types};
pub use self::forward::forward;
pub use self::tensors::{Block, Positions, Qkv, Weights};
use crate::Error;
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::outline::Outline;
use crate::tensors::Tensors;

impl Family for Bert {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "BertModel", model_type: "bert", architecture: "bert" },
        Class { name: "BertForMaskedLM", model_type: "bert", architecture: "bert" },
        Class { name: "BertForPreTraining", model_type: "bert", architecture: "bert" },
        Class { name: "BertForSequenceClassification", model_type: "bert", architecture: "bert" },
        Class { name: "XLMRobertaModel", model_type: "xlm-roberta", architecture: "bert" },
        Class { name: "XLMRobertaForMaskedLM", model_type: "xlm-roberta", architecture: "bert" },
        Class { name: "XLMRobertaForSequenceClassification", model_type: "xlm-roberta", architecture: "bert" },
        Class { name: "RobertaModel", model_type: "roberta", architecture: "bert" },
        Class { name: "RobertaForMaskedLM", model_type: "roberta", architecture: "bert" },
        Class { name: "RobertaForSequenceClassification", model_type: "roberta", architecture: "bert" },
    ];
    type Weights<W> = Weights<W>;

    fn config(keys: &mut Keys) -> Result<Bert, Error> {
        config::config(keys)
    }

    fn outline(&self) -> Outline {
        self.trunk.outline(self.pooling)
    }

    fn weights<W>(&self, tensors: &mut Tensors<W>) -> Result<Weights<W>, Error> {
        tensors::weights(tensors, self)
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Weights<Weight>) -> Value<'g> {
        let output = forward(g, &self.trunk, weights, None);
        self.score_activation.map_or(output, |activation| output.activate(activation))
    }
}
