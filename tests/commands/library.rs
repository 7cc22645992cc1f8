//! A server with no `MODEL`, the user's own folders, short names, and the settings of one model.

use std::fs;

use hf2q_convert::Preset;
use hf2q_fixtures::Tiny;
use serde_json::json;

use crate::hub::user_and_hub;
use crate::mock_hub::eventually;
use crate::{User, files, narrow};

fn add_file(user: &User, name: &str, preset: Preset) {
    narrow(1).write_gguf(&user.path(name), preset).unwrap();
}

fn configure(user: &User, text: &str) {
    let folder = user.home.path().join(".config/hf2q");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("config.toml"), text).unwrap();
}

#[test]
fn a_model_that_is_pulled_is_offered_at_once_and_loaded_only_to_generate() {
    let (user, hub) = user_and_hub();
    let server = user.serves("");
    assert!(server.ids().is_empty());
    server.refuses(404, "org/tiny", "hf2q pull");
    server.refuses(404, user.path("tiny").to_str().unwrap(), "no model has that id");
    assert_eq!(hub.state().requests, 0, "a request starts no download");

    user.exits(0, "pull org/tiny --device cpu");
    let asked = hub.state().requests;
    let counted = server.post(200, "/tokenize", &json!({"model": "tiny", "prompt": "The tide"}));
    assert!(counted["count"].as_u64() > Some(0) && server.loaded().is_empty());
    assert_eq!(server.ids(), ["org/tiny"]);
    let answer = server.completes("org/tiny");
    for name in ["TINY", "tiny:latest", "hf.co/org/tiny:q8_0", "any"] {
        assert_eq!(server.completes(name), answer, "{name}");
    }
    assert_eq!(server.loaded(), ["org/tiny"]);
    assert_eq!(server.post(200, "/tokenize", &json!({"model": "tiny", "prompt": "The tide"})), counted);
    server.refuses(404, "org/tinny", "Did you mean `org/tiny`?");
    server.refuses(404, "org/tiny:q4_0", "no model has that id");
    assert_eq!(hub.state().requests, asked);

    user.exits(0, "pull org/tiny:f16 --device cpu");
    assert_eq!(server.ids(), ["org/tiny:q8_0", "org/tiny:f16"]);
    assert_eq!(server.loaded(), ["org/tiny:q8_0"], "a new id does not unload it");
    user.exits(0, "rm tiny");
    assert!(server.ids().is_empty() && server.loaded().is_empty());
}

#[test]
fn a_checkpoint_in_the_hubs_cache_is_converted_when_it_is_asked_for() {
    let (user, hub) = user_and_hub();
    user.exits(0, "convert org/tiny -o elsewhere.gguf");
    let asked = hub.state().requests;
    let server = user.serves("");
    assert_eq!(server.get("/v1/models/org/tiny")["task"], "generate");
    assert!(
        server.ids() == ["org/tiny"] && user.kept(".gguf").is_empty(),
        "asking about it converts nothing"
    );
    assert_eq!(server.completes("tiny").0, "org/tiny");
    assert!(server.ids() == ["org/tiny"] && server.loaded() == ["org/tiny"]);
    assert_eq!(hub.state().requests, asked);
}

#[test]
fn a_folder_is_served_and_never_written_and_a_bad_file_spoils_only_itself() {
    let user = User::new();
    add_file(&user, "own/lab/Tern-GGUF/Tern-Q8_0.gguf", Preset::Q8_0);
    add_file(&user, "own/a/model.gguf", Preset::F16);
    add_file(&user, "own/b/model.gguf", Preset::Q4_0);
    narrow(2).write_checkpoint(&user.path("own/lab/gull")).unwrap();
    fs::write(user.path("own/cut.gguf"), &user.read("own/a/model.gguf")[..5000]).unwrap();
    fs::write(user.path("own/junk.gguf"), "<html>").unwrap();
    #[cfg(unix)]
    std::os::unix::fs::symlink("nowhere", user.path("own/dangling.gguf")).unwrap();
    let before = files(&user.path("own"));

    let server = user.serves(" --models-dir own");
    assert_eq!(server.ids(), ["a/model", "b/model", "gull", "Tern-Q8_0"]);
    server.refuses(400, "junk", "junk.gguf");
    server.refuses(400, "cut", "cut.gguf");
    server.refuses(404, "model", "`a/model` or `b/model`");
    assert_eq!(server.completes("gull").1, server.completes("tern").1);
    assert_eq!(server.ids(), ["a/model", "b/model", "gull", "Tern-Q8_0"]);
    server.get("/readyz");
    assert_eq!(files(&user.path("own")), before);

    // A file that is replaced is loaded afresh, and one that is mended is offered.
    let [wide, narrow] = ["a/model", "b/model"].map(|name| server.completes(name).1);
    assert_ne!(wide, narrow);
    for name in ["own/a/model.gguf", "own/junk.gguf"] {
        fs::copy(user.path("own/b/model.gguf"), user.path(name)).unwrap();
    }
    assert_eq!([server.completes("a/model").1, server.completes("junk").1], [narrow.as_str(); 2]);

    user.json("generate b/model --models-dir own -p Hi -n 1 --device cpu");
    user.is_refused(2, "serve --models-dir absent", "absent is not a folder");
}

