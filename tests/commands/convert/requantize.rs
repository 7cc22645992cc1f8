//! Sources that are not plain checkpoints: GGUF files, quantized weights and adapters.

use hf2q_formats::safetensors;
use hf2q_quant::BlockType;
use serde_json::json;

use super::{decoded, log, logits, type_in, write};
use crate::mock_hub::MockHub;
use crate::{User, narrow};

const UP: &str = "model.layers.0.mlp.up_proj";

#[test]
fn a_split_gguf_file_converts_as_its_checkpoint_does() {
    let user = User::with(&narrow(1));
    let wide = user.exits(0, "convert tiny:copy --split-size 50K");
    assert!(wide.contains("tiny-copy-00001-of-"), "{wide}");
    assert!(!log(&user, &format!("convert {} --quant q5_1", wide.trim())).contains("already quantized"));
    user.exits(0, "convert tiny:q5_1 -o direct.gguf");
    user.exits(0, "diff --metadata tiny-q5_1.gguf direct.gguf");
    let second = wide.trim().replacen("00001", "00002", 1);
    user.is_refused(1, &format!("convert {} -o {second}", wide.trim()), "another input");
}

#[test]
fn a_quantized_gguf_file_is_not_widened_unasked_and_requantizing_warns() {
    let user = User::with(&narrow(1));
    user.exits(0, "convert tiny:q5_0");
    user.exits(0, "convert tiny-q5_0.gguf");
    user.exits(0, "diff --metadata tiny-q5_0.gguf tiny-copy.gguf");
    assert!(
        log(&user, "convert tiny-q5_0.gguf:q4_0").contains("already quantized (q5_0), and requantizing adds")
    );
    let metadata = &user.json("info tiny-q4_0.gguf")["metadata"];
    assert_eq!([&metadata["hf2q.source"], &metadata["hf2q.recipe.requantized_from"]], ["tiny", "q5_0"]);
    let head = |file| decoded(&user, file, "output.weight");
    assert_eq!(head("tiny-q4_0.gguf"), head("tiny-q5_0.gguf"), "a tensor whose type stays is copied");
}

/// A checkpoint with one matrix in FP8, which has `scales` of one size.
fn user_with_fp8(scales: usize) -> User {
    let mut tiny = narrow(1);
    tiny.config["quantization_config"] = json!({ "quant_method": "fp8" });
    let user = User::with(&tiny);
    let mut tensors = tiny.tensors().unwrap();
    tensors.retain(|tensor| !tensor.0.starts_with(UP));
    tensors.push((format!("{UP}.weight_scale"), vec![scales, 1], vec![0.015_625; scales]));
    std::fs::remove_file(user.path("tiny/model.safetensors")).unwrap();
    safetensors::write(&user.path("tiny/model-1.safetensors"), BlockType::BF16, &tensors).unwrap();
    let entry = json!({ "dtype": "F8_E4M3", "shape": [64, 64], "data_offsets": [0, 4096] });
    let header = json!({ format!("{UP}.weight"): entry }).to_string();
    let codes = (0..4096_u32).map(|index| (index * 37 % 80 + index % 2 * 128) as u8);
    let file = (header.len() as u64).to_le_bytes().into_iter().chain(header.bytes()).chain(codes);
    std::fs::write(user.path("tiny/model-2.safetensors"), file.collect::<Vec<_>>()).unwrap();
    user
}

#[test]
fn a_sources_blocks_are_kept_with_their_scale_where_a_type_holds_them() {
    let user = user_with_fp8(1);
    assert!(log(&user, "convert tiny").contains("already quantized (FP8), and those blocks are kept"));
    assert_eq!(type_in(&user.json("info tiny-copy.gguf"), "blk.0.ffn_up"), "f8_e4m3");
    assert_eq!(decoded(&user, "tiny-copy.gguf", "blk.0.ffn_up.scale"), [0.015_625]);
    user.exits(0, "convert tiny:f32");
    user.exits(0, "convert tiny:q8_0");
    let exact = logits(&user, "tiny-f32.gguf");
    for (model, limit) in [("tiny", 0.01), ("tiny-q8_0.gguf", 0.2)] {
        let worst = logits(&user, model).iter().zip(&exact).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        assert!(worst < limit, "{model}: {worst}");
    }
    assert_eq!(user.kept("copy.gguf").len(), 1);

    let by_row = user_with_fp8(64);
    assert!(log(&by_row, "convert tiny").contains("requantizing adds a second error"));
    assert!(by_row.path("tiny-q8_0.gguf").exists());
}

#[test]
fn an_adapters_base_is_found_on_disk_on_the_hub_or_by_the_flag() {
    let mut user = User::with(&narrow(1));
    let hub = MockHub::start(&user.path("tiny"));
    user.variables = vec![("HF_ENDPOINT", hub.url.clone())];
    std::fs::create_dir_all(user.path("runs/lora")).unwrap();
    let matrices = [("A", vec![1, 64]), ("B", vec![64, 1])];
    let matrices = matrices
        .map(|(side, shape)| (format!("base_model.model.{UP}.lora_{side}.weight"), shape, vec![0.25; 64]));
    safetensors::write(&user.path("runs/lora/adapter_model.safetensors"), BlockType::F32, &matrices).unwrap();
    let trained_on = |base: &str| {
        let config = json!({ "peft_type": "LORA", "r": 1, "lora_alpha": 1, "base_model_name_or_path": base });
        write(&user, "runs/lora/adapter_config.json", config);
    };
    trained_on("/on/another/machine");
    user.is_refused(1, "convert runs/lora", "--base");
    user.exits(0, "convert runs/lora --base tiny");
    user.exits(0, "convert tiny");
    user.exits(1, "diff lora-q8_0.gguf tiny-q8_0.gguf");
    for (base, source) in [("../../tiny", "tiny"), ("org/tiny", "org/tiny")] {
        trained_on(base);
        user.exits(0, "convert runs/lora -o m.gguf");
        user.exits(0, "diff lora-q8_0.gguf m.gguf");
        let metadata = &user.json("info m.gguf")["metadata"];
        assert_eq!([&metadata["hf2q.source"], &metadata["hf2q.adapter"]], [source, "lora"]);
    }
    assert_eq!(logits(&user, "runs/lora"), logits(&user, "m.gguf"));
}
