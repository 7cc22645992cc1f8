//! The settings, from either file. The defaults are those of transformers.

use std::collections::BTreeMap;

use hf2q_graph::Activation;

use crate::Error;
use crate::embedding::score_activation;
use crate::keys::{Keys, MAX_LAYERS, MAX_WIDTH};
use crate::outline::{Outline, Pooling};

const MAX_HEADS: usize = 1 << 12;
const MAX_TOKEN_TYPES: usize = 1 << 10;
const MAX_LABELS: usize = 1 << 16;
const CLASSIFIER: &str = "ForSequenceClassification";
const LABELS: &str = "classifier.output_labels";
const TOKEN_TYPES: &str = "tokenizer.ggml.token_type_count";

/// What BERT shares with its descendants.
#[derive(Debug)]
pub struct EncoderTrunk {
    pub layers: usize,
    pub context: usize,
    pub hidden: usize,
    pub ffn: usize,
    pub heads: usize,
    pub eps: f32,
    pub vocab: usize,
    pub activation: Activation,
}

#[derive(Debug)]
pub struct Bert {
    pub trunk: EncoderTrunk,
    pub token_types: usize,
    pub pooling: Pooling,
    /// The rows of a checkpoint's table that come before the first position's. Only RoBERTa and XLM-R have any.
    pub unused_positions: usize,
    /// The outputs of the classifier, if there is one.
    pub labels: Option<usize>,
    /// What a cross-encoder's logits pass through.
    pub score_activation: Option<Activation>,
}

impl EncoderTrunk {
    pub fn read(k: &mut Keys, default_context: usize, activation: Activation) -> Result<EncoderTrunk, Error> {
        const HEADS: (&str, &str) = ("num_attention_heads", "attention.head_count");
        if k.peek("is_decoder", "attention.causal")? == Some(true) {
            return Err(Error::unsupported("an encoder's layers with causal attention"));
        }
        let layers = k.count("num_hidden_layers", "block_count", None, MAX_LAYERS)?;
        let context =
            k.count("max_position_embeddings", "context_length", Some(default_context), MAX_WIDTH)?;
        let hidden = k.count("hidden_size", "embedding_length", None, MAX_WIDTH)?;
        let ffn = k.count("intermediate_size", "feed_forward_length", None, MAX_WIDTH)?;
        let heads = k.count(HEADS.0, HEADS.1, None, MAX_HEADS)?;
        if !hidden.is_multiple_of(2 * heads) {
            return Err(k.invalid(
                HEADS.0,
                HEADS.1,
                heads,
                format!("a divisor of half the width of {hidden}"),
            ));
        }
        k.require("", "attention.key_length", hidden / heads)?;
        k.require("", "attention.value_length", hidden / heads)?;
        let eps = k.get_or("layer_norm_eps", "attention.layer_norm_epsilon", 1e-12)?;
        k.record("attention.causal", false);
        Ok(EncoderTrunk { layers, context, hidden, ffn, heads, eps, vocab: k.vocab_size()?, activation })
    }

    pub fn outline(&self, pooling: Pooling) -> Outline {
        Outline {
            trained_context: self.context,
            vocab_size: self.vocab,
            pooling: Some(pooling),
            ..Outline::default()
        }
    }
}

/// The rows of the table that tells the two texts of a pair apart.
pub fn token_types(k: &mut Keys, hidden: usize) -> Result<usize, Error> {
    let token_types = match k.stored_shape("token_types.weight") {
        Some(shape) => shape.iter().product::<usize>() / hidden,
        None => k.config_only("type_vocab_size")?.unwrap_or(2),
    };
    if !(1..=MAX_TOKEN_TYPES).contains(&token_types) {
        return Err(Error::unsupported(format!("{token_types} types of token")));
    }
    k.record_key(TOKEN_TYPES, token_types as u32);
    Ok(token_types)
}

pub fn config(k: &mut Keys) -> Result<Bert, Error> {
    if let Some(kind) = k.config_only::<String>("position_embedding_type")?.filter(|kind| kind != "absolute")
    {
        return Err(Error::unsupported(format!("positions of the type {kind:?}")));
    }
    k.require("hidden_act", "hidden_activation", "gelu".to_owned())?;
    // Some converters write these for every model, and this one has no rope.
    k.pass_over("", "rope.freq_base");
    k.pass_over("", "rope.dimension_count");
    let unused_positions = unused_positions(k)?;
    let trunk = EncoderTrunk::read(k, 512, Activation::Gelu)?;
    let token_types = token_types(k, trunk.hidden)?;
    let labels = labels(k, trunk.hidden)?;
    if labels.is_some() {
        let score_activation = score_activation(k)?;
        return Ok(Bert {
            trunk,
            token_types,
            pooling: Pooling::rank(k),
            unused_positions,
            labels,
            score_activation,
        });
    }
    // Without a pooling module, sentence-transformers takes the mean.
    let pooling = Pooling::read(k)?.unwrap_or(Pooling::Mean);
    Ok(Bert { trunk, token_types, pooling, unused_positions, labels, score_activation: None })
}

/// RoBERTa counts its positions from after the id of its padding token.
fn unused_positions(k: &mut Keys) -> Result<usize, Error> {
    if !k.is_config_of("xlm-roberta") && !k.is_config_of("roberta") {
        return Ok(0);
    }
    let unused = k.config_only::<usize>("pad_token_id")?.unwrap_or(1) + 1;
    leave_out_positions(k, unused)?;
    Ok(unused)
}

/// Shortens a config's context by the first rows of its table of positions, which are `unused`.
pub fn leave_out_positions(k: &mut Keys, unused: usize) -> Result<(), Error> {
    const ROWS: &str = "max_position_embeddings";
    let rows = k.config_only::<usize>(ROWS)?.unwrap_or(512);
    if rows <= unused {
        return Err(k.invalid(ROWS, "", rows, format!("above the {unused} rows that no position uses")));
    }
    k.replace(ROWS, rows - unused);
    Ok(())
}

/// Many embedders list a label too, so the class or the tensor decides whether there is a classifier.
pub fn labels(k: &mut Keys, hidden: usize) -> Result<Option<usize>, Error> {
    let named = k.raw("id2label").as_object().into_iter().flatten();
    let named = named.filter_map(|(id, name)| Some((id.parse::<usize>().ok()?, name.as_str()?.to_owned())));
    let mut names: Vec<String> = named.collect::<BTreeMap<_, _>>().into_values().collect();
    let count = match k.stored_shape("cls.output.weight") {
        Some(shape) => shape.iter().product::<usize>() / hidden,
        None if !k.raw("architectures")[0].as_str().is_some_and(|class| class.ends_with(CLASSIFIER)) => {
            return Ok(None);
        }
        None if names.is_empty() => k.config_only("num_labels")?.unwrap_or(2),
        None => names.len(),
    };
    if !(1..=MAX_LABELS).contains(&count) {
        return Err(Error::unsupported(format!("a classifier of {count} labels")));
    }
    if names.is_empty() {
        names = k.gguf_only(LABELS)?.unwrap_or_else(|| (0..count).map(|id| format!("LABEL_{id}")).collect());
    }
    k.record(LABELS, names);
    Ok(Some(count))
}
