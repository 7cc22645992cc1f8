//! The projector: where it is written, how it is found, and when it is refused.

use hf2q_fixtures::Tiny;

use crate::User;
use crate::hub::hub_with;
use crate::mock_hub::MockHub;
use crate::multimodal::{IMAGE_TOKENS, multimodal, picture};

const LOOK: &str =
    "--device cpu --threads 1 --prompt Hi --max-tokens 8 --temperature 5 --seed 1 --image a.png";

fn with_picture(user: User) -> User {
    std::fs::write(user.path("a.png"), picture(1)).unwrap();
    user
}

/// The prompt's length, and the answer.
fn look(user: &User, model: &str) -> (usize, serde_json::Value) {
    let reply = user.json(&format!("generate {model} {LOOK}"));
    (reply["prompt_tokens"].as_array().unwrap().len(), reply["tokens"].clone())
}

#[test]
fn the_projector_is_written_beside_the_model_and_found_there() {
    let user = with_picture(User::with(&multimodal("qwen3")));
    let planned = user.json("convert tiny:f16 -o m.gguf --dry-run");
    assert!(!user.path("mmproj-m.gguf").exists());
    user.exits(0, "convert tiny:f16 -o m.gguf");
    assert_eq!(planned["projector"]["bytes"], user.read("mmproj-m.gguf").len());
    let seen = look(&user, "m.gguf");
    assert_eq!(look(&user, "m.gguf --image a.png").0, seen.0 + IMAGE_TOKENS + 2);
    assert_eq!(look(&user, "m.gguf --image-max-tokens 20").0, seen.0 - IMAGE_TOKENS + 20);
    assert_eq!(look(&user, "m.gguf --raw").0, "Hi".len() + IMAGE_TOKENS + 2);

    user.exits(0, "convert m.gguf --quant f16 --split-size 20K -o copy/parts.gguf");
    user.exits(0, "diff copy/mmproj-parts.gguf mmproj-m.gguf --metadata");
    user.exits(0, "convert tiny:f16 -o alone/m.gguf --text-only");
    user.is_refused(1, &format!("generate alone/m.gguf {LOOK}"), "without its projector");
    assert_eq!(look(&user, "alone/m.gguf --mmproj mmproj-m.gguf"), seen);
    std::fs::rename(user.path("mmproj-m.gguf"), user.path("alone/mmproj-F16.gguf")).unwrap();
    assert_eq!(look(&user, "alone/m.gguf"), seen, "under another name");

    std::fs::write(user.path("mmproj-new.gguf"), "precious").unwrap();
    user.is_refused(1, "convert tiny -o new.gguf --no-clobber", "mmproj-new.gguf");
    user.is_refused(1, "generate m.gguf --prompt Hi --image m.gguf", "not a PNG");
}

#[test]
fn a_projector_of_another_model_is_refused() {
    let user = with_picture(User::new());
    let mut wider = multimodal("qwen35");
    wider.config["hidden_size"] = 32.into();
    let rounded = Tiny { stored: hf2q_quant::BlockType::F32, ..multimodal("qwen35") };
    let models = [
        ("own", multimodal("qwen35")),
        ("gemma", multimodal("gemma4")),
        ("deep", multimodal("qwen3")),
        ("wider", wider),
        ("tuned", rounded),
        ("llama", Tiny::default()),
    ];
    for (name, model) in models {
        model.write_gguf(&user.path(&format!("{name}.gguf")), "f16".parse().unwrap()).unwrap();
    }
    let cases = [
        ("mmproj-gemma", "it is for gemma4"),
        ("mmproj-deep", "deep-stack"),
        ("mmproj-wider", "32 channels"),
        ("mmproj-tuned", "other weights"),
        ("llama", "no image tower"),
    ];
    for (file, words) in cases {
        user.is_refused(1, &format!("generate own.gguf --mmproj {file}.gguf {LOOK}"), words);
    }
    std::fs::rename(user.path("mmproj-tuned.gguf"), user.path("mmproj-own.gguf")).unwrap();
    user.is_refused(1, "serve own.gguf --port 0 --device cpu", "other weights");
    user.is_refused(1, &format!("generate llama.gguf {LOOK}"), "reads only text");
}

