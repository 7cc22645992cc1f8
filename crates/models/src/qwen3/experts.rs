//! Qwen3-VL's published checkpoints hold each expert's matrices as `[inputs, outputs]`.

use hf2q_formats::checkpoint::Checkpoint;
use serde_json::Value as Json;

/// Transposes such experts. As in transformers, a tensor that has the usual shape stays as it is.
pub fn with_usual_experts(config: &Json, checkpoint: Checkpoint) -> Checkpoint {
    let text = &config["text_config"];
    let sizes = ["hidden_size", "moe_intermediate_size"]
        .map(|name| hf2q_formats::json::whole(&text[name]).map(|size| size as usize));
    let ([Some(hidden), Some(width)], true) = (sizes, config["model_type"] == "qwen3_vl_moe") else {
        return checkpoint;
    };
    checkpoint.transposed(|name, [rows, columns]| {
        let usual_rows = match name.trim_end_matches(".weight").rsplit_once("mlp.experts.") {
            Some((_, "gate_up_proj")) => width.saturating_mul(2),
            Some((_, "down_proj")) => hidden,
            _ => return false,
        };
        rows != usual_rows && columns == usual_rows
    })
}
