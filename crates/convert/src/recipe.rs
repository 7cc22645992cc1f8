//! Gives each tensor its type under a preset, by `llama-quantize`'s rules.
//!
//! Invariant: a rule sees a tensor's role, layer and width, and never its name or its family.

use hf2q_models::{Description, Role, Row};
use hf2q_quant::BlockType;

use crate::Preset;

pub struct Recipe {
    preset: Preset,
    layers: usize,
    tied: bool,
    favours_values: bool,
}

impl Recipe {
    pub fn new(preset: Preset, model: &Description) -> Recipe {
        Recipe {
            preset,
            layers: model.rows.iter().filter_map(|row| row.layer).max().map_or(0, |last| last + 1),
            tied: model.rows.iter().all(|row| row.role != Role::Output),
            favours_values: model.favours_values,
        }
    }

    pub fn type_of(&self, row: &Row) -> BlockType {
        let [_, .., columns] = row.shape[..] else { return BlockType::F32 };
        let base = self.preset.base_type();
        if base.is_float() {
            return base;
        }
        let is_head = row.role == Role::Output || row.role == Role::Embedding && self.tied;
        let mixed = matches!(self.preset, Preset::Q4KM | Preset::Q5KM);
        let wanted = match row.role {
            _ if is_head && base != BlockType::Q8_0 => BlockType::Q6K,
            Role::AttnV | Role::FfnDown if mixed && self.is_sensitive(row) => BlockType::Q6K,
            Role::AttnV if self.favours_values && base == BlockType::Q4K => BlockType::Q5K,
            _ => base,
        };
        fitting(wanted, columns)
    }

    /// The first and the last eighth of the layers, and every third one between them.
    fn is_sensitive(&self, row: &Row) -> bool {
        let (eighth, last_eighth) = (self.layers / 8, 7 * self.layers / 8);
        row.layer.is_some_and(|layer| layer < eighth || layer >= last_eighth || (layer - eighth) % 3 == 2)
    }
}

/// `wanted`, or a type at least as faithful whose blocks divide the row.
fn fitting(wanted: BlockType, columns: usize) -> BlockType {
    let narrower_blocks = match wanted {
        BlockType::Q4K => BlockType::Q5_0,
        BlockType::Q5K => BlockType::Q5_1,
        BlockType::Q6K => BlockType::Q8_0,
        other => other,
    };
    let divides = |ty: &BlockType| columns.is_multiple_of(ty.block_len());
    [wanted, narrower_blocks].into_iter().find(divides).unwrap_or(BlockType::F16)
}

#[cfg(test)]
mod tests {
    use BlockType::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn tensors_get_llama_quantizes_types() {
        // Why, preset, [layers, width, key heads], tied, tensor, type.
        let cases = [
            ("a plain matrix", Preset::Q4KM, [16, 256, 4], false, "blk.0.attn_q", Q4K),
            ("the first eighth", Preset::Q4KM, [16, 256, 4], false, "blk.1.ffn_down", Q6K),
            ("just after it", Preset::Q4KM, [16, 256, 4], false, "blk.2.ffn_down", Q4K),
            ("every third layer", Preset::Q5KM, [16, 256, 4], false, "blk.4.attn_v", Q6K),
            ("the last eighth", Preset::Q4KM, [16, 256, 4], false, "blk.14.attn_v", Q6K),
            ("70B", Preset::Q4KM, [80, 256, 2], false, "blk.10.attn_v", Q5K),
            ("65B has no shared heads", Preset::Q4KM, [80, 256, 4], false, "blk.10.attn_v", Q4K),
            ("70B leaves q4_0 alone", Preset::Q4_0, [80, 256, 2], false, "blk.10.attn_v", Q4_0),
            ("the head", Preset::Q4_0, [2, 256, 4], false, "output", Q6K),
            ("an untied embedding", Preset::Q4_0, [2, 256, 4], false, "token_embd", Q4_0),
            ("a tied one is the head", Preset::Q4_0, [2, 256, 4], true, "token_embd", Q6K),
            ("q8_0 is not narrowed", Preset::Q8_0, [2, 256, 4], false, "output", Q8_0),
            ("a narrow head", Preset::Q4KM, [2, 576, 4], true, "token_embd", Q8_0),
            ("q4_k falls back", Preset::Q4KM, [2, 576, 4], true, "blk.0.attn_q", Q5_0),
            ("q5_k falls back", Preset::Q5KM, [2, 576, 4], true, "blk.0.attn_q", Q5_1),
            ("no block fits", Preset::Q4KM, [2, 40, 4], true, "blk.0.attn_q", F16),
            ("a vector", Preset::BF16, [2, 256, 4], true, "output_norm", F32),
        ];
        for (why, preset, [layers, width, key_heads], tied, name, expected) in cases {
            let config = json!({
                "model_type": "llama", "num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 512,
                "num_attention_heads": 4, "num_key_value_heads": key_heads, "vocab_size": 8, "tie_word_embeddings": tied,
            });
            let model = hf2q_models::describe(&config, None).unwrap();
            let row = model.rows.iter().find(|row| row.name == format!("{name}.weight")).unwrap();
            assert_eq!(Recipe::new(preset, &model).type_of(row), expected, "{why}");
        }
    }
}
