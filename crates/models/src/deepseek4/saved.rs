//! transformers saves DeepSeek-V4's config under names of its own. They become the publisher's again.

use serde_json::Value as Json;

use crate::Error;
use crate::keys::{Keys, MAX_LAYERS};

/// Each kind of layer that compresses, its ratio, and the older name of that ratio.
const COMPRESSED: [(&str, usize, &str); 2] = [
    ("compressed_sparse_attention", 4, "compress_rate_csa"),
    ("heavily_compressed_attention", 128, "compress_rate_hca"),
];

pub fn respell(k: &mut Keys) -> Result<(), Error> {
    ratios(k)?;
    hashed_layers(k)?;
    ropes(k)?;
    if let Some(share) = k.config_only::<f32>("rope_parameters.partial_rotary_factor")? {
        let head_dim: usize = k.config_only("head_dim")?.unwrap_or(0);
        k.replace("qk_rope_head_dim", (head_dim as f32 * share) as usize);
    }
    Ok(())
}

fn ratios(k: &mut Keys) -> Result<(), Error> {
    for (kind, ratio, older) in COMPRESSED {
        k.require(&format!("compress_rates.{kind}"), "", ratio)?;
        k.require(older, "", ratio)?;
    }
    k.pass_over("compress_rates", "");
    let Some(kinds) = k.config_only::<Vec<String>>("layer_types")? else { return Ok(()) };
    let mut ratios = Vec::new();
    for kind in kinds {
        ratios.push(match COMPRESSED.iter().find(|(known, ..)| *known == kind) {
            Some((_, ratio, _)) => *ratio,
            None if kind == "sliding_attention" => 0,
            None => return Err(k.uncomputed("layer_types", "", kind)),
        });
    }
    // The publisher's list goes on with the draft blocks, which have only a window.
    let draft_blocks: usize = k.config_only("num_nextn_predict_layers")?.unwrap_or(1);
    ratios.extend(vec![0; draft_blocks.min(MAX_LAYERS)]);
    k.replace("compress_ratios", ratios);
    Ok(())
}

/// A GGUF file can only count them, so they must come first.
fn hashed_layers(k: &mut Keys) -> Result<(), Error> {
    const KINDS: &str = "mlp_layer_types";
    let Some(kinds) = k.config_only::<Vec<String>>(KINDS)? else { return Ok(()) };
    let hashed = kinds.iter().take_while(|kind| *kind == "hash_moe").count();
    if let Some(kind) = kinds[hashed..].iter().find(|kind| *kind != "moe") {
        return Err(k.uncomputed(KINDS, "", format!("{kind:?} after layer {hashed}")));
    }
    k.replace("num_hash_layers", hashed);
    Ok(())
}

/// The publisher gives one scaling, which is that of the layers that compress, and a base for each kind.
fn ropes(k: &mut Keys) -> Result<(), Error> {
    let Json::Object(mut rope) = k.raw("rope_parameters.compress").clone() else { return Ok(()) };
    k.require("rope_parameters.main.rope_type", "", "default".to_owned())?;
    if let Some(share) = k.config_only::<f32>("rope_parameters.main.partial_rotary_factor")? {
        k.require("rope_parameters.compress.partial_rotary_factor", "", share)?;
    }
    k.respell("rope_parameters.main.rope_theta", "rope_parameters.rope_theta");
    let main_base = k.raw("rope_parameters.main.rope_theta").clone();
    if let Some(base) = rope.insert("rope_theta".into(), main_base) {
        k.replace("compress_rope_theta", base);
    }
    if let Some(kind) = rope.shift_remove("type") {
        rope.entry("rope_type").or_insert(kind);
    }
    k.replace("rope_parameters", rope);
    Ok(())
}
