//! Tiny models that see, and pictures for them.

use std::io::Cursor;

use hf2q_fixtures::{IMAGE_MARKERS, Tiny, VOCAB_SIZE};
use image::{ImageBuffer, ImageFormat, Rgb};
use serde_json::json;

use crate::tiny::{merged, tiny};

/// The tokens of a [`picture`], or a few less.
pub const IMAGE_TOKENS: usize = 80;

pub fn multimodal(family: &str) -> Tiny {
    let (model_type, tower) = match family {
        "gemma4" => (
            "gemma4",
            json!({"num_hidden_layers": 2, "num_attention_heads": 2, "position_embedding_size": 240}),
        ),
        "gemma3" => (
            "gemma3",
            json!({"num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4, "image_size": 72}),
        ),
        "gemma4-12b" => ("gemma4_unified", json!({"mm_embed_dim": 16, "mm_posemb_size": 80})),
        "mistral3-vision" => ("mistral3", json!({"num_hidden_layers": 2, "num_attention_heads": 2})),
        "qwen35" => ("qwen3_5", json!({"depth": 2, "num_heads": 2, "num_position_embeddings": 9})),
        _ => (
            "qwen3_vl",
            json!({"depth": 2, "num_heads": 2, "num_position_embeddings": 9, "deepstack_visual_indexes": [0]}),
        ),
    };
    let changes = json!({
        "model_type": model_type, "vocab_size": VOCAB_SIZE + IMAGE_MARKERS.len(), "eos_token_id": 258,
        "max_position_embeddings": 8192, "mm_tokens_per_image": 81,
        "vision_config": merged(tower, json!({"hidden_size": 16, "intermediate_size": 24})),
    });
    let mut config = merged(tiny(family), changes);
    if family.starts_with("gemma4") {
        config["use_bidirectional_attention"] = "vision".into();
    }
    Tiny { config, ..Tiny::default() }
}

pub fn drawn([width, height]: [u32; 2], seed: u32, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    let pixel = |x: u32, y: u32| Rgb([x / 8 * seed, y, x ^ y ^ (seed * 77)].map(|value| value as u8));
    ImageBuffer::from_fn(width, height, pixel).write_to(&mut file, format).unwrap();
    file.into_inner()
}

pub fn picture(seed: u32) -> Vec<u8> {
    drawn([320, 256], seed, ImageFormat::Png)
}
