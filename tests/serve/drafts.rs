//! No drafter changes a token, or a score's last bit.

use std::path::{Path, PathBuf};
use std::process::Command;

use hf2q_engine::{
    Cache, Compute, DeviceKind, Engine, EngineOptions, Event, Generation, KvType, Model, Persistence, Prompt,
    Request, Sampling, Settings, Speculate, Speculation, Summary,
};
use hf2q_fixtures::{Tiny, VOCAB_SIZE};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{CHAT, TestServer};
use crate::tiny::{merged, tiny};

/// A target, and what drafts for it. Llama is dense, Qwen3.5 recurrent and Gemma sliding, and DeepSeek is both.
/// GLM has a latent cache, and Nemotron the selective scan.
const PAIRS: [(&str, &str); 19] = [
    ("llama", "ngram"),
    ("qwen35", "mtp"),
    ("gemma4", "dflash"),
    ("llama", "draft"),
    ("llama", "dflash"),
    ("qwen35", "ngram"),
    ("qwen35", "dflash"),
    ("qwen35", "draft"),
    ("qwen35-moe", "mtp"),
    ("gemma4", "ngram"),
    ("gemma4", "draft"),
    ("gemma4-e", "assistant"),
    ("deepseek4", "mtp"),
    ("deepseek4", "ngram"),
    ("qwen35", "dflash2"),
    ("llama", "dspark"),
    ("gemma4", "dspark-unshifted"),
    ("glm4-moe-lite", "mtp"),
    ("nemotron-h-moe", "ngram"),
];

fn config(name: &str) -> Value {
    merged(tiny(name), json!({"vocab_size": VOCAB_SIZE, "eos_token_id": 258, "index_head_dim": 8}))
}

fn dflash() -> Value {
    let own = json!({
        "architectures": ["DFlashDraftModel"], "block_size": 8, "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
        "dflash_config": {"mask_token_id": 256, "target_layer_ids": [0, 1]},
    });
    merged(config("qwen3"), own)
}

fn dflash2() -> Value {
    let own = json!({
        "architectures": ["DFlash2DraftModel"], "conv_kernel_size": 2, "conv_group_size": 4, "selector_rank": 6,
        "selector_top_k": 4,
    });
    merged(dflash(), own)
}

fn dspark(is_shifted: bool) -> Value {
    let own = json!({
        "architectures": ["Qwen3DSparkModel"], "markov_rank": 6, "enable_confidence_head": true,
        "sample_from_anchor": is_shifted,
    });
    merged(dflash(), own)
}

fn assistant() -> Value {
    let text = merged(config("gemma4"), json!({"hidden_size": 12, "attention_k_eq_v": false}));
    json!({"model_type": "gemma4_assistant", "backbone_hidden_size": 16, "text_config": text})
}

fn write(folder: &Path, name: &str, config: Value) -> PathBuf {
    let path = folder.join(format!("{name}.gguf"));
    Tiny { config, ..Tiny::default() }.write_gguf(&path, "f16".parse().unwrap()).unwrap();
    path
}

fn pair(folder: &Path, target: &str, drafter: &str) -> (Model, Speculate) {
    let model = Model::open(write(folder, target, config(target))).unwrap();
    let with = |name, config| model.with_draft(write(folder, name, config)).unwrap();
    match (target, drafter) {
        ("deepseek4", "mtp") => {
            write(
                folder,
                "mtp-deepseek4",
                merged(config(target), json!({"architectures": ["DeepseekV4DraftHead"]})),
            );
            (model, Speculate::Mtp)
        }
        (_, "dflash") => (with("dflash", dflash()), Speculate::DFlash),
        (_, "dflash2") => (with("dflash2", dflash2()), Speculate::DFlash),
        (_, "dspark" | "dspark-unshifted") => {
            (with("dspark", dspark(drafter == "dspark")), Speculate::DFlash)
        }
        (_, "assistant") => (with("assistant", assistant()), Speculate::Mtp),
        // Its own state has to roll back in the same way.
        (_, "draft") => {
            (with("small", merged(config(target), json!({"intermediate_size": 8}))), Speculate::Draft)
        }
        _ => (model, drafter.parse().unwrap()),
    }
}

