use std::process::Stdio;

use hf2q_convert::Preset;
use hf2q_fixtures::Tiny;
use sha2::{Digest, Sha256};

use crate::mock_hub::{COMMIT, MockHub, eventually, hex};
use crate::{User, narrow};

pub const SHARDS: [&str; 3] = [
    "model-00001-of-00003.safetensors",
    "model-00002-of-00003.safetensors",
    "model-00003-of-00003.safetensors",
];
pub const REPO_FOLDER: &str = ".cache/huggingface/hub/models--org--tiny";

pub fn hub_with(tiny: &Tiny) -> (User, MockHub) {
    let mut user = User::with(tiny);
    let hub = MockHub::start(&user.path("tiny"));
    user.variables = vec![("HF_ENDPOINT", format!("{}/", hub.url))];
    (user, hub)
}

pub fn user_and_hub() -> (User, MockHub) {
    hub_with(&narrow(3))
}

/// Shards of several chunks each.
pub fn user_and_wide_hub() -> (User, MockHub) {
    hub_with(&Tiny { shards: 3, ..Tiny::default() })
}

pub fn assert_converts_as_the_folder_does(user: &User, flags: &str) {
    user.exits(0, &format!("convert org/tiny:bf16 -o from-hub.gguf{flags}"));
    user.exits(0, "convert tiny:bf16 -o from-folder.gguf");
    user.exits(0, "diff from-hub.gguf from-folder.gguf");
    assert!(user.kept(".incomplete").is_empty());
}

/// The length of a shard's header.
pub fn header_bytes(hub: &MockHub, shard: &str) -> usize {
    8 + u64::from_le_bytes(*hub.state().files[shard].first_chunk().unwrap()) as usize
}

fn blob_name(hub: &MockHub, shard: &str) -> String {
    hex(&Sha256::digest(&hub.state().files[shard]))
}

#[test]
fn only_the_needed_files_are_fetched_once_into_the_standard_cache() {
    let (user, hub) = user_and_hub();
    let needed: Vec<_> = hub.state().files.keys().cloned().collect();
    for unwanted in [
        "pytorch_model.bin",
        "merges.txt",
        "consolidated.safetensors",
        "additional_chat_templates/../../../../x.jinja",
    ] {
        hub.state().files.insert(unwanted.into(), vec![0; 20]);
    }
    assert_converts_as_the_folder_does(&user, "");
    user.exits(0, "convert --repo org/tiny:f16 --revision refs/pr/1");
    assert!(needed.iter().all(|name| hub.sent(name) == hub.size(name)));
    assert_eq!(hub.state().sent.len(), needed.len());

    let cached = |name: &str| std::fs::read(user.home.path().join(REPO_FOLDER).join(name)).unwrap();
    let shard = user.read(&format!("tiny/{}", SHARDS[0]));
    assert!(cached("refs/main") == COMMIT.as_bytes() && cached("refs/refs/pr/1") == COMMIT.as_bytes());
    assert!(cached(&format!("snapshots/{COMMIT}/{}", SHARDS[0])) == shard);
    assert!(cached(&format!("blobs/{}", blob_name(&hub, SHARDS[0]))) == shard);
}

#[test]
fn another_clients_blobs_half_files_and_locks_are_respected() {
    let (user, hub) = user_and_hub();
    let blobs = REPO_FOLDER.to_owned() + "/blobs";
    let locks = REPO_FOLDER.replace("hub/", "hub/.locks/");
    let [blobs, locks] = [blobs, locks].map(|folder| user.home.path().join(folder));
    for folder in &[&blobs, &locks] {
        std::fs::create_dir_all(folder).unwrap();
    }
    let [whole, half, locked] =
        SHARDS.map(|shard| (blob_name(&hub, shard), user.read(&format!("tiny/{shard}"))));
    std::fs::write(blobs.join(whole.0), whole.1).unwrap();
    std::fs::write(blobs.join(half.0 + ".incomplete"), &half.1[..1000]).unwrap();
    let lock = std::fs::File::create(locks.join(format!("{}.lock", locked.0))).unwrap();
    lock.lock().unwrap();

    let mut child =
        user.command("convert org/tiny").stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    eventually(|| !user.kept(SHARDS[1]).is_empty());
    std::fs::write(blobs.join(locked.0), locked.1).unwrap();
    drop(lock);
    assert!(child.wait().unwrap().success());
    assert_converts_as_the_folder_does(&user, "");
    assert_eq!(SHARDS.map(|shard| hub.sent(shard)), [0, half.1.len() - 1000, 0]);
}

#[test]
fn a_dry_run_reads_the_headers_alone() {
    let (user, hub) = user_and_hub();
    let planned = user.json("convert org/tiny --dry-run");
    assert_eq!(SHARDS.map(|shard| hub.sent(shard)), SHARDS.map(|shard| header_bytes(&hub, shard)));
    assert!(user.kept(".safetensors").is_empty() && user.kept(".incomplete").is_empty());
    let written = user.json("convert org/tiny");
    assert_eq!(planned["tensors"], written["tensors"]);
    assert_eq!(planned["bytes"], user.read(written["path"].as_str().unwrap()).len());
}

