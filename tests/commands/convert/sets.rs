//! Several presets in one command, and the card that goes with them.

use hf2q_fixtures::Tiny;
use hf2q_formats::gguf::{File, Value};
use hf2q_formats::safetensors;
use hf2q_quant::BlockType;
use serde_json::json;

use super::write;
use crate::hub::hub_with;
use crate::mock_uploads::sha256;
use crate::multimodal::multimodal;
use crate::{User, files, narrow};

const TEXT: &str = "a quick brown fox jumps over the lazy dog, and then it sleeps: 0123456789";
const CORPUS: &str = "--imatrix-corpus text.txt --imatrix-n-ctx 16 --threads 1";
const SET: &str = "convert tiny --quant q8_0,q4_0";

/// Its context is the length of the card's chunks.
fn short() -> Tiny {
    let mut tiny = narrow(1);
    tiny.config["max_position_embeddings"] = 32.into();
    tiny
}

fn user_with(tiny: &Tiny) -> User {
    let user = User::with(tiny);
    write(&user, "text.txt", TEXT);
    user
}

fn text_of(user: &User, name: &str) -> String {
    String::from_utf8(user.read(name)).unwrap()
}

fn key(user: &User, file: &str, key: &str) -> Option<Value> {
    File::open(user.path(file)).unwrap().metadata().get(key).cloned()
}

#[test]
fn each_file_has_the_bytes_of_a_command_of_its_own() {
    let mut wide = Tiny::default();
    wide.config["num_hidden_layers"] = 1.into();
    let cases = [
        ("types that presets share", wide.clone(), "q4_k_m,q4_k_s,q6_k,f16,q8_0", "--name=N".into()),
        ("one importance matrix", wide, "q4_k_m,q6_k,iq2_xs", format!("{CORPUS} --imatrix-out=matrix.gguf")),
        ("one calibration", narrow(1), "q4_0,q5_1", format!("{CORPUS} --tune")),
        ("projectors and parts", multimodal("qwen3"), "f16,f32", "--split-size=20K".into()),
    ];
    for (why, tiny, presets, flags) in cases {
        let user = user_with(&tiny);
        let log = user.logs(&format!("convert tiny --quant {presets} {flags} --no-card -o set"));
        assert_eq!(
            log.matches("collecting the").count(),
            usize::from(flags.contains("imatrix-out")),
            "{why}"
        );
        for preset in presets.split(',') {
            user.exits(0, &format!("convert tiny --quant {preset} {flags} -o alone/"));
        }
        let [together, alone] = ["set", "alone"].map(|folder| {
            let named = |path: std::path::PathBuf| {
                (path.file_name().unwrap().to_owned(), std::fs::read(path).unwrap())
            };
            files(&user.path(folder)).into_iter().map(named).collect::<Vec<_>>()
        });
        assert!(together.len() >= presets.split(',').count() && together == alone, "{why}");
    }
}

#[test]
fn a_stream_is_read_once_and_the_card_names_its_repository() {
    let (user, hub) = hub_with(&short());
    hub.state().files.insert("LICENSE.txt".into(), b"terms".to_vec());
    user.exits(0, "convert org/tiny --quant q8_0,q5_0,q4_0 --stream --threads 1");
    let size = hub.size("model.safetensors");
    let sent = hub.state().sent.clone();
    let fetched: usize =
        sent.iter().filter(|(name, _)| name == "model.safetensors").map(|(_, range)| range.len()).sum();
    assert!((size..2 * size).contains(&fetched), "{fetched} of {size}");
    assert!(text_of(&user, "tiny-GGUF/README.md").contains("base_model: [\"org/tiny\"]"));
    assert_eq!(user.read("tiny-GGUF/LICENSE.txt"), b"terms");
}

#[test]
fn the_card_has_what_eval_and_sha256sum_find() {
    let user = user_with(&short());
    let planned = user.json(&format!("{SET} --eval-text text.txt -o set --dry-run"));
    assert!(!user.path("set").exists());
    let made = user.json(&format!("{SET} --eval-text text.txt -o set"));
    let card = text_of(&user, "set/README.md");
    let mut sums = String::new();
    user.exits(0, "convert tiny:copy -o base.gguf");
    for (nth, preset) in ["q8_0", "q4_0"].into_iter().enumerate() {
        let name = format!("tiny-{preset}.gguf");
        let bytes = user.read(&format!("set/{name}"));
        assert_eq!(planned["files"][nth]["bytes"], bytes.len());
        sums += &format!("{}  {name}\n", sha256(&bytes));
        let found = user.json(&format!("eval set/{name} --base base.gguf --text text.txt --ctx 32"));
        assert_eq!(made["files"][nth]["scores"], found);
        let divergence = found["kl_mean"].as_f64().unwrap();
        let row =
            format!("| `{name}` | {preset} | {} | {divergence:.6} |", hf2q_engine::Size(bytes.len() as u64));
        assert!(divergence > 0.0 && card.contains(&row), "{card}");
        assert!(text_of(&user, "set/divergence.svg").contains(preset));
    }
    assert_eq!(text_of(&user, "set/SHA256SUMS"), sums);
    assert_eq!(files(&user.path("set")).len(), 5);

    for (flags, words) in
        [("-o sample".into(), "built-in sample"), (format!("-o tuned --tune {CORPUS}"), "held out")]
    {
        let made = user.json(&format!("{SET} {flags}"));
        assert!(made["files"][1]["scores"]["kl_mean"].as_f64().unwrap() > 0.0);
        assert!(text_of(&user, made["card"].as_str().unwrap()).contains(words));
    }
}

