//! A setting that could change the result is obeyed or refused by name. One that cannot is no obstacle.

use hf2q_formats::gguf::Value;
use hf2q_models::{describe_checkpoint, describe_gguf, inherited_keys, mlx_layout, towers};
use serde_json::{Value as Json, json};

use crate::harness::{TestModel, assert_refused, folder_of};
use crate::tiny::{VariantKind, distinct, merged, names, tiny};
use crate::towers::projector;

const PROMPT: &[usize] = &[9];

#[test]
fn every_family_names_a_key_that_it_has_not_claimed() {
    for variant in distinct() {
        let model = TestModel::of(&variant.config);
        describe_gguf(&model.file()).unwrap();
        for key in [&model.key("attention.tilt"), "prism.hadamard.tilt"] {
            let file = model.with_key(key, 1_u32).file();
            assert_refused(describe_gguf(&file), key);
        }
        // Another architecture's keys, and anyone's notes, are not this one's.
        describe_gguf(&model.with_key("mamba.tilt", 1_u32).with_key("quantizer.host", "x").file()).unwrap();
    }
    assert_refused(TestModel::of(&tiny("llama")).with_key("llama.tilt", 1_u32).load(), "--remove llama.tilt");
}

#[test]
fn a_key_that_a_family_does_not_compute_may_only_have_its_neutral_value() {
    let cases: [(&str, &str, Value, Value); 16] = [
        ("llama", "attention.scale", 0_f32.into(), 0.5_f32.into()),
        ("llama", "nextn_predict_layers", 0_u32.into(), 1_u32.into()),
        ("llama", "embedding_length_out", 16_u32.into(), 8_u32.into()),
        ("llama", "attention.rope_pattern", vec![true, true].into(), vec![true, false].into()),
        ("llama", "attention.causal", true.into(), false.into()),
        ("qwen2", "attention.sliding_window", 0_u32.into(), 4_u32.into()),
        ("qwen3", "classifier_free_guidance", false.into(), true.into()),
        ("qwen3-moe", "expert_group_count", 1_u32.into(), 2_u32.into()),
        ("qwen3-moe", "expert_gating_func", 1_u32.into(), 2_u32.into()),
        ("qwen3-moe", "expert_weights_scale", 1_f32.into(), 2.5_f32.into()),
        ("qwen35", "rope.section_order", "tyxz".into(), "zyxt".into()),
        ("qwen35", "ssm.v_head_reordered", true.into(), false.into()),
        ("qwen35-moe", "expert_weights_norm", true.into(), false.into()),
        ("gemma4", "rope.scaling.factor", 1_f32.into(), 8_f32.into()),
        ("deepseek4", "rope.scaling.attn_factor", 1_f32.into(), 2_f32.into()),
        ("cross-encoder", "classifier.activation", "tanh".into(), "gelu".into()),
    ];
    for (name, key, neutral, other) in cases {
        let model = TestModel::of(&tiny(name));
        let key = model.key(key);
        assert_eq!(model.with_key(&key, neutral).logits(PROMPT), model.logits(PROMPT), "{key}");
        assert_refused(model.with_key(&key, other).load(), &key);
    }
}

#[test]
fn the_spare_keys_of_other_converters_change_nothing() {
    let cases: [(&str, &str, Value); 12] = [
        ("llama", "tensor_data_layout", "Meta AI original pth".into()),
        ("llama", "rope.scaling.finetuned", true.into()),
        ("llama", "attention.head_dim", 8_u32.into()),
        ("llama", "expert_used_count", 0_u32.into()),
        ("qwen2", "use_parallel_residual", true.into()),
        ("qwen3-moe", "norm_top_k_prob", true.into()),
        ("qwen35", "vision.block_count", 27_u32.into()),
        ("qwen35", "image_token_id", 7_u32.into()),
        ("gemma4", "expert_feed_forward_length", 0_u32.into()),
        ("deepseek4", "nextn_predict_layers", 1_u32.into()),
        ("bert", "normalize_embeddings", true.into()),
        ("bert", "classifier.output_labels", vec!["LABEL_0".to_owned()].into()),
    ];
    for (name, key, value) in cases {
        let model = TestModel::of(&tiny(name));
        assert_eq!(
            model.with_key(&model.key(key), value).logits(PROMPT),
            model.logits(PROMPT),
            "{name}: {key}"
        );
    }
}

