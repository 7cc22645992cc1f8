//! A tiny, seeded checkpoint with a tokenizer and a chat template, for tests. It is a Llama by default.
//!
//! It runs in milliseconds and writes nonsense. Token `b` is byte `b`, and the markers follow.

use std::collections::HashSet;
use std::path::Path;

use hf2q_formats::{Error as FileError, atomic, safetensors};
use hf2q_models::{SourceTensor, towers};
use hf2q_quant::BlockType;
use serde_json::{Map, Value as Json, json};

use crate::folder::{CONFIG, TOKENIZER_CONFIG, TOKENIZERS};
use crate::source::Noise;
use crate::{ConvertOptions, Location, ModelName, Preset, Result};

/// The special tokens, from id 256. The last one ends a turn.
pub const MARKERS: [&str; 3] = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"];
/// The bytes, the markers, and one merged token, `he`.
pub const VOCAB_SIZE: usize = 260;
/// They follow the others if the config has a tower, and its `vocab_size` must count them.
pub const IMAGE_MARKERS: [&str; 6] =
    ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|image>", "<|image|>", "<image|>"];

const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
                        {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

#[derive(Clone, Debug)]
pub struct Tiny {
    /// `config.json`. Change it to get another shape.
    pub config: Json,
    /// The float type of the weights.
    pub stored: BlockType,
    /// The number of safetensors files.
    pub shards: usize,
}

impl Default for Tiny {
    /// Two layers, wide enough for every block type.
    fn default() -> Tiny {
        let config = json!({
            "architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 2,
            "hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2,
            "max_position_embeddings": 512, "rms_norm_eps": 1e-5, "vocab_size": VOCAB_SIZE, "eos_token_id": 258,
        });
        Tiny { config, stored: BlockType::BF16, shards: 1 }
    }
}

fn write_json(folder: &Path, name: &str, value: &Json) -> Result<()> {
    Ok(atomic::write(&folder.join(name), value.to_string().as_bytes())?)
}

impl Tiny {
    /// Each tensor's name in the checkpoint, its shape and its values.
    pub fn tensors(&self) -> Result<Vec<safetensors::NamedValues>> {
        let mut specs = hf2q_models::describe_checkpoint(&self.config, None, None)?.specs;
        specs.extend(
            towers::describe(&self.config, None, None)?.into_iter().flat_map(|tower| tower.description.specs),
        );
        let mut seen = HashSet::new();
        let sources =
            specs.iter().flat_map(|spec| spec.sources()).filter(|source| seen.insert(source.name.clone()));
        let filled = |SourceTensor { name, shape, typical }| {
            let values = Noise::seeded(&name).values(typical, shape[shape.len() - 1], shape.iter().product());
            (name, shape, values)
        };
        Ok(sources.map(filled).collect())
    }

    /// Writes the checkpoint's files into `folder`, which is made if need be.
    pub fn write_checkpoint(&self, folder: &Path) -> Result<()> {
        std::fs::create_dir_all(folder).map_err(FileError::writing(folder))?;
        write_json(folder, CONFIG, &self.config)?;
        write_json(folder, TOKENIZERS[0], &tokenizer(towers::is_declared(&self.config)))?;
        write_json(folder, TOKENIZER_CONFIG, &json!({ "eos_token": MARKERS[2], "chat_template": TEMPLATE }))?;
        let tensors = self.tensors()?;
        if self.shards <= 1 {
            return Ok(safetensors::write(&folder.join(safetensors::SINGLE), self.stored, &tensors)?);
        }
        let mut homes = Map::new();
        for (index, shard) in tensors.chunks(tensors.len().div_ceil(self.shards)).enumerate() {
            let file = format!("model-{:05}-of-{:05}.safetensors", index + 1, self.shards);
            safetensors::write(&folder.join(&file), self.stored, shard)?;
            homes.extend(shard.iter().map(|(name, ..)| (name.clone(), file.as_str().into())));
        }
        write_json(folder, safetensors::INDEX, &json!({ "weight_map": homes }))
    }

    /// Writes the checkpoint, converted, to `path`.
    pub fn write_gguf(&self, path: &Path, preset: Preset) -> Result<()> {
        let scratch = tempfile::tempdir().map_err(FileError::writing(path))?;
        let folder = scratch.path().join("tiny");
        self.write_checkpoint(&folder)?;
        let options =
            ConvertOptions { preset: Some(preset), output: Some(path.into()), ..ConvertOptions::default() };
        crate::convert(&ModelName { location: Location::Folder(folder), tag: None }, &options, &|_| {})
            .map(drop)
    }
}

fn tokenizer(sees: bool) -> Json {
    // A byte-level vocabulary spells the bytes that do not print with the characters from U+0100.
    let mut stand_ins = '\u{100}'..;
    let mut spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => Some(char::from(byte)),
        _ => stand_ins.next(),
    };
    let bytes = (0..=u8::MAX).filter_map(|byte| spell(byte).map(String::from));
    let tokens = bytes.chain(MARKERS.map(String::from)).chain(["he".into()]);
    let further = IMAGE_MARKERS.into_iter().filter(|_| sees);
    let tokens = tokens.chain(further.clone().map(String::from));
    let vocab: Map<_, _> = tokens.enumerate().map(|(id, token)| (token, id.into())).collect();
    let added = MARKERS.into_iter().chain(further);
    let added: Json =
        added.map(|marker| json!({ "id": vocab[marker], "content": marker, "special": true })).collect();
    json!({
        "added_tokens": added,
        "pre_tokenizer": { "type": "ByteLevel", "add_prefix_space": false, "use_regex": true },
        "model": { "type": "BPE", "vocab": vocab, "merges": ["h e"] },
    })
}
