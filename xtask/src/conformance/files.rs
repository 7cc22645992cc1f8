//! Our GGUF file against llama.cpp's of the same checkpoint.

use std::iter::zip;
use std::path::Path;

use hf2q_formats::gguf::{File, TensorInfo, same_shape};

use crate::Result;

const MOST_SHOWN: usize = 8;

/// Fails unless the two have the same tensors and keys. Counts the tensors.
pub fn require_same(ours: &Path, theirs: &Path) -> Result<usize> {
    let ours = File::open(ours)?;
    let theirs = File::open(theirs)?;
    let differing = [differing_keys(&ours, &theirs), differing_tensors(&ours, &theirs)].concat();
    if !differing.is_empty() {
        let first = differing[..differing.len().min(MOST_SHOWN)].join("\n    ");
        return Err(
            format!("{} differences in {}:\n    {first}", differing.len(), ours.path().display()).into()
        );
    }
    Ok(ours.tensors().len())
}

/// The peer's keys that decide what a model computes, where ours are not the same.
fn differing_keys(ours: &File, theirs: &File) -> Vec<String> {
    let architecture = theirs.metadata().get("general.architecture").and_then(|name| name.as_str());
    let own = format!("{}.", architecture.unwrap_or_default());
    let starts = [&own, "tokenizer.", "general.architecture", "general.file_type", "general.sampling."];
    // For DeepSeek-V4, each converter supplies a template of its own.
    let is_supplied = |key: &str| key == "tokenizer.chat_template" && architecture == Some("deepseek4");
    let compared =
        theirs.metadata().iter().filter(|(key, _)| starts.iter().any(|start| key.starts_with(start)));
    compared
        .filter(|(key, value)| {
            !is_supplied(key) && !is_for_sound(key) && ours.metadata().get(key) != Some(value)
        })
        .map(|(key, value)| {
            let own =
                ours.metadata().get(key).map_or("nothing".into(), |own| format!("{} {own}", own.type_name()));
            format!("{key}: ours {own:.80}, theirs {} {:.80}", value.type_name(), value.to_string())
        })
        .collect()
}

fn differing_tensors(ours: &File, theirs: &File) -> Vec<String> {
    let is_same = |a: &TensorInfo, b: &TensorInfo| {
        let a_bytes = ours.data(a);
        let b_bytes = theirs.data(b);
        // Two implementations of `exp` may differ in the last bit.
        let is_close = a.name.ends_with(".ssm_a") && within_a_bit(a_bytes, b_bytes);
        a.ty == b.ty && same_shape(&a.shape, &b.shape) && (a_bytes == b_bytes || is_close)
    };
    let extra = ours.tensors().iter().filter(|tensor| theirs.tensor(&tensor.name).is_none());
    let differing = theirs.tensors().iter().filter(|b| !is_for_sound(&b.name)).filter_map(|b| {
        match ours.tensor(&b.name) {
            Some(a) if is_same(a, b) => None,
            Some(a) => {
                Some(format!("{}: ours {} {:?}, theirs {} {:?}", a.name, a.ty, a.shape, b.ty, b.shape))
            }
            None => Some(format!("{}: only theirs", b.name)),
        }
    });
    differing.chain(extra.map(|tensor| format!("{}: only ours", tensor.name))).collect()
}

/// Whether a key or a tensor is one of those by which llama.cpp's projector for Gemma 4 12B also hears.
fn is_for_sound(name: &str) -> bool {
    ["clip.has_audio_encoder", "clip.audio.", "mm.a."].iter().any(|start| name.starts_with(start))
}

fn within_a_bit(a: &[u8], b: &[u8]) -> bool {
    zip(a.as_chunks().0, b.as_chunks().0)
        .all(|(a, b)| u32::from_le_bytes(*a).abs_diff(u32::from_le_bytes(*b)) <= 1)
}
