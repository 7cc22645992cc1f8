//! Sources other than plain safetensors, each against the plain checkpoint of the same values.

use hf2q_formats::safetensors::{self, NamedValues};
use hf2q_quant::BlockType;
use serde_json::json;

use crate::{Json, Tiny, User, narrow};

const MODULE: &str = "model.layers.0.self_attn.q_proj";
const WIDTH: usize = 64;

fn tiny() -> Tiny {
    Tiny { stored: BlockType::F32, ..narrow(1) }
}

impl User {
    fn save(&self, name: &str, bytes: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), bytes).unwrap();
    }

    fn save_tensors(&self, name: &str, tensors: &[NamedValues]) {
        safetensors::write(&self.path(name), BlockType::F32, tensors).unwrap();
    }

    /// `source` must convert to the tiny model with `change` made to each value of one matrix.
    fn converts_like(&self, source: &str, change: impl Fn(usize, f32) -> f32) {
        let mut tensors = tiny().tensors().unwrap();
        let (.., values) = tensors.iter_mut().find(|(name, ..)| name.starts_with(MODULE)).unwrap();
        for (index, value) in values.iter_mut().enumerate() {
            *value = change(index, *value);
        }
        tiny().write_checkpoint(&self.path("plain")).unwrap();
        self.save_tensors("plain/model.safetensors", &tensors);
        self.exits(0, "convert plain --quant f32 -o plain.gguf");
        self.exits(0, &format!("convert {source} --quant f32 -o source.gguf"));
        self.exits(0, "diff plain.gguf source.gguf");
    }
}

#[test]
fn a_quantized_matrix_is_decoded_from_whichever_file_the_index_names() {
    let user = User::with(&tiny());
    let code = |index: usize| (index * 7 % 251) as i8;
    let mut tensors = tiny().tensors().unwrap();
    tensors.retain(|(name, ..)| !name.starts_with(MODULE));
    tensors.push((format!("{MODULE}.weight_scale"), vec![1], vec![0.125]));
    std::fs::remove_file(user.path("tiny/model.safetensors")).unwrap();
    user.save_tensors("tiny/model-00001.safetensors", &tensors);
    let mut homes: Json =
        tensors.iter().map(|(name, ..)| (name.clone(), "model-00001.safetensors")).collect();
    homes[format!("{MODULE}.weight")] = "mtp.safetensors".into();
    user.save("tiny/model.safetensors.index.json", json!({ "weight_map": homes }).to_string());
    user.is_refused(1, "convert tiny -o source.gguf", "mtp.safetensors is missing");

    let entry = json!({ "dtype": "I8", "shape": [WIDTH, WIDTH], "data_offsets": [0, WIDTH * WIDTH] });
    let header = json!({ format!("{MODULE}.weight"): entry }).to_string();
    let codes: Vec<_> = (0..WIDTH * WIDTH).map(|index| code(index) as u8).collect();
    user.save(
        "tiny/mtp.safetensors",
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &codes].concat(),
    );
    user.converts_like("tiny", |index, _| f32::from(code(index)) / 8.0);
}

#[test]
fn an_adapter_is_merged_into_the_base_that_it_names() {
    let user = User::with(&tiny());
    let ramp = (0..WIDTH).map(|index| index as f32 / 64.0).collect();
    let config = json!({ "peft_type": "LORA", "base_model_name_or_path": "tiny", "lora_alpha": 2 });
    user.save("lora/adapter_config.json", config.to_string());
    let name = |matrix: &str| format!("base_model.model.{MODULE}.lora_{matrix}.weight");
    let matrices = [(name("A"), vec![1, WIDTH], vec![0.25; WIDTH]), (name("B"), vec![WIDTH, 1], ramp)];
    user.save_tensors("lora/adapter_model.safetensors", &matrices);
    user.converts_like("lora", |index, value| value + (index / WIDTH) as f32 / 128.0);
}

#[test]
fn a_pytorch_file_that_holds_more_than_tensors_is_refused() {
    let user = User::with(&tiny());
    std::fs::remove_file(user.path("tiny/model.safetensors")).unwrap();
    let magic = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.";
    user.save("tiny/pytorch_model.bin", [&magic[..], b"cargparse\nNamespace\n)R."].concat());
    user.is_refused(1, "convert tiny -o source.gguf", "would run `argparse.Namespace`");
}

#[test]
fn an_adapter_of_mlx_lms_is_merged_into_the_model_that_it_names() {
    let user = User::with(&tiny());
    let ramp = (0..WIDTH).map(|index| index as f32 / 64.0).collect();
    let config = json!({ "model": "tiny", "fine_tune_type": "lora", "lora_parameters": { "scale": 2.0 } });
    user.save("adapters/adapter_config.json", config.to_string());
    let a = (format!("{MODULE}.lora_a"), vec![WIDTH, 1], vec![0.25; WIDTH]);
    user.save_tensors(
        "adapters/adapters.safetensors",
        &[a, (format!("{MODULE}.lora_b"), vec![1, WIDTH], ramp)],
    );
    user.converts_like("adapters", |index, value| value + (index / WIDTH) as f32 / 128.0);
}

