//! The ways in which one model may be laid out, in a checkpoint or in a GGUF file.

use hf2q_formats::gguf::Value;
use hf2q_graph::check::nmse;
use serde_json::json;

use crate::harness::{NamedTensors, TestModel, seeded};
use crate::tiny::{decoders, merged, tiny};

const PROMPT: &[usize] = &[9];

fn count(model: &TestModel, key: &str) -> Option<u64> {
    model.metadata.get(key).and_then(Value::as_u64)
}

#[test]
fn the_tensors_decide_whether_there_is_a_draft_block() {
    let declared = tiny("qwen35");
    let silent = merged(tiny("qwen35"), json!({ "mtp_num_hidden_layers": null }));
    let mut tensors = seeded(&declared);
    let with = TestModel::from(&silent, &tensors).unwrap();
    tensors.retain(|name, _| !name.starts_with("mtp."));
    let without = TestModel::from(&declared, &tensors).unwrap();

    let counts = |model| [count(model, "qwen35.block_count"), count(model, "qwen35.nextn_predict_layers")];
    assert_eq!([counts(&with), counts(&without)], [[Some(3), Some(1)], [Some(2), None]]);
    assert!(with.tensors.contains_key("blk.2.nextn.eh_proj.weight"));
    assert!(without.tensors.keys().all(|name| !name.starts_with("blk.2.")));
    assert_eq!(with.logits(PROMPT), without.logits(PROMPT), "the draft block is not run as a layer");

    let stripped = TestModel { metadata: with.metadata.clone(), tensors: without.tensors };
    assert_eq!(stripped.logits(PROMPT), with.logits(PROMPT), "a file may count a block that it lacks");
}

#[test]
fn an_older_file_gives_only_the_interval_of_attention() {
    let model = TestModel::of(&tiny("qwen35"));
    let mut older = model.clone();
    older.metadata.remove("qwen35.attention.recurrent_layers").unwrap();
    older.metadata.set("qwen35.full_attention_interval", 2_u32);
    assert_eq!(older.logits(PROMPT), model.logits(PROMPT));
}

#[test]
fn fused_and_split_delta_nets_are_the_same_model() {
    let tensors = seeded(&tiny("qwen35"));
    let quantized = merged(tiny("qwen35"), json!({ "quantization_config": { "quant_method": "fp8" } }));
    let [fused, split] =
        [tiny("qwen35"), quantized].map(|config| TestModel::from(&config, &tensors).unwrap());
    for (joined, apart) in [("attn_qkv_gate", "attn_gate"), ("ssm_beta_alpha", "ssm_alpha")] {
        let has = |model: &TestModel| {
            [joined, apart].map(|name| model.tensors.contains_key(&format!("blk.0.{name}.weight")))
        };
        assert_eq!([has(&fused), has(&split)], [[true, false], [false, true]]);
    }
    assert_eq!(fused.logits(PROMPT), split.logits(PROMPT));
}

/// As llama.cpp's `--fuse-qkv` does, in each layer that has all three.
fn fuse_qkv(model: &TestModel, ending: &str) -> TestModel {
    let mut fused = model.clone();
    for layer in 0..4 {
        let names = ["q", "k", "v"].map(|part| format!("blk.{layer}.attn_{part}.{ending}"));
        if names.iter().all(|name| model.tensors.contains_key(name)) {
            let parts = names.map(|name| fused.tensors.remove(&name).unwrap());
            let mut shape = parts[0].0.clone();
            shape[0] = parts.iter().map(|(shape, _)| shape[0]).sum();
            let values = parts.into_iter().flat_map(|(_, values)| values).collect();
            fused.tensors.insert(format!("blk.{layer}.attn_qkv.{ending}"), (shape, values));
        }
    }
    fused
}

#[test]
fn queries_keys_and_values_may_be_one_matrix() {
    for name in decoders() {
        let model = TestModel::of(&tiny(name));
        // Latent attention has no such matrices.
        if !model.tensors.keys().any(|tensor| tensor.ends_with(".attn_k.weight")) {
            continue;
        }
        let weights = fuse_qkv(&model, "weight");
        assert!(weights.tensors.len() < model.tensors.len(), "{name}");
        assert_eq!(weights.logits(PROMPT), model.logits(PROMPT), "{name}");
        assert_eq!(
            fuse_qkv(&weights, "bias").logits(PROMPT),
            model.logits(PROMPT),
            "{name}, with its biases"
        );
    }
}

