//! `--layers`: a config with another depth, and with its settings for each layer to match.

use hf2q_formats::json::whole;
use serde_json::{Map, Value as Json};

use super::folder::text_settings;

/// The names of the depth.
const COUNTS: [&str; 2] = ["num_hidden_layers", "n_layer"];
/// The lists that have an item for each layer, and perhaps more for the drafting blocks after them.
const LISTS: [&str; 5] =
    ["layer_types", "layers_block_type", "mlp_layer_types", "attn_type_list", "compress_ratios"];
/// A text with a letter for each layer.
const PATTERN: &str = "hybrid_override_pattern";
/// How many of the last layers read an earlier one's keys and values.
const SHARING: &str = "num_kv_shared_layers";

pub fn set_depth(config: &mut Json, layers: usize) {
    let Some(settings) = text_settings(config) else { return };
    let old = COUNTS.iter().find_map(|key| whole(settings.get(*key)?)).map(|old| old as usize);
    let named: Vec<_> = COUNTS.into_iter().filter(|key| settings.contains_key(*key)).collect();
    for key in if named.is_empty() { &COUNTS[..1] } else { &named } {
        settings.insert((*key).into(), layers.into());
    }
    for key in LISTS {
        if let Some(Json::Array(items)) = settings.get_mut(key) {
            let (trunk, drafting) = items.split_at(old.unwrap_or(usize::MAX).min(items.len()));
            *items = trunk.iter().cycle().take(layers).chain(drafting).cloned().collect();
        }
    }
    if let Some(Json::String(letters)) = settings.get_mut(PATTERN) {
        *letters = letters.chars().cycle().take(layers).collect();
    }
    if let Some(Json::Object(by_layer)) = settings.get_mut("per_layer_config") {
        by_layer.retain(|layer, _| layer.parse().is_ok_and(|layer: usize| layer < layers));
    }
    if let Some(old) = old
        && let Some(sharing) = settings.get(SHARING).and_then(whole)
    {
        let scaled = (sharing as usize).saturating_mul(layers) / old.max(1);
        let unshared =
            if scaled == 0 { layers } else { end_of_pattern(settings, layers.saturating_sub(scaled)) };
        settings.insert(SHARING.into(), layers.saturating_sub(unshared).into());
    }
}

/// The depth near `wanted` at which the pattern of layers ends. llama.cpp takes the last two unshared layers
/// for one of each kind.
fn end_of_pattern(settings: &Map<String, Json>, wanted: usize) -> usize {
    let kinds = settings.get(LISTS[0]).and_then(Json::as_array).map_or(&[][..], Vec::as_slice);
    let ends = || (1..=kinds.len()).filter(|end| kinds[end - 1] != kinds[0]);
    ends().rfind(|end| *end <= wanted).or(ends().next()).unwrap_or(usize::MAX)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn settings_for_each_layer_follow_the_depth() {
        let sliding = |layers, kinds: &str, sharing| {
            let kinds: Vec<_> = kinds.chars().collect();
            json!({ "text_config": { "num_hidden_layers": layers, "layer_types": kinds, SHARING: sharing } })
        };
        let compressed =
            |layers, ratios: &[u32]| json!({ "num_hidden_layers": layers, "compress_ratios": ratios });
        let cases = [
            ("both kinds keep their own state", sliding(9, "ssfssfssf", 6), 4, sliding(4, "ssfs", 1)),
            ("sharing starts after a whole pattern", sliding(9, "ssfssfssf", 3), 7, sliding(7, "ssfssfs", 4)),
            ("deeper", sliding(3, "ssf", 0), 7, sliding(7, "ssfssfs", 0)),
            (
                "the drafting block's item stays last",
                compressed(3, &[4, 128, 4, 0]),
                2,
                compressed(2, &[4, 128, 0]),
            ),
            ("letters", json!({ "n_layer": 3, PATTERN: "M*E" }), 4, json!({ "n_layer": 4, PATTERN: "M*EM" })),
            ("another spelling", json!({ "n_layer": 12 }), 2, json!({ "n_layer": 2 })),
        ];
        for (why, mut config, layers, expected) in cases {
            set_depth(&mut config, layers);
            assert_eq!(config, expected, "{why}");
        }
    }
}
