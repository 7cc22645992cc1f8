use hf2q_formats::checkpoint::Checkpoint;
use hf2q_formats::gguf;
use serde_json::{Value as Json, json};

use crate::hub::{SHARDS, header_bytes, user_and_hub};
use crate::mock_hub::Fault;
use crate::{User, files, narrow};

fn config(user: &User, folder: &str) -> Json {
    serde_json::from_slice(&user.read(&format!("{folder}/config.json"))).unwrap()
}

/// The worst tensor's relative error, between two folders that have been converted to f32 GGUF files.
fn distance(user: &User, folders: [&str; 2]) -> f32 {
    let [first, second] = folders.map(|folder| {
        user.exits(0, &format!("convert {folder} --quant f32 -o {folder}.gguf"));
        gguf::File::open(user.path(&format!("{folder}.gguf"))).unwrap()
    });
    assert_eq!(first.tensors().len(), second.tensors().len());
    let error = |tensor: &gguf::TensorInfo| {
        let values = |file: &gguf::File| -> Vec<_> {
            file.data(file.tensor(&tensor.name).unwrap())
                .as_chunks()
                .0
                .iter()
                .map(|x| f32::from_le_bytes(*x))
                .collect()
        };
        let pairs = std::iter::zip(values(&first), values(&second));
        let (error, signal) =
            pairs.fold((0.0, 0.0), |(error, signal), (x, y)| (error + (x - y) * (x - y), signal + x * x));
        f32::sqrt(error / signal)
    };
    first.tensors().iter().map(error).fold(0.0, f32::max)
}

#[test]
fn each_width_comes_back_as_close_as_its_bits_allow() {
    let mut tiny = narrow(1);
    // No group of 128 divides the other width, so those matrices stay as they are.
    tiny.config["intermediate_size"] = 128.into();
    let user = User::with(&tiny);
    for (bits, group) in [(2, 32), (3, 64), (4, 128), (5, 32), (6, 64), (8, 128)] {
        user.exits(0, &format!("convert tiny --format mlx --quant q{bits} --group-size {group} -o mlx"));
        let expected = json!({ "group_size": group, "bits": bits, "mode": "affine" });
        assert_eq!(config(&user, "mlx")["quantization"], expected);
        let steps = distance(&user, ["tiny", "mlx"]) * ((1 << bits) - 1) as f32;
        assert!((0.8..2.2).contains(&steps), "{bits} bits: {steps}");
    }
    user.exits(0, "convert tiny:bf16 --format MLX -o mlx");
    assert!(config(&user, "mlx")["quantization"].is_null() && distance(&user, ["tiny", "mlx"]) == 0.0);
}

#[test]
fn the_bytes_are_planned_and_depend_on_no_thread_or_instruction_set() {
    let mut tiny = narrow(2);
    // More than one run of values.
    tiny.config["intermediate_size"] = 8256.into();
    let user = User::with(&tiny);
    let planned = user.json("convert tiny --format mlx --dry-run");
    assert!(planned["path"] == "tiny-mlx-4bit" && !user.path("tiny-mlx-4bit").exists());
    user.exits(0, "convert tiny --format mlx --threads 3");
    user.exits(0, "convert tiny --format mlx --threads 1 --isa portable -o plain");
    assert_eq!(planned["files"].as_array().unwrap().len(), files(&user.path("plain")).len());
    for file in planned["files"].as_array().unwrap() {
        let [first, second] = ["tiny-mlx-4bit", "plain"]
            .map(|folder| user.read(&format!("{folder}/{}", file["name"].as_str().unwrap())));
        assert!(first == second && file["bytes"] == first.len(), "{file}");
    }
    assert!(distance(&user, ["tiny", "plain"]) < 0.12);
}

#[test]
fn the_config_suits_mlx_lm_and_names_no_local_path() {
    let mut tiny = narrow(1);
    tiny.config["_name_or_path"] = "/home/someone/runs".into();
    tiny.config["rope_parameters"] = json!({ "rope_type": "linear", "factor": 2.0, "rope_theta": 5e5 });
    let user = User::with(&tiny);
    let settings = json!({ "eos_token": "<|im_end|>", "tokenizer_file": "/home/someone/tokenizer.json" });
    std::fs::write(user.path("tiny/tokenizer_config.json"), format!("\u{feff}{settings}")).unwrap();
    user.exits(0, &format!("convert {} --format mlx -o mlx", user.path("tiny").display()));
    let config = config(&user, "mlx");
    assert_eq!(config["hf2q"], json!({ "source": "tiny", "recipe": "4bit" }));
    assert!(
        config["tie_word_embeddings"] == false
            && config["rope_theta"] == 5e5
            && config["rope_scaling"]["factor"] == 2.0
    );
    for path in files(&user.path("mlx")) {
        let text = String::from_utf8_lossy(&std::fs::read(&path).unwrap()).into_owned();
        assert!(!text.contains("someone") && !text.contains(user.work.path().to_str().unwrap()), "{path:?}");
        assert!(!text.starts_with('\u{feff}'));
    }
}