#[test]
fn sampling_defaults_may_have_a_point_or_quotes() {
    let user = User::with(&tiny());
    user.save("tiny/generation_config.json", r#"{"top_k": 20.0, "top_p": "0.5", "do_sample": "false"}"#);
    let metadata = &user.json("info tiny")["metadata"];
    let kept = ["top_k", "top_p", "temp"].map(|key| metadata[format!("general.sampling.{key}")].clone());
    assert_eq!(kept, [json!(20), json!(0.5), json!(0.0)]);
}

impl User {
    /// Makes `folder` a model of sentence-transformers' that takes the last token.
    fn save_modules(&self, folder: &str, transformer: &str) {
        let modules = json!([
            { "path": transformer, "type": "sentence_transformers.models.Transformer" },
            { "path": "1_Pooling", "type": "sentence_transformers.models.Pooling" },
        ]);
        self.save(&format!("{folder}/modules.json"), modules.to_string());
        self.save(&format!("{folder}/1_Pooling/config.json"), r#"{"pooling_mode_lasttoken": true}"#);
    }

    fn key_of(&self, source: &str, key: &str) -> Json {
        self.json(&format!("info {source}"))["metadata"][key].clone()
    }
}

#[test]
fn sentence_transformers_settings_are_found_around_a_model_and_beside_an_adapter() {
    let user = User::with(&tiny());
    tiny().write_checkpoint(&user.path("older/0_Transformer")).unwrap();
    user.save_modules("older", "0_Transformer");
    user.save("older/0_Transformer/sentence_bert_config.json", r#"{"max_seq_length": 99}"#);
    assert_eq!(user.key_of("older", "llama.pooling_type"), 3);
    assert_eq!(user.key_of("older", "llama.embedding.max_tokens"), 99);
    user.is_refused(1, "convert older/0_Transformer -o out.gguf", "Name the folder around it");

    user.save("lora/adapter_config.json", r#"{"peft_type": "LORA", "base_model_name_or_path": "tiny"}"#);
    let zeros = |matrix: &str, shape| (format!("{MODULE}.lora_{matrix}.weight"), shape, vec![0.0; WIDTH]);
    user.save_tensors(
        "lora/adapter_model.safetensors",
        &[zeros("A", vec![1, WIDTH]), zeros("B", vec![WIDTH, 1])],
    );
    user.save_modules("lora", "");
    assert_eq!(user.key_of("lora", "llama.pooling_type"), 3);
}

#[test]
fn a_cached_conversion_goes_stale_only_for_settings_that_change_it() {
    const SETTINGS: &str = "tiny/config_sentence_transformers.json";
    let user = User::with(&tiny());
    user.save_modules("tiny", "");
    user.key_of("tiny", "llama.pooling_type");
    let cached = user.kept(".gguf");
    user.save(SETTINGS, r#"{"prompts": {"query": "find: "}, "similarity_fn_name": "cosine"}"#);
    user.save("tiny/vocab.json", "{}");
    assert_eq!((user.key_of("tiny", "llama.embedding.prompt"), user.kept(".gguf")), (Json::Null, cached));
    user.save(SETTINGS, r#"{"prompts": {"query": "find: "}, "default_prompt_name": "query"}"#);
    assert_eq!(user.key_of("tiny", "llama.embedding.prompt"), "find: ");
}

#[test]
fn a_windowed_mistral_is_not_written_for_mlx() {
    let mut mistral = tiny();
    mistral.config["architectures"] = json!(["MistralForCausalLM"]);
    mistral.config["model_type"] = "mistral".into();
    mistral.config["sliding_window"] = 16.into();
    User::with(&mistral).is_refused(1, "convert tiny --format mlx -o out", "`sliding_window`");
}

#[test]
fn named_templates_reach_an_mlx_folder() {
    let user = User::with(&tiny());
    user.save("tiny/chat_template.jinja", "{{ messages[0].content }}");
    user.save("tiny/additional_chat_templates/tool_use.jinja", "Tools. {{ messages[0].content }}");
    user.exits(0, "convert tiny --format mlx -o out");
    let settings: Json = serde_json::from_slice(&user.read("out/tokenizer_config.json")).unwrap();
    let templates = json!([
        { "name": "default", "template": "{{ messages[0].content }}" },
        { "name": "tool_use", "template": "Tools. {{ messages[0].content }}" },
    ]);
    assert_eq!(settings["chat_template"], templates);
    assert!(!user.path("out/chat_template.jinja").exists(), "it would win over the list");
}