#[test]
fn value_heads_are_dealt_out_among_the_key_heads() {
    let config = tiny("qwen35-moe");
    let mut tensors = seeded(&config);
    for name in
        ["linear_attn.dt_bias", "linear_attn.A_log", "linear_attn.out_proj.weight", "input_layernorm.weight"]
    {
        let values = &mut tensors.get_mut(&format!("model.layers.0.{name}")).unwrap().1;
        for (index, x) in values.iter_mut().enumerate() {
            *x = index as f32;
        }
    }
    let model = TestModel::from(&config, &tensors).unwrap();
    let values = |name: &str| &model.tensors[&format!("blk.0.{name}")].1;
    assert_eq!(values("ssm_dt.bias"), &[0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
    assert_eq!(values("ssm_a")[..2], [-1.0, -20.085_537]);
    assert_eq!(values("ssm_out.weight")[24..][..8], [24.0, 25.0, 26.0, 27.0, 36.0, 37.0, 38.0, 39.0]);
    assert_eq!(values("attn_norm.weight")[..2], [1.0, 2.0]);
}

/// Cuts `gate_up_proj` and `down_proj` into a tensor for each expert and matrix.
pub fn unpacked(tensors: &NamedTensors) -> NamedTensors {
    let mut apart = NamedTensors::new();
    for (name, (shape, values)) in tensors {
        if !name.contains(".experts.") || shape.len() != 3 {
            apart.insert(name.clone(), (shape.clone(), values.clone()));
            continue;
        }
        let (module, matrices) = name.rsplit_once(".experts.").unwrap();
        let columns = shape[2];
        let names: &[&str] = if matrices == "down_proj" { &["down_proj"] } else { &["gate_proj", "up_proj"] };
        let rows = shape[1] / names.len();
        for (index, matrix) in values.chunks(rows * columns).enumerate() {
            let name =
                format!("{module}.experts.{}.{}.weight", index / names.len(), names[index % names.len()]);
            apart.insert(name, (vec![rows, columns], matrix.to_vec()));
        }
    }
    apart
}

#[test]
fn experts_may_be_packed_or_apart() {
    for config in ["qwen35-moe", "gemma4-moe"].map(tiny) {
        let packed = seeded(&config);
        let apart = unpacked(&seeded(&config));
        assert!(apart.len() > packed.len());
        assert!(TestModel::from(&config, &apart).unwrap() == TestModel::from(&config, &packed).unwrap());
    }
}

#[test]
fn a_text_model_is_found_beside_an_image_tower() {
    let cases = [
        ("qwen35", "Qwen3_5ForConditionalGeneration", "model.visual.pos_embed.weight"),
        ("gemma4", "Gemma4ForConditionalGeneration", "model.vision_tower.std_bias"),
    ];
    for (name, class, tower) in cases {
        let nested =
            |(name, tensor): (String, _)| (name.replacen("model.", "model.language_model.", 1), tensor);
        let mut tensors: NamedTensors = seeded(&tiny(name)).into_iter().map(nested).collect();
        tensors.insert(tower.into(), (vec![1], vec![0.0]));
        let config = json!({ "architectures": [class], "text_config": tiny(name) });
        assert!(TestModel::from(&config, &tensors).unwrap() == TestModel::of(&tiny(name)), "{name}");
    }
}

#[test]
fn a_recent_gemma_config_lists_its_full_layers() {
    let listed = json!({
        "global_head_dim": null, "num_global_key_value_heads": null,
        "per_layer_config": { "01": { "head_dim": 16, "num_key_value_heads": 1 } },
    });
    assert!(TestModel::of(&merged(tiny("gemma4"), listed)) == TestModel::of(&tiny("gemma4")));
}

#[test]
fn a_scale_beside_a_matrix_multiplies_it() {
    let model = TestModel::of(&tiny("qwen3-moe"));
    let mut scaled = model.clone();
    for (name, factors) in
        [("blk.0.attn_v", vec![4.0]), ("blk.1.ffn_up_exps", (1..12_u8).map(f32::from).collect())]
    {
        let values = &mut scaled.tensors.get_mut(&format!("{name}.weight")).unwrap().1;
        let each = values.len() / factors.len();
        for (index, x) in values.iter_mut().enumerate() {
            *x /= factors[index / each];
        }
        scaled.tensors.insert(format!("{name}.input_scale"), (vec![1], vec![9.0]));
        scaled.tensors.insert(format!("{name}.scale"), (vec![factors.len()], factors));
    }
    assert!(nmse(&scaled.logits(PROMPT), &model.logits(PROMPT)) < 1e-10);
}

#[test]
fn a_mixture_that_departs_from_its_architecture_says_so() {
    let normalises = |name: &str, given: bool| {
        let model = TestModel::of(&merged(tiny(name), json!({ "norm_topk_prob": given })));
        let graph = model.load().unwrap().graph;
        graph
            .nodes()
            .iter()
            .any(|node| matches!(&node.op, hf2q_graph::Op::Route { routing, .. } if routing.normalise))
    };
    for name in ["qwen2-moe", "qwen3-moe"] {
        assert_eq!([normalises(name, false), normalises(name, true)], [false, true], "{name}");
    }
}
