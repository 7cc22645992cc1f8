//! Files that released versions stored, which must open for good. `tests/stored/README.md` lists them.

use std::path::Path;

use hf2q_engine::{
    Cache, Compute, DeviceKind, Engine, EngineOptions, Event, Model, Persistence, Prompt, Request, Sampling,
    Settings,
};
use serde_json::json;

use crate::{User, files};

/// A user who has these files, since opening some of them writes beside them.
fn user() -> User {
    let user = User::new();
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored");
    for file in files(&stored) {
        let copy = user.work.path().join(file.strip_prefix(&stored).unwrap());
        std::fs::create_dir_all(copy.parent().unwrap()).unwrap();
        std::fs::copy(file, copy).unwrap();
    }
    user
}

/// What each model answered when it was stored.
const LLAMA_TOKENS: [u32; 6] = [52, 160, 28, 52, 248, 15];
const MLX_TOKENS: [u32; 6] = [52, 248, 52, 248, 125, 207];
const QWEN_TOKENS: [u32; 6] = [251, 87, 127, 240, 180, 247];
const GEMMA_TOKENS: [u32; 6] = [67, 138, 74, 189, 12, 164];
const ASK: &str = "-p Hello -n 6 --temperature 0 --device cpu";

#[test]
fn a_cached_model_an_mlx_folder_and_an_importance_matrix_open() {
    let user = user();
    let answer = user.json(&format!("generate org/tiny --cache-dir model-cache {ASK}"));
    assert_eq!(answer["tokens"], json!(LLAMA_TOKENS));
    assert_eq!(user.json("cache list --cache-dir model-cache")[0]["model"], "org/tiny");
    assert_eq!(user.json(&format!("generate mlx {ASK}"))["tokens"], json!(MLX_TOKENS));
    let cached = "model-cache/v1/models--org--tiny/q8_0.gguf";
    user.json(&format!("convert {cached} --quant q4_0 --imatrix imatrix.gguf -o weighted.gguf"));
    user.json(&format!("convert {cached} --quant q4_0 -o plain.gguf"));
    user.exits(1, "diff weighted.gguf plain.gguf");
}

#[test]
fn the_names_of_a_commits_files_tell_which_one_a_tag_means() {
    let mut user = user();
    user.variables.push(("HF_HUB_CACHE", "hub-cache".into()));
    let folder =
        user.path(&format!("hub-cache/models--org--named/snapshots/{}/old", crate::mock_hub::COMMIT));
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::rename(user.path("qwen35.gguf"), folder.join("m.gguf")).unwrap();
    user.runs("org/named:old/m.gguf");
    user.is_refused(1, "info org/named:m.gguf", "HF_HUB_OFFLINE");
}

#[test]
fn the_mark_of_a_pull_lets_its_download_be_removed() {
    let mut user = user();
    user.variables.push(("HF_HUB_CACHE", "pulled-hub-cache".into()));
    let repo = user.path("pulled-hub-cache/models--org--pulled");
    let folder = repo.join("snapshots").join(crate::mock_hub::COMMIT);
    std::fs::create_dir_all(&folder).unwrap();
    std::fs::rename(user.path("qwen35.gguf"), folder.join("m.gguf")).unwrap();
    user.exits(0, "rm pulled");
    assert!(!repo.exists());
}

#[test]
fn a_config_file_opens() {
    let user = user();
    let answer = user.json("generate org/tiny --cache-dir model-cache -p Hello --config config-1.toml");
    assert_eq!(answer["tokens"], json!(LLAMA_TOKENS[..4]));
}

#[test]
fn a_config_file_with_a_models_settings_opens() {
    let answer = user().json("generate brief --cache-dir model-cache -p Hello --config config-1-models.toml");
    assert_eq!(answer["tokens"], json!(LLAMA_TOKENS[..4]));
}

#[test]
fn a_pin_and_the_mark_of_a_removal_are_obeyed() {
    let (online, _hub) = crate::hub::user_and_hub();
    let user = User { variables: online.variables.clone(), ..user() };
    user.exits(0, "convert org/tiny --revision refs/pr/1 -o elsewhere.gguf");
    assert_eq!(user.serves(" --cache-dir empty").ids(), ["org/tiny"]);
    assert!(user.serves(" --cache-dir pinned-cache").ids().is_empty());
    assert_eq!(user.json("pull org/tiny --cache-dir pinned-cache --device cpu")[0]["pinned"], "refs/pr/1");
}

#[test]
fn a_saved_prefix_cache_is_hit_and_gives_what_it_gave() {
    for (family, wanted) in [("qwen35", QWEN_TOKENS), ("gemma4", GEMMA_TOKENS)] {
        let user = user();
        let compute =
            Compute::open(Settings { device: DeviceKind::Cpu, context: Some(256), ..Settings::default() })
                .unwrap();
        let persistence = Some(Persistence { folder: user.path("prefix-cache"), budget: 1 << 30 });
        let options =
            EngineOptions { slots: 1, cache: Cache::Modest, persistence, ..EngineOptions::default() };
        let engine =
            Engine::start(&Model::open(user.path(&format!("{family}.gguf"))).unwrap(), &compute, options)
                .unwrap();
        let sampling = Sampling { temperature: Some(0.0), ..Sampling::default() };
        let request = Request {
            prompt: Prompt::Tokens((30..100).collect()),
            max_tokens: Some(6),
            sampling,
            ..Request::default()
        };
        let mut tokens = Vec::new();
        let mut from_disk = 0;
        for event in engine.submit(request).unwrap().events {
            match event {
                Event::Started { cached } => from_disk = cached,
                Event::Token { id, .. } => tokens.push(id),
                _ => {}
            }
        }
        assert_eq!((from_disk, &tokens[..]), (69, &wanted[..]), "{family}");
    }
}
