//! Repositories of GGUF files: which file a name picks, and what is refused before it is downloaded.

use hf2q_convert::Preset;
use hf2q_fixtures::{Tiny, VOCAB_SIZE};
use serde_json::json;

use crate::hub::REPO_FOLDER;
use crate::mock_hub::MockHub;
use crate::multimodal::{multimodal, picture};
use crate::tiny::{decoders, merged, tiny};
use crate::{Json, User, files, narrow};

/// Writes the files of a repository into `repo/`, which [`Publisher::publish`] serves.
struct Publisher(User);

impl Publisher {
    fn new() -> Publisher {
        Publisher(User::new())
    }

    fn add(&self, name: &str, model: &Tiny) -> &Self {
        model.write_gguf(&self.0.path(&format!("repo/{name}.gguf")), Preset::F16).unwrap();
        self
    }

    fn patch(&self, name: &str, setting: &str) -> &Self {
        self.0.exits(0, &format!("gguf-patch repo/{name}.gguf --set {setting}"));
        self
    }

    fn publish(&self) -> MockHub {
        MockHub::start(&self.0.path("repo"))
    }
}

fn client_of(hub: &MockHub) -> User {
    User { variables: vec![("HF_ENDPOINT", hub.url.clone())], ..User::new() }
}

/// The files in the Hub's cache, by their paths in the repository.
fn downloaded(user: &User) -> Vec<String> {
    let snapshots = user.home.path().join(REPO_FOLDER).join("snapshots");
    let files = if snapshots.exists() { files(&snapshots) } else { Vec::new() };
    let in_repo = |path: &std::path::PathBuf| {
        let names: Vec<_> =
            path.strip_prefix(&snapshots).unwrap().iter().map(|name| name.to_str().unwrap()).collect();
        names[1..].join("/").replace(".gguf", "")
    };
    files.iter().map(in_repo).collect()
}

fn family(name: &str) -> Tiny {
    let own = json!({"vocab_size": VOCAB_SIZE, "eos_token_id": 258, "index_head_dim": 8});
    Tiny { config: merged(tiny(name), own), ..Tiny::default() }
}

fn with(mut model: Tiny, changes: Json) -> Tiny {
    model.config = merged(model.config, changes);
    model
}

/// Its experts are 1.6 million of its 1.8 million weights.
pub fn mixture() -> Tiny {
    let own = json!({
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_attention_heads": 1,
        "num_key_value_heads": 1, "head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256,
    });
    with(Tiny::default(), own)
}

#[test]
fn of_a_mixture_that_fits_in_no_type_the_best_file_of_four_bits_is_taken() {
    let publisher = Publisher::new();
    for ty in ["Q8_0", "Q4_K_M", "Q4_0", "Q2_K"] {
        publisher.add(&format!("m-{ty}"), &mixture());
    }
    let hub = publisher.publish();
    let user = client_of(&hub);
    user.is_refused(1, "pull org/tiny --device cpu --memory 100K", "try anyway: ");
    user.exits(0, "pull org/tiny --device cpu --memory 2M");
    assert_eq!(downloaded(&user), ["m-Q4_K_M"]);
}

fn dflash() -> Tiny {
    let own = json!({
        "architectures": ["DFlashDraftModel"], "block_size": 8,
        "dflash_config": {"mask_token_id": 256, "target_layer_ids": [0, 1]},
    });
    with(family("qwen3"), own)
}

#[test]
fn each_way_to_name_a_file_picks_it_and_then_finds_it_without_the_network() {
    let publisher = Publisher::new();
    publisher.add("m-UD-Q4_K_XL", &narrow(1)).add("m-BF16", &narrow(1)).add("a/b/m-IQ2_M", &narrow(1));
    publisher.add("mtp-m-Q8_0", &dflash()).add("m-MTP-BF16", &dflash()).add("m-A-BF16", &dflash());
    publisher.0.exits(0, "convert repo/m-BF16.gguf --quant copy --split-size 60K -o repo/Q3_K_M/m.gguf");
    let hub = publisher.publish();
    let split = &["Q3_K_M/m-00001-of-00003", "Q3_K_M/m-00002-of-00003", "Q3_K_M/m-00003-of-00003"][..];
    let cases = [
        ("org/tiny", &["m-UD-Q4_K_XL"][..]),
        ("org/tiny:bf16", &["m-BF16"]),
        ("org/tiny:m-BF16.gguf", &["m-BF16"]),
        ("org/tiny:Q3_K_M", split),
        ("org/tiny/a/b/m-IQ2_M.gguf", &["a/b/m-IQ2_M"]),
        ("hf.co/org/tiny/tree/main/a", &["a/b/m-IQ2_M"]),
        ("https://huggingface.co/org/tiny/resolve/refs%2Fpr%2F1/m-BF16.gguf?download=true", &["m-BF16"]),
        (&format!("{}/org/tiny?show_file_info=Q3_K_M%2Fm-00002-of-00003.gguf", hub.url), split),
    ];
    for (name, expected) in cases {
        let mut user = client_of(&hub);
        user.runs(name);
        assert_eq!(downloaded(&user), expected, "{name}");
        user.variables.push(("HF_HUB_OFFLINE", "1".into()));
        user.runs(name);
    }
    let user = client_of(&hub);
    user.is_refused(1, "parity org/tiny:Q8_0 --tokens 1", "m-BF16.gguf, m-UD-Q4_K_XL.gguf");
    user.is_refused(1, "parity org/tiny/mtp-m-Q8_0.gguf --tokens 1", "is a drafter");
    user.is_refused(1, "parity org/tiny --tokens 1 --memory 1K", "try anyway: ");
    assert!(downloaded(&user).is_empty());
}

