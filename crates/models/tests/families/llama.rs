//! Llama's ropes, its window, and the files that other converters make of it.

use std::sync::Arc;

use hf2q_formats::gguf::{File, Metadata, TensorSpec, TensorType, Value, Writer};
use hf2q_graph::{Mask, Op, Rope};
use hf2q_models::{Description, Error, Loaded, Origin, Transform, describe_checkpoint, load};
use serde_json::{Value as Json, json};

use crate::harness::assert_refused;
use crate::tiny::merged;

fn config(changes: Json) -> Json {
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 32,
        "num_attention_heads": 8, "vocab_size": 10, "max_position_embeddings": 256,
    });
    merged(config, changes)
}

fn spec(name: &str, shape: &[usize], id: u32) -> TensorSpec {
    TensorSpec { name: name.into(), shape: shape.to_vec(), ty: TensorType::from_id(id).unwrap() }
}

/// Loads the described model from a GGUF file of zeros, which `edit` may change first.
fn load_edited(
    changes: Json,
    edit: impl FnOnce(&mut Metadata, &mut Vec<TensorSpec>),
) -> Result<Loaded, Error> {
    let Description { mut metadata, specs, .. } = describe_checkpoint(&config(changes), None, None)?;
    let mut tensors = specs.iter().map(|weight| spec(&weight.name, &weight.shape, 0)).collect();
    edit(&mut metadata, &mut tensors);
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writer = Writer::new(file.as_file(), &metadata, &tensors).unwrap();
    for tensor in &tensors {
        match specs.iter().find(|spec| spec.name == tensor.name).map(|spec| &spec.origin) {
            Some(Origin::Computed(values)) => {
                for value in values {
                    writer.write(&value.to_le_bytes()).unwrap();
                }
            }
            _ => writer.write(&vec![0; tensor.ty.bytes(&tensor.shape).unwrap()]).unwrap(),
        }
    }
    writer.finish().unwrap();
    load(&Arc::new(File::open(file.path()).unwrap()))
}

fn rope_and_mask(model: &Loaded) -> (Rope, Mask) {
    let ops = || model.graph.nodes().iter().map(|node| &node.op);
    let rope =
        ops().find_map(|op| if let Op::Rope { rope, .. } = op { Some(Rope::clone(rope)) } else { None });
    let mask =
        ops().find_map(|op| if let Op::Attend { attention, .. } = op { Some(attention.mask) } else { None });
    (rope.unwrap(), mask.unwrap())
}

