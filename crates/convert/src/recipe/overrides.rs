//! `--tensor-type PATTERN=TYPE`.

use std::fmt;
use std::str::FromStr;

use fancy_regex::Regex;
use hf2q_quant::BlockType;

use super::error::RecipeError;

/// A type for the matrices in whose GGUF names a regular expression is found.
#[derive(Clone, Debug)]
pub struct Override {
    pattern: Regex,
    pub(super) ty: BlockType,
}

impl Override {
    pub(super) fn matches(&self, name: &str) -> bool {
        self.pattern.is_match(name).unwrap_or(false)
    }
}

impl FromStr for Override {
    type Err = RecipeError;

    /// As in `llama-quantize`, the pattern is put in lower case, like the names.
    fn from_str(text: &str) -> Result<Override, RecipeError> {
        let refused = |reason: String| RecipeError::BadOverride { text: text.to_owned(), reason };
        let halves = text.trim().rsplit_once('=').filter(|(pattern, _)| !pattern.is_empty());
        let (pattern, name) = halves.ok_or_else(|| refused("it needs a pattern, `=` and a type".into()))?;
        let types = || BlockType::ALL.into_iter().filter(|ty| super::is_encoded_from_values(*ty));
        let ty = types().find(|ty| ty.name().eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names: Vec<_> = types().map(BlockType::name).collect();
            refused(format!("`{name}` is none of {}", names.join(", ")))
        })?;
        let pattern = Regex::new(&pattern.to_lowercase())
            .map_err(|error| refused(format!("the pattern is no regular expression ({error})")))?;
        Ok(Override { pattern, ty })
    }
}

impl fmt::Display for Override {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.pattern, self.ty)
    }
}
