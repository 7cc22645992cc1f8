//! The presets: `llama-quantize`'s, under its names, and the APEX tiers.

use std::fmt;
use std::str::FromStr;

use hf2q_formats::gguf::{Metadata, Value};
use hf2q_quant::BlockType;

use super::error::RecipeError;

/// The key of a file's [`Preset::file_type`].
pub const FILE_TYPE: &str = "general.file_type";
/// The key of the preset's name, or `fit`.
pub const RECIPE: &str = "hf2q.recipe";

/// Weights fit if they leave a fifth of the memory for the KV cache and the buffers.
pub fn room_for_weights(memory: u64) -> u64 {
    memory / 5 * 4
}

/// Whether a model with these tensors, each a name and its bytes, is a mixture that runs in `memory` once its experts
/// and tables are left in the host's memory or on disk. Half of the room is for its cache of experts.
pub fn runs_with_expert_cache<'a>(tensors: impl Iterator<Item = (&'a str, u64)>, memory: u64) -> bool {
    let (experts, others): (Vec<_>, Vec<_>) = tensors.partition(|(name, _)| name.contains("_exps"));
    let held: u64 =
        others.iter().filter(|(name, _)| !name.contains("token_embd")).map(|(_, bytes)| bytes).sum();
    !experts.is_empty() && held <= room_for_weights(memory) / 2
}

macro_rules! presets {
    ($($variant:ident: $name:literal, $base:ident, $file_type:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Preset {
            $($variant,)*
        }

        impl Preset {
            /// From the most faithful to the smallest, and then those for special models.
            pub const ALL: [Preset; [$($name),*].len()] = [$(Preset::$variant),*];

            const fn row(self) -> (&'static str, BlockType, u32) {
                match self {
                    $(Preset::$variant => ($name, BlockType::$base, $file_type),)*
                }
            }
        }
    };
}

// The name, the type of most matrices, and `general.file_type`. APEX has no numbers, and borrows the nearest.
presets! {
    F32:           "f32",             F32,    0;
    F16:           "f16",             F16,    1;
    BF16:          "bf16",            BF16,   32;
    Q8_0:          "q8_0",            Q8_0,   7;
    Q6K:           "q6_k",            Q6K,    18;
    Q5_1:          "q5_1",            Q5_1,   9;
    Q5KM:          "q5_k_m",          Q5K,    17;
    Q5KS:          "q5_k_s",          Q5K,    16;
    Q5_0:          "q5_0",            Q5_0,   8;
    Q4_1:          "q4_1",            Q4_1,   3;
    Q4KM:          "q4_k_m",          Q4K,    15;
    Q4KS:          "q4_k_s",          Q4K,    14;
    IQ4NL:         "iq4_nl",          IQ4NL,  25;
    Q4_0:          "q4_0",            Q4_0,   2;
    IQ4XS:         "iq4_xs",          IQ4XS,  30;
    Q3KL:          "q3_k_l",          Q3K,    13;
    Q3KM:          "q3_k_m",          Q3K,    12;
    IQ3M:          "iq3_m",           IQ3S,   27;
    IQ3S:          "iq3_s",           IQ3S,   26;
    Q3KS:          "q3_k_s",          Q3K,    11;
    IQ3XS:         "iq3_xs",          IQ3S,   22;
    IQ3XXS:        "iq3_xxs",         IQ3XXS, 23;
    Q2K:           "q2_k",            Q2K,    10;
    Q2KS:          "q2_k_s",          Q2K,    21;
    IQ2M:          "iq2_m",           IQ2S,   29;
    IQ2S:          "iq2_s",           IQ2XS,  28;
    IQ2XS:         "iq2_xs",          IQ2XS,  20;
    IQ2XXS:        "iq2_xxs",         IQ2XXS, 19;
    IQ1M:          "iq1_m",           IQ1M,   31;
    IQ1S:          "iq1_s",           IQ1S,   24;
    Q2_0:          "q2_0",            Q2_0,   41;
    TQ2_0:         "tq2_0",           TQ2_0,  37;
    TQ1_0:         "tq1_0",           TQ1_0,  36;
    Q1_0:          "q1_0",            Q1_0,   40;
    Mxfp4Moe:      "mxfp4_moe",       MXFP4,  38;
    ApexBalanced:  "apex-balanced",   Q5K,    17;
    ApexIBalanced: "apex-i-balanced", Q5K,    17;
    ApexQuality:   "apex-quality",    IQ4XS,  30;
    ApexIQuality:  "apex-i-quality",  IQ4XS,  30;
    ApexCompact:   "apex-compact",    Q3K,    12;
    ApexICompact:  "apex-i-compact",  Q3K,    12;
    ApexMini:      "apex-mini",       IQ2S,   29;
    ApexNano:      "apex-nano",       IQ2XXS, 19;
    ApexMicro:     "apex-micro",      IQ1M,   31;
    Copy:          "copy",            F32,    0;
}

impl Preset {
    pub const fn name(self) -> &'static str {
        self.row().0
    }

    pub(crate) const fn base_type(self) -> BlockType {
        self.row().1
    }

    /// The number that a GGUF file keeps under `general.file_type`. Under `copy` a file keeps its source's.
    pub const fn file_type(self) -> u32 {
        self.row().2
    }

    /// The preset that a file was made with: the one that hf2q recorded, or else the one of its file type.
    pub fn of_file(metadata: &Metadata) -> Option<Preset> {
        let file_type = metadata.get(FILE_TYPE)?.as_u64()?;
        let recorded = metadata.get(RECIPE).and_then(Value::as_str).and_then(|name| name.parse().ok());
        let mut presets = recorded.filter(|preset| *preset != Preset::Copy).into_iter().chain(Preset::ALL);
        presets.find(|preset| u64::from(preset.file_type()) == file_type)
    }

    /// The type of every matrix, if the preset is f32, f16 or bf16.
    pub(crate) fn float_type(self) -> Option<BlockType> {
        matches!(self, Preset::F32 | Preset::F16 | Preset::BF16).then(|| self.base_type())
    }

    /// Those that are chosen unasked, the best first.
    pub fn automatic() -> impl Iterator<Item = Preset> {
        [Preset::Q8_0, Preset::Q6K, Preset::Q5KM, Preset::Q4KM, Preset::Q4_0].into_iter()
    }

    /// The default for a source whose codes have this many bits. It is no wider than they are.
    pub(crate) fn for_codes_of(bits: u8) -> Preset {
        match bits {
            ..=2 => Preset::Q2K,
            3 => Preset::Q3KM,
            4 => Preset::Q4KM,
            5 => Preset::Q5KM,
            6 | 7 => Preset::Q6K,
            8.. => Preset::Q8_0,
        }
    }
}