#[test]
fn an_idle_model_is_unloaded_and_one_that_cannot_fit_is_refused() {
    let user = User::new();
    add_file(&user, "own/brief.gguf", Preset::Q8_0);
    configure(
        &user,
        "[models.kept]\nmodel = 'brief'\nidle-unload = -1\n[models.huge]\nmodel = 'brief'\nctx = 9000000\n[serve]\nidle-unload = 0.2",
    );
    let server = user.serves(" --models-dir own --memory 400MB");
    let answer = server.completes("kept").1;
    assert_eq!(server.completes("brief").1, answer);
    server.refuses(400, "huge", "raise --memory");
    eventually(|| server.loaded() == ["kept"]);
    assert_eq!(server.completes("brief").1, answer);
}

#[test]
#[cfg(target_os = "linux")]
fn an_idle_server_allocates_little_and_never_wakes() {
    let user = User::new();
    add_file(&user, "own/tern.gguf", Preset::Q8_0);
    let server = user.serves(" --models-dir own");
    assert_eq!(server.ids(), ["tern"]);
    let process = std::path::PathBuf::from(format!("/proc/{}", server.process.id()));
    let figure = |folder: &std::path::Path, name: &str| -> u64 {
        let status = fs::read_to_string(folder.join("status")).unwrap_or_default();
        let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or("0");
        line.trim().trim_end_matches(" kB").parse().unwrap()
    };
    // The rest of what is resident is the program's own code, which an unoptimised build has far more of.
    let allocated = figure(&process, "RssAnon:");
    assert!((1..15_000).contains(&allocated), "{allocated} kB");
    let wakings = || -> u64 {
        let threads = process.join("task").read_dir().unwrap().flatten();
        threads.map(|thread| figure(&thread.path(), "voluntary_ctxt_switches:")).sum()
    };
    eventually(|| {
        let before = wakings();
        std::thread::sleep(std::time::Duration::from_millis(1100));
        wakings() == before
    });
}

#[test]
fn a_short_name_finds_a_model_and_a_typo_gets_a_suggestion() {
    let (user, hub) = user_and_hub();
    hub.add_folder("org/kestrel:", &user.path("tiny"));
    user.exits(0, "pull org/kestrel:q4_0 --device cpu");
    let ask = "-n 4 --temperature 0 --device cpu";
    let answer = user.exits(0, &format!("generate org/kestrel:q4_0 -p Hi {ask}"));
    assert_eq!(user.exits(0, &format!("run Kestrel Hi {ask}")), answer);
    assert_eq!(user.json("show kestrel")["preset"], "q4_0");
    fs::write(
        user.path("short.toml"),
        "[models.\"org/kestrel\"]\nmodel = 'org/kestrel:q4_0'\nmax-tokens = 1",
    )
    .unwrap();
    let brief = user.json("generate kestrel -p Hi --device cpu --config short.toml");
    assert_eq!(brief["tokens"].as_array().unwrap().len(), 1);
    assert_eq!(user.json("list"), user.json("cache list"));
    for line in
        ["generate kestral -p Hi", "generate org/kestral -p Hi --device cpu", "pull kestral", "rm kestral"]
    {
        user.is_refused(1, line, "Did you mean `org/kestrel`?");
    }

    hub.add_folder("other/kestrel:", &user.path("tiny"));
    user.exits(0, "pull other/kestrel --device cpu");
    for line in ["generate kestrel -p Hi", "rm kestrel"] {
        user.is_refused(1, line, "`org/kestrel` or `other/kestrel`");
    }
}

