mod cases;
mod imatrix;
mod recipes;
mod requantize;
mod sets;
mod tuning;

use hf2q_fixtures::{Tiny, VOCAB_SIZE};
use hf2q_formats::gguf::File;
use hf2q_formats::{npy, safetensors};
use hf2q_quant::BlockType;
use serde_json::{Value as Json, json};

use crate::{User, narrow};

/// One of the small shapes that conformance uses, with the tiny tokenizer.
fn shaped(name: &str, changes: Json) -> Tiny {
    let file: Json =
        serde_json::from_str(include_str!("../../conformance/checkpoints/small_shapes.json")).unwrap();
    let parts = [&file["common"], &file["shapes"][name], &json!({ "vocab_size": VOCAB_SIZE }), &changes];
    let config = parts.into_iter().flat_map(|part| part.as_object().unwrap().clone()).collect();
    Tiny { config, ..Tiny::default() }
}

/// Standard error, once the command has succeeded.
fn log(user: &User, line: &str) -> String {
    let output = user.command(line).output().unwrap();
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{line}: {log}");
    log
}

fn write(user: &User, name: &str, text: impl ToString) {
    std::fs::write(user.path(name), text.to_string()).unwrap();
}

/// The type of `NAME.weight` in a listing of tensors.
fn type_in<'a>(listing: &'a Json, name: &str) -> &'a str {
    let mut tensors = listing["tensors"].as_array().unwrap().iter();
    tensors.find(|tensor| tensor["name"] == format!("{name}.weight")).expect(name)["type"].as_str().unwrap()
}

fn logits(user: &User, model: &str) -> Vec<f32> {
    user.exits(0, &format!("parity {model} --device cpu --threads 1 --tokens 1,2,3 --dump logits"));
    npy::read(&user.path("logits/logits.npy")).unwrap().1
}

fn decoded(user: &User, file: &str, name: &str) -> Vec<f32> {
    let file = File::open(user.path(file)).unwrap();
    let tensor = file.tensor(name).unwrap();
    let mut values = vec![0.0; tensor.elements()];
    tensor.block_type().unwrap().decode(file.data(tensor), &mut values);
    values
}

#[test]
fn values_arrive_with_the_halves_of_query_heads_paired() {
    let mut tiny = Tiny { stored: BlockType::F32, ..narrow(2) };
    tiny.config["attention_bias"] = true.into();
    let user = User::with(&tiny);
    assert_eq!(user.exits(0, "convert tiny:F32").trim(), "tiny-f32.gguf");

    let tensors = tiny.tensors().unwrap();
    let source = |name: &str| {
        &tensors.iter().find(|tensor| tensor.0 == format!("model.layers.0.self_attn.{name}")).unwrap().2
    };
    let made = |name: &str| decoded(&user, "tiny-f32.gguf", &format!("blk.0.{name}"));
    assert_eq!(&made("attn_v.weight"), source("v_proj.weight"));
    // Heads have 16 rows, so row 19 is the second of the second head's second half.
    assert_eq!(made("attn_q.weight")[19 * 64..][..64], source("q_proj.weight")[25 * 64..][..64]);
    assert_eq!(made("attn_q.bias")[19], source("q_proj.bias")[25]);
}

#[test]
fn the_bytes_do_not_depend_on_threads_shards_or_instructions() {
    let whole = User::with(&Tiny::default());
    let sharded = User::with(&Tiny { shards: 3, ..Tiny::default() });
    whole.exits(0, "convert tiny --quant Q4_K_M --threads 1 --isa portable -o m.gguf");
    sharded.exits(0, "convert --model tiny:q4_k --threads 5 -o m.gguf");
    assert!(whole.read("m.gguf") == sharded.read("m.gguf"));
}

#[test]
fn a_dry_run_gives_the_exact_size_and_writes_nothing() {
    let user = User::with(&narrow(1));
    let planned = user.json("convert tiny --dry-run -o out/");
    assert!(!user.path("out").exists());
    user.exits(0, "convert tiny -o out/");
    assert_eq!(planned["bytes"], user.read("out/tiny-q8_0.gguf").len());
    assert_eq!(planned["tensors"], user.json("info out/tiny-q8_0.gguf")["tensors"]);
    assert_eq!(planned["disk_bytes"], planned["bytes"]);
}

#[test]
fn a_split_model_has_the_tensors_of_the_whole_one() {
    let user = User::with(&narrow(1));
    let planned = user.json("convert tiny --split-size 30K --text-only --dry-run");
    let made = user.json("convert tiny --split-size 30K");
    let sizes: Vec<_> = made["parts"]
        .as_array()
        .unwrap()
        .iter()
        .map(|part| user.read(part.as_str().unwrap()).len())
        .collect();
    assert!(sizes.len() > 1 && sizes.iter().all(|size| *size <= 30_000), "{sizes:?}");
    assert_eq!(planned["bytes"], sizes.iter().sum::<usize>());
    user.is_refused(1, "convert tiny --split-size 30K --no-clobber", "--no-clobber");
    user.exits(0, "convert tiny");
    user.exits(0, &format!("diff tiny-q8_0.gguf {}", made["path"].as_str().unwrap()));
}

