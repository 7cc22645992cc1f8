//! Why a recipe cannot be read, or cannot be used for a model.

use hf2q_quant::BlockType;

#[derive(Debug, thiserror::Error)]
pub enum RecipeError {
    #[error("`{name}` is not a preset. Use one of {presets}")]
    UnknownPreset { name: String, presets: String },

    #[error("cannot use `{text}`: {reason}. An example is `ffn_down=q6_k`")]
    BadOverride { text: String, reason: String },

    #[error(
        "{preset} is for mixtures of experts, and this model is dense. Use another preset, such as q4_k_m"
    )]
    NotAMixture { preset: &'static str },

    #[error(
        "`{tensor}` has rows of {columns}, which {ty}'s blocks of {} do not divide. Use another preset, or give \
         such tensors another type with `--tensor-type`",
        .ty.block_len()
    )]
    NoFallback { tensor: String, columns: usize, ty: BlockType },
}

impl RecipeError {
    /// Whether the fault is in the command line alone.
    pub fn is_usage(&self) -> bool {
        matches!(self, RecipeError::UnknownPreset { .. } | RecipeError::BadOverride { .. })
    }
}
