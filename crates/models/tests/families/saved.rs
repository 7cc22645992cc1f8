//! Checkpoints as other tools save them again: transformers, and mlx-lm's training.

use hf2q_formats::checkpoint::Adapter;
use hf2q_formats::gguf::Value;
use hf2q_models::describe_checkpoint;
use serde_json::{Value as Json, json};

use crate::harness::{NamedTensors, TestModel, checkpoint, folder_of, save, seeded};
use crate::layouts::unpacked;
use crate::tiny::{merged, tiny};

#[test]
fn deepseek_as_transformers_saves_it_is_the_published_model() {
    let yarn = json!({
        "type": "yarn", "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64,
        "attention_factor": 1.0, "rope_theta": 7000, "partial_rotary_factor": 0.5,
    });
    let saved = json!({
        "compress_ratios": null, "num_hash_layers": null, "rope_scaling": null, "qk_rope_head_dim": null,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": { "compressed_sparse_attention": 4, "heavily_compressed_attention": 128 },
        "mlp_layer_types": ["hash_moe", "moe", "moe"], "partial_rotary_factor": 0.5,
        "rope_parameters": {
            "main": { "rope_type": "default", "rope_theta": 500, "partial_rotary_factor": 0.5 }, "compress": yarn,
        },
    });
    let published = merged(tiny("deepseek4"), json!({ "rope_theta": 500, "compress_rope_theta": 7000 }));
    let rename = |(name, tensor): (String, _)| {
        let name = name.replace("embed.", "embed_tokens.").replace("hc_head_", "hc_head.hc_");
        let name = name.replace("attn.kv_norm.", "attn.norm.");
        (if name == "head.weight" { name } else { format!("model.{name}") }, tensor)
    };
    let tensors: NamedTensors = seeded(&published).into_iter().map(rename).collect();
    assert!(
        TestModel::from(&merged(tiny("deepseek4"), saved), &tensors).unwrap() == TestModel::of(&published)
    );
}

#[test]
fn deepseeks_release_decides_the_wording_of_efforts() {
    let has_three = |folder: &str, encoder: Option<&str>| {
        let files = [
            (format!("{folder}/config.json"), json!({})),
            (format!("{folder}/encoding/encoding_dsv4.py"), json!(encoder)),
        ];
        let files: Vec<_> = files.iter().map(|(name, text)| (name.as_str(), text.clone())).collect();
        let root = folder_of(&files[..1 + usize::from(encoder.is_some())]);
        let keys =
            describe_checkpoint(&tiny("deepseek4"), Some(&root.path().join(folder)), None).unwrap().metadata;
        keys.get("tokenizer.chat_template")
            .and_then(Value::as_str)
            .unwrap()
            .starts_with("{%- set three_efforts")
    };
    assert!(has_three("tuned", Some("REASONING_EFFORT_PROMPTS = {}")));
    assert!(has_three("DeepSeek-V4-Flash-0731", None));
    assert!(has_three("models--deepseek-ai--DeepSeek-V4-Flash-0731/snapshots/abc", None));
    assert!(!has_three("run-0731", Some("REASONING_EFFORT_MAX = ''")));
    assert!(!has_three("models--deepseek-ai--DeepSeek-V4-Flash/snapshots/a0731b", None));
}

fn with_mlx_adapter(config: &Json, base: &NamedTensors, kind: &str, trained: &NamedTensors) -> TestModel {
    let settings = json!({ "fine_tune_type": kind, "lora_parameters": { "scale": 2.0 } });
    let folder = folder_of(&[("adapter_config.json", settings)]);
    save(&folder.path().join("adapters.safetensors"), trained);
    let adapter = Adapter::open(folder.path()).unwrap();
    TestModel::with_files(config, checkpoint(base), &[], Some(&adapter)).unwrap()
}

#[test]
fn an_mlx_adapter_reaches_each_expert_however_the_base_holds_them() {
    let cases = [
        ("qwen3-moe", "model.layers.1.mlp.switch_mlp.up_proj", "mlp.experts.{}.up_proj", 6),
        ("qwen35-moe", "language_model.model.layers.1.mlp.switch_mlp.up_proj", "mlp.experts.{}.up_proj", 6),
        ("gemma4-moe", "model.layers.1.experts.switch_glu.gate_proj", "experts.{}.gate_proj", 6),
        (
            "minimax",
            "model.layers.1.block_sparse_moe.switch_mlp.up_proj",
            "block_sparse_moe.experts.{}.w3",
            12,
        ),
    ];
    for (name, stack, apart, width) in cases {
        // Every value of an expert's matrix gains twice the expert's number.
        let numbers = (0..11_u8).flat_map(|expert| vec![f32::from(expert); width]).collect();
        let trained = NamedTensors::from([
            (format!("{stack}.lora_a"), (vec![11, 1, 16], vec![1.0; 11 * 16])),
            (format!("{stack}.lora_b"), (vec![11, width, 1], numbers)),
        ]);
        let base = seeded(&tiny(name));
        let mut wanted = unpacked(&base);
        for expert in 0..11_u8 {
            let matrix = format!("model.layers.1.{}.weight", apart.replace("{}", &expert.to_string()));
            for x in wanted.get_mut(&matrix).unwrap().1.iter_mut() {
                *x += 2.0 * f32::from(expert);
            }
        }
        let merged = with_mlx_adapter(&tiny(name), &base, "lora", &trained);
        assert!(merged == TestModel::from(&tiny(name), &wanted).unwrap(), "{name}");
    }
}

#[test]
fn a_gain_that_mlx_lm_trained_whole_is_not_shifted_twice() {
    let gain =
        ("language_model.model.layers.1.input_layernorm.weight".to_owned(), (vec![16], vec![1.25; 16]));
    let model =
        with_mlx_adapter(&tiny("qwen35"), &seeded(&tiny("qwen35")), "full", &NamedTensors::from([gain]));
    assert_eq!(model.tensors["blk.1.attn_norm.weight"].1, [1.25; 16]);
    assert!(model.tensors.contains_key("blk.2.nextn.eh_proj.weight"), "the draft block stays");
}
