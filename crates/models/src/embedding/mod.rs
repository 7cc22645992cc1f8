//! What is done around an encoder, so that its results are those of sentence-transformers.
//!
//! llama.cpp has keys only for the pooling. The others are hf2q's, and are written only where they change something.

pub(crate) mod dense;
mod modules;
mod pooling;
pub(crate) mod verdict;

use hf2q_formats::json;
use hf2q_graph::Activation;
use serde_json::Value as Json;

use self::modules::{MODEL_FILE, Modules};
use crate::Error;
use crate::keys::{Keys, MAX_WIDTH};
use crate::outline::{Outline, Pooling};

const PROMPT: &str = "embedding.prompt";
const SKIPS_PROMPT: &str = "embedding.skips_prompt";
const CHAT: &str = "embedding.chat";
const DIMENSIONS: &str = "embedding.dimensions";
const MAX_TOKENS: &str = "embedding.max_tokens";
const KEEPS_LENGTH: &str = "embedding.keeps_length";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Embedding {
    /// It goes before each text, or before a cross-encoder's query.
    pub prompt: String,
    /// Whether pooling leaves out the prompt's rows, and that of an opening token before them.
    pub skips_prompt: bool,
    /// A text is a user's message in the chat template, and the prompt is the system's.
    pub chat: Option<ChatEnding>,
    /// How many leading dimensions are kept, unless a request says otherwise.
    pub dimensions: Option<usize>,
    /// Where its makers cut an input, if that is short of the trained context.
    pub max_tokens: Option<usize>,
    /// Whether a vector's length has a meaning, so that it is not normalised.
    pub keeps_length: bool,
    /// For a decoder that reranks: the text before the query, that between it and the document, and that after.
    pub pair_frame: Option<[String; 3]>,
}

/// Where a rendered conversation ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ChatEnding {
    AfterMessage,
    AfterGenerationPrompt,
}

const CHATS: [(ChatEnding, &str); 2] =
    [(ChatEnding::AfterMessage, "message"), (ChatEnding::AfterGenerationPrompt, "generation_prompt")];

impl Embedding {
    /// A model that does not pool has the default.
    pub(crate) fn read(k: &mut Keys, outline: &Outline) -> Result<Embedding, Error> {
        let Some(pooling) = outline.pooling else { return Ok(Embedding::default()) };
        if pooling == Pooling::Verdict {
            return Ok(Embedding { pair_frame: Some(verdict::frame(k)?), ..Embedding::default() });
        }
        let mut embedding =
            if k.is_gguf() { Self::of_keys(k)? } else { Self::of_modules(&Modules::read(k)?)? };
        embedding.max_tokens.take_if(|tokens| *tokens >= outline.trained_context);
        if pooling.reranks() && embedding.chat.is_some() {
            return Err(Error::unsupported("a chat template in a cross-encoder"));
        }
        embedding.record(k);
        Ok(embedding)
    }

    fn of_keys(k: &Keys) -> Result<Embedding, Error> {
        let count = |key: &str| match k.gguf_only::<usize>(key)? {
            Some(0) => Err(k.invalid("", key, 0, "at least 1")),
            count => Ok(count),
        };
        let chat = |name: String| match CHATS.iter().find(|(_, known)| *known == name) {
            Some((chat, _)) => Ok(*chat),
            None => Err(k.uncomputed("", CHAT, name)),
        };
        Ok(Embedding {
            prompt: k.gguf_only(PROMPT)?.unwrap_or_default(),
            skips_prompt: k.gguf_only(SKIPS_PROMPT)?.unwrap_or(false),
            chat: k.gguf_only(CHAT)?.map(chat).transpose()?,
            dimensions: count(DIMENSIONS)?,
            max_tokens: count(MAX_TOKENS)?,
            keeps_length: k.gguf_only(KEEPS_LENGTH)?.unwrap_or(false),
            pair_frame: None,
        })
    }

