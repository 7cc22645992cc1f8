//! A tiny config for each variant. Windows and limits are small enough for a short prompt to reach them.

use serde_json::{Value as Json, json};

pub const NAMES: [&str; 12] = [
    "llama",
    "qwen2",
    "qwen2-moe",
    "qwen3",
    "qwen3-moe",
    "qwen35",
    "qwen35-moe",
    "gemma4",
    "gemma4-moe",
    "gemma4-e",
    "minimax",
    "deepseek4",
];

/// Encoders, drafters, and the text models that have a rope on three axes.
#[allow(dead_code, reason = "the tests of the binary include this file for its decoders")]
pub const OTHER_NAMES: [&str; 7] =
    ["qwen3-vl", "qwen3-vl-moe", "bert", "cross-encoder", "nomic-bert", "dflash", "gemma4-assistant"];

pub fn merged(mut config: Json, changes: Json) -> Json {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

pub fn tiny(name: &str) -> Json {
    let common = json!({
        "num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 12, "num_attention_heads": 4,
        "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 20, "max_position_embeddings": 256,
    });
    let experts = |model_type: &str| {
        json!({
            "model_type": model_type, "num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 6,
            "shared_expert_intermediate_size": 10,
        })
    };
    let own = match name {
        "qwen2-moe" => experts("qwen2_moe"),
        "qwen3-moe" => merged(experts("qwen3_moe"), json!({ "norm_topk_prob": true })),
        "qwen35" => json!({
            "model_type": "qwen3_5_text", "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 4,
            "linear_value_head_dim": 4, "linear_conv_kernel_dim": 4, "mtp_num_hidden_layers": 1,
            "partial_rotary_factor": 0.5,
        }),
        "qwen35-moe" => merged(tiny("qwen35"), experts("qwen3_5_moe_text")),
        "gemma4" => json!({
            "model_type": "gemma4_text", "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 5, "global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": true,
            "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0,
        }),
        "gemma4-moe" => merged(
            tiny("gemma4"),
            json!({ "enable_moe_block": true, "num_experts": 11, "top_k_experts": 2, "moe_intermediate_size": 6 }),
        ),
        "gemma4-e" => merged(
            tiny("gemma4"),
            json!({
                "num_hidden_layers": 4, "num_kv_shared_layers": 2, "use_double_wide_mlp": true,
                "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
                "hidden_size_per_layer_input": 4, "attention_k_eq_v": false,
            }),
        ),
        "minimax" => {
            json!({ "model_type": "minimax_m2", "num_local_experts": 11, "num_experts_per_tok": 2, "rotary_dim": 4 })
        }
        "deepseek4" => json!({
            "model_type": "deepseek_v4", "num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0],
            "num_key_value_heads": 1, "qk_rope_head_dim": 4, "q_lora_rank": 6, "o_groups": 2, "o_lora_rank": 6,
            "sliding_window": 5, "index_n_heads": 2, "index_head_dim": 6, "index_topk": 3, "hc_mult": 2,
            "hc_sinkhorn_iters": 3, "n_routed_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 6,
            "n_shared_experts": 1, "num_hash_layers": 1, "swiglu_limit": 1.5,
            "rope_scaling": { "type": "yarn", "factor": 4, "original_max_position_embeddings": 64 },
        }),
        "qwen3-vl" => json!({ "model_type": "qwen3_vl", "vision_config": qwen_tower() }),
        "qwen3-vl-moe" => merged(tiny("qwen3-vl"), experts("qwen3_vl_moe")),
        "qwen35-vl" => merged(tiny("qwen35"), json!({ "vision_config": qwen_tower() })),
        "qwen35-moe-vl" => merged(tiny("qwen35-moe"), json!({ "vision_config": qwen_tower() })),
        "gemma4-vision" => merged(
            tiny("gemma4"),
            json!({ "model_type": "gemma4", "vision_config": {
                "num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2,
                "patch_size": 2, "position_embedding_size": 9,
            } }),
        ),
        "gemma4-assistant" => {
            merged(tiny("gemma4"), json!({ "model_type": "gemma4_assistant", "backbone_hidden_size": 24 }))
        }
        "dflash" => json!({
            "architectures": ["DFlashDraftModel"], "model_type": "qwen3", "sliding_window": 5,
            "layer_types": ["sliding_attention", "full_attention"],
            "dflash_config": { "mask_token_id": 3, "target_layer_ids": [0, 1] },
        }),
        "cross-encoder" => {
            json!({ "architectures": ["BertForSequenceClassification"], "model_type": "bert", "num_labels": 1 })
        }
        "nomic-bert" => json!({ "model_type": "nomic_bert", "head_dim": 4 }),
        dense => json!({ "model_type": dense }),
    };
    merged(common, own)
}

fn qwen_tower() -> Json {
    json!({
        "depth": 2, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "patch_size": 2,
        "num_position_embeddings": 4, "deepstack_visual_indexes": [0],
    })
}
