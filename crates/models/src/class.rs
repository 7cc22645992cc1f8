//! The names by which a checkpoint or a GGUF file says what it is.

/// A model class of transformers.
pub struct Class {
    pub name: &'static str,
    pub model_type: &'static str,
    /// `general.architecture` in a GGUF file.
    pub architecture: &'static str,
}

impl Class {
    /// Whether `name` is this class without its head, such as `LlamaModel` for `LlamaForCausalLM`.
    pub(crate) fn is_headless_as(&self, name: &str) -> bool {
        let stem = self.name.split_once("For").map(|(stem, _)| stem);
        stem.and_then(|stem| name.strip_prefix(stem))
            .is_some_and(|rest| ["Model", "TextModel"].contains(&rest))
    }
}
