//! The `general.*` keys that say what a model is, and how its makers would have it sampled.

use hf2q_formats::gguf::Metadata;
use hf2q_formats::json;
use serde_json::Value as Json;

use crate::Result;
use crate::folder::{Folder, GENERATION_CONFIG};

pub fn describe(folder: &Folder, parameters: u64, metadata: &mut Metadata) -> Result<()> {
    metadata.set("general.type", "model");
    if let Some(path) = folder.file(GENERATION_CONFIG) {
        sampling(&json::read(&path)?, metadata);
    }
    metadata.set("general.name", folder.name.replace('-', " "));
    metadata.set("general.size_label", size_label(parameters));
    Ok(())
}

fn sampling(generation: &Json, metadata: &mut Metadata) {
    if let Some(top_k) = generation["top_k"].as_i64().and_then(|k| i32::try_from(k).ok()) {
        metadata.set("general.sampling.top_k", top_k);
    }
    let numbers = [
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("temperature", "temp"),
        ("repetition_penalty", "penalty_repeat"),
    ];
    for (name, key) in numbers {
        if let Some(value) = generation[name].as_f64() {
            metadata.set(format!("general.sampling.{key}"), value as f32);
        }
    }
    // GGUF has no other way to say that the model is meant to be greedy.
    if generation["do_sample"] == false {
        metadata.set("general.sampling.temp", 0.0_f32);
    }
}

/// At least two digits and a unit, such as `135M` or `1.7B`.
fn size_label(parameters: u64) -> String {
    let units = [(1e12, "T"), (1e9, "B"), (1e6, "M")];
    let (unit, letter) = units.into_iter().find(|(unit, _)| parameters as f64 > *unit).unwrap_or((1e3, "K"));
    let count = parameters as f64 / unit;
    format!("{count:.*}{letter}", usize::from(count.round() < 10.0))
}
