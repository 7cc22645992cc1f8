//! `--memory` as a ceiling.

use hf2q_engine::{Cache, Compute, DeviceKind, Engine, EngineOptions, KvType, Model, Settings, Size};
use hf2q_fixtures::Tiny;
use serde_json::json;

use crate::cache::{ChatClient, KINDS, say, start};
use crate::families::write_family;
use crate::harness::{COMPLETIONS, TestServer, ceiling, merged, serve};

/// Outside Linux, only the plan is checked.
pub fn assert_within(server: &TestServer, ceiling: f64) {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap_or_default();
    let peak = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")?.parse::<f64>().ok());
    assert_eq!(peak.is_some(), cfg!(target_os = "linux"));
    assert!(
        peak.unwrap_or(0.0) * 1024.0 <= ceiling && server.metric("memory_planned_bytes", "") <= ceiling,
        "{peak:?} kB"
    );
}

#[test]
fn conversations_that_need_twice_the_ceiling_are_all_answered_under_it() {
    let folder = tempfile::tempdir().unwrap();
    let mut tiny = Tiny::default();
    // 64 KiB of state for each token.
    let heavy = json!({"hidden_size": 32, "head_dim": 256, "num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 8});
    tiny.config = merged(tiny.config, heavy);
    let model = folder.path().join("heavy.gguf");
    tiny.write_gguf(&model, "q8_0".parse().unwrap()).unwrap();
    let flags = ["--memory", &ceiling(130).to_string(), "--kv-type", "f32"];
    let server = TestServer::serving(serve().arg(model).args(flags), "heavy", folder);
    let ask = |own: usize, length| {
        server.post(COMPLETIONS, &json!({"prompt": vec![own; length], "max_tokens": 2, "ignore_eos": true}))
    };
    std::thread::scope(|scope| {
        for own in 0..17 {
            scope.spawn(move || [100, 200, 300].map(|length| ask(own, length).json(200)));
        }
    });
    ask(0, 600).json(400);
    ask(0, 10).json(200);
    assert_within(&server, ceiling(130));
}

#[test]
fn snapshots_count_against_the_ceiling_and_the_newest_stay() {
    for family in &KINDS[1..] {
        let flags = format!("--memory {} --ctx 4096 --max-slots 1 --kv-cache-budget 500KB", ceiling(60));
        let server = start(family, &flags, None);
        let mut client = ChatClient::new(&server);
        let mut chat = Vec::new();
        for turn in 0..50 {
            chat.push(say("user", turn, 12));
            assert!(client.ask(&chat, 2).repeated <= 64, "{family}, turn {turn}");
            chat.push(say("assistant", turn, 12));
        }
        assert_within(&server, ceiling(60));
    }
}

#[test]
fn a_plan_is_within_its_ceiling_or_refused_with_a_size_that_fits() {
    let folder = tempfile::tempdir().unwrap();
    for family in crate::tiny::decoders() {
        let model = Model::open(write_family(folder.path(), family)).unwrap();
        let plan = |memory, context, cache| {
            let settings =
                Settings { device: DeviceKind::Cpu, memory: Some(memory), context, ..Settings::default() };
            Engine::plan(
                &model,
                &Compute::open(settings).unwrap(),
                &EngineOptions { slots: 4, cache, ..EngineOptions::default() },
            )
        };
        for (context, cache) in
            [(None, Cache::Ample), (Some(9000), Cache::Modest), (Some(100), Cache::Leftover)]
        {
            let refusal = plan(Size(1000), context, cache).unwrap_err().to_string();
            let needed: Size =
                refusal.split("needs ").nth(1).unwrap().split(" for").next().unwrap().parse().unwrap();
            for memory in [0, 1 << 16, 1 << 22, 1 << 30].map(|more| needed.0 + more) {
                let plan = plan(Size(memory), context, cache).unwrap();
                assert!(plan.total() <= memory && plan.tokens >= plan.context, "{family}: {plan}");
            }
        }
    }
}

#[test]
fn q8_state_takes_at_most_055_of_f16() {
    assert!(
        [64, 128, 256, 512]
            .iter()
            .all(|&head| 100 * KvType::Q8.head_bytes(head) <= 55 * KvType::F16.head_bytes(head))
    );
}