#[test]
fn two_models_of_one_type_are_both_named_unless_their_headers_show_them_to_be_one() {
    let publisher = Publisher::new();
    publisher
        .add("m-base-Q8_0", &narrow(1))
        .add("m-chat-Q8_0", &narrow(1))
        .patch("m-chat-Q8_0", "general.name=chat");
    publisher.add("m-UD-Q4_0", &narrow(1)).add("m-i1-Q4_0", &narrow(1));
    let user = client_of(&publisher.publish());
    for name in ["org/tiny", "org/tiny:Q8_0"] {
        user.is_refused(1, &format!("parity {name} --tokens 1"), "names: m-base-Q8_0.gguf, m-chat-Q8_0.gguf");
    }
    user.runs("org/tiny:Q4_0");
    user.runs("org/tiny:chat-Q8_0");
    assert_eq!(downloaded(&user), ["m-UD-Q4_0", "m-chat-Q8_0"]);
}

#[test]
fn a_file_in_the_cache_does_not_stand_in_for_another_and_outlives_a_new_commit() {
    let publisher = Publisher::new();
    publisher.add("m", &narrow(1)).add("old/m", &narrow(1)).add("m-Q4_0", &narrow(1));
    let hub = publisher.publish();
    let mut user = client_of(&hub);
    user.runs("org/tiny/old/m.gguf");
    user.runs("org/tiny:m.gguf");
    assert_eq!(downloaded(&user), ["m", "old/m"]);

    hub.state().commit = Some("fedcba9876543210fedcba9876543210fedcba98");
    user.runs("org/tiny:Q4_0");
    user.variables.push(("HF_HUB_OFFLINE", "1".into()));
    user.runs("org/tiny/old/m.gguf");
    user.is_refused(1, "cache remove org/tiny:q4_0 --downloads", "all its files");
}

#[test]
fn what_loading_would_refuse_is_refused_from_the_header() {
    let cases = [
        ("general.architecture=tern9", "tern9"),
        ("llama.block_count=3", "`blk.2."),
        ("llama.rope.scaling.type=spiral", "spiral"),
        ("tokenizer.ggml.pre=unheard-of", "unheard-of"),
        ("general.architecture=clip", "is a projector"),
    ];
    for (setting, words) in cases {
        let publisher = Publisher::new();
        let hub = publisher.add("m-Q8_0", &Tiny::default()).patch("m-Q8_0", setting).publish();
        let user = client_of(&hub);
        user.is_refused(1, "generate org/tiny/m-Q8_0.gguf -p Hi --device cpu", words);
        assert!(hub.sent("m-Q8_0.gguf") < hub.size("m-Q8_0.gguf") / 10, "{setting}");
        if setting.starts_with("tokenizer") {
            user.runs("org/tiny");
        }
    }
}

