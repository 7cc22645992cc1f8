//! Published shapes against the count of values in transformers' text model of each, buffers included.

use hf2q_models::{Role, describe_checkpoint};
use serde_json::{Value as Json, json};

use crate::tiny::merged;

/// The sizes are layers, width, query heads, key heads, head size, feed-forward width and vocabulary.
fn shape(model_type: &str, sizes: [usize; 7], more: Json) -> Json {
    let [layers, hidden, q, kv, head, ffn, vocab] = sizes;
    let common = json!({
        "model_type": model_type, "num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": q,
        "num_key_value_heads": kv, "head_dim": head, "intermediate_size": ffn, "vocab_size": vocab,
    });
    merged(common, more)
}

fn experts(count: usize, chosen: usize, width: usize, shared: usize) -> Json {
    json!({
        "num_experts": count, "num_experts_per_tok": chosen, "top_k_experts": chosen,
        "moe_intermediate_size": width, "shared_expert_intermediate_size": shared,
    })
}

#[test]
#[rustfmt::skip]
fn real_shapes_have_their_counts_of_parameters() {
    let large_gemma = |kv: usize| {
        json!({ "attention_k_eq_v": true, "num_global_key_value_heads": kv, "hidden_size_per_layer_input": 0 })
    };
    let gemma_experts = merged(merged(large_gemma(2), experts(128, 8, 704, 0)), json!({ "enable_moe_block": true }));
    let ratios: Vec<_> = (0..43).map(|layer| if layer < 2 { 0 } else { [4, 128][layer % 2] }).collect();
    let deepseek = merged(experts(256, 6, 2048, 0), json!({ "n_routed_experts": 256, "compress_ratios": ratios }));
    let minimax = json!({ "num_local_experts": 256, "num_experts_per_tok": 8, "rotary_dim": 64 });
    let none = json!({});
    let wide_values = json!({ "linear_num_value_heads": 48 });
    let shared = json!({ "num_kv_shared_layers": 18 });
    let cases: [(&str, &str, [usize; 7], Json, usize); 12] = [
        ("Llama 3.1 8B",      "llama",       [32, 4096, 32, 8,  128, 14336, 128_256], none.clone(),               8_030_261_248),
        ("Qwen2.5 7B",        "qwen2",       [28, 3584, 28, 4,  128, 18944, 152_064], none.clone(),               7_615_616_512),
        ("Qwen1.5 MoE",       "qwen2_moe",   [24, 2048, 16, 16, 128, 5632,  151_936], experts(60, 4, 1408, 5632), 14_315_784_192),
        ("Qwen3 8B",          "qwen3",       [36, 4096, 32, 8,  128, 12288, 151_936], none,                       8_190_735_360),
        ("Qwen3 30B-A3B",     "qwen3_moe",   [48, 2048, 32, 4,  128, 6144,  151_936], experts(128, 8, 768, 0),    30_532_122_624),
        ("Qwen3.5 27B",       "qwen3_5",     [64, 5120, 24, 4,  256, 17408, 248_320], wide_values,                26_895_998_464),
        ("Qwen3.5 35B-A3B",   "qwen3_5_moe", [40, 2048, 16, 2,  256, 512,   248_320], experts(256, 8, 512, 512),  34_660_610_688),
        ("Gemma 4 31B",       "gemma4",      [60, 5376, 32, 16, 256, 21504, 262_144], large_gemma(4),             30_697_345_340),
        ("Gemma 4 26B-A4B",   "gemma4",      [30, 2816, 16, 8,  256, 2112,  262_144], gemma_experts,              25_233_141_790),
        ("Gemma 4 E4B",       "gemma4",      [42, 2560, 8,  2,  256, 10240, 262_144], shared,                     7_463_013_418),
        ("MiniMax-M2",        "minimax_m2",  [62, 3072, 48, 8,  128, 1536,  200_064], minimax,                    228_689_764_864),
        ("DeepSeek-V4-Flash", "deepseek_v4", [43, 4096, 64, 1,  512, 2048,  129_280], deepseek,                   284_334_567_511),
    ];
    for (name, model_type, sizes, more, parameters) in cases {
        let specs = describe_checkpoint(&shape(model_type, sizes, more), None, None).unwrap().specs;
        let trained = specs.iter().filter(|spec| spec.role != Role::Constant);
        assert_eq!(trained.map(|spec| spec.height() * spec.width()).sum::<usize>(), parameters, "{name}");
    }
}
