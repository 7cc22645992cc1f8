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
        values.iter_mut().enumerate().for_each(|(index, value)| *value = change(index, *value));
        tiny().write_checkpoint(&self.path("plain")).unwrap();
        self.save_tensors("plain/model.safetensors", &tensors);
        self.exits(0, "convert plain --quant f32 -o plain.gguf");
        self.exits(0, &format!("convert {source} --quant f32 -o source.gguf"));
        self.exits(0, "diff plain.gguf source.gguf");
    }
}

#[test]
fn a_quantized_matrix_is_decoded_from_whichever_file_the_index_names() {
    let (user, code) = (User::with(&tiny()), |index: usize| (index * 7 % 251) as i8);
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
    let (user, ramp) = (User::with(&tiny()), (0..WIDTH).map(|index| index as f32 / 64.0).collect());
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