fn compute(device: DeviceKind, kv_type: KvType) -> Compute {
    let settings = Settings {
        device,
        threads: Some(1),
        context: Some(768),
        kv_type: Some(kv_type),
        ..Settings::default()
    };
    Compute::open(settings).unwrap()
}

fn start(model: &Model, compute: &Compute, mode: Speculate, block: Option<usize>) -> Engine {
    let speculation = Speculation { mode, block };
    Engine::start(
        model,
        compute,
        EngineOptions { slots: 3, cache: Cache::Modest, speculation, ..EngineOptions::default() },
    )
    .unwrap()
}

/// Drafters see the biases too, so the fewer tokens are `favoured`, the more drafts are accepted. The answer
/// crosses a page and a block of compression, and its scores come from the logits before any bias.
fn request(favoured: u32, temperature: f32) -> Request {
    let frequency_penalty = (favoured != 1).then_some(2.0);
    Request {
        prompt: Prompt::Tokens((0..110).map(|at| if at < 100 { at * 7 % 256 } else { 65 }).collect()),
        max_tokens: Some(40),
        min_tokens: 40,
        logprobs: Some(0),
        logit_bias: (65..65 + favoured).map(|id| (id, 60.0)).collect(),
        sampling: Sampling {
            temperature: Some(temperature),
            seed: Some(3),
            frequency_penalty,
            ..Sampling::default()
        },
        ..Request::default()
    }
}

/// With nothing that needs logits, a GPU draws the tokens itself.
fn bare(temperature: f32) -> Request {
    let sampling = Sampling { temperature: Some(temperature), seed: Some(3), ..Sampling::default() };
    Request { prompt: request(0, 0.0).prompt, max_tokens: Some(40), sampling, ..Request::default() }
}

fn outcome(generation: Generation) -> (Vec<(u32, Option<u32>)>, Summary) {
    let mut tokens = Vec::new();
    for event in generation.events {
        match event {
            Event::Token { id, scores, .. } => {
                tokens.push((id, scores.map(|scores| scores.token.logprob.to_bits())))
            }
            Event::Finished(summary) => return (tokens, summary),
            Event::Failed(failure) => panic!("{failure}"),
            _ => {}
        }
    }
    unreachable!("every stream ends")
}

fn drafts_change_nothing(device: DeviceKind, pairs: &[(&str, &str)]) {
    for (nth, &(target, drafter)) in pairs.iter().enumerate() {
        let folder = tempfile::tempdir().unwrap();
        let compute = compute(device, [KvType::F16, KvType::F16, KvType::Q8][nth % 3]);
        let (model, mode) = pair(folder.path(), target, drafter);
        let mut requests: Vec<_> =
            [0.0, 0.8].into_iter().flat_map(|heat| [0, 3, 1].map(|few| request(few, heat))).collect();
        requests.extend([bare(0.0), bare(1.5)]);
        let [plain, drafting] = [Speculate::Off, mode].map(|mode| start(&model, &compute, mode, Some(5)));
        let answers = |engine: &Engine| {
            requests.iter().map(|request| outcome(engine.submit(request.clone()).unwrap())).collect()
        };
        let (wanted, got): (Vec<_>, Vec<_>) = (answers(&plain), answers(&drafting));
        let why = format!("{drafter} for {target}");
        assert!(got.iter().map(|got| &got.0).eq(wanted.iter().map(|wanted| &wanted.0)), "{why}");
        for (few, some, all) in [0, 3].map(|first| (&got[first].1, &got[first + 1].1, &got[first + 2].1)) {
            // A lookup's first drafts come from the prompt.
            assert!(all.accepted >= 28 && all.drafted - all.accepted <= 4, "{why}: {all:?}");
            assert!(some.accepted > 0 && some.accepted < some.drafted, "{why}: {some:?}");
            assert!(few.drafted > 0 && 4 * few.accepted < few.drafted, "{why}: {few:?}");
        }
        if device == DeviceKind::Gpu {
            continue;
        }
        for engine in [drafting, start(&model, &compute, Speculate::Auto, None)] {
            let together: Vec<_> =
                requests.iter().map(|request| engine.submit(request.clone()).unwrap()).collect();
            assert!(
                together
                    .into_iter()
                    .map(|got| outcome(got).0)
                    .eq(wanted.iter().map(|wanted| wanted.0.clone())),
                "{why}, in a batch"
            );
        }
    }
}

