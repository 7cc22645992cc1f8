use hf2q_convert::Preset;
use sha2::{Digest, Sha256};

use crate::mock_hub::{COMMIT, Fault, MockHub, hex};
use crate::{User, narrow};

const SHARDS: [&str; 3] = [
    "model-00001-of-00003.safetensors",
    "model-00002-of-00003.safetensors",
    "model-00003-of-00003.safetensors",
];
const REPO_FOLDER: &str = ".cache/huggingface/hub/models--org--tiny";

fn user_and_hub() -> (User, MockHub) {
    let mut user = User::with(&narrow(3));
    let hub = MockHub::start(&user.path("tiny"));
    user.variables = vec![("HF_ENDPOINT", format!("{}/", hub.url))];
    (user, hub)
}

fn assert_converts_as_the_folder_does(user: &User) {
    user.exits(0, "convert org/tiny -o from-hub.gguf");
    user.exits(0, "convert tiny -o from-folder.gguf");
    assert!(user.read("from-hub.gguf") == user.read("from-folder.gguf"));
    assert!(user.kept(".incomplete").is_empty());
}

#[test]
fn only_the_needed_files_are_fetched_once_into_the_standard_cache() {
    let (user, hub) = user_and_hub();
    for unwanted in
        ["pytorch_model.bin", "consolidated.safetensors", "additional_chat_templates/../../../../x.jinja"]
    {
        hub.state().files.insert(unwanted.into(), vec![0; 20]);
    }
    user.exits(0, "convert org/tiny --dry-run");
    assert_eq!(hub.state().downloads.len(), 3);
    assert_converts_as_the_folder_does(&user);
    user.exits(0, "convert --repo org/tiny:f16 --revision refs/pr/1");
    assert_eq!(hub.state().downloads.len(), 7);

    let cached = |name: &str| std::fs::read(user.home.path().join(REPO_FOLDER).join(name)).unwrap();
    let shard = user.read(&format!("tiny/{}", SHARDS[0]));
    assert!(cached("refs/main") == COMMIT.as_bytes() && cached("refs/refs/pr/1") == COMMIT.as_bytes());
    assert!(cached(&format!("snapshots/{COMMIT}/{}", SHARDS[0])) == shard);
    assert!(cached(&format!("blobs/{}", hex(&Sha256::digest(&shard)))) == shard);
}

#[test]
fn a_broken_transfer_resumes_or_starts_afresh() {
    let (user, hub) = user_and_hub();
    let half = |shard: &str| hub.state().files[shard].len() / 2;
    hub.state().faults.insert(SHARDS[0], vec![Fault::Busy, Fault::Cut]);
    hub.state().faults.insert(SHARDS[1], vec![Fault::Cut, Fault::IgnoreRange]);
    assert_converts_as_the_folder_does(&user);
    assert_eq!(hub.starts(SHARDS[0]), [0, 0, half(SHARDS[0])]);
    assert_eq!(hub.starts(SHARDS[1]), [0, half(SHARDS[1])]);
}

#[test]
fn the_next_run_resumes_a_download_that_failed() {
    let (user, hub) = user_and_hub();
    hub.state().faults.insert(SHARDS[1], [&[Fault::Cut][..], &[Fault::Busy; 4]].concat());
    user.is_refused(1, "convert org/tiny", "503");
    assert!(user.kept(SHARDS[1]).is_empty() && user.kept(".incomplete").len() == 1);
    assert_converts_as_the_folder_does(&user);
    let half = hub.state().files[SHARDS[1]].len() / 2;
    assert_eq!(hub.starts(SHARDS[1]).last(), Some(&half));
}

#[test]
fn a_corrupt_file_alone_is_fetched_again() {
    let (user, hub) = user_and_hub();
    hub.state().faults.insert("config.json", vec![Fault::FlipByte]);
    hub.state().faults.insert(SHARDS[1], vec![Fault::FlipByte; 4]);
    user.is_refused(1, "convert org/tiny", SHARDS[1]);
    assert_eq!(SHARDS.map(|shard| user.kept(shard).len()), [1, 0, 0]);
    assert_converts_as_the_folder_does(&user);
    assert_eq!(SHARDS.map(|shard| hub.starts(shard).len()), [1, 5, 1]);
    assert_eq!(hub.starts("config.json").len(), 2);
}

#[test]
fn a_gated_model_needs_its_token_only_once() {
    let (user, hub) = user_and_hub();
    hub.state().token = Some("secret");
    user.is_refused(1, "convert org/tiny", "HF_TOKEN");
    let token_file = user.home.path().join(".cache/huggingface/token");
    std::fs::create_dir_all(token_file.parent().unwrap()).unwrap();
    std::fs::write(&token_file, "secret\r\n").unwrap();
    user.exits(0, "convert org/tiny");

    std::fs::remove_file(token_file).unwrap();
    hub.state().down = true;
    let requests = hub.state().requests;
    user.runs("org/tiny");
    assert_eq!(hub.state().requests, requests);
    user.exits(0, "convert org/tiny:q4_0");

    std::fs::remove_dir_all(user.home.path().join(REPO_FOLDER)).unwrap();
    let requests = hub.state().requests;
    user.runs("org/tiny");
    assert_eq!(hub.state().requests, requests);
}

#[test]
fn what_the_hub_cannot_give_is_named_before_any_weights_are_fetched() {
    let (mut user, hub) = user_and_hub();
    user.is_refused(1, "convert org/tinny", "`org/tinny` is not a local path, and the Hub has no such model");
    user.is_refused(1, "parity org/tinny --tokens 1", "no such model");
    assert!(user.kept("").is_empty());
    user.is_refused(1, "convert org/tiny --revision v9", "no revision `v9`");
    user.is_refused(2, "parity org/tiny:q9 --tokens 1", "not a preset");
    hub.state().files.remove(SHARDS[2]);
    user.is_refused(1, "convert org/tiny", SHARDS[2]);

    std::fs::remove_dir_all(user.home.path().join(REPO_FOLDER)).unwrap();
    hub.state().files.insert("config.json".into(), br#"{"model_type": "gpt2"}"#.into());
    user.is_refused(1, "convert org/tiny", "`gpt2` is not supported");
    assert!(hub.starts(SHARDS[0]).is_empty());

    let requests = hub.state().requests;
    user.variables.push(("HF_HUB_OFFLINE", "True".into()));
    user.is_refused(1, "convert org/tiny", "HF_HUB_OFFLINE");
    assert_eq!(hub.state().requests, requests);
}

#[test]
fn a_repository_of_gguf_files_is_used_as_it_is() {
    let (user, hub) = user_and_hub();
    narrow(1).write_gguf(&user.path("m.gguf"), Preset::Q4_0).unwrap();
    hub.state().files =
        [("tiny-Q4_0.gguf".into(), user.read("m.gguf")), ("tiny-F16.gguf".into(), vec![0; 20])].into();
    user.is_refused(1, "parity org/tiny:q6_k --tokens 1", "tiny-F16.gguf, tiny-Q4_0.gguf");
    user.is_refused(1, "convert org/tiny", "GGUF");
    user.runs("org/tiny");
    assert_eq!(user.json("info org/tiny")["preset"], "q4_0");
    hub.state().down = true;
    user.runs("org/tiny:q4_0");
    assert_eq!(hub.state().downloads, [("tiny-Q4_0.gguf".into(), 0)]);
}
