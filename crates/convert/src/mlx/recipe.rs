//! What `--quant` and `--group-size` mean for an MLX folder.

use std::fmt;

use hf2q_quant::BlockType;
use hf2q_quant::mlx::Affine;

use crate::recipe::Preset;
use crate::{Error, Result};

const USUAL_GROUP: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MlxRecipe {
    Quantized(Affine),
    Float(BlockType),
}

impl MlxRecipe {
    /// Reads `4`, `q4`, `4bit`, `mlx4`, `q4_g32`, a GGUF preset for its bits, or a float type. The
    /// default is 4 bits in groups of 64.
    pub fn parse(quant: Option<&str>, group: Option<usize>) -> Result<MlxRecipe> {
        let text = quant.unwrap_or("4").to_ascii_lowercase().replace('-', "_");
        let text = text.trim_start_matches("mlx").trim_start_matches('_');
        let float = match text {
            "f32" | "fp32" | "float32" => Some(BlockType::F32),
            "f16" | "fp16" | "float16" => Some(BlockType::F16),
            "bf16" | "bfloat16" => Some(BlockType::BF16),
            _ => None,
        };
        if let Some(ty) = float {
            if group.is_some() {
                return Err(Error::Usage("`--group-size` applies to a quantized folder, not to floats"));
            }
            return Ok(MlxRecipe::Float(ty));
        }
        let named = text.rsplit_once("_g").and_then(|(bits, group)| Some((bits, group.parse().ok()?)));
        let (bits_text, named_group) = named.map_or((text, None), |(bits, group)| (bits, Some(group)));
        if named_group.is_some() && group.is_some() && named_group != group {
            return Err(Error::Usage("`--quant` and `--group-size` name different groups. Give only one"));
        }
        let group = group.or(named_group).unwrap_or(USUAL_GROUP);
        let bits = bits(bits_text).filter(|bits| Affine::new(*bits, USUAL_GROUP).is_some());
        let bits = bits.ok_or(Error::Usage(
            "an MLX folder has 2, 3, 4, 5, 6 or 8 bits, or floats. Give `--quant` one such as q4, 8bit or bf16",
        ))?;
        Affine::new(bits, group)
            .map(MlxRecipe::Quantized)
            .ok_or(Error::Usage("MLX has groups of 32, 64 or 128"))
    }
}

fn bits(text: &str) -> Option<usize> {
    let bare = text.trim_start_matches("int").trim_start_matches('q');
    let number = bare.trim_end_matches("bits").trim_end_matches("bit").trim_end_matches('_').parse().ok();
    let of_preset = || {
        let name = text.parse::<Preset>().ok()?.name();
        name.trim_start_matches('i').strip_prefix('q')?.get(..1)?.parse().ok()
    };
    number.or_else(of_preset)
}

impl fmt::Display for MlxRecipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            MlxRecipe::Float(ty) => write!(f, "{ty}"),
            MlxRecipe::Quantized(ty) if ty.group() == USUAL_GROUP => write!(f, "{}bit", ty.bits()),
            MlxRecipe::Quantized(ty) => write!(f, "{}bit-g{}", ty.bits(), ty.group()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bits_are_read_as_people_write_them() {
        let read = |text, group| MlxRecipe::parse(text, group).map(|recipe| recipe.to_string()).ok();
        for text in ["4", "Q4", "4bit", "4-bit", "mlx4", "mlx-4bit", "int4", "q4_k_m", "IQ4_XS", "q4_g64"] {
            assert_eq!(read(Some(text), None).as_deref(), Some("4bit"), "{text}");
        }
        assert_eq!(read(None, Some(32)).unwrap(), "4bit-g32");
        assert_eq!(read(Some("8bit-g128"), None).unwrap(), "8bit-g128");
        assert_eq!(read(Some("bfloat16"), None).unwrap(), "bf16");
        for (text, group) in [
            ("7", None),
            ("iq1_s", None),
            ("q4_x", None),
            ("", None),
            ("4", Some(48)),
            ("q4_g32", Some(64)),
            ("f16", Some(64)),
        ] {
            assert_eq!(read(Some(text), group), None, "{text}");
        }
    }
}
