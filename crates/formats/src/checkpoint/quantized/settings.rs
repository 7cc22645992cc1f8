//! What a checkpoint's JSON files say of its quantization, where the tensors' shapes cannot.

use serde_json::Value as Json;

use crate::Error;
use crate::checkpoint::files::{Files, read_json};
use crate::checkpoint::layout::{AWQ_CONFIG, GPTQ_CONFIG, MODELOPT_CONFIG};

const METHODS: [&str; 9] = [
    "fp8",
    "mxfp8",
    "fbgemm_fp8",
    "mxfp4",
    "gptq",
    "awq",
    "compressed-tensors",
    "modelopt",
    "modelopt_mixed",
];

#[derive(Default)]
pub struct QuantSettings(Json);

/// A positive size. `-1` and `null` stand for none.
fn size(value: &Json) -> Option<usize> {
    crate::json::whole(value).filter(|size| (1..=u32::MAX.into()).contains(size)).map(|size| size as usize)
}

impl QuantSettings {
    pub fn read(files: &dyn Files) -> Result<QuantSettings, Error> {
        let config: Json = read_json(files, "config.json")?.unwrap_or_default();
        let places = [&config, &config["text_config"]];
        let keys = ["quantization", "quantization_config", "compression_config"];
        if let Some(found) =
            keys.iter().flat_map(|key| places.map(|place| &place[key])).find(|found| found.is_object())
        {
            return Ok(QuantSettings(found.clone()));
        }
        for name in [MODELOPT_CONFIG, GPTQ_CONFIG, AWQ_CONFIG] {
            if let Some(found) = read_json::<Json>(files, name)? {
                return Ok(QuantSettings(found.get("quantization").unwrap_or(&found).clone()));
            }
        }
        Ok(QuantSettings::default())
    }

    /// The first of these keys that holds text, in lower case.
    fn text(&self, keys: &[&str]) -> Option<String> {
        keys.iter().find_map(|key| self.0[key].as_str()).map(str::to_lowercase)
    }

    /// The name of what makes this quantization unreadable, if something does.
    pub fn unsupported(&self) -> Option<String> {
        let method = self.text(&["quant_method"]).filter(|method| !METHODS.contains(&method.as_str()));
        let format = self.text(&["format"]).filter(|format| format.starts_with("mxfp6") || format == "lut-b");
        let sparse = self.0["sparsity_config"]["format"].as_str().filter(|format| *format != "dense");
        let transforms = self.0["transform_config"]["config_groups"].as_object().into_iter().flatten();
        let mut places = transforms.flat_map(|(_, group)| group["apply"].as_array().into_iter().flatten());
        let rotates =
            places.any(|place| place["location"].as_str().is_some_and(|at| !at.starts_with("weight")));
        let layout = sparse.or(rotates.then_some("transforms at run time"));
        method.or(format).or(layout.map(str::to_owned))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_null()
    }

    /// Whether every matrix of eight-bit floats must have scales.
    pub fn has_tiles(&self) -> bool {
        self.0["weight_block_size"].is_array()
    }

    /// The way in which GPTQ's or AWQ's words are laid out.
    pub fn word_layout(&self) -> Option<String> {
        let marlin = self.0["is_marlin_format"] == true;
        // GPTQModel keeps its own version under `version`.
        let version =
            self.text(&["version"]).filter(|version| !version.starts_with(|c: char| c.is_ascii_digit()));
        marlin
            .then(|| "marlin".into())
            .or(self.text(&["checkpoint_format"]))
            .or(version)
            .or(self.text(&["format"]))
    }

    fn groups(&self) -> impl Iterator<Item = &Json> {
        let groups = self.0["config_groups"].as_object().into_iter().flatten();
        groups.map(|(_, group)| &group["weights"])
    }

    /// The bits and the group size of each of compressed-tensors' groups of integers.
    pub fn integer_codes(&self) -> Vec<(usize, Option<usize>)> {
        let integers = self.groups().filter(|weights| weights["type"] != "float");
        let codes =
            integers.filter_map(|weights| Some((size(&weights["num_bits"])?, size(&weights["group_size"]))));
        codes.filter(|(bits, _)| *bits <= 8).collect()
    }

    /// The rows and columns of each kind of tile that may share a scale.
    pub fn tiles(&self) -> Vec<(usize, usize)> {
        let tile = |sizes: &Json| Some((size(&sizes[0])?, size(&sizes[1])?));
        let group = |settings: &Json| Some((1, size(&settings["group_size"])?));
        let of_groups = self.groups().flat_map(|weights| [tile(&weights["block_structure"]), group(weights)]);
        let usual = (self.0["quant_method"] == "fp8").then_some((128, 128));
        [tile(&self.0["weight_block_size"]), group(&self.0), usual]
            .into_iter()
            .chain(of_groups)
            .flatten()
            .collect()
    }

    /// The bits and the group size of one of MLX's modules.
    pub fn mlx_codes(&self, module: &str) -> Option<(usize, usize)> {
        let own = |key: &str| size(&self.0[module][key]).or(size(&self.0[key]));
        Some((own("bits")?, own("group_size")?))
    }
}
