//! The presets, under `llama-quantize`'s names.

use std::fmt;
use std::str::FromStr;

use hf2q_quant::BlockType;

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Preset {
    F32,
    F16,
    BF16,
    Q8_0,
    Q6K,
    Q5KM,
    Q4KM,
    Q4_0,
}

impl Preset {
    /// From the most faithful to the smallest.
    pub const ALL: [Preset; 8] = {
        use Preset::*;
        [F32, F16, BF16, Q8_0, Q6K, Q5KM, Q4KM, Q4_0]
    };

    /// The name, the type of most matrices, and `general.file_type`.
    const fn row(self) -> (&'static str, BlockType, u32) {
        match self {
            Preset::F32 => ("f32", BlockType::F32, 0),
            Preset::F16 => ("f16", BlockType::F16, 1),
            Preset::BF16 => ("bf16", BlockType::BF16, 32),
            Preset::Q8_0 => ("q8_0", BlockType::Q8_0, 7),
            Preset::Q6K => ("q6_k", BlockType::Q6K, 18),
            Preset::Q5KM => ("q5_k_m", BlockType::Q5K, 17),
            Preset::Q4KM => ("q4_k_m", BlockType::Q4K, 15),
            Preset::Q4_0 => ("q4_0", BlockType::Q4_0, 2),
        }
    }

    pub const fn name(self) -> &'static str {
        self.row().0
    }

    pub(crate) const fn base_type(self) -> BlockType {
        self.row().1
    }

    /// The number that a GGUF file keeps under `general.file_type`.
    pub const fn file_type(self) -> u32 {
        self.row().2
    }

    /// Those that are chosen unasked, the best first.
    pub(crate) fn automatic() -> impl Iterator<Item = Preset> {
        Preset::ALL.into_iter().filter(|preset| !preset.base_type().is_float())
    }
}

impl fmt::Display for Preset {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Preset {
    type Err = Error;

    /// Any letter case will do, and `q4_k` and `q5_k` mean the `_m` presets.
    fn from_str(text: &str) -> Result<Preset, Error> {
        let wanted = text.to_ascii_lowercase().replace('-', "_");
        let named =
            |preset: &Preset| preset.name() == wanted || preset.name().strip_suffix("_m") == Some(&wanted);
        Preset::ALL.into_iter().find(named).ok_or_else(|| Error::UnknownPreset { name: text.to_owned() })
    }
}