    fn of_modules(modules: &Modules) -> Result<Embedding, Error> {
        let Modules { model, transformer, pooling, tokenizer, normalises, .. } = modules;
        let prompt = default_prompt(model)?;
        let chat = chat(transformer);
        let lengths = [
            &transformer["processing_kwargs"]["text"]["max_length"],
            &transformer["processing_kwargs"]["common"]["max_length"],
            &transformer["max_seq_length"],
            &tokenizer["model_max_length"],
        ];
        let max_tokens = lengths.into_iter().find_map(json::whole).filter(|tokens| *tokens > 0);
        let includes_prompt = json::flag(&pooling["include_prompt"]).unwrap_or(true);
        // A cosine does not depend on the lengths, and OpenAI's clients expect those to be 1.
        let needs_length = model["similarity_fn_name"].as_str().is_some_and(|name| name != "cosine");
        Ok(Embedding {
            skips_prompt: !includes_prompt && !prompt.is_empty() && chat.is_none(),
            prompt,
            chat,
            dimensions: dimensions(model)?,
            max_tokens: max_tokens.and_then(|tokens| tokens.try_into().ok()),
            keeps_length: needs_length && !normalises,
            pair_frame: None,
        })
    }

    fn record(&self, k: &mut Keys) {
        if !self.prompt.is_empty() {
            k.record(PROMPT, self.prompt.clone());
        }
        if let Some((_, name)) = CHATS.iter().find(|(chat, _)| Some(*chat) == self.chat) {
            k.record(CHAT, name.to_string());
        }
        for (key, count) in [(DIMENSIONS, self.dimensions), (MAX_TOKENS, self.max_tokens)] {
            if let Some(count) = count {
                k.record(key, count);
            }
        }
        for (key, is_on) in [(SKIPS_PROMPT, self.skips_prompt), (KEEPS_LENGTH, self.keeps_length)] {
            if is_on {
                k.record(key, true);
            }
        }
    }
}

fn default_prompt(model: &Json) -> Result<String, Error> {
    const NAME: &str = "default_prompt_name";
    let Some(name) = model[NAME].as_str() else { return Ok(String::new()) };
    match model["prompts"].get(name) {
        Some(prompt) => Ok(prompt.as_str().unwrap_or_default().to_owned()),
        // sentence-transformers always has these two, and they are empty unless given.
        None if name == "query" || name == "document" => Ok(String::new()),
        None => Err(invalid(NAME, &model[NAME], "the name of one of its `prompts`")),
    }
}

fn dimensions(model: &Json) -> Result<Option<usize>, Error> {
    const NAME: &str = "truncate_dim";
    if model[NAME].is_null() {
        return Ok(None);
    }
    let count = json::whole(&model[NAME]).filter(|count| (1..=MAX_WIDTH as u64).contains(count));
    count
        .map(|count| Some(count as usize))
        .ok_or_else(|| invalid(NAME, &model[NAME], "a count of dimensions"))
}

fn chat(transformer: &Json) -> Option<ChatEnding> {
    transformer["modality_config"].get("message")?;
    let opens_reply = json::flag(&transformer["processing_kwargs"]["chat_template"]["add_generation_prompt"]);
    Some(if opens_reply == Some(true) { ChatEnding::AfterGenerationPrompt } else { ChatEnding::AfterMessage })
}

fn invalid(key: &str, found: &Json, expected: &str) -> Error {
    Error::InvalidKey {
        file: MODEL_FILE,
        key: key.into(),
        found: found.to_string(),
        expected: expected.into(),
    }
}

/// The function that a cross-encoder's files name for its logits. Without one, a score is the logit.
pub(crate) fn score_activation(k: &mut Keys) -> Result<Option<Activation>, Error> {
    const KEY: &str = "classifier.score_activation";
    const SETTING: &str = "sbert_ce_default_activation_function";
    // From the oldest place to the newest, which wins.
    let saved = Modules::read(k)?.model["activation_fn"].clone();
    for newer in [k.raw("sentence_transformers")["activation_fn"].clone(), saved] {
        if !newer.is_null() {
            k.replace(SETTING, newer);
        }
    }
    let Some(class) = k.peek::<String>(SETTING, KEY)? else { return Ok(None) };
    let name = class.rsplit('.').next().unwrap_or_default().to_lowercase();
    let activation = match name.as_str() {
        "identity" => return Ok(None),
        "sigmoid" => Activation::Sigmoid,
        "tanh" => Activation::Tanh,
        _ => return Err(Error::unsupported(format!("a cross-encoder with the activation {class:?}"))),
    };
    k.record(KEY, name);
    Ok(Some(activation))
}
