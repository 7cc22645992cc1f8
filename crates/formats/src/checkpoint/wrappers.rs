//! Training wraps a model's modules, and a state dictionary that is saved from it keeps the wrappers' names.

/// Those of torch.compile, FSDP, activation checkpointing and PEFT, which may stand anywhere in a name.
const ANYWHERE: [&str; 5] =
    ["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module", "base_layer"];
/// Those of DDP and DeepSpeed, PEFT, TRL and sentence-transformers, around the whole model.
const OUTERMOST: [&str; 6] =
    ["module.", "base_model.model.", "pretrained_model.", "0.auto_model.", "auto_model.", "0.model."];
/// Lightning's module, and some versions of transformers, repeat these.
const REPEATED: [&str; 2] = ["model", "language_model"];

/// The name that a tensor has in the model itself.
pub fn unwrapped(name: &str) -> String {
    let parts: Vec<_> = name.split('.').filter(|part| !ANYWHERE.contains(part)).collect();
    let joined = parts.join(".");
    let mut inner = joined.as_str();
    while let Some(rest) = OUTERMOST.iter().find_map(|wrapper| inner.strip_prefix(wrapper)) {
        inner = rest;
    }
    let mut parts: Vec<_> = inner.split('.').collect();
    parts.dedup_by(|part, before| part == before && REPEATED.contains(part));
    // Under Lightning, the head lies beside the doubled name.
    if parts.starts_with(&["model", "lm_head"]) {
        parts.remove(0);
    }
    parts.join(".")
}
