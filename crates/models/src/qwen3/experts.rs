//! Qwen3-VL's published checkpoints hold each expert's matrices as `[inputs, outputs]`.

use hf2q_formats::checkpoint::Checkpoint;
use serde_json::Value as Json;

/// Transposes such experts. As in transformers, a tensor that has the usual shape stays as it is.
pub fn with_usual_experts(config: &Json, checkpoint: Checkpoint) -> Checkpoint {
    if config["model_type"] != "qwen3_vl_moe" {
        return checkpoint;
    }
    let size = |name| hf2q_formats::json::whole(&config["text_config"][name]).map(|size| size as usize);
    let Some(hidden) = size("hidden_size") else { return checkpoint };
    let Some(width) = size("moe_intermediate_size") else { return checkpoint };
    checkpoint.transposed(|name, [rows, columns]| {
        let usual_rows = match name.trim_end_matches(".weight").rsplit_once("mlp.experts.") {
            Some((_, "gate_up_proj")) => width.saturating_mul(2),
            Some((_, "down_proj")) => hidden,
            _ => return false,
        };
        rows != usual_rows && columns == usual_rows
    })
}