#[test]
fn conversion_and_its_refusals_do_not_wait_for_the_last_shard() {
    let (user, hub) = user_and_wide_hub();
    let header = header_bytes(&hub, SHARDS[2]);
    hub.state().silent_from.insert(SHARDS[2], header);
    let start = header_bytes(&hub, SHARDS[0]);
    hub.state().files.get_mut(SHARDS[0]).unwrap()[start..].fill(0xff);
    user.is_refused(1, "convert org/tiny", "NaN");

    // The other chunks of a file are asked for while its first is still under way.
    let is_later_chunk =
        |(name, range): &(String, std::ops::Range<usize>)| name == SHARDS[2] && range.start > header;
    assert!(hub.state().sent.iter().any(is_later_chunk));
}

#[test]
fn streaming_keeps_no_weights_and_fetches_them_once() {
    let (user, hub) = user_and_wide_hub();
    assert_converts_as_the_folder_does(&user, " --stream");
    assert_eq!(SHARDS.map(|shard| hub.sent(shard)), SHARDS.map(|shard| hub.size(shard)));
    assert!(user.kept("").iter().all(|path| path.metadata().unwrap().len() < 100_000));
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
    assert_eq!(hub.state().leaked_tokens, 0);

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
    assert_eq!(hub.sent(SHARDS[0]), 0);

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
    let requests = hub.state().requests;
    user.runs("org/tiny:q4_0");
    assert_eq!(hub.state().requests, requests);
    assert_eq!(hub.sent("tiny-F16.gguf"), 0);
}

#[test]
fn a_token_that_has_expired_is_an_obstacle_only_where_one_is_needed() {
    let (mut user, hub) = user_and_hub();
    hub.state().expired_token = Some("old");
    user.variables.push(("HF_TOKEN", "old".into()));
    assert!(user.logs("convert org/tiny --dry-run").contains("refuses your token"));
    hub.state().token = Some("new");
    user.is_refused(1, "convert org/tiny", "has not expired");
}

#[test]
fn no_token_is_sent_if_the_environment_says_so() {
    let (mut user, hub) = user_and_hub();
    hub.state().token = Some("secret");
    user.variables.extend([("HF_TOKEN", "secret".into()), ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1".into())]);
    user.is_refused(1, "convert org/tiny", "HF_HUB_DISABLE_IMPLICIT_TOKEN");
    user.variables.pop();
    user.exits(0, "convert org/tiny");
}

#[test]
fn an_index_that_is_out_of_date_yields_to_the_shards_that_are_there() {
    const INDEX: &str = "model.safetensors.index.json";
    let edited = |from: &str, to: &str| {
        let (user, hub) = user_and_hub();
        let index = String::from_utf8(user.read(&format!("tiny/{INDEX}"))).unwrap();
        assert!(index.contains(from));
        hub.state().files.insert(INDEX.into(), index.replace(from, to).into());
        user
    };
    assert_converts_as_the_folder_does(&edited("-of-00003", "-of-00013"), "");
    assert_converts_as_the_folder_does(&edited(SHARDS[1], "other.safetensors"), "");
    let user = edited(r#""weight_map":{"#, r#""weight_map":{"extra.weight":"other.safetensors","#);
    user.is_refused(1, "convert org/tiny", "other.safetensors is missing");
}

#[test]
fn a_checkpoint_in_a_subfolder_or_at_a_revision_is_a_model_of_its_own() {
    let (user, hub) = user_and_hub();
    let mut deeper = narrow(2);
    deeper.config["num_hidden_layers"] = 2.into();
    deeper.write_checkpoint(&user.path("deeper")).unwrap();
    hub.add_folder("runs/last/", &user.path("deeper"));
    let address = "https://huggingface.co/org/tiny/blob/main/runs/last/config.json";
    assert_eq!(user.json(&format!("info {address}"))["metadata"]["hf2q.source"], "org/tiny/runs/last");
    assert_eq!(user.json("convert org/tiny/runs/last:f16")["path"], "tiny-runs-last-f16.gguf");
    user.is_refused(2, "convert org/tiny@v1 --revision v2", "only one");
    user.is_refused(1, "parity hf.co/org/tiny/tree/v9 --tokens 1", "no revision `v9`");

    let names = ["org/tiny", "org/tiny/runs/last", "org/tiny@refs%2Fpr%2F1"];
    let logits = |name: &str| {
        user.runs(name);
        user.read("logits/logits.npy")
    };
    let online = names.map(logits);
    assert!(online[0] != online[1] && online[1] == logits("deeper"));
    hub.state().down = true;
    assert!(names.map(logits) == online);
    for name in [address, names[2], names[0]] {
        assert_eq!(user.json(&format!("cache remove {name}")).as_array().unwrap().len(), 1, "{name}");
    }
}
