//! For every family, nothing that the scheduler or the cache does changes a token or a score's last bit.

use std::path::{Path, PathBuf};

use hf2q_engine::{
    Cache, Compute, DeviceKind, Engine, EngineOptions, Event, Generation, KvType, Model, Persistence, Prompt,
    Request, Sampling, Settings,
};
use hf2q_fixtures::{Tiny, VOCAB_SIZE};
use serde_json::json;

use crate::tiny::{decoders, merged, tiny};

pub fn write_family(folder: &Path, name: &str) -> PathBuf {
    let config = merged(
        tiny(name),
        json!({"vocab_size": VOCAB_SIZE, "eos_token_id": 258, "max_position_embeddings": 32_768}),
    );
    let path = folder.join(format!("{name}.gguf"));
    Tiny { config, ..Tiny::default() }.write_gguf(&path, "f16".parse().unwrap()).unwrap();
    path
}

/// Three prompts that share 140 tokens, past a page and a block of compression.
fn submit(engine: &Engine, own: u32) -> Generation {
    let prompt = (0..170).map(|at| (at * at + if at < 140 { 0 } else { own }) % 251).collect();
    let sampling = Sampling { seed: Some(own.into()), ..Sampling::default() };
    let request = Request {
        prompt: Prompt::Tokens(prompt),
        max_tokens: Some(100),
        min_tokens: 100,
        logprobs: Some(0),
        sampling,
        ..Request::default()
    };
    engine.submit(request).unwrap()
}

/// Each token with its score, and how many tokens were cached.
pub fn outcome(generation: Generation) -> (Vec<(u32, u32)>, usize) {
    let mut got = (Vec::new(), 0);
    for event in generation.events {
        match event {
            Event::Token { id, scores, .. } => got.0.push((id, scores.unwrap().token.logprob.to_bits())),
            Event::Finished(summary) => got.1 = summary.cached,
            Event::Failed(failure) => panic!("{failure}"),
            _ => {}
        }
    }
    got
}

#[test]
fn alone_batched_cached_preempted_and_restored_give_the_same_tokens() {
    for (nth, name) in decoders().into_iter().enumerate() {
        let folder = tempfile::tempdir().unwrap();
        let model = Model::open(write_family(folder.path(), name)).unwrap();
        let kv_type = Some([KvType::F16, KvType::Q8][nth % 2]);
        let settings = Settings {
            device: DeviceKind::Cpu,
            threads: Some(1),
            context: Some(384),
            kv_type,
            ..Settings::default()
        };
        let compute = Compute::open(settings).unwrap();
        let roomy = EngineOptions { slots: 3, cache: Cache::Modest, ..EngineOptions::default() };
        let start = |options: &EngineOptions| Engine::start(&model, &compute, options.clone()).unwrap();
        let cold = [0, 1, 2].map(|own| outcome(submit(&start(&roomy), own)).0);
        let together = |engine: &Engine, why: &str| {
            let got = [0, 1, 2].map(|own| submit(engine, own)).map(outcome);
            assert!(got.iter().map(|got| &got.0).eq(&cold), "{name}, {why}");
            got.map(|got| got.1)
        };

        let persistent = EngineOptions {
            persistence: Some(Persistence { folder: folder.path().into(), budget: 1 << 30 }),
            ..roomy.clone()
        };
        let engine = start(&persistent);
        together(&engine, "in a batch");
        assert_eq!(together(&engine, "cached"), [169; 3], "{name}");
        drop(engine);
        assert_eq!(together(&start(&persistent), "from disk"), [169; 3], "{name}");

        let least = Engine::plan(&model, &compute, &roomy).unwrap().least_state;
        let cramped = start(&EngineOptions { cache: Cache::Within(hf2q_engine::Size(least)), ..roomy });
        // A request that arrives a few steps late waits its turn instead, so some rounds have no pressure.
        let has_preempted = |_| {
            together(&cramped, "preempted");
            cramped.load().preemptions > 0
        };
        // Where every layer has a window, a request's state stops growing, and the least memory holds them all.
        let grows = model.graph().kv_caches().iter().any(|cache| cache.window.is_none());
        let rounds = if grows { 50 } else { 1 };
        assert!((0..rounds).any(has_preempted) || !grows, "{name}");
    }
}