#[test]
fn no_family_is_refused_for_the_values_that_its_header_lacks() {
    let scaling = json!({"rope_scaling": {
        "rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    }});
    for model in decoders().into_iter().map(family).chain([with(family("llama"), scaling)]) {
        client_of(&Publisher::new().add("m", &model).publish()).runs("org/tiny");
    }
}

#[test]
fn a_file_on_the_hub_is_shown_and_planned_from_its_header_and_can_be_converted() {
    let publisher = Publisher::new();
    let hub = publisher.add("m-F16", &Tiny::default()).publish();
    let user = client_of(&hub);
    let shown = user.json("info org/tiny");
    assert_eq!([&shown["bytes"], &shown["path"]], [&json!(hub.size("m-F16.gguf")), &Json::Null]);
    let planned = user.json("convert org/tiny:F16 --quant q4_0 --dry-run");
    assert_eq!(planned["download_bytes"], shown["bytes"]);
    user.is_refused(1, "convert org/tiny:F16 --quant iq2_xs", "importance matrix");
    assert!(downloaded(&user).is_empty());

    user.exits(0, "convert hf.co/org/tiny/blob/main/m-F16.gguf --quant q4_0");
    publisher.0.exits(0, "convert repo/m-F16.gguf --quant q4_0");
    assert!(user.read("m-q4_0.gguf") == publisher.0.read("m-q4_0.gguf"));
}

#[test]
fn a_name_for_the_draft_picks_a_drafter_that_suits_the_model() {
    let publisher = Publisher::new();
    publisher.add("m-Q8_0", &family("qwen3")).add("dflash-m-BF16", &dflash());
    publisher.add("dflash-big-Q8_0", &with(dflash(), json!({"hidden_size": 32})));
    let hub = publisher.publish();
    let mut user = client_of(&hub);
    let generate = "generate org/tiny -p Hi -n 4 --device cpu --draft";
    user.is_refused(1, &format!("{generate} org/tiny/dflash-big-Q8_0.gguf"), "another model");
    user.exits(0, &format!("{generate} org/tiny --speculate dflash"));
    assert_eq!(downloaded(&user), ["dflash-m-BF16", "m-Q8_0"]);
    user.variables.push(("HF_HUB_OFFLINE", "1".into()));
    user.exits(0, &format!("{generate} org/tiny --speculate dflash"));

    hub.state().files.retain(|name, _| !name.starts_with("dflash"));
    client_of(&hub).is_refused(1, &format!("{generate} org/tiny"), "no drafter");
}

#[test]
fn a_repositorys_own_drafter_is_fetched_and_used_without_a_flag() {
    let dspark = || with(dflash(), json!({"architectures": ["Qwen3DSparkModel"], "markov_rank": 6}));
    let publisher = Publisher::new();
    publisher.add("m-Q8_0", &family("qwen3")).add("dflash-m-BF16", &dflash());
    publisher.add("dspark-m-BF16", &dspark()).add("dspark-other-Q8_0", &dspark());
    let hub = publisher.publish();
    let generate = "generate org/tiny -p Hi -n 12 --temperature 0 --device cpu";
    let run = |user: &User, flags: &str| {
        let output = user.command(format!("{generate} {flags}").trim()).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{log}");
        (output.stdout, log)
    };
    let mut user = client_of(&hub);
    let (plain, _) = run(&user, "--speculate off");
    user.runs("org/tiny");
    assert_eq!(downloaded(&user), ["m-Q8_0"]);
    for is_offline in ["0", "1"] {
        user.variables.push(("HF_HUB_OFFLINE", is_offline.into()));
        let (answer, log) = run(&user, "");
        assert!(answer == plain && log.contains("drafting with dflash and ngram"), "{log}");
        assert_eq!(downloaded(&user), ["dspark-m-BF16", "m-Q8_0"]);
    }

    // One for another model is passed over, and the next kind is taken.
    let hub = publisher.add("dspark-m-BF16", &with(dspark(), json!({"hidden_size": 32}))).publish();
    let user = client_of(&hub);
    user.exits(0, "pull org/tiny");
    assert_eq!(downloaded(&user), ["dflash-m-BF16", "m-Q8_0"]);

    hub.state().files.retain(|name, _| !name.starts_with("dflash"));
    let user = client_of(&hub);
    let (answer, log) = run(&user, "");
    assert!(answer == plain && log.contains("is left out") && log.contains("drafting with ngram"), "{log}");
    assert_eq!(downloaded(&user), ["m-Q8_0"]);
}

#[test]
fn a_projector_is_named_as_a_model_is_and_one_of_no_use_leaves_the_model_its_text() {
    let publisher = Publisher::new();
    let hub = publisher.add("m-F16", &multimodal("qwen3")).publish();
    let user = client_of(&hub);
    std::fs::write(user.path("a.png"), picture(1)).unwrap();
    std::fs::write(user.path("own.gguf"), publisher.0.read("repo/m-F16.gguf")).unwrap();
    let look = "-p Hi -n 1 --device cpu --image a.png";
    user.is_refused(1, &format!("generate own.gguf --mmproj org/tiny/m-F16.gguf {look}"), "no image tower");
    user.exits(0, &format!("generate own.gguf --mmproj org/tiny {look}"));
    assert_eq!(downloaded(&user), ["mmproj-m-F16"]);

    let hub = publisher.patch("mmproj-m-F16", "clip.vision.projector_type=unheard-of").publish();
    let user = client_of(&hub);
    let local = publisher.0.path("repo/m-F16.gguf").display().to_string();
    for name in ["org/tiny", &local] {
        let mut chat = user.command(&format!("chat {name} --device cpu"));
        let output = chat.stdin(std::process::Stdio::null()).output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && log.contains("only text") && log.contains("unheard-of"), "{log}");
    }
    assert_eq!(downloaded(&user), ["m-F16"]);
    user.is_refused(1, &format!("generate {local} --mmproj org/tiny -p Hi --device cpu"), "unheard-of");
}
