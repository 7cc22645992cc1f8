//! Tells a drafter's file from a model's, and joins it to its target.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hf2q_formats::gguf::{self, Metadata, Value};
use serde_json::Value as Json;

use crate::drafting::wrong_target;
pub use crate::drafting::{BlockStyle, DraftStyle, DraftTarget, Drafting, NEXT_STATE};
pub use crate::linking::{LINK_STATE, Linking, Markov, Selector};
use crate::stores::GgufStore;
use crate::{ARCHITECTURE, Error, class_of, deepseek4, dflash, family_of};

fn setting(metadata: &Metadata, name: &str) -> Option<usize> {
    let key = format!("{}.{name}", metadata.get(ARCHITECTURE)?.as_str()?);
    Some(metadata.get(&key)?.as_f64()? as usize)
}

/// Whether a file holds a model's draft block and none of its layers.
pub(crate) fn is_head_alone(file: &gguf::File) -> bool {
    let has = |part: &str| file.tensors().iter().any(|tensor| tensor.name.contains(part));
    has(".nextn.eh_proj.") && !has("blk.0.")
}

/// Whether a file can only draft for another model.
pub fn is_drafter(file: &gguf::File) -> bool {
    is_head_alone(file) || family_of(file).is_ok_and(|(family, _)| family.is_drafter)
}

/// The same, for the checkpoint with this `config.json`.
pub fn is_drafter_config(config: &Json) -> bool {
    class_of(config).is_ok_and(|(family, _)| family.is_drafter)
}

/// The drafter in a file, which may be the target's own. `None` if it has none.
pub fn attach(file: &Arc<gguf::File>, target: DraftTarget) -> Result<Option<Drafting>, Error> {
    let (family, keys) = family_of(file)?;
    family.attach.map_or(Ok(None), |attach| attach(keys, &GgufStore::new(file)?, target))
}

/// For a checkpoint whose draft block goes into a file of its own: the config that describes that file.
pub fn head_config<'a>(config: &Json, mut tensors: impl Iterator<Item = &'a str>) -> Option<Json> {
    let (_, class) = class_of(config).ok()?;
    let has_head = class.architecture == deepseek4::HEAD.architecture && tensors.any(deepseek4::marks_head);
    has_head.then(|| {
        let mut head = config.clone();
        head["architectures"] = Json::from([deepseek4::HEAD.name]);
        head
    })
}

/// Where the head of a model is kept, if it has a file of its own: `mtp-NAME.gguf` beside `NAME.gguf`.
pub fn head_path(model: &Path) -> PathBuf {
    let name = model.file_name().unwrap_or_default().to_string_lossy();
    let whole = gguf::split_name(&name).map_or_else(|| name.to_string(), |(stem, ..)| format!("{stem}.gguf"));
    model.with_file_name(format!("mtp-{whole}"))
}

/// Gives a drafter's file its target's tokenizer, and the other keys by which llama.cpp follows the target.
pub fn adopt_target(own: &mut Metadata, target: &Metadata) -> Result<(), Error> {
    let architecture =
        |metadata: &Metadata| metadata.get(ARCHITECTURE).and_then(Value::as_str).unwrap_or("").to_owned();
    let kind = architecture(own);
    let target_kind = architecture(target);
    let hidden = setting(target, "embedding_length").unwrap_or(0);
    let wanted = ["embedding_length_out", "embedding_length"].map(|name| setting(own, name));
    if !wanted.contains(&Some(hidden)) {
        let wanted = wanted.into_iter().flatten().next().unwrap_or(0);
        return Err(wrong_target(format!("a hidden size of {wanted}, and the model's is {hidden}")));
    }
    for (key, value) in target.iter().filter(|(key, _)| key.starts_with("tokenizer.")) {
        if *key != *dflash::MASK_TOKEN || own.get(key).is_none() {
            own.set(key, value.clone());
        }
    }
    if kind != "dflash" {
        return Ok(());
    }
    if setting(own, "embedding_scale").is_none()
        && let Some(scale) = dflash::embedding_scale(&target_kind, hidden)
    {
        own.set("dflash.embedding_scale", scale);
    }
    if target.get(&format!("{target_kind}.rope.dimension_sections")).is_some() {
        let pairs = setting(own, "attention.key_length").unwrap_or(0) as i32 / 2;
        own.set("dflash.rope.dimension_sections", vec![pairs, 0, 0, 0]);
    }
    Ok(())
}
