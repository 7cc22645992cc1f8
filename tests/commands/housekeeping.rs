//! `cache`, `setup`, the config file, completions and the man page.

use std::fs;
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::hub::user_and_hub;
use crate::{User, narrow};

fn presets(listing: &Value) -> Value {
    listing.as_array().unwrap().iter().map(|item| item["preset"].clone()).collect()
}

#[test]
fn the_cache_is_listed_and_a_download_goes_only_when_asked() {
    let (user, _hub) = user_and_hub();
    assert_eq!(user.json("cache list"), json!([]));
    for model in ["org/tiny:f16", "org/tiny:q8_0", "tiny:q8_0"] {
        user.runs(model);
    }
    let listing = user.json("cache list");
    assert_eq!(presets(&listing), json!(["q8_0", "f16", "q8_0", null]));
    assert_eq!(listing[1]["bytes"], user.kept("f16.gguf")[0].metadata().unwrap().len());
    assert!(listing[0]["model"].as_str().unwrap().ends_with("tiny") && listing[1]["model"] == "org/tiny");

    user.is_refused(1, "cache remove org/tiny org/other", "org/other is not in the cache");
    assert_eq!(presets(&user.json("cache remove org/tiny --dry-run")), json!(["f16", "q8_0"]));
    assert_eq!(presets(&user.json("cache remove ORG/tiny:F16 ./tiny")), json!(["q8_0", "f16"]));
    assert_eq!(presets(&user.json("cache remove org/tiny")), json!(["q8_0"]));
    user.is_refused(1, "cache remove org/tiny", "--downloads");
    user.json("cache remove org/tiny --downloads");
    assert!(
        user.json("cache list") == json!([])
            && user.kept(".gguf").is_empty()
            && user.kept(".safetensors").is_empty()
    );
    user.runs("org/tiny");
}

#[test]
fn pruning_takes_what_is_of_no_use_and_then_what_ran_longest_ago() {
    let user = User::with(&narrow(1));
    narrow(1).write_checkpoint(&user.path("gone")).unwrap();
    ["tiny:f32", "tiny:f16", "tiny:bf16", "tiny:q8_0", "gone:q4_0"]
        .into_iter()
        .for_each(|model| user.runs(model));
    fs::remove_dir_all(user.path("gone")).unwrap();
    fs::write(&user.kept("q8_0.gguf")[0], "damaged").unwrap();
    for (preset, days) in [("/f32.gguf", 40), ("/f16.gguf", 20), ("/bf16.gguf", 30)] {
        let file = fs::File::options().append(true).open(&user.kept(preset)[0]).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(days * 86_400)).unwrap();
    }
    user.runs("tiny:bf16");
    assert_eq!(presets(&user.json("cache prune")), json!(["q8_0"]));
    // The folder may be on a disk that is not mounted, and this the model's last copy.
    assert!(!presets(&user.json("cache prune --max-size 1 --dry-run")).to_string().contains("q4_0"));
    assert_eq!(presets(&user.json("cache prune --orphans")), json!(["q4_0"]));
    assert_eq!(presets(&user.json("cache prune --older-than 25")), json!(["f32"]));
    let one = user.kept("bf16.gguf")[0].metadata().unwrap().len();
    assert_eq!(presets(&user.json(&format!("cache prune --max-size {one}"))), json!(["f16"]));
    assert_eq!(presets(&user.json("cache list")), json!(["bf16"]));
}

#[test]
#[cfg(unix)]
fn a_file_that_repositories_share_is_counted_for_each_and_goes_with_the_last() {
    let user = User::new();
    let hub = user.home.path().join(".cache/huggingface/hub");
    let place = format!("blobs/ab/{}", "ab".repeat(32));
    fs::create_dir_all(hub.join("blobs/ab")).unwrap();
    fs::write(hub.join("blobs/.huggingface-shared-blobs"), "1\n").unwrap();
    fs::write(hub.join(&place), [0; 5000]).unwrap();
    fs::write(hub.join(format!("{place}.refs")), "models--o--a/blobs/e\nmodels--o--b/blobs/e\n").unwrap();
    for repo in ["models--o--a/blobs", "models--o--b/blobs"] {
        fs::create_dir_all(hub.join(repo)).unwrap();
        std::os::unix::fs::symlink(format!("../../{place}"), hub.join(repo).join("e")).unwrap();
    }
    let listing = user.json("cache list");
    assert_eq!([&listing[0]["bytes"], &listing[1]["bytes"]], [5000, 5000]);
    assert!(user.exits(0, "cache remove o/a --downloads").contains("removed 0"));
    assert!(hub.join(&place).exists());
    assert!(user.exits(0, "cache remove o/b --downloads").contains("removed 5"));
    assert!(!hub.join(&place).exists());
}

#[test]
fn a_download_that_is_not_whole_is_listed_as_such() {
    let (user, _hub) = user_and_hub();
    user.exits(0, "convert org/tiny");
    let fault = || user.json("cache list")[0]["fault"].clone();
    assert!(fault().is_null());
    let unfinished = user.home.path().join(crate::hub::REPO_FOLDER).join("blobs/0.incomplete");
    fs::write(&unfinished, "half").unwrap();
    assert_eq!(fault(), "incomplete");
    fs::remove_file(unfinished).unwrap();
    fs::remove_file(&user.kept(crate::hub::SHARDS[1])[0]).unwrap();
    assert_eq!(fault(), "incomplete");
}

