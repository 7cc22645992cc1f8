//! A published `kv_b_proj` holds each head's rows for keys, and then its rows for values. The absorbed form needs them
//! apart, with those for keys transposed. They get the names that mlx-lm has for them.

use hf2q_formats::checkpoint::{Checkpoint, View};
use hf2q_formats::json;
use serde_json::Value as Json;

use crate::Error;
use crate::mlx::whole;

const JOINED: &str = "kv_b_proj.weight";
const KEYS: &str = "embed_q.weight";
const VALUES: &str = "unembed_out.weight";

/// A matrix whose size is not what the config says stays as it is, and is refused later.
pub fn with_split_heads(config: &Json, checkpoint: Checkpoint) -> Result<Checkpoint, Error> {
    let size = |name| json::whole(&config[name]).and_then(|size| u16::try_from(size).ok()).map(usize::from);
    let sizes = ["num_attention_heads", "qk_nope_head_dim", "v_head_dim", "kv_lora_rank"].map(size);
    let [Some(heads @ 1..), Some(keys), Some(values), Some(rank)] = sizes else { return Ok(checkpoint) };
    let mut views = Vec::new();
    let mut transposed = Vec::new();
    for (name, tensor) in checkpoint.tensors() {
        let module = name.strip_suffix(JOINED).filter(|_| tensor.shape == [heads * (keys + values), rank]);
        let Some(module) = module else {
            views.push(whole(name, name.clone(), &tensor.shape));
            continue;
        };
        for (own, first, rows) in [(KEYS, 0, keys), (VALUES, keys, values)] {
            let starts = (0..heads).map(|head| (head * (keys + values) + first) * rank);
            let parts = starts.map(|start| (name.clone(), start..start + rows * rank)).collect();
            views.push(View {
                name: format!("{module}{own}"),
                shape: vec![heads, rows, rank],
                parts,
                add: 0.0,
            });
        }
        transposed.push(format!("{module}{KEYS}"));
    }
    if transposed.is_empty() {
        return Ok(checkpoint);
    }
    Ok(checkpoint.rearranged(views)?.transposed(|name, _| transposed.iter().any(|own| own == name)))
}
