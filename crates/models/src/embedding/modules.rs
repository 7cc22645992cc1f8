//! The files in which sentence-transformers says what it does around a model.
//!
//! Invariant: a module or a setting that hf2q does not compute is refused by name.

use serde_json::Value as Json;

use crate::Error;
use crate::keys::Keys;

pub const MODEL_FILE: &str = "config_sentence_transformers.json";
const TRANSFORMER_FILE: &str = "sentence_bert_config.json";

/// The settings of each module. Those of a module that is not there are null.
#[derive(Default)]
pub struct Modules {
    pub model: Json,
    pub transformer: Json,
    pub pooling: Json,
    /// The tokenizer's settings, which hold the longest input in recent versions.
    pub tokenizer: Json,
    /// Each one's folder and settings.
    pub dense: Vec<(String, Json)>,
    pub normalises: bool,
}

impl Modules {
    pub fn read(k: &Keys) -> Result<Modules, Error> {
        let Some(listed) = k.side_file("modules.json")? else {
            let is_inner = k.folder().is_some_and(|folder| folder.ends_with("0_Transformer"));
            return if is_inner { Err(Error::LoneModule) } else { Ok(Modules::default()) };
        };
        let mut modules =
            Modules { model: k.side_file(MODEL_FILE)?.unwrap_or_default(), ..Modules::default() };
        for module in listed.as_array().into_iter().flatten() {
            let class = module["type"].as_str().unwrap_or_default();
            let path = |name: &str| match module["path"].as_str().unwrap_or_default().trim_matches('/') {
                "" | "." => name.to_owned(),
                folder => format!("{folder}/{name}"),
            };
            let settings = || {
                let name = path("config.json");
                k.side_file(&name)?.ok_or(Error::MissingKey { file: "the checkpoint", key: name })
            };
            // Any other package's module is the checkpoint's own code.
            let kind = class.strip_prefix("sentence_transformers.").and_then(|rest| rest.rsplit('.').next());
            match kind {
                Some("Transformer") => {
                    modules.transformer = k.side_file(&path(TRANSFORMER_FILE))?.unwrap_or_default();
                    modules.tokenizer = k.side_file(&path("tokenizer_config.json"))?.unwrap_or_default();
                }
                Some("Pooling") => modules.pooling = settings()?,
                Some("Dense") if !modules.pooling.is_null() && !modules.normalises => {
                    let settings = settings()?;
                    refuse_dense_variants(&settings)?;
                    modules.dense.push((path("").trim_end_matches('/').to_owned(), settings));
                }
                Some("Normalize") if !modules.pooling.is_null() => modules.normalises = true,
                // It acts only in training.
                Some("Dropout") => {}
                _ => return Err(Error::unsupported(format!("sentence-transformers' module {class:?}"))),
            }
        }
        refuse_variants(&modules.transformer)?;
        Ok(modules)
    }
}

fn refuse_dense_variants(dense: &Json) -> Result<(), Error> {
    for (name, value) in dense.as_object().into_iter().flatten() {
        let is_computed = match name.as_str() {
            "in_features" | "out_features" | "bias" | "activation_function" => true,
            "module_input_name" | "module_output_name" if value == "sentence_embedding" => true,
            _ => value.is_null() || value == false,
        };
        if !is_computed {
            return Err(Error::uncomputed("a `Dense` module's config.json", name, value));
        }
    }
    Ok(())
}

fn refuse_variants(transformer: &Json) -> Result<(), Error> {
    let is_unset = |value: &Json| value.is_null() || value.as_object().is_some_and(|given| given.is_empty());
    for (name, value) in transformer.as_object().into_iter().flatten() {
        let is_computed = match name.as_str() {
            "max_seq_length" | "modality_config" => true,
            // The vocabulary obeys these.
            "do_lower_case" | "tokenizer_args" | "processor_kwargs" => true,
            // These say how PyTorch runs the model, or apply only to calls that name a task.
            "model_args" | "model_kwargs" | "backend" | "unpad_inputs" => true,
            "query_length" | "document_length" => true,
            "transformer_task" => value == "feature-extraction" || value == "sequence-classification",
            "module_output_name" => value == "token_embeddings" || value == "scores",
            "processing_kwargs" => is_unset(value) || has_only_computed_processing(value),
            _ => is_unset(value),
        };
        if !is_computed {
            return Err(Error::uncomputed(TRANSFORMER_FILE, name, value));
        }
    }
    let output = &transformer["modality_config"]["text"]["method_output_name"];
    if !output.is_null() && output != "last_hidden_state" && output != "logits" {
        return Err(Error::uncomputed(TRANSFORMER_FILE, "method_output_name", output));
    }
    Ok(())
}

fn has_only_computed_processing(processing: &Json) -> bool {
    let Some(groups) = processing.as_object() else { return false };
    groups.iter().all(|(group, settings)| {
        let computed: &[&str] = match group.as_str() {
            "image" | "audio" | "video" => return true,
            "chat_template" => &["add_generation_prompt"],
            _ => &["max_length", "padding", "truncation", "pad_to_multiple_of"],
        };
        settings
            .as_object()
            .is_some_and(|settings| settings.keys().all(|name| computed.contains(&name.as_str())))
    })
}