#[test]
fn a_checkpoint_without_its_tower_converts_and_one_with_half_of_it_does_not() {
    let mut whole = multimodal("qwen35");
    let user = User::new();
    let tower = whole.config["vision_config"].take();
    whole.write_checkpoint(&user.path("tiny")).unwrap();
    whole.config["vision_config"] = tower;
    std::fs::write(user.path("tiny/config.json"), whole.config.to_string()).unwrap();
    assert!(user.json("convert tiny:f16")["projector"].is_null());

    whole.write_checkpoint(&user.path("tiny")).unwrap();
    whole.config["vision_config"]["depth"] = 3.into();
    std::fs::write(user.path("tiny/config.json"), whole.config.to_string()).unwrap();
    user.is_refused(1, "convert tiny:f16 -o half.gguf", "--text-only");
    user.exits(0, "convert tiny:f16 -o half.gguf --text-only");
}

#[test]
fn a_cached_model_gets_its_projector_when_an_image_comes() {
    let (user, _hub) = hub_with(&multimodal("qwen3"));
    let mut user = with_picture(user);
    user.exits(0, "convert tiny:f16 -o ready/m-F16.gguf");
    let seen = look(&user, "ready/m-F16.gguf");
    for model in &["tiny:f16", "org/tiny:f16"] {
        user.runs(model);
    }
    assert!(user.kept("mmproj-f16.gguf").is_empty());
    user.variables = vec![("HF_HUB_OFFLINE", "1".into())];
    assert_eq!([look(&user, "tiny:f16"), look(&user, "org/tiny:f16")], [seen.clone(), seen.clone()]);

    std::fs::write(user.path("tiny/preprocessor_config.json"), r#"{"size": {"longest_edge": 20480}}"#)
        .unwrap();
    assert_eq!(look(&user, "tiny:f16").0, seen.0 - IMAGE_TOKENS + 20, "new settings");

    let mut other = with_picture(User::new());
    let hub = MockHub::start(&user.path("ready"));
    other.variables = vec![("HF_ENDPOINT", hub.url.clone())];
    other.runs("org/tiny");
    assert_eq!(hub.sent("mmproj-m-F16.gguf"), 0);
    assert_eq!(look(&other, "org/tiny"), seen, "a repository of GGUF files");
}

#[test]
fn a_model_that_sees_starts_from_a_cache_that_cannot_be_written() {
    let (user, _hub) = hub_with(&multimodal("qwen3"));
    user.runs("tiny:f16");
    // Permissions do not hold root back, so a folder takes the place of the file that a writer must open.
    let lock = user.kept("f16.gguf")[0].with_file_name("lock");
    std::fs::remove_file(&lock).unwrap();
    std::fs::create_dir(&lock).unwrap();
    let user = with_picture(user);
    user.is_refused(1, &format!("generate tiny:f16 {LOOK}"), "started without its projector");
}

#[test]
fn a_cache_that_cannot_be_written_still_serves_a_model_that_sees() {
    let (user, _hub) = hub_with(&multimodal("qwen3"));
    user.runs("org/tiny:f16");
    // Every write begins with this lock. Permissions would not stop a test that runs as root.
    let lock = std::path::Path::new(&user.kept("/f16.gguf")[0]).with_file_name("lock");
    std::fs::remove_file(&lock).unwrap();
    std::fs::create_dir(&lock).unwrap();
    for flags in [" org/tiny:f16", ""] {
        assert_eq!(user.serves(flags).completes("tiny").0, "org/tiny");
    }
    assert!(user.kept("mmproj-f16.gguf").is_empty());
}