#[test]
fn a_copy_does_not_inherit_a_key_that_would_begin_to_count() {
    const KEY: &str = "llama.rope.scaling.yarn_attn_factor";
    let foreign = TestModel::of(&tiny("llama")).with_key(KEY, 0.5_f32);
    assert_eq!(inherited_keys(&foreign.file()).get(KEY), None);
    assert!(inherited_keys(&foreign.with_key("hf2q.source", "tiny").file()).get(KEY).is_some());
}

#[test]
fn a_projector_claims_its_keys() {
    for name in names(&[VariantKind::Multimodal]) {
        let model = projector(name).with_key("clip.audio.block_count", 12_u32);
        towers::load(&model.with_key("clip.use_silu", false).file()).unwrap();
        let odd: [(&str, Value); 3] = [
            ("clip.use_silu", true.into()),
            ("clip.vision.feature_layer", vec![0_i32].into()),
            ("clip.vision.attention.head_count_kv", 1_u32.into()),
        ];
        for (key, value) in odd {
            assert_refused(towers::load(&model.with_key(key, value).file()), key);
        }
    }
}

#[test]
fn an_image_processor_that_would_be_followed_wrongly_is_refused() {
    let cases = [
        ("qwen3-vl", json!({ "merge_size": 4 }), "merge_size"),
        ("qwen3-vl", json!({ "patch_size": 14 }), "patch_size"),
        ("qwen3-vl", json!({ "do_rescale": false }), "do_rescale"),
        ("gemma4-vision", json!({ "rescale_factor": 0.5 }), "rescale_factor"),
        ("gemma4-vision", json!({ "pooling_kernel_size": 2 }), "pooling_kernel_size"),
        ("gemma3-vision", json!({ "do_pan_and_scan": true }), "do_pan_and_scan"),
        ("gemma3-vision", json!({ "size": { "height": 64, "width": 64 } }), "size.height"),
        ("gemma3-vision", json!({ "resample": 3 }), "bilinear"),
        ("mistral3-vision", json!({ "patch_size": { "height": 14, "width": 14 } }), "patch_size"),
    ];
    for (name, settings, words) in cases {
        let folder = folder_of(&[("preprocessor_config.json", settings)]);
        assert_refused(towers::describe(&tiny(name), Some(folder.path()), None), words);
    }
}

#[test]
fn a_setting_that_would_be_ignored_is_refused_by_name() {
    let own_code = json!({ "AutoModelForCausalLM": "modeling.Model" });
    let cases = [
        ("llama", json!({ "per_layer_config": { "0": { "rms_norm_eps": 1 } } }), "`per_layer_config`"),
        ("llama", json!({ "no_rope_layers": [1, 0] }), "`no_rope_layers`"),
        ("llama", json!({ "rope_scaling": { "llama_4_scaling_beta": 0.1 } }), "llama_4_scaling_beta"),
        ("llama", json!({ "auto_map": own_code, "scale_depth": 1.4 }), "`scale_depth`"),
        ("llama", json!({ "architectures": ["LlamaForCausalLM"], "model_type": "x", "mup": 2 }), "`mup`"),
        ("qwen2", json!({ "layer_types": ["full_attention", "sliding_attention"] }), "`layer_types`"),
        ("qwen3", json!({ "use_bidirectional_attention": true }), "`use_bidirectional_attention`"),
        ("qwen3", json!({ "is_causal": false }), "`is_causal`"),
        ("qwen3", json!({ "rope_parameters": { "full_attention": { "rope_theta": 5 } } }), "full_attention"),
        ("qwen35", json!({ "attn_output_gate": false }), "`attn_output_gate`"),
        ("qwen35", json!({ "rope_parameters": { "mrope_interleaved": false } }), "mrope_interleaved"),
        ("gemma4", json!({ "per_layer_config": { "0": { "sliding_window": 2 } } }), "`per_layer_config.0`"),
        ("gemma4", json!({ "rope_scaling": { "type": "yarn", "factor": 2 } }), "rope_type"),
        ("minimax", json!({ "qk_norm_type": "per_head" }), "`qk_norm_type`"),
        ("deepseek4", json!({ "n_group": 4 }), "`n_group`"),
        ("deepseek4", json!({ "mlp_layer_types": ["moe", "hash_moe", "moe"] }), "`mlp_layer_types`"),
        ("deepseek4", json!({ "compress_rates": { "compressed_sparse_attention": 8 } }), "compress_rates"),
        (
            "dflash",
            json!({ "dflash_config": { "mask_token_id": 3, "target_layer_ids": [0], "tilt": 2 } }),
            "tilt",
        ),
        ("bert", json!({ "hidden_act": "relu" }), "relu"),
    ];
    for (name, changes, words) in cases {
        assert_refused(describe_checkpoint(&merged(tiny(name), changes), None, None), words);
    }
}