#[test]
fn a_models_settings_reach_generate_and_a_server_alike() {
    let user = User::new();
    add_file(&user, "tern.gguf", Preset::Q8_0);
    configure(
        &user,
        "device = 'cpu'\nmax-tokens = 9\ntemperature = 0\n\
         [models.\"brief-1.5\"]\nmodel = 'tern.gguf'\nsystem = 'Be brief.'\nmax_tokens = 3\nctx = 192\n\
         [models.absent]\nmodel = 'org/absent'",
    );
    let local = user.json("generate brief-1.5 -p Hi");
    assert_eq!(local["tokens"].as_array().unwrap().len(), 3);
    let plain = user.json("generate tern.gguf -p Hi");
    assert!(local["prompt_tokens"] != plain["prompt_tokens"]);
    assert_eq!(user.json("generate brief-1.5 -p Hi -n 2")["tokens"].as_array().unwrap().len(), 2);
    assert_eq!(user.json("info brief-1.5")["preset"], "q8_0");

    let question = json!({"model": "brief-1.5", "messages": [{"role": "user", "content": "Hi"}]});
    for flags in ["", " brief-1.5", " tern.gguf brief-1.5"] {
        let server = user.serves(flags);
        let reply = server.post(200, "/v1/chat/completions", &question);
        assert_eq!(reply["choices"][0]["message"]["content"], local["text"]);
        assert_eq!(reply["usage"]["prompt_tokens"], local["prompt_tokens"].as_array().unwrap().len());
        assert_eq!(server.get("/v1/models/brief-1.5")["max_model_len"], 192);
        let remote = user.json(&format!("generate brief-1.5 -p Hi --no-config --url {}", server.url));
        assert_eq!([&remote["text"], &remote["finish_reason"]], [&local["text"], &local["finish_reason"]]);
    }
    user.serves("").refuses(400, "absent", "hf2q pull org/absent");
}

#[test]
fn a_fault_in_a_models_table_is_named() {
    for (text, words) in [
        ("[models.a]\nport = 1", "[models.a] `port`: it is not a setting of one model"),
        ("[models.qwen3.5]\nctx = 1", "needs quotes"),
        ("[models.a]\nctx = 0", "[models.a] `ctx`"),
        ("[models.a]\n[models.A]", "a name of its own"),
        ("[models]\na = 'org/a'", "write [models.NAME]"),
        ("[models.a]\ntemperature = 500", "[models.a]: --temperature is 500"),
    ] {
        let user = User::new();
        configure(&user, text);
        user.is_refused(2, "serve --port 0", words);
    }
}

#[test]
fn truncate_cuts_an_input_where_the_request_does_not_say() {
    let user = User::new();
    let config = json!({
        "architectures": ["BertModel"], "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 64,
        "num_attention_heads": 2, "max_position_embeddings": 64, "vocab_size": 193,
    });
    Tiny { config, ..Tiny::default() }.write_checkpoint(&user.path("own/bert")).unwrap();
    for file in ["own/bert/tokenizer.json", "own/bert/tokenizer_config.json"] {
        fs::remove_file(user.path(file)).unwrap();
    }
    let letters =
        ["", "##"].map(|mark| ('!'..='~').map(|c| format!("{mark}{c}\n")).collect::<String>()).concat();
    fs::write(user.path("own/bert/vocab.txt"), format!("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n{letters}"))
        .unwrap();
    configure(&user, "[models.rag]\nmodel = 'bert'\ntruncate = true");
    let server = user.serves(" --models-dir own");
    let long = "tide ".repeat(100);
    let cut = server.post(200, "/v1/embeddings", &json!({"model": "rag", "input": long}));
    let asked =
        server.post(200, "/v1/embeddings", &json!({"model": "bert", "input": long, "truncate": true}));
    assert_eq!(cut["data"], asked["data"]);
    server.post(400, "/v1/embeddings", &json!({"model": "bert", "input": long}));
    server.post(400, "/v1/embeddings", &json!({"model": "rag", "input": long, "truncate": false}));
    server.refuses(400, "rag", "makes embeddings");
}

#[test]
#[cfg(unix)]
fn launch_gives_an_agent_a_running_servers_model() {
    use std::os::unix::fs::PermissionsExt;
    let mut user = User::new();
    add_file(&user, "own/tern.gguf", Preset::Q8_0);
    let server = user.serves(" --models-dir own --ctx 320");
    let agent = user.path("claude");
    fs::write(
        &agent,
        "#!/bin/sh\necho $ANTHROPIC_BASE_URL $ANTHROPIC_MODEL $CLAUDE_CODE_MAX_CONTEXT_TOKENS\n",
    )
    .unwrap();
    fs::set_permissions(&agent, fs::Permissions::from_mode(0o755)).unwrap();
    user.variables.push(("PATH", user.work.path().display().to_string()));
    for model in ["", " TERN"] {
        let said = user.exits(0, &format!("launch claude{model} --url {}", server.url));
        assert_eq!(said.trim(), format!("{} tern 320", server.url));
    }
    user.is_refused(1, &format!("launch claude gull --url {}", server.url), "no model has that id");
}
