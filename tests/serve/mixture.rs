//! A mixture gives the same tokens wherever its experts are.

use std::path::{Path, PathBuf};

use hf2q_engine::{
    Compute, DeviceKind, Engine, EngineOptions, Model, Prompt, Request, Sampling, Settings, Size,
};
use hf2q_fixtures::{Tiny, VOCAB_SIZE};
use serde_json::json;

use crate::families::{outcome, write_family};
use crate::harness::{COMPLETIONS, TestServer, ceiling, merged, serve};
use crate::memory::assert_within;
use crate::tiny::decoders;

/// Each layer has 0.2 MB of weights for each expert.
fn write_mixture(folder: &Path, layers: usize, experts: usize) -> PathBuf {
    let config = json!({
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": layers,
        "hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16,
        "num_experts": experts, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "norm_topk_prob": true,
        "max_position_embeddings": 512, "vocab_size": VOCAB_SIZE, "eos_token_id": 258,
    });
    // Only its config and tokenizer are used, since noise from the converter is far quicker to make.
    let small = merged(config.clone(), json!({"num_hidden_layers": 1, "num_experts": 2}));
    Tiny { config: small, ..Tiny::default() }.write_checkpoint(folder).unwrap();
    std::fs::write(folder.join("config.json"), config.to_string()).unwrap();
    let model = folder.join("mixture.gguf");
    let mut convert = std::process::Command::new(env!("CARGO_BIN_EXE_hf2q"));
    let converted =
        convert.arg("convert").arg(folder).args(["--random-weights", "--quant", "f16", "-o"]).arg(&model);
    assert!(converted.output().unwrap().status.success());
    model
}

#[test]
fn a_mixture_of_twice_the_ceiling_is_served_under_it_with_the_same_tokens() {
    let folder = tempfile::tempdir().unwrap();
    let model = write_mixture(folder.path(), 24, 48);
    let memory = ceiling(75);
    assert!(model.metadata().unwrap().len() as f64 > 2.0 * memory);
    let start = |flags: &[&str]| {
        TestServer::serving(serve().arg(&model).args(flags), "mixture", tempfile::tempdir().unwrap())
    };
    let answers = |server: &TestServer| {
        [3, 90].map(|length| {
            let prompt: Vec<usize> = (0..length).collect();
            let body =
                json!({"prompt": prompt, "max_tokens": 12, "ignore_eos": true, "seed": 1, "logprobs": 0});
            server.post(COMPLETIONS, &body).json(200)["choices"].clone()
        })
    };
    let streaming = start(&["--memory", &memory.to_string()]);
    assert_eq!(answers(&streaming), answers(&start(&[])));
    assert_within(&streaming, memory);
}

fn compute(device: DeviceKind) -> Compute {
    Compute::open(Settings { device, context: Some(128), ..Settings::default() }).unwrap()
}

fn options() -> EngineOptions {
    EngineOptions { slots: 1, ..EngineOptions::default() }
}

fn answer(model: &Model, compute: &Compute) -> Vec<(u32, u32)> {
    let request = Request {
        prompt: Prompt::Tokens((0..40).collect()),
        max_tokens: Some(10),
        min_tokens: 10,
        logprobs: Some(0),
        sampling: Sampling { seed: Some(1), ..Sampling::default() },
        ..Request::default()
    };
    let engine = Engine::start(model, compute, options()).unwrap();
    outcome(engine.submit(request).unwrap()).0
}

/// The same device with one byte less than the whole model needs, if an expert cache then makes it fit.
fn cramped(model: &Model, roomy: &Compute) -> Option<Compute> {
    let cramped = roomy.within(Size(Engine::plan(model, roomy, &options()).unwrap().least() - 1));
    Engine::plan(model, &cramped, &options()).is_ok_and(|plan| plan.expert_cache > 0).then_some(cramped)
}

#[test]
fn every_family_of_mixtures_streams_with_the_bits_that_it_has_in_memory() {
    let folder = tempfile::tempdir().unwrap();
    let roomy = compute(DeviceKind::Cpu);
    let mut streamed = 0;
    for family in decoders() {
        let model = Model::open(write_family(folder.path(), family)).unwrap();
        if let Some(cramped) = cramped(&model, &roomy) {
            assert_eq!(answer(&model, &cramped), answer(&model, &roomy), "{family}");
            streamed += 1;
        }
    }
    assert!(streamed >= 4, "{streamed}");
}

#[test]
#[ignore = "needs a GPU adapter"]
fn an_expert_cache_or_a_second_device_changes_no_answer_on_the_gpu() {
    let folder = tempfile::tempdir().unwrap();
    let model = Model::open(write_mixture(folder.path(), 4, 8)).unwrap();
    let one = compute(DeviceKind::Gpu);
    let whole = answer(&model, &one);
    assert_eq!(answer(&model, &cramped(&model, &one).unwrap()), whole);
    assert_eq!(answer(&model, &compute("gpu:0,0".parse().unwrap())), whole);

    let device = "gpu:0,200".parse().unwrap();
    let refusal = Compute::open(Settings { device, ..Settings::default() }).err().unwrap().to_string();
    assert!(refusal.contains("there is no gpu:200: use gpu:0 ("), "{refusal}");
}