#[test]
fn no_drafter_changes_an_answer_alone_or_in_a_batch() {
    drafts_change_nothing(DeviceKind::Cpu, &PAIRS);
}

/// Its random logits are so flat that seeded noise decides many tokens, so the table's rates of acceptance do not apply.
#[test]
fn rejected_drafts_leave_no_trace_in_n_grams_or_in_the_indexer() {
    let folder = tempfile::tempdir().unwrap();
    let compute = compute(DeviceKind::Cpu, KvType::F16);
    let (model, mode) = pair(folder.path(), "flash-next", "mtp");
    let [plain, drafting] = [Speculate::Off, mode].map(|mode| start(&model, &compute, mode, Some(5)));
    let requests = [request(3, 0.0), request(3, 0.8), request(0, 0.8)];
    let together = requests.clone().map(|request| drafting.submit(request).unwrap());
    for (request, generation) in requests.into_iter().zip(together) {
        let (tokens, summary) = outcome(generation);
        assert_eq!(tokens, outcome(plain.submit(request).unwrap()).0);
        assert!(summary.accepted > 0 && summary.accepted < summary.drafted, "{summary:?}");
    }
}

#[test]
#[ignore = "needs a GPU adapter"]
fn a_head_changes_no_lone_answer_of_a_recurrent_model_on_the_gpu() {
    drafts_change_nothing(DeviceKind::Gpu, &[("qwen35", "mtp")]);
}

mod thorough {
    use super::*;

    #[test]
    #[ignore = "needs a GPU adapter"]
    fn linked_blocks_change_no_lone_answer_on_the_gpu() {
        drafts_change_nothing(DeviceKind::Gpu, &[("llama", "dflash2"), ("llama", "dspark")]);
    }

    #[test]
    #[ignore = "needs a GPU adapter"]
    fn no_drafter_changes_a_lone_answer_on_the_gpu() {
        drafts_change_nothing(DeviceKind::Gpu, &PAIRS);
    }
}

#[test]
fn five_hundred_tokens_of_a_quantized_model_are_the_same_at_each_length_of_draft() {
    let folder = tempfile::tempdir().unwrap();
    let compute = compute(DeviceKind::Cpu, KvType::F16);
    let [target, draft] = ["q4_k_m", "q2_k"].map(|preset| {
        let path = folder.path().join(preset);
        Tiny::default().write_gguf(&path, preset.parse().unwrap()).unwrap();
        path
    });
    let model = Model::open(target).unwrap().with_draft(draft).unwrap();
    let long = Request {
        prompt: Prompt::Tokens(vec![1, 2, 3]),
        max_tokens: Some(500),
        min_tokens: 500,
        ..request(0, 0.0)
    };
    let answer = |mode, block| outcome(start(&model, &compute, mode, block).submit(long.clone()).unwrap());
    let wanted = answer(Speculate::Off, None).0;
    for (got, summary) in (2..=9).map(|block| answer(Speculate::Draft, Some(block))) {
        assert!(got == wanted && summary.accepted > 0 && summary.accepted < summary.drafted, "{summary:?}");
    }
}

#[test]
fn a_saved_cache_serves_any_drafter_and_keeps_its_own_drafters_memory() {
    for (target, drafter) in [("qwen35", "mtp"), ("gemma4", "dflash"), ("deepseek4", "mtp")] {
        let folder = tempfile::tempdir().unwrap();
        let compute = compute(DeviceKind::Cpu, KvType::F16);
        let (model, mode) = pair(folder.path(), target, drafter);
        let answer = |mode, cache: &str| {
            let persistence = Some(Persistence { folder: folder.path().join(cache), budget: 1 << 30 });
            let speculation = Speculation { mode, block: Some(4) };
            let options = EngineOptions {
                slots: 1,
                cache: Cache::Modest,
                persistence,
                speculation,
                ..EngineOptions::default()
            };
            let (tokens, summary) =
                outcome(Engine::start(&model, &compute, options).unwrap().submit(request(3, 0.0)).unwrap());
            (tokens, summary.cached, summary.accepted)
        };
        let [(wanted, ..), (_, _, accepted)] = [answer(Speculate::Off, "plain"), answer(mode, "drafted")];
        assert_eq!(answer(mode, "drafted"), (wanted.clone(), 109, accepted), "{target}");
        for (got, cached, _) in [answer(mode, "plain"), answer(Speculate::Off, "drafted")] {
            assert_eq!((got, cached), (wanted.clone(), 109), "{target}");
        }
    }
}

