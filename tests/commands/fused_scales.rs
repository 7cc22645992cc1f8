//! A mixture in NVFP4, whose matrices each have a scale beside their blocks.

use hf2q_fixtures::{Tiny, VOCAB_SIZE};
use serde_json::{Map, json};

use crate::tiny::{merged, tiny};
use crate::{Json, User};

const WIDTH: usize = 64;
const EXPERTS: usize = 3;

#[derive(Default)]
struct Shard {
    header: Map<String, Json>,
    data: Vec<u8>,
}

impl Shard {
    fn add(&mut self, name: String, ty: &str, shape: &[usize], bytes: impl IntoIterator<Item = u8>) {
        let start = self.data.len();
        self.data.extend(bytes);
        self.header
            .insert(name, json!({"dtype": ty, "shape": shape, "data_offsets": [start, self.data.len()]}));
    }

    /// One expert's matrix, as ModelOpt saves it.
    fn add_nvfp4(&mut self, module: &str, seed: usize) {
        let codes = (0..WIDTH * WIDTH / 2).map(|index| ((index + seed) * 37 % 251) as u8);
        self.add(format!("{module}.weight"), "U8", &[WIDTH, WIDTH / 2], codes);
        let scales = (0..WIDTH * WIDTH / 16).map(|index| 0x30 + (index % 9) as u8);
        self.add(format!("{module}.weight_scale"), "F8_E4M3", &[WIDTH, WIDTH / 16], scales);
        self.add(format!("{module}.weight_scale_2"), "F32", &[], (0.01 * (seed + 1) as f32).to_le_bytes());
    }

    fn bytes(self) -> Vec<u8> {
        let header = Json::from(self.header).to_string();
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &self.data].concat()
    }
}

#[test]
fn gemmas_experts_keep_their_blocks_and_their_values() {
    let own = json!({"vocab_size": VOCAB_SIZE, "hidden_size": WIDTH, "moe_intermediate_size": WIDTH, "num_experts": EXPERTS});
    let model = Tiny { config: merged(tiny("gemma4-moe"), own), ..Tiny::default() };
    let user = User::with(&model);
    let mut shard = Shard::default();
    for (name, shape, mut values) in model.tensors().unwrap() {
        if let Some(experts) = name.strip_suffix("experts.down_proj") {
            for (seed, matrix) in ["gate", "up", "down"].repeat(EXPERTS).into_iter().enumerate() {
                shard.add_nvfp4(&format!("{experts}experts.{}.{matrix}_proj", seed / 3), seed);
            }
        } else if !name.contains(".experts.") {
            if name.ends_with("per_expert_scale") {
                values = vec![0.25, 1.0, 4.0];
            }
            shard.add(name, "F32", &shape, values.into_iter().flat_map(f32::to_le_bytes));
        }
    }
    std::fs::write(user.path("tiny/model.safetensors"), shard.bytes()).unwrap();

    let made = user.json("convert tiny -o kept.gguf");
    assert_eq!(made["preset"], "copy");
    let is_experts = |tensor: &&Json| tensor["name"].as_str().unwrap().ends_with("_exps.weight");
    let types: Vec<_> =
        made["tensors"].as_array().unwrap().iter().filter(is_experts).map(|t| &t["type"]).collect();
    assert_eq!(types, ["nvfp4"; 6]);

    // In f32 the scales are multiplied into the weights.
    user.exits(0, "convert tiny:f32 -o plain.gguf");
    let run = "--device reference --kv-type f32 --tokens 1,2,3,4,5,6";
    user.exits(0, &format!("parity plain.gguf {run} --dump plain"));
    user.exits(0, &format!("parity kept.gguf {run} --against plain"));
}
