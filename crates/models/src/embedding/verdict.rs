//! Qwen3-Reranker: a decoder that is asked whether a document answers a query. Its score is the probability of "yes",
//! against "no".

use hf2q_graph::{Activation, Value, Weight};

use super::modules::MODEL_FILE;
use super::{default_prompt, pooling};
use crate::Error;
use crate::keys::Keys;
use crate::spec::TensorRole::Matrix;
use crate::tensors::Tensors;

const NAME: &str = "qwen3-reranker";
const ANSWERS: [&str; 2] = ["yes", "no"];
const LABELS: &str = "classifier.output_labels";
const TEMPLATE: &str = "tokenizer.chat_template.rerank";
/// The model was trained on these words.
const SYSTEM: &str = "Judge whether the Document meets the requirements based on the Query and the Instruct \
                      provided. Note that the answer can only be \"yes\" or \"no\".";
const INSTRUCTION: &str = "Given a web search query, retrieve relevant passages that answer the query";

/// The rows of the two answers in a checkpoint's head. A GGUF file holds only those.
#[derive(Clone, Copy, Debug)]
pub struct Verdict {
    rows: [usize; 2],
}

impl Verdict {
    /// `None` if the model is no such reranker.
    pub fn read(k: &mut Keys) -> Result<Option<Verdict>, Error> {
        let rows = if k.gguf_only(pooling::KEY)? == Some(pooling::RANK) {
            k.require("", LABELS, ANSWERS.map(str::to_owned).to_vec())?;
            [0, 1]
        } else if is_named(k) {
            answer_ids(k)?
        } else {
            return Ok(None);
        };
        k.record(LABELS, ANSWERS.map(str::to_owned).to_vec());
        Ok(Some(Verdict { rows }))
    }

    pub fn describe<W>(self, t: &mut Tensors<W>, table: [usize; 2]) -> Result<W, Error> {
        if let Some(row) = self.rows.iter().find(|row| **row >= table[0]) {
            return Err(Error::unsupported(format!("an answer whose token, {row}, is past the embedding")));
        }
        let is_untied = t.has_source(&t.part("lm_head.weight", &table));
        let source = if is_untied { "lm_head" } else { "model.embed_tokens" };
        let rows = self.rows.map(|row| row..row + 1);
        t.claim(t.spec(source, "cls.output", [2, table[1]], Matrix).cut_from(&table, rows))
    }

    pub fn score<'g>(normed: Value<'g>, answers: &Weight) -> Value<'g> {
        let logits = normed.matmul(answers);
        (logits.slice(0..1) + logits.slice(1..2) * -1.0).activate(Activation::Sigmoid)
    }
}

/// Its config is that of any Qwen3, so only its card's heading or its folder's name tells.
fn is_named(k: &Keys) -> bool {
    let card = k.side_path("README.md").and_then(|path| std::fs::read(path).ok()).unwrap_or_default();
    let folder = k.folder().and_then(|folder| folder.file_name()).unwrap_or_default();
    String::from_utf8_lossy(&card).to_lowercase().contains(&format!("# {NAME}"))
        || folder.to_string_lossy().to_lowercase().contains(NAME)
}

fn answer_ids(k: &Keys) -> Result<[usize; 2], Error> {
    let vocabulary = match k.side_file("tokenizer.json")? {
        Some(mut tokenizer) => tokenizer.pointer_mut("/model/vocab").map(serde_json::Value::take),
        None => k.side_file("vocab.json")?,
    };
    let id = |answer: &str| {
        let id = vocabulary.as_ref().and_then(|vocabulary| vocabulary[answer].as_u64());
        id.map(|id| id as usize)
            .ok_or_else(|| Error::MissingKey { file: "the tokenizer", key: answer.into() })
    };
    Ok([id(ANSWERS[0])?, id(ANSWERS[1])?])
}

/// The texts around the query and the document. A GGUF file has them as a template with two blanks.
pub(super) fn frame(k: &mut Keys) -> Result<[String; 3], Error> {
    let template: String = if k.is_gguf() { k.whole_key("", TEMPLATE)? } else { template(k)? };
    let parts = template
        .split_once("{query}")
        .and_then(|(before, rest)| Some((before, rest.split_once("{document}")?)));
    let (before, (between, after)) = parts.ok_or_else(|| {
        Error::unsupported(format!("a `{TEMPLATE}` without `{{query}}` and then `{{document}}`"))
    })?;
    k.record_key(TEMPLATE, template.as_str());
    k.record_key("tokenizer.chat_templates", vec!["rerank".to_owned()]);
    Ok([before, between, after].map(str::to_owned))
}

fn template(k: &Keys) -> Result<String, Error> {
    let prompt = default_prompt(&k.side_file(MODEL_FILE)?.unwrap_or_default())?;
    let instruction = if prompt.is_empty() { INSTRUCTION } else { &prompt };
    Ok(format!(
        "<|im_start|>system\n{SYSTEM}<|im_end|>\n<|im_start|>user\n<Instruct>: {instruction}\n<Query>: {{query}}\n\
         <Document>: {{document}}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    ))
}
