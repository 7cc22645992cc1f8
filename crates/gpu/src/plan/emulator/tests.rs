//! Holds the Metal source to the interpreter. `cargo xtask conformance gpu-metal` runs these.

use std::sync::Arc;

use hf2q_convert::Preset;
use hf2q_fixtures::Tiny;
use hf2q_formats::gguf;
use hf2q_graph::check::{self, Case, Random, Trial};
use hf2q_graph::{Graph, KvType, Mask};
use hf2q_quant::BlockType;
use serde_json::{Value as Json, json};

use super::Emulator;
use super::compiler::{CompiledKernel, Region};
use crate::device::adapter::Abilities;
use crate::device::checks;
use crate::device::tiles::Tiles;
use crate::kernels::launch::Slice;
use crate::plan::tests::{amd, apple, rolled, translated};

/// What a Mac starts with.
fn mac() -> Abilities {
    Abilities { tiles: Tiles { in_place: true, ..apple().tiles }, ..apple() }
}

fn assert_passes(abilities: Abilities, cases: impl IntoIterator<Item = Case>) {
    let device = Emulator(abilities);
    let faults: Vec<String> =
        cases.into_iter().filter_map(|case| check::against_interpreter(&device, &case).err()).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// A family in q4_k_m with its published head sizes, through a step of each size that has its own templates.
fn family(name: &str, changes: Json) -> Case {
    let mut tiny = Tiny::default();
    tiny.config.as_object_mut().unwrap().remove("architectures");
    tiny.config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let mut tensors = tiny.tensors().unwrap();
    // Gemma 4 does not scale its scores: its keys' gains do. With gains of 1, softmax would magnify f16's rounding.
    if tiny.config["model_type"] == "gemma4_text" {
        for (_, _, gains) in tensors.iter_mut().filter(|(name, ..)| name.ends_with("k_norm.weight")) {
            let scale = 1.5 / (gains.len() as f32).sqrt();
            gains.iter_mut().for_each(|gain| *gain *= scale);
        }
    }
    tiny.write_gguf_of(&tensors, &path, Preset::Q4KM).unwrap();
    let graph = hf2q_models::load(&Arc::new(gguf::File::open(&path).unwrap())).unwrap().graph.with_taps(&[]);
    let steps = vec![vec![66, 3], vec![1], vec![2, 1], vec![0, 20], vec![1]];
    Case { name: name.to_owned(), graph, kv_type: KvType::F16, steps, tolerance: 2e-5 }
}

fn llama() -> Case {
    family("Llama", json!({ "num_hidden_layers": 1, "head_dim": 128, "num_key_value_heads": 1 }))
}

fn qwen35() -> Case {
    let config = json!({
        "model_type": "qwen3_5_moe_text", "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 256, "partial_rotary_factor": 0.25,
        "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4,
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256,
    });
    family("Qwen3.5", config)
}

fn gemma4() -> Case {
    let config = json!({
        "model_type": "gemma4_text", "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 40,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 256, "global_head_dim": 512,
        "num_global_key_value_heads": 1, "attention_k_eq_v": true, "final_logit_softcapping": 30.0,
        "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 260,
    });
    family("Gemma 4", config)
}

#[test]
#[ignore = "needs clang++-19"]
fn llama_matches_the_interpreter() {
    assert_passes(mac(), [llama()]);
}

#[test]
#[ignore = "needs clang++-19"]
fn qwen35_matches_the_interpreter() {
    assert_passes(rolled(mac()), [qwen35()]);
}

#[test]
#[ignore = "needs clang++-19"]
fn gemma4_matches_the_interpreter() {
    assert_passes(rolled(mac()), [gemma4()]);
}

#[test]
#[ignore = "needs clang++-19"]
fn sampling_draws_the_right_tokens() {
    checks::sampling(&Emulator(mac())).unwrap();
}

#[test]
#[ignore = "needs clang++-19"]
fn fast_math_leaves_a_narrow_step_the_bits_of_one_row() {
    let case = llama();
    let run = |steps: &[Vec<usize>]| {
        Trial::new(&Emulator(mac()), &case.graph, case.kv_type).unwrap().run(steps).unwrap()
    };
    assert!(run(&vec![vec![1]; 7]) == run(&[vec![3], vec![4]]));
}

fn attention(head: usize) -> Case {
    let graph = Graph::build(|g| {
        let x = g.input(3 * head);
        x.heads(3).attend(g.kv_cache(x.slice(0..head), x.slice(head..2 * head)), Mask::Causal)
    });
    Case {
        name: format!("heads of {head}"),
        graph,
        kv_type: KvType::F16,
        steps: vec![vec![70, 3]],
        tolerance: 2e-6,
    }
}

#[test]
#[ignore = "needs clang++-19"]
fn small_attention_matches_the_interpreter() {
    let tiles = Tiles { small_attention: true, ..mac().tiles };
    assert_passes(Abilities { tiles, ..rolled(mac()) }, [128, 256, 512].map(attention));
}

/// Metal's source cannot load matrices from vectors.
fn with_64_lanes() -> Abilities {
    Abilities { packed_tiles: false, int8_dots: false, ..rolled(amd()) }
}

#[test]
#[ignore = "needs clang++-19"]
fn kernels_for_64_lanes_match_the_interpreter() {
    let weight = Random::new(5).matrix(BlockType::Q4K, [72, 512]);
    let graph = Graph::build(|g| g.input(512).matmul(&weight));
    let steps = vec![vec![20], vec![70]];
    let matmul = Case { name: "a matmul".to_owned(), graph, kv_type: KvType::F16, steps, tolerance: 2e-6 };
    assert_passes(with_64_lanes(), [matmul, attention(128), attention(256)]);
}

#[test]
#[ignore = "needs clang++-19"]
fn overruns_and_missing_barriers_are_found() {
    let run = |body: &str| {
        let source = format!(
            "@group(0) @binding(0) var<storage, read_write> words: array<u32>;
             var<workgroup> passed: array<u32, 64>;
             @compute @workgroup_size(64)
             fn main(@builtin(local_invocation_index) thread: u32) {{ passed[thread] = thread; {body} }}"
        );
        let module = naga::front::wgsl::parse_str(&source).unwrap();
        let mut validator =
            naga::valid::Validator::new(naga::valid::ValidationFlags::empty(), Default::default());
        let metal = translated(&module, &validator.validate(&module).unwrap(), 1)?;
        let mut words = [0; 16];
        let buffer = Region { start: words.as_mut_ptr(), bytes: 256 };
        let slice = Slice { first_across: 0, workgroups: [1; 3], multiplications: 0 };
        // SAFETY: the buffer is this closure's own.
        unsafe { CompiledKernel::new(&metal, 64, vec![256])?.run(&[buffer], &slice, 32) }?;
        Ok::<_, String>(bytemuck::cast_slice::<u128, u32>(&words).iter().copied().eq((0..64).rev()))
    };
    let cases = [
        ("workgroupBarrier(); words[thread] = passed[63u - thread];", Ok(true)),
        ("words[thread] = passed[63u - thread];", Ok(false)),
        ("words[thread + 1u] = passed[thread];", Err("an index is past the end of a buffer")),
        ("words[thread] = passed[thread + 1u];", Err("an index is past the end of an array")),
        ("if thread < 32u { workgroupBarrier(); }", Err("some threads end while others wait for them")),
    ];
    for (body, want) in cases {
        assert_eq!(run(body), want.map_err(str::to_owned), "{body}");
    }
}

mod thorough {
    use super::*;

    #[test]
    #[ignore = "needs clang++-19"]
    fn unrolled_families_match_the_interpreter_in_steps_of_every_size() {
        let steps = vec![vec![300], vec![1], vec![2, 1], vec![9], vec![0, 20], vec![66, 3]];
        assert_passes(mac(), [llama(), qwen35(), gemma4()].map(|case| Case { steps: steps.clone(), ..case }));
    }

    #[test]
    #[ignore = "needs clang++-19"]
    fn every_operation_and_block_type_matches_the_interpreter() {
        assert_passes(rolled(mac()), check::sample_cases());
    }

    #[test]
    #[ignore = "needs clang++-19"]
    fn families_match_the_interpreter_with_64_lanes() {
        assert_passes(with_64_lanes(), [qwen35(), gemma4()]);
    }
}