#[test]
fn an_adapter_has_its_bases_licence_and_the_flags_reach_every_file() {
    let user = user_with(&short());
    write(&user, "tiny/README.md", "---\nlicense: other\nlicense_name: tiny-terms\n---");
    write(&user, "tiny/LICENSE", "terms");
    std::fs::create_dir(user.path("lora")).unwrap();
    write(&user, "lora/README.md", "---\nlibrary_name: peft\n---");
    let config = json!({ "peft_type": "LORA", "base_model_name_or_path": "tiny", "lora_alpha": 2 });
    write(&user, "lora/adapter_config.json", config);
    let matrix = |name: &str, shape: [usize; 2]| {
        (
            format!("base_model.model.model.layers.0.self_attn.q_proj.lora_{name}.weight"),
            shape.into(),
            vec![0.1; 64],
        )
    };
    let matrices = [matrix("A", [1, 64]), matrix("B", [64, 1])];
    safetensors::write(&user.path("lora/adapter_model.safetensors"), BlockType::F32, &matrices).unwrap();

    user.exits(0, "convert lora --quant q8_0,q4_0");
    assert_eq!(key(&user, "lora-GGUF/lora-q4_0.gguf", "general.license.name"), Some("tiny-terms".into()));
    assert!(
        text_of(&user, "lora-GGUF/README.md")
            .starts_with("---\nlicense: \"other\"\nlicense_name: \"tiny-terms\"")
    );
    assert_eq!(user.read("lora-GGUF/LICENSE"), b"terms");

    user.exits(0, "convert lora --quant q8_0,q4_0 --name ../My/Model --license mit --set general.author=Me --set a.b:u8=3");
    for file in ["My-Model-GGUF/My-Model-q8_0.gguf", "My-Model-GGUF/My-Model-q4_0.gguf"] {
        let found =
            ["general.name", "general.license", "general.author", "a.b"].map(|name| key(&user, file, name));
        assert_eq!(found, ["../My/Model".into(), "mit".into(), "Me".into(), 3_u8.into()].map(Some));
        assert_eq!(key(&user, file, "general.license.name"), None);
    }
    assert!(
        text_of(&user, "My-Model-GGUF/README.md")
            .contains("under `mit`. The base model is under `tiny-terms`")
    );
}

#[test]
fn a_set_replaces_only_its_own_card() {
    let user = user_with(&short());
    std::fs::create_dir(user.path("set")).unwrap();
    write(&user, "set/README.md", include_str!("../../stored/card-1.md"));
    user.exits(0, &format!("{SET} -o set"));
    user.exits(0, "convert tiny --quant q8_0,q5_0,q4_0 -o set");
    assert!(text_of(&user, "set/README.md").contains("q5_0"));
    user.is_refused(1, &format!("{SET} -o set"), "tiny-q5_0.gguf is on the earlier card");

    let edited = text_of(&user, "set/README.md").replace("# ", "# My ");
    write(&user, "set/README.md", &edited);
    user.is_refused(1, "convert tiny --quant q8_0,q5_0,q4_0 -o set", "README.md is not as hf2q wrote it");
    user.exits(0, "convert tiny --quant q4_1,q5_1 -o set --no-card");
    assert_eq!(text_of(&user, "set/README.md"), edited);
}

#[test]
fn a_set_that_cannot_be_made_is_refused_before_any_file() {
    let user = user_with(&Tiny::default());
    for (status, flags, words) in [
        (2, "--quant q4_k,q4_k_m", "twice"),
        (2, "--quant ,", "no preset"),
        (2, "--quant q8_0,q9", "q9"),
        (1, "--quant q8_0,iq2_xs", "importance matrix"),
        (2, "--quant q8_0,q4_0 -o one.gguf", "Name a folder"),
        (2, "--quant q8_0,q4_0 --fit 1MB", "one file"),
        (2, "--quant q8,q4 --format mlx", "one preset"),
        (1, "--quant q8_0,q4_0 --eval-text text.txt", "a longer text"),
        (2, "--quant q8_0 --eval-text text.txt", "several"),
        (2, "--name /", "a letter"),
        (2, "--license=", "empty"),
        (2, "--set general.alignment=64", "where the tensors lie"),
        (2, "--set llama.block_count=many", "cannot hold"),
        (2, "--license mit --format mlx", "only to `--format gguf`"),
    ] {
        user.is_refused(status, &format!("convert tiny {flags}"), words);
    }
    user.is_refused(2, "convert tiny:f16 --quant q8_0,q4_0", "f16");
}
