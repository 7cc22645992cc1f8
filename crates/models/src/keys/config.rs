//! Brings the spellings of a `config.json` to one form.

use serde_json::{Map, Value as Json};

pub const ROPE: &str = "rope_parameters";

/// The value at a dotted path, or null.
pub fn at<'j>(json: &'j Json, path: &str) -> &'j Json {
    path.split('.').fold(json, |json, name| &json[name])
}

/// The language model's settings at the top, and those of its rope under [`ROPE`].
pub fn gathered(json: &Json) -> Json {
    let mut config = json.as_object().cloned().unwrap_or_default();
    for (name, value) in json["text_config"].as_object().into_iter().flatten() {
        // The outer model owns the output head.
        if name != "tie_word_embeddings" || json[name].is_null() {
            config.insert(name.clone(), value.clone());
        }
    }
    gather_rope(&mut config);
    config.into()
}

/// Older spellings rank as they do in transformers.
fn gather_rope(config: &mut Map<String, Json>) {
    let mut take = |name: &str| config.shift_remove(name).unwrap_or_default();
    let given = [take("rope_scaling"), take(ROPE)];
    let mut objects = given.iter().filter_map(Json::as_object);
    let mut rope = objects.find(|rope| !rope.is_empty()).cloned().unwrap_or_default();
    let fallbacks = [
        ("rope_type", rope.shift_remove("type").unwrap_or_default()),
        ("rope_theta", take("rope_theta")),
        ("partial_rotary_factor", take("partial_rotary_factor")),
    ];
    for (name, fallback) in fallbacks {
        if rope.get(name).is_none_or(Json::is_null) {
            rope.insert(name.into(), fallback);
        }
    }
    let original = take("original_max_position_embeddings");
    if !original.is_null() {
        rope.insert("original_max_position_embeddings".into(), original);
    }
    config.insert(ROPE.into(), rope.into());
}

/// Whether code that hf2q does not know may read the settings: the checkpoint's own, or another model type's.
pub fn has_other_readers(json: &Json, model_type: &str) -> bool {
    fn stem(name: &str) -> &str {
        name.trim_end_matches("_text").trim_end_matches("_mtp")
    }
    let mut own_classes = json["auto_map"].as_object().into_iter().flatten();
    let has_own_code = own_classes.any(|(class, _)| class.starts_with("AutoModel"));
    has_own_code || json["model_type"].as_str().is_some_and(|given| stem(given) != stem(model_type))
}