impl fmt::Display for Preset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Preset {
    type Err = RecipeError;

    /// Any letter case will do, `-` and `_` are alike, and `q3_k`, `q4_k` and `q5_k` mean the `_m` presets.
    fn from_str(text: &str) -> Result<Preset, RecipeError> {
        let plain = |name: &str| name.trim().to_ascii_lowercase().replace('-', "_");
        let wanted = match plain(text) {
            alias if ["q3_k", "q4_k", "q5_k"].contains(&alias.as_str()) => alias + "_m",
            name => name,
        };
        let found = Preset::ALL.into_iter().find(|preset| plain(preset.name()) == wanted);
        found.ok_or_else(|| RecipeError::UnknownPreset {
            name: text.to_owned(),
            presets: Preset::ALL.map(Preset::name).join(", "),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_people_write_them() {
        for preset in Preset::ALL {
            assert_eq!(preset.name().to_uppercase().parse().ok(), Some(preset));
        }
        let others =
            [("Q3_K", Preset::Q3KM), ("q2_k", Preset::Q2K), ("apex_i_quality", Preset::ApexIQuality)];
        for (text, preset) in others {
            assert_eq!(text.parse().ok(), Some(preset), "{text}");
        }
        for text in ["iq2", "iq3", "q4", "apex", ""] {
            assert!(text.parse::<Preset>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_recorded_recipe_counts_until_another_tool_changes_the_file_type() {
        let cases = [
            (12_u32, "apex-compact", Preset::ApexCompact),
            (2, "q8_0", Preset::Q4_0),
            (0, "copy", Preset::F32),
        ];
        for (file_type, recipe, expected) in cases {
            let mut metadata = Metadata::default();
            metadata.set(FILE_TYPE, file_type);
            metadata.set(RECIPE, recipe);
            assert_eq!(Preset::of_file(&metadata), Some(expected));
        }
    }
}