#[test]
fn a_model_too_large_for_the_disk_is_refused_at_once() {
    let user = User::new();
    write(
        &user,
        "huge.json",
        shaped("llama", json!({ "hidden_size": 1 << 20, "intermediate_size": 1 << 20 })).config,
    );
    user.is_refused(1, "convert huge.json --random-weights --layers 1000 --quant f32", "of disk, and only");
    assert!(
        log(&user, "convert huge.json --random-weights --layers 1000 --quant f32 --dry-run")
            .contains("of disk")
    );
}

#[test]
fn the_file_records_its_card_source_and_recipe_and_no_path() {
    let mut tiny = narrow(1);
    tiny.config["_name_or_path"] = "/secret".into();
    let user = User::new();
    let folder = "secret/models--some-lab--Small-62K-Chat/snapshots/abc123";
    tiny.write_checkpoint(&user.path(folder)).unwrap();
    let card = "---\nlicense: mit\nlanguage: en\nbase_model: [org/base-v2, /secret/base]\ntags: [a]\n---\n";
    write(&user, &format!("{folder}/README.md"), card);
    write(&user, "secret/text.txt", "some words");
    let imatrix = "--imatrix-corpus secret/text.txt --imatrix-n-ctx 8 --imatrix-out secret/matrix.gguf";
    let log = log(&user, &format!("convert {folder} --quant q5_0 --tensor-type ffn_up=q8_0 {imatrix}"));
    assert!(
        log.contains("self-check passed") && log.contains("tokenizer round-trips, template renders"),
        "{log}"
    );

    let file = "Small-62K-Chat-q5_0.gguf";
    assert!(!user.read(file).windows(6).any(|bytes| bytes.eq_ignore_ascii_case(b"secret")));
    let expected = json!({
        "general.name": "Small 62K Chat", "general.basename": "Small", "general.size_label": "62K",
        "general.finetune": "Chat", "general.license": "mit", "general.languages": ["en"], "general.tags": ["a"],
        "general.base_model.count": 1, "general.base_model.0.repo_url": "https://huggingface.co/org/base-v2",
        "hf2q.source": "some-lab/Small-62K-Chat", "hf2q.source.revision": "abc123", "hf2q.recipe": "q5_0",
        "hf2q.recipe.tensor_types": ["ffn_up=q8_0"],
        "quantize.imatrix.file": "matrix.gguf", "quantize.imatrix.dataset": "text.txt",
    });
    let metadata = &user.json(&format!("info {file}"))["metadata"];
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&metadata[key], value, "{key}");
    }
}

#[test]
fn sampling_defaults_are_kept() {
    let user = User::with(&narrow(1));
    let generation = "\u{feff}{\"temperature\": 0.5,\r\n\"top_k\": 20, \"repetition_penalty\": 1.25}";
    std::fs::write(user.path("tiny/generation_config.json"), generation).unwrap();
    let metadata = &user.json("info tiny")["metadata"];
    let kept =
        ["temp", "top_k", "penalty_repeat"].map(|key| metadata[format!("general.sampling.{key}")].clone());
    assert_eq!(kept, [json!(0.5), json!(20), json!(1.25)]);
}

#[test]
fn random_weights_need_only_a_config_and_keep_activations_finite() {
    let user = User::new();
    std::fs::write(user.path("shape.json"), Tiny::default().config.to_string()).unwrap();
    user.is_refused(1, "convert shape.json", "--random-weights");
    user.exits(0, "convert shape.json --random-weights --layers 5 --quant q4_k_m");
    assert_eq!(user.json("info shape-q4_k_m.gguf")["layers"], 5);
    user.runs("shape-q4_k_m.gguf");
    let (_, logits) = npy::read(&user.path("logits/logits.npy")).unwrap();
    let deviation = (logits.iter().map(|x| x * x).sum::<f32>() / logits.len() as f32).sqrt();
    assert!((0.5..2.0).contains(&deviation), "{deviation}");
}