#[test]
fn a_setting_that_nothing_reads_is_no_obstacle() {
    let usual = json!({
        "auto_map": { "AutoModelForCausalLM": "modeling.Model" }, "use_mrope": false, "attention_dropout": 0.1,
        "unsloth_fixed": true, "eos_token_id": [1, 2], "rope_scaling": { "attn_factor": 0.9 },
    });
    for changes in [usual, json!({ "trained_by": "me", "scale_depth": 1.4 })] {
        assert!(TestModel::of(&merged(tiny("qwen2"), changes)) == TestModel::of(&tiny("qwen2")));
    }
}

#[test]
fn numbers_and_switches_may_be_written_as_people_write_them() {
    let clean = json!({ "rms_norm_eps": 1e-5, "hidden_size": 16, "norm_topk_prob": false, "tie_word_embeddings": true });
    let loose = json!({ "rms_norm_eps": "1e-05", "hidden_size": "16", "norm_topk_prob": 0, "tie_word_embeddings": "True" });
    let [clean, loose] = [clean, loose].map(|changes| TestModel::of(&merged(tiny("qwen3-moe"), changes)));
    assert!(clean == loose);
}

#[test]
fn what_mlx_lm_would_compute_wrongly_is_refused() {
    let check = |name: &str, changes: Json| {
        let config = merged(tiny(name), changes);
        let keys = describe_checkpoint(&config, None, None).unwrap().metadata;
        mlx_layout(&config).unwrap().unwrap().1.check(&config, &keys)
    };
    let yarn = |more: Json| json!({ "rope_scaling": merged(json!({ "type": "yarn", "factor": 4 }), more) });
    assert_refused(check("mistral", json!({ "sliding_window": 255 })), "`sliding_window`");
    assert_refused(check("qwen3-moe", yarn(json!({}))), "`rope_scaling`");
    assert_refused(check("minimax", yarn(json!({}))), "`rope_scaling`");
    assert_refused(check("qwen3", yarn(json!({ "attention_factor": 2 }))), "`attention_factor`");
    assert_refused(check("qwen3", yarn(json!({ "truncate": false }))), "`truncate`");
    assert_refused(check("qwen2-moe", json!({ "norm_topk_prob": true })), "`norm_topk_prob`");
    assert_refused(check("llama", json!({ "architectures": ["LlamaModel"] })), "pooling");
    for name in ["mixtral", "glm4-moe", "lfm2", "lfm2-moe"] {
        assert_refused(check(name, yarn(json!({}))), "`rope_scaling`");
    }
    check("llama", yarn(json!({}))).unwrap();
    assert_refused(check("phi3", json!({ "sliding_window": 255 })), "`sliding_window`");
    check("mistral", json!({ "sliding_window": 256 })).unwrap();
    check("mistral", json!({ "sliding_window": null })).unwrap();
    check("qwen3", yarn(json!({ "mscale": 2, "mscale_all_dim": 1 }))).unwrap();
    check("gemma4", json!({})).unwrap();
}
