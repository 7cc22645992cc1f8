//! `pull`: what it fetches, what it updates, and what it pins.

use hf2q_convert::Preset;
use serde_json::json;

use crate::hub::{SHARDS, user_and_hub};
use crate::mock_hub::{COMMIT, Fault, MockHub};
use crate::{Json, User, narrow};

const LATER: &str = "89abcdef0123456789abcdef0123456789abcdef";

fn pull(user: &User, words: &str) -> Json {
    user.json(&format!("pull {words} --device cpu"))[0].clone()
}

fn commit_of(user: &User, model: &str) -> Json {
    user.json(&format!("show {model}"))["metadata"]["hf2q.source.revision"].clone()
}

/// The files of which any byte has been sent since the last call.
fn fetched(hub: &MockHub) -> Vec<String> {
    let mut names: Vec<_> = std::mem::take(&mut hub.state().sent).into_iter().map(|(name, _)| name).collect();
    names.sort();
    names.dedup();
    names
}

/// Changes the last weights of a file, in a new commit.
fn retrain(hub: &MockHub, file: &str) {
    let mut state = hub.state();
    let bytes = state.files.get_mut(file).unwrap();
    let start = bytes.len() - 64;
    bytes[start..].fill(0);
    state.commit = Some(LATER);
}

#[test]
fn a_new_commit_updates_every_preset_and_only_what_changed_is_fetched() {
    let (user, hub) = user_and_hub();
    hub.add_folder("org/kestrel:", &user.path("tiny"));
    let first = pull(&user, "org/kestrel");
    assert_eq!(first, json!({"model": "org/kestrel", "commit": COMMIT, "pinned": null, "changed": true}));
    pull(&user, "org/kestrel:f16");
    fetched(&hub);
    assert!(pull(&user, "org/kestrel")["changed"] == false && fetched(&hub).is_empty());

    let shard = format!("org/kestrel:{}", SHARDS[1]);
    retrain(&hub, &shard);
    let old = std::fs::read(&user.kept("/f16.gguf")[0]).unwrap();
    assert_eq!(pull(&user, "kestrel")["changed"], true);
    assert_eq!(fetched(&hub), [shard]);
    assert_eq!(["kestrel:q8_0", "kestrel:f16"].map(|model| commit_of(&user, model)), [LATER; 2]);
    std::fs::write(user.path("old.gguf"), old).unwrap();
    std::fs::copy(&user.kept("/f16.gguf")[0], user.path("new.gguf")).unwrap();
    user.exits(0, "convert org/kestrel:f16 -o fresh.gguf");
    user.exits(0, "diff new.gguf fresh.gguf");
    user.exits(1, "diff old.gguf fresh.gguf");
}

#[test]
fn an_update_that_fails_leaves_the_model_and_does_not_stop_the_next() {
    let (user, hub) = user_and_hub();
    hub.add_folder("org/kestrel:", &user.path("tiny"));
    pull(&user, "org/tiny");
    retrain(&hub, SHARDS[1]);
    hub.state().faults.insert(SHARDS[1], vec![Fault::Refuse(403, ""); 50]);
    let said = user.exits(1, "pull org/tiny org/kestrel --device cpu");
    assert_eq!(said, "pulled org/kestrel at 89abcde\n");
    hub.state().down = true;
    user.runs("org/tiny");
}

#[test]
fn a_gguf_file_is_updated_under_a_running_server() {
    let mut user = User::new();
    narrow(1).write_gguf(&user.path("repo/tern-Q8_0.gguf"), Preset::Q8_0).unwrap();
    narrow(1).write_gguf(&user.path("repo/tern-F16.gguf"), Preset::F16).unwrap();
    narrow(1).write_gguf(&user.path("other.gguf"), Preset::Q4_0).unwrap();
    let hub = MockHub::start(&user.path("repo"));
    user.variables = vec![("HF_ENDPOINT", hub.url.clone())];
    let server = user.serves("");
    pull(&user, "org/tiny");
    pull(&user, "org/tiny:F16");
    assert_eq!(server.ids(), ["org/tiny:q8_0", "org/tiny:f16"]);
    let [before, kept] = ["tiny:q8_0", "tiny:f16"].map(|name| server.completes(name));

    fetched(&hub);
    hub.state().files.insert("tern-Q8_0.gguf".into(), user.read("other.gguf"));
    hub.state().commit = Some(LATER);
    assert_eq!(pull(&user, "org/tiny")["changed"], true);
    assert_eq!(fetched(&hub), ["tern-Q8_0.gguf"]);
    assert!(server.completes("tiny:q8_0") != before && server.completes("tiny:f16") == kept);
    assert_eq!(pull(&user, "org/tiny")["changed"], false);
}

#[test]
fn a_revision_is_pinned_until_main_is_pulled() {
    let (user, hub) = user_and_hub();
    hub.add_folder("org/kestrel:", &user.path("tiny"));
    assert_eq!(pull(&user, "org/kestrel:q4_0 --revision refs/pr/1")["pinned"], "refs/pr/1");
    hub.state().down = true;
    user.runs("org/kestrel:q4_0");
    assert_eq!(user.serves("").ids(), ["org/kestrel"]);
    hub.state().down = false;
    assert_eq!(pull(&user, "org/kestrel")["pinned"], "refs/pr/1");

    hub.state().commit = Some(LATER);
    assert_eq!(pull(&user, "kestrel --revision main")["pinned"], Json::Null);
    assert_eq!(commit_of(&user, "kestrel:q4_0"), LATER);
    assert_eq!(user.serves("").ids(), ["org/kestrel", "org/kestrel@refs%2Fpr%2F1"]);

    user.is_refused(1, "pull org/kestrel --revision nowhere --device cpu", "no revision `nowhere`");
    pull(&user, "org/kestrel --revision refs/pr/1");
    user.exits(0, "rm org/kestrel");
    assert!(user.kept(".gguf").is_empty() && user.kept(".pin").is_empty());
}

#[test]
fn rm_frees_what_a_pull_downloaded_and_no_other_download() {
    let (user, hub) = user_and_hub();
    narrow(1).write_gguf(&user.path("repo/tern-Q8_0.gguf"), Preset::Q8_0).unwrap();
    narrow(1).write_gguf(&user.path("repo/tern-F16.gguf"), Preset::F16).unwrap();
    hub.add_folder("org/tern-GGUF:", &user.path("repo"));
    hub.add_folder("org/kestrel:", &user.path("tiny"));
    user.runs("org/tiny");
    user.exits(
        0,
        "pull org/tiny org/kestrel:q8_0 org/kestrel:f16 org/tern-GGUF:Q8_0 org/tern-GGUF:F16 --device cpu",
    );
    user.exits(1, "pull org/tern-GGUF:IQ1_S org/absent --device cpu");
    let downloads = || -> Vec<Json> {
        let listed = user.json("list");
        let is_download = |item: &&Json| item["preset"].is_null();
        listed.as_array().unwrap().iter().filter(is_download).map(|item| item["model"].clone()).collect()
    };

    let removed = user.json("rm tern:F16 kestrel:f16");
    assert_eq!(removed[1]["bytes"], user.read("repo/tern-F16.gguf").len());
    assert_eq!(user.serves("").ids(), ["org/kestrel", "org/tern-GGUF", "org/tiny"]);
    user.exits(0, "rm tern kestrel tiny --dry-run");
    assert_eq!(downloads(), ["org/kestrel", "org/tern-GGUF", "org/tiny"]);
    user.exits(0, "rm org/tern-GGUF kestrel tiny");
    assert_eq!(downloads(), ["org/tiny"]);
    assert!(user.serves("").ids().is_empty());
}