#[test]
fn rope_scalings_survive_conversion() {
    let llama3 = json!({ "rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 64 });
    let yarn = json!({ "rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64 });
    let plain = rope_and_mask(&load_edited(json!({}), |_, _| {}).unwrap()).0;
    // The config, how much the fastest and the slowest pair are stretched, and the gain.
    let cases = [
        (json!({ "rope_scaling": null }), [1.0, 1.0], 1.0),
        (json!({ "rope_scaling": { "type": "linear", "factor": 2 } }), [2.0, 2.0], 1.0),
        (json!({ "rope_scaling": llama3 }), [1.0, 8.0], 1.0),
        (json!({ "rope_parameters": llama3 }), [1.0, 8.0], 1.0),
        (json!({ "rope_parameters": yarn }), [1.0, 4.0], 1.138_629_4),
        (
            json!({ "rope_scaling": { "type": "yarn", "factor": 4, "attention_factor": 1.5 } }),
            [1.0, 4.0],
            1.5,
        ),
    ];
    for (changes, stretches, gain) in cases {
        let (rope, _) = rope_and_mask(&load_edited(changes.clone(), |_, _| {}).unwrap());
        let found = [0, 15].map(|pair| plain.frequencies[pair] / rope.frequencies[pair]);
        assert_eq!((found, rope.gain), (stretches, gain), "{changes}");
    }
}

#[test]
fn yarns_own_gain_counts_only_in_a_file_that_hf2q_wrote() {
    const KEY: &str = "llama.rope.scaling.yarn_attn_factor";
    let yarn = json!({ "rope_scaling": { "type": "yarn", "factor": 4 } });
    let gain = |keys: &[(&str, Value)]| {
        let edit = |metadata: &mut Metadata, _: &mut Vec<TensorSpec>| {
            for (key, value) in keys.iter() {
                metadata.set(*key, value.clone());
            }
        };
        rope_and_mask(&load_edited(yarn.clone(), edit).unwrap()).0.gain
    };
    assert_eq!(gain(&[(KEY, 0.5_f32.into())]), gain(&[]));
    assert_eq!(gain(&[(KEY, 0.5_f32.into()), ("hf2q.source", "tiny".into())]), 0.5);
    assert_eq!(gain(&[("llama.rope.scaling.attn_factor", 0.5_f32.into())]), gain(&[]) / 2.0);
}

#[test]
fn only_mistral_has_a_window() {
    let cases = [
        (json!({ "sliding_window": 16 }), Mask::Causal),
        (json!({ "model_type": "mistral", "sliding_window": 16 }), Mask::Window(16)),
        (json!({ "model_type": "mistral", "sliding_window": null }), Mask::Causal),
        (json!({ "model_type": "mistral" }), Mask::Window(4096)),
        (json!({ "architectures": ["LlamaForCausalLM"], "model_type": "mistral" }), Mask::Window(4096)),
    ];
    for (changes, mask) in cases {
        assert_eq!(rope_and_mask(&load_edited(changes.clone(), |_, _| {}).unwrap()).1, mask, "{changes}");
    }
}

#[test]
fn another_converters_file_may_leave_out_keys_and_add_biases() {
    let model = load_edited(json!({}), |metadata, tensors| {
        for key in [
            "vocab_size",
            "attention.head_count_kv",
            "attention.key_length",
            "attention.value_length",
            "rope.freq_base",
            "rope.dimension_count",
        ] {
            metadata.remove(&format!("llama.{key}")).unwrap();
        }
        metadata.set("llama.expert_count", 0_u32);
        metadata.set("llama.rope.scale_linear", 2.0_f32);
        tensors.retain(|tensor| tensor.name != "output.weight");
        tensors.push(spec("blk.0.attn_v.bias", &[256], 0));
    })
    .unwrap();
    assert_eq!((model.vocab_size, model.trained_context), (10, 256));
    assert_eq!(rope_and_mask(&model).0.frequencies[0], 0.5);
    assert_eq!(model.graph.nodes().iter().filter(|node| matches!(node.op, Op::Bias { .. })).count(), 1);
}

#[test]
fn a_config_that_would_be_computed_wrongly_is_refused_by_name() {
    let cases = [
        (json!({ "architectures": ["GPT2LMHeadModel"] }), "`GPT2LMHeadModel` is not supported"),
        (json!({ "num_local_experts": 8 }), "8 experts"),
        (json!({ "hidden_act": "gelu" }), "gelu"),
        (json!({ "rope_scaling": { "type": "longrope" } }), "longrope"),
        (json!({ "rope_theta": 0 }), "infinite or undefined frequency"),
        (json!({ "partial_rotary_factor": 0.5 }), "part of each head"),
        (json!({ "num_key_value_heads": 3 }), "a divisor of the 8 query heads"),
        (json!({ "num_attention_heads": 0 }), "`num_attention_heads` in config.json is 0"),
        (json!({ "num_hidden_layers": 4_000_000_000_u32 }), "from 1 to 1024"),
        (json!({ "head_dim": 7 }), "even"),
        (json!({ "hidden_size": "wide" }), "a whole number"),
        (json!({ "vocab_size": null }), "no `vocab_size`"),
    ];
    for (changes, words) in cases {
        assert_refused(describe_checkpoint(&config(changes), None, None), words);
    }
    assert_refused(describe_checkpoint(&json!([]), None, None), "no `architectures`");
}

#[test]
fn a_file_that_would_be_computed_wrongly_is_refused_by_name() {
    let keys: [(&str, Value, &str); 7] = [
        ("general.architecture", "mamba".into(), "`mamba` is not supported"),
        ("llama.expert_count", 8_u32.into(), "no `llama.expert_used_count`"),
        ("llama.rope.scaling.type", "longrope".into(), "longrope"),
        ("llama.attention.value_length", 16_u32.into(), "values of 16"),
        ("llama.block_count", u64::MAX.into(), "`llama.block_count`"),
        ("llama.block_count", 2_u32.into(), "`blk.1.attn_q.weight` is missing"),
        ("llama.feed_forward_length", 64_u32.into(), "has shape [32, 256]"),
    ];
    for (key, value, words) in keys {
        assert_refused(load_edited(json!({}), |metadata, _| metadata.set(key, value)), words);
    }
    let tensors = [
        (spec("blk.0.attn_q_norm.weight", &[32], 0), "no place for tensor `blk.0.attn_q_norm.weight`"),
        (spec("output.weight", &[10, 256], 25), "has type i16"),
        (spec("rope_freqs.weight", &[16], 0), "infinite or undefined frequency"),
    ];
    for (tensor, words) in tensors {
        assert_refused(
            load_edited(json!({ "tie_word_embeddings": true }), |_, tensors| tensors.push(tensor)),
            words,
        );
    }
}

#[test]
fn pairing_interleaves_the_halves_of_each_head() {
    let rows: Vec<_> = (0..12).map(|row| Transform::PairHalves(6).source_row(row)).collect();
    assert_eq!(rows, [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11]);
}
