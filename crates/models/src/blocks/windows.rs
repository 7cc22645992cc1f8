//! Which layers attend through a sliding window.

use hf2q_graph::Mask;

use super::trunk::Trunk;
use crate::Error;
use crate::keys::Keys;

/// The window's size, in `config.json` and in a GGUF file.
pub const SIZE: (&str, &str) = ("sliding_window", "attention.sliding_window");
pub const PATTERN: &str = "attention.sliding_window_pattern";

/// The size, if there is a window. Writers give 0 for none.
pub fn size(k: &mut Keys) -> Result<Option<usize>, Error> {
    Ok(k.optional(SIZE.0, SIZE.1)?.filter(|size| *size > 0))
}

/// True for each layer but the last of every `period`.
pub fn all_but_every(period: usize, layers: usize) -> Vec<bool> {
    (1..=layers).map(|number| !number.is_multiple_of(period)).collect()
}

/// For each layer whether it slides, if the settings say. It is not recorded.
pub fn pattern(k: &Keys, layers: usize) -> Result<Option<Vec<bool>>, Error> {
    // A GGUF file may give the period in place of the list.
    match k.gguf_only::<usize>(PATTERN) {
        Ok(Some(period)) => Ok(Some(all_but_every(period, layers))),
        _ => Trunk::kinds(k, "sliding_attention", PATTERN, layers),
    }
}

pub fn masks(size: Option<usize>, slides: &[bool]) -> Vec<Mask> {
    let window = size.map_or(Mask::Causal, Mask::Window);
    slides.iter().map(|&slides| if slides { window } else { Mask::Causal }).collect()
}