#[test]
fn bad_requests_are_refused_and_harm_nothing() {
    let user = User::with(&narrow(1));
    std::fs::write(user.path("old.gguf"), "old").unwrap();
    let weights = user.read("tiny/model.safetensors");
    let cases = [
        (2, "convert tiny --quant q9", "q4_k_m"),
        (2, "convert tiny:q9", "`q9` is not a preset"),
        (2, "convert tiny:f16 --quant f32", "only one"),
        (2, "convert tiny --layers 1", "--random-weights"),
        (2, "convert tiny --revision main", "Hub name"),
        (2, "convert tiny --tensor-type ffn", "needs a pattern"),
        (2, "convert tiny --imatrix-out m.gguf", "--imatrix-corpus"),
        (2, "convert tiny --base tiny", "LoRA"),
        (1, "convert tiny --quant apex-quality", "dense"),
        (1, "convert tiny --quant q1_0", "do not divide"),
        (1, "convert nowhere", "no file or folder `nowhere`"),
        (1, "convert --repo no//where", "not a Hub name"),
        (1, "convert .", "no config.json"),
        (1, "convert old.gguf", "not a checkpoint"),
        (1, "convert tiny -o old.gguf --no-clobber", "--no-clobber"),
        (1, "convert tiny -o tiny/../tiny/model.safetensors", "checkpoint's own files"),
        (1, "convert tiny -o old.gguf/m.gguf", "cannot write"),
    ];
    for (status, line, words) in cases {
        user.is_refused(status, line, words);
    }
    assert!(user.read("old.gguf") == b"old" && user.read("tiny/model.safetensors") == weights);
}

#[test]
fn a_missing_or_cut_shard_is_named() {
    let user = User::with(&narrow(3));
    let shard = "tiny/model-00002-of-00003.safetensors";
    std::fs::write(user.path(shard), &user.read(shard)[..2000]).unwrap();
    user.is_refused(1, "convert tiny", "model-00002-of-00003.safetensors is not a whole safetensors file");
    std::fs::remove_file(user.path(shard)).unwrap();
    user.is_refused(1, "convert tiny", "model-00002-of-00003.safetensors is missing");
}

#[test]
fn an_unknown_architecture_is_named() {
    let user = User::with(&narrow(1));
    std::fs::write(user.path("tiny/config.json"), r#"{"architectures": ["FooForCausalLM"]}"#).unwrap();
    user.is_refused(1, "convert tiny", "`FooForCausalLM` is not supported. hf2q knows LlamaForCausalLM");
}

#[test]
fn bad_tensors_are_named_and_the_old_output_stays() {
    type Tensors = Vec<safetensors::NamedValues>;
    fn a_key_weight(tensors: &mut Tensors) -> &mut f32 {
        &mut tensors.iter_mut().find(|(name, ..)| name.contains("k_proj")).unwrap().2[9]
    }
    let user = User::with(&narrow(1));
    std::fs::write(user.path("m.gguf"), "old").unwrap();
    let save = |edit: fn(&mut Tensors)| {
        let mut tensors = narrow(1).tensors().unwrap();
        edit(&mut tensors);
        safetensors::write(&user.path("tiny/model.safetensors"), BlockType::F32, &tensors).unwrap();
    };
    save(|tensors| *a_key_weight(tensors) = f32::NAN);
    user.is_refused(1, "convert tiny -o m.gguf", "k_proj.weight` holds a NaN");
    save(|tensors| *a_key_weight(tensors) = 1e6);
    user.is_refused(1, "convert tiny -o m.gguf", "too large for f16");
    save(|tensors| *a_key_weight(tensors) = 1e30);
    user.exits(0, "convert tiny --quant bf16 -o wide.gguf");
    user.is_refused(1, "convert wide.gguf -o m.gguf", "would hold a NaN or an infinity as q8_0");
    save(|tensors| tensors.retain(|(name, ..)| name != "lm_head.weight"));
    user.is_refused(1, "convert tiny -o m.gguf", "`lm_head.weight` is missing");
    save(|tensors| tensors.push(("score.weight".into(), vec![1], vec![0.0])));
    user.is_refused(1, "convert tiny -o m.gguf", "no place for tensor `score.weight`");
    assert_eq!(user.read("m.gguf"), b"old");

    save(|tensors| tensors.push(("model.layers.0.self_attn.rotary_emb.inv_freq".into(), vec![1], vec![0.0])));
    user.exits(0, "convert tiny -o m.gguf");
}

#[cfg(target_os = "linux")]
#[test]
fn a_killed_conversion_leaves_nothing() {
    use std::io::{BufRead, BufReader};

    let user = User::new();
    let mut config = Tiny::default().config;
    config["intermediate_size"] = 8192.into();
    std::fs::write(user.path("shape.json"), config.to_string()).unwrap();
    let mut command = user.command("convert shape.json --random-weights --layers 1000 --quant q4_0");
    let mut child = command.stderr(std::process::Stdio::piped()).spawn().unwrap();
    // This line comes once the header is written, and gigabytes remain.
    let line = BufReader::new(child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    assert!(line.contains("converting"), "{line}");
    assert_eq!(crate::files(user.work.path()), [user.path("shape.json")]);
}