#[test]
fn drafts_obey_a_schema_and_a_budget_for_reasoning() {
    let pieces = ["one", " two", " three", " four", "\n</think>\n\n", "```json\n", "{\"a\":1}", "\n```"];
    // The prompt cannot spell these pieces, so the draft model, which is the model itself, proposes them.
    let folder = tempfile::tempdir().unwrap();
    let draft = folder.path().join("draft.gguf");
    crate::scripted::write(&draft, crate::scripted::TEMPLATE, &pieces, &["Done."]).unwrap();
    let drafting = format!("--speculate draft --block-size 8 --draft {}", draft.display());
    let servers = ["--speculate off", &drafting].map(|flags| TestServer::saying(&pieces, flags));
    // Once the fence is refused all logits are equal, so a bias picks the object, which is token 270.
    let schema = json!({"type": "json_schema", "json_schema": {"name": "a", "schema": {"const": {"a": 1}}}});
    for (case, changes, reasoning) in [
        ("a schema", json!({"response_format": schema, "logit_bias": {"270": 1}}), "one two three four"),
        ("a budget", json!({"thinking_budget": 3}), "one two three"),
    ] {
        let asked = merged(crate::request(json!({"temperature": 0, "max_tokens": 40})), changes);
        let [plain, drafted] = servers.each_ref().map(|server| server.post(CHAT, &asked).json(200));
        let message = &drafted["choices"][0]["message"];
        assert_eq!(
            (message, &message["reasoning_content"]),
            (&plain["choices"][0]["message"], &json!(reasoning)),
            "{case}"
        );
        let content = message["content"].as_str().unwrap();
        if case == "a schema" {
            assert_eq!(serde_json::from_str::<Value>(content).unwrap(), json!({"a": 1}));
        }
        assert!(!content.is_empty(), "{case}");
        let count = |name| drafted["usage"]["completion_tokens_details"][name].as_u64().unwrap();
        assert!(
            count("accepted_tokens") > 0 && count("accepted_tokens") < count("drafted_tokens"),
            "{case}: {drafted}"
        );
    }
    assert!(servers[1].metric("accepted_tokens_total", "") > 0.0);
}

/// Runs the binary in the folder, and gives its status, its output and its log.
fn hf2q(folder: &TempDir, words: &str) -> (Option<i32>, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hf2q"));
    let output = command
        .args(words.split(' '))
        .current_dir(folder)
        .envs(["XDG_CACHE_HOME", "XDG_CONFIG_HOME"].map(|name| (name, folder.path())))
        .output()
        .unwrap();
    let [out, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code(), out, log)
}

/// A target, and a DFlash checkpoint as they are published: with no tokenizer.
fn published() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), "target", config("qwen35"));
    Tiny { config: dflash(), ..Tiny::default() }.write_checkpoint(&folder.path().join("dflash")).unwrap();
    for name in ["tokenizer.json", "tokenizer_config.json"].iter() {
        std::fs::remove_file(folder.path().join("dflash").join(name)).unwrap();
    }
    folder
}