#[test]
fn a_familys_layout_is_applied_and_undone() {
    let mut tiny = narrow(1);
    let settings = json!({
        "architectures": ["Qwen3_5MoeForCausalLM"], "model_type": "qwen3_5_moe_text", "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"], "head_dim": 64, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
        "num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 64,
        "rope_parameters": { "rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2] },
    });
    tiny.config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    let user = User::with(&tiny);
    user.exits(0, "convert tiny --format mlx --quant f32 -o floats");
    assert_eq!(distance(&user, ["tiny", "floats"]), 0.0);

    user.exits(0, "convert floats --format mlx --quant 6bit -o mlx");
    assert!(distance(&user, ["tiny", "mlx"]) < 0.03);
    let folder = Checkpoint::open(&user.path("mlx")).unwrap();
    let config = config(&user, "mlx");
    let layer = "language_model.model.layers.0";
    let tensor = |name: &str| &folder.tensors()[&format!("{layer}.{name}.weight")];
    assert_eq!(tensor("mlp.switch_mlp.up_proj").shape, [11, 64, 64]);
    assert_eq!(tensor("linear_attn.conv1d").shape, [256, 4, 1]);
    let mut gain = [0.0];
    tensor("input_layernorm").read(0, &mut gain).unwrap();
    assert!((0.6..1.4).contains(&gain[0]));
    assert!(
        config["model_type"] == "qwen3_5_moe"
            && config["quantization"][format!("{layer}.mlp.gate")]["bits"] == 8
    );
}

#[test]
fn only_an_earlier_output_is_written_over() {
    let user = User::with(&narrow(1));
    user.exits(0, "convert tiny --format mlx --split-size 8K -o out/mlx/");
    assert!(user.path("out/mlx/model-00004-of-00004.safetensors").exists(), "{:?}", files(&user.path("out")));
    assert!(distance(&user, ["tiny", "out/mlx"]) < 0.12);
    std::fs::write(user.path("out/mlx/notes.txt"), "mine").unwrap();
    user.is_refused(1, "convert tiny --format mlx -o out/mlx --no-clobber", "--no-clobber");
    user.exits(0, "convert tiny --format mlx -o out/mlx");
    let names: Vec<_> =
        files(&user.path("out/mlx")).iter().map(|path| path.file_name().unwrap().to_owned()).collect();
    let kept = [
        "config.json",
        "model.safetensors",
        "model.safetensors.index.json",
        "notes.txt",
        "tokenizer.json",
        "tokenizer_config.json",
    ];
    assert_eq!(names, kept);
    assert_eq!(user.json("convert tiny:q8_0 --format mlx -o out")["path"], "out/tiny-mlx-8bit");

    narrow(1).write_checkpoint(&user.path("other")).unwrap();
    for (status, arguments, words) in [
        (1, "tiny --format mlx -o other", "no MLX folder of hf2q's"),
        (1, "tiny --format mlx -o tiny.gguf", "no MLX folder of hf2q's"),
        (1, "out/mlx --format mlx -o out/mlx", "checkpoint's own"),
        (2, "tiny --format mlx --quant q7", "2, 3, 4, 5, 6 or 8 bits"),
        (2, "tiny:q8 --format mlx --quant q4", "only one"),
        (2, "tiny --format mlx --group-size 16", "32, 64 or 128"),
        (2, "tiny --group-size 32", "--format mlx"),
        (2, "tiny --format mlx --imatrix x", "--format gguf"),
        (2, "tiny.gguf --format mlx", "not from a file"),
    ] {
        user.is_refused(status, &format!("convert {arguments}"), words);
    }
}

#[test]
fn the_self_check_leaves_no_folder() {
    for (value, quant, words) in
        [(f32::NAN, "q4", "NaN"), (f32::INFINITY, "bf16", "infinity"), (1e6, "f16", "too large for f16")]
    {
        let user = User::with(&narrow(1));
        let tiny = narrow(1);
        let mut tensors = tiny.tensors().unwrap();
        tensors[0].2[5000] = value;
        hf2q_formats::safetensors::write(&user.path("tiny/model.safetensors"), tiny.stored, &tensors)
            .unwrap();
        user.is_refused(1, &format!("convert tiny --format mlx --quant {quant} -o mlx"), words);
        assert!(!user.path("mlx").exists());
    }
}

#[test]
fn a_model_on_the_hub_gives_the_same_weights_in_spite_of_a_corrupt_shard() {
    for flags in ["", " --stream"] {
        let (user, hub) = user_and_hub();
        let byte = header_bytes(&hub, SHARDS[1]) + 301;
        hub.state().faults.insert(SHARDS[1], vec![Fault::FlipAndCut(byte), Fault::Cut]);
        user.exits(0, &format!("convert org/tiny --format mlx -o from-hub{flags}"));
        user.exits(0, "convert tiny --format mlx -o from-folder");
        assert!(user.read("from-hub/model.safetensors") == user.read("from-folder/model.safetensors"));
        assert_eq!(config(&user, "from-hub")["hf2q"]["source.revision"], crate::mock_hub::COMMIT);
    }
}
