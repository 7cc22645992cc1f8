//! One model in the several forms that configs and GGUF files give it.

use hf2q_graph::Op;
use serde_json::{Value as Json, json};

use crate::harness::{TestModel, seeded};
use crate::tiny::{merged, tiny};

const PROMPT: &[usize] = &[12];

fn model(name: &str, changes: Json) -> TestModel {
    TestModel::of(&merged(tiny(name), changes))
}

fn windows(model: &TestModel) -> Vec<Option<usize>> {
    model.load().unwrap().graph.kv_caches().iter().map(|cache| cache.window).collect()
}

#[test]
fn each_layer_has_the_window_that_its_config_gives_it() {
    let cases = [
        ("mistral", json!({ "layer_types": ["full_attention", "sliding_attention"] }), [None, Some(5)]),
        ("mixtral", json!({}), [None, None]),
        ("mixtral", json!({ "sliding_window": 7 }), [Some(7), Some(7)]),
        ("phi3", json!({ "sliding_window": 7 }), [Some(7), Some(7)]),
        ("phi3", json!({ "sliding_window": 262_144 }), [None, None]),
        ("gemma3", json!({}), [Some(5), None]),
        ("gpt-oss", json!({}), [Some(5), None]),
        ("gpt-oss", json!({ "layer_types": ["full_attention", "sliding_attention"] }), [None, Some(5)]),
        ("muse-glimmer", json!({}), [Some(5), None]),
    ];
    for (name, changes, wanted) in cases {
        assert_eq!(windows(&model(name, changes.clone())), wanted, "{name} with {changes}");
    }
    let with_period =
        TestModel::of(&tiny("gemma3")).with_key("gemma3.attention.sliding_window_pattern", 1_u32);
    assert_eq!(windows(&with_period), [None, None]);
}

#[test]
fn gemma_3_has_the_same_ropes_in_the_older_and_the_newer_config() {
    let older = json!({ "rope_theta": 700, "rope_local_base_freq": 30 });
    let newer = json!({ "rope_scaling": null, "rope_parameters": {
        "full_attention": { "rope_type": "linear", "factor": 8, "rope_theta": 700 },
        "sliding_attention": { "rope_type": "default", "rope_theta": 30 },
    } });
    assert!(model("gemma3", older) == model("gemma3", newer));
}

#[test]
fn a_file_of_gemma_3_27b_has_its_scale_without_a_key() {
    let model = model("gemma3", json!({ "num_hidden_layers": 62, "query_pre_attn_scalar": 4 }));
    assert_eq!(model.metadata.get("gemma3.attention.scale"), None);
    let graph = model.load().unwrap().graph;
    let scale = |op: &Op| if let Op::Attend { attention, .. } = op { Some(attention.scale) } else { None };
    assert_eq!(graph.nodes().iter().find_map(|node| scale(&node.op)), Some(0.5));
}

#[test]
fn phi_3_takes_the_short_factors_only_within_its_original_context() {
    let divided = |factors: [f32; 2]| {
        let scaling = json!({ "type": "longrope", "short_factor": factors, "long_factor": factors });
        model("phi3", json!({ "rope_scaling": scaling })).logits(PROMPT)
    };
    let both = TestModel::of(&tiny("phi3"));
    assert_eq!(both.logits(PROMPT), divided([2.0, 8.0]));
    assert_eq!(both.with_key("phi3.context_length", 8_u32).logits(PROMPT), divided([1.0, 1.5]));
    assert_ne!(divided([2.0, 8.0]), divided([1.0, 1.5]));
}

#[test]
fn llama_cpps_first_files_of_qwen3_next_are_the_same_model() {
    let config = tiny("qwen3-next");
    let model = TestModel::of(&config);
    let mut early = model.clone();
    early.tensors.remove("blk.0.attn_qkv.weight").unwrap();
    early.tensors.remove("blk.0.attn_gate.weight").unwrap();
    let packed = seeded(&config).remove("model.layers.0.linear_attn.in_proj_qkvz.weight").unwrap();
    early.tensors.insert("blk.0.ssm_in.weight".into(), packed);
    assert_eq!(early.logits(PROMPT), model.logits(PROMPT));
}

#[test]
fn gpt_oss_is_the_same_model_as_transformers_saves_it_and_as_mlx_lm_does() {
    // Its down matrices are square, as the published ones are.
    let config = merged(tiny("gpt-oss"), json!({ "intermediate_size": 16 }));
    let tensors = seeded(&config);
    let mut saved = tensors.clone();
    let mut apart = tensors.clone();
    for (name, (shape, values)) in tensors.iter().filter(|(name, _)| name.contains(".experts.")) {
        let inputs = shape.get(2).copied().unwrap_or(1);
        if let [experts, outputs, _] = shape[..] {
            let column =
                |matrix: &[f32], first| matrix[first..].iter().step_by(inputs).copied().collect::<Vec<_>>();
            let matrices = values.chunks(outputs * inputs);
            let transposed =
                matrices.flat_map(|matrix| (0..inputs).flat_map(move |first| column(matrix, first)));
            saved.insert(name.clone(), (vec![experts, inputs, outputs], transposed.collect()));
        }

        apart.remove(name);
        let name = name.strip_suffix("_bias").map_or(format!("{name}.weight"), |stem| format!("{stem}.bias"));
        let matrices = if name.contains("gate_up") { &["gate", "up"][..] } else { &["down"] };
        for (nth, matrix) in matrices.iter().enumerate() {
            let mut shape = shape.clone();
            shape[1] /= matrices.len();
            let rows = values.chunks(inputs).skip(nth).step_by(matrices.len());
            apart.insert(name.replace("gate_up", matrix), (shape, rows.flatten().copied().collect()));
        }
    }
    assert!(TestModel::from(&config, &saved).unwrap() == TestModel::from(&config, &apart).unwrap());
}