#[test]
fn a_drafter_is_converted_traced_and_measured_from_the_command_line() {
    let folder = published();
    let json = |words: &str| {
        let (status, out, log) = hf2q(&folder, words);
        assert_eq!(status, Some(0), "{words}: {log}");
        serde_json::from_str::<Value>(&out).unwrap()
    };
    json("convert dflash --target target.gguf --quant f16 -o dflash.gguf --json");
    for draft in ["dflash.gguf", "dflash"] {
        let answer = json(&format!(
            "generate target.gguf --device cpu -p Hi -n 9 --seed 1 --speculate dflash --draft {draft} --json"
        ));
        assert!(answer["drafted"].as_u64().unwrap() > 0);
    }
    for (flags, last) in
        [("mtp --token-id 5", "chain_logits"), ("dflash --draft dflash.gguf", "drafter_logits")]
    {
        let compared =
            json(&format!("parity target.gguf --device cpu --tokens 1,2,3,4 --json --speculate {flags}"));
        assert_eq!(
            (&compared["same"], &compared["stages"].as_array().unwrap().last().unwrap()["name"]),
            (&json!(true), &json!(last))
        );
    }
    std::fs::write(folder.path().join("prompts.txt"), "\u{feff}one\r\ntwo\r\n").unwrap();
    let sweep = json(
        "bench target.gguf --device cpu -n 8 --block-sizes 2,auto --prompts prompts.txt --cycles 2 --out sweep.json --json",
    );
    assert_eq!(["samples", "summary"].map(|list| sweep[list].as_array().unwrap().len()), [8, 4]);
    assert!(
        sweep["summary"][0]["block_size"] == 2
            && sweep["summary"][3]["mean_accepted_per_step"].as_f64().unwrap() >= 1.0
    );
    assert_eq!(
        sweep,
        serde_json::from_slice::<Value>(&std::fs::read(folder.path().join("sweep.json")).unwrap()).unwrap()
    );
}

#[test]
fn a_drafter_that_cannot_serve_is_refused_with_its_remedy() {
    let folder = published();
    write(folder.path(), "llama", config("llama"));
    write(folder.path(), "wide", merged(dflash(), json!({"hidden_size": 32})));
    write(folder.path(), "assistant", assistant());
    write(
        folder.path(),
        "deep",
        merged(dflash(), json!({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [7]}})),
    );
    crate::scripted::write(&folder.path().join("other.gguf"), "", &["aa"], &["bb"]).unwrap();
    let configs = [
        ("groups", merged(dflash2(), json!({"conv_group_size": 5}))),
        ("reduced", merged(dspark(true), json!({"draft_vocab_size": 100}))),
        ("recurrent", merged(dspark(true), json!({"markov_head_type": "rnn"}))),
    ];
    for (name, config) in configs {
        std::fs::write(folder.path().join(format!("{name}.json")), config.to_string()).unwrap();
    }
    write(folder.path(), "larger", merged(config("llama"), json!({"vocab_size": 300})));
    write(folder.path(), "dspark", dspark(true));
    let cases = [
        ("convert dflash", "`--target`"),
        ("convert wide.gguf --target target.gguf", "a hidden size of 32, and the model's is 16"),
        ("convert groups.json --random-weights", "a divisor of the hidden size"),
        ("convert reduced.json --random-weights", "draft_vocab_size"),
        ("convert recurrent.json --random-weights", "markov_head_type"),
        ("generate larger.gguf --draft dspark.gguf", "a vocabulary of 260 tokens"),
        ("generate wide.gguf", "with `--draft`"),
        ("generate llama.gguf --speculate mtp", "needs a model with an MTP head"),
        ("generate llama.gguf --speculate draft", "needs a smaller model in --draft"),
        ("generate llama.gguf --speculate mtp --draft dflash", "is for --speculate dflash"),
        ("generate llama.gguf --draft wide.gguf", "made for another model"),
        ("generate llama.gguf --draft deep.gguf", "block_7"),
        ("generate llama.gguf --draft assistant.gguf", "a Gemma 4 whose sliding layers"),
        ("generate llama.gguf --draft other.gguf", "the same tokenizer"),
        ("generate llama.gguf --block-size 17", "2..=16"),
    ];
    for (words, said) in cases {
        let more = if words.starts_with("generate") { " --device cpu -p Hi" } else { "" };
        let (status, _, log) = hf2q(&folder, &format!("{words}{more}"));
        assert!(matches!(status, Some(1 | 2)) && log.contains(said), "{words}: {log}");
    }
}
