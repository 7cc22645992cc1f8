//! A model that cannot be computed rightly is an error, and never a panic.

use hf2q_formats::gguf::Value;
use hf2q_models::describe_checkpoint;
use serde_json::json;

use crate::harness::{TestModel, assert_refused, seeded};
use crate::tiny::VariantKind::{Decoder, Encoder};
use crate::tiny::{merged, names, tiny};

#[test]
fn a_bad_config_is_refused_by_name() {
    let cases = [
        ("qwen2", json!({ "use_sliding_window": true, "max_window_layers": 1 }), "sliding window"),
        ("qwen3-moe", json!({ "mlp_only_layers": [0] }), "`mlp_only_layers`"),
        ("qwen3-moe", json!({ "num_experts_per_tok": 12 }), "from 1 to 11"),
        ("qwen35", json!({ "linear_num_value_heads": 5 }), "a multiple of the 2 key heads"),
        ("qwen35", json!({ "linear_conv_kernel_dim": 1 }), "at least 2"),
        ("qwen35", json!({ "layer_types": ["mamba", "full_attention"] }), "mamba"),
        ("qwen35", json!({ "layer_types": ["full_attention"] }), "as long as the 2 layers"),
        ("qwen35", json!({ "partial_rotary_factor": 2 }), "from 2 to 8"),
        ("gemma4", json!({ "hidden_activation": "relu" }), "relu"),
        ("gemma4", json!({ "num_kv_shared_layers": 1 }), "a layer of each kind"),
        ("gemma4", json!({ "num_global_key_value_heads": 3 }), "a divisor of the 4 query heads"),
        ("gemma4", json!({ "use_bidirectional_attention": "all" }), "not causal"),
        (
            "gemma4",
            json!({ "rope_parameters": { "full_attention": { "rope_type": "yarn" } } }),
            "proportional",
        ),
        ("gemma4-moe", json!({ "top_k_experts": null }), "no `top_k_experts`"),
        ("gemma3", json!({ "attn_logit_softcapping": 50 }), "`attn_logit_softcapping`"),
        (
            "gemma3",
            json!({ "architectures": ["Gemma3ForCausalLM"], "use_bidirectional_attention": true }),
            "not causal",
        ),
        ("glm4-moe", json!({ "n_group": 4 }), "`n_group`"),
        ("gpt-oss", json!({ "swiglu_limit": 10 }), "`swiglu_limit`"),
        ("gpt-oss", json!({ "rope_scaling": null }), "rope_type"),
        ("granite", json!({ "logits_scaling": 0 }), "above 0"),
        ("lfm2", json!({ "conv_bias": true }), "`conv_bias`"),
        ("lfm2", json!({ "full_attn_idxs": [] }), "attention in no layer"),
        ("ministral3", json!({ "text_config": { "model_type": "mistral4" } }), "mistral4"),
        ("muse-glimmer", json!({ "layer_rope_theta": [1e4, 1e4] }), "`layer_rope_theta`"),
        ("phi3", json!({ "partial_rotary_factor": 1 }), "a list of 4"),
        ("smollm3", json!({ "use_sliding_window": true }), "`use_sliding_window`"),
        ("mpnet", json!({ "relative_attention_num_buckets": 16 }), "`relative_attention_num_buckets`"),
        ("modern-bert", json!({ "global_attn_every_n_layers": 0 }), "at least 1"),
        ("modern-bert", json!({ "norm_bias": true }), "`norm_bias`"),
        ("minimax", json!({ "scoring_func": "softmax" }), "softmax"),
        ("deepseek4", json!({ "compress_ratios": [0, 4, 64] }), "ratio of 64"),
        ("deepseek4", json!({ "o_groups": 3 }), "`o_groups`"),
        ("deepseek4", json!({ "qk_rope_head_dim": 8 }), "from 2 to 6"),
        ("deepseek4", json!({ "num_key_value_heads": 2 }), "2 key heads"),
        ("deepseek4", json!({ "hc_mult": 9 }), "from 1 to 8"),
    ];
    for (name, changes, words) in cases {
        assert_refused(describe_checkpoint(&merged(tiny(name), changes), None, None), words);
    }
}

#[test]
fn a_checkpoint_with_a_missing_or_a_further_expert_is_refused() {
    let config = tiny("minimax");
    let last = "model.layers.1.block_sparse_moe.experts.10.w2.weight";
    let mut tensors = seeded(&config);
    tensors.insert(last.replace("10", "11"), tensors[last].clone());
    assert_refused(TestModel::from(&config, &tensors), "no place for tensor");
    tensors.remove(last);
    assert_refused(TestModel::from(&config, &tensors), &format!("`{last}` is missing"));
}

#[test]
fn a_table_or_a_scale_that_does_not_fit_the_experts_is_refused() {
    let model = TestModel::of(&tiny("deepseek4"));
    for number in [-1.0, 11.0] {
        let mut bad = model.clone();
        bad.tensors.get_mut("blk.0.ffn_gate_tid2eid.weight").unwrap().1[5] = number;
        assert_refused(bad.load(), "numbers below 11");
    }
    for (name, words) in [("blk.0.ffn_up_exps.scale", "has shape [3]"), ("token_embd.scale", "no place for")]
    {
        let mut bad = model.clone();
        bad.tensors.insert(name.into(), (vec![3], vec![1.0; 3]));
        assert_refused(bad.load(), words);
    }
}

/// Whatever a config allows must become a file that loads: a builder's panic would show here.
#[test]
fn any_odd_setting_in_a_config_is_refused_or_loads() {
    let mut loaded = 0;
    let mut refused = 0;
    for name in names(&[Decoder, Encoder]) {
        for key in tiny(name).as_object().unwrap().keys() {
            for odd in [json!(0), json!(1), json!(3), json!(-1), json!(4e9), json!([]), json!("x")] {
                let config = merged(tiny(name), json!({ key: odd }));
                let Ok(description) = describe_checkpoint(&config, None, None) else {
                    refused += 1;
                    continue;
                };
                let zeros = description.specs.into_iter().map(|spec| {
                    let value = if spec.name.starts_with("rope_f") { 1.0 } else { 0.0 };
                    let values = vec![value; spec.height() * spec.width()];
                    (spec.name, (spec.shape, values))
                });
                let model = TestModel { tensors: zeros.collect(), metadata: description.metadata };
                assert!(model.load().is_ok(), "{name} with {key} = {odd}: {}", model.load().err().unwrap());
                loaded += 1;
            }
        }
    }
    assert!(loaded > 100 && refused > 100, "{loaded} loaded, and {refused} were refused");
}

#[test]
fn any_odd_key_in_a_file_is_refused_or_loads() {
    let odd: [Option<Value>; 5] =
        [None, Some(0_u32.into()), Some(1_u32.into()), Some(u32::MAX.into()), Some(vec![3_i32].into())];
    for name in names(&[Decoder, Encoder]) {
        let model = TestModel::of(&tiny(name));
        let mut refused = 0;
        for (key, _) in model.metadata.iter() {
            for value in &odd {
                let mut changed = model.clone();
                changed.metadata.remove(key);
                for value in value.iter() {
                    changed.metadata.set(key, value.clone());
                }
                refused += usize::from(changed.load().is_err());
            }
        }
        assert!(refused >= 2 * model.metadata.iter().len(), "{name}: only {refused} were refused");
    }
}