#[test]
fn two_processes_that_want_one_model_convert_it_once() {
    let user = User::with(&narrow(1));
    user.runs("tiny:f16");
    let held = fs::File::open(&user.kept("lock")[0]).unwrap();
    held.lock().unwrap();
    let start = |dump| {
        let mut command =
            user.command(&format!("parity tiny:q8_0 --device reference --tokens 1 --dump {dump}"));
        let mut child = command.env("RUST_LOG", "hf2q=debug").stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = std::io::BufRead::lines(std::io::BufReader::new(child.stderr.take().unwrap()))
            .map(Result::unwrap);
        assert!(lines.any(|line| line.contains("waiting for another process")));
        (child, lines)
    };
    let both = ["a", "b"].map(start);
    drop(held);
    let conversions = both.map(|(mut child, lines)| {
        let count = lines.filter(|line| line.contains("converting into the cache")).count();
        assert!(child.wait().unwrap().success());
        count
    });
    assert_eq!(conversions.iter().sum::<usize>(), 1);
}

fn with_config(text: &str) -> User {
    let user = User::with(&narrow(1));
    let folder = user.home.path().join(".config/hf2q");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("config.toml"), text).unwrap();
    user
}

#[test]
fn a_flag_beats_a_table_which_beats_the_top_of_the_file() {
    let user = with_config(
        "\u{feff}Max_Tokens = 5\r\ndevice = 'CPU'\r\ncache-dir = '~/models'\r\nseed = 1\r\nsystem = 'Be brief.'\r\n[Generate]\r\nmax-tokens = 3\r\n",
    );
    let length = |flags: &str| {
        user.json(&format!("generate tiny -p Hi --temperature 0{flags}"))["tokens"].as_array().unwrap().len()
    };
    assert_eq!(
        [length(""), length(" -n 2"), length(" --raw"), length(" --no-config -n 7 --device cpu")],
        [3, 2, 3, 7]
    );
    assert!(user.kept(".gguf").iter().any(|path| path.starts_with(user.home.path().join("models"))));
    assert!(user.json("cache list")[0]["path"].as_str().unwrap().contains("models"));
}

#[test]
fn a_fault_in_the_config_names_the_file_and_the_setting() {
    let cases = [
        ("thread = 2", "`thread`: no command has such a flag"),
        ("threads = 0", "`threads`: 0 is not in 1..=1024"),
        ("device = 'tpu'", "use auto, cpu, gpu or reference"),
        ("quant = 'q4_0'", "is one under [convert]"),
        ("[serve]\nallow-unauthenticated = 'no'", "true or false"),
        ("[server]\nport = 1", "[server] is not a command"),
        ("ctx = 1\nCTX = 2", "given twice"),
        ("port = [1, 2]", "cannot be of the type array"),
        ("device = cpu", "line 1"),
        ("version = 2", "A later one may read it"),
    ];
    for (text, words) in cases {
        let user = with_config(text);
        for words in ["config.toml", words] {
            user.is_refused(2, "info tiny", words);
        }
        user.exits(0, "info tiny --no-config");
    }
    User::new().is_refused(1, "cache list --config absent.toml", "absent.toml");
}

#[test]
fn setup_writes_a_file_whose_every_line_can_be_turned_on_and_loses_none() {
    let user = with_config("broken = ");
    user.is_refused(1, "setup", "--force");
    let path = user.exits(0, "setup --force");
    assert_eq!(fs::read_to_string(&user.kept(".old")[0]).unwrap(), "broken = ");
    let written = fs::read_to_string(path.trim()).unwrap();
    user.json("generate tiny -p Hi -n 1 --device cpu");
    let turn_on = |line: &str| {
        line.strip_prefix("# ").filter(|rest| rest.split(' ').nth(1) == Some("=")).unwrap_or(line).to_owned()
            + "\n"
    };
    let all_on: String = written.lines().map(turn_on).collect();
    assert!(all_on.contains("\nkv-persist = "));
    fs::write(path.trim(), all_on).unwrap();
    user.json("cache list");
}

#[test]
fn completions_and_man_pages_know_the_flags() {
    let user = User::new();
    for shell in ["bash", "zsh", "fish", "powershell"] {
        assert!(user.exits(0, &format!("completions {shell}")).contains("kv-persist"), "{shell}");
    }
    assert!(user.exits(0, "man").contains(".TH hf2q 1"));
    user.exits(0, "man -o pages");
    assert!(String::from_utf8(user.read("pages/hf2q-serve.1")).unwrap().contains(r"\-\-max\-slots"));
}

#[test]
fn the_doctor_names_each_fault_and_its_remedy() {
    let (user, _hub) = user_and_hub();
    let report = user.json("doctor --device cpu");
    assert_eq!([&report["config"]["verdict"], &report["hub"]["verdict"]], ["ok", "ok"]);

    user.runs("tiny:q8_0");
    fs::write(&user.kept("q8_0.gguf")[0], "damaged").unwrap();
    let report = user.json("doctor --device cpu");
    assert!(report["disk"]["remedy"].as_str().unwrap().contains("cache prune"), "{report}");

    fs::write(user.path("bad.toml"), "thread = 2").unwrap();
    let output = user.command("doctor --device cpu --config bad.toml --cache-dir bad.toml").output().unwrap();
    let said = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1));
    for wanted in ["bad.toml: `thread`", "setup --force", "cannot be written", "--cache-dir", "processor"] {
        assert!(said.contains(wanted), "{said}");
    }
}
