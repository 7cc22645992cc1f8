//! A projector: an image tower, its file, and the stamp that ties it to a text model.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hf2q_formats::gguf;
use hf2q_graph::Mutual;
use hf2q_models::towers::Tower;
use hf2q_vision::Patching;
use sha2::{Digest, Sha256};

use crate::STEP_ROWS;

/// A projector's key for the [`stamp`] of its text model.
pub const STAMP_KEY: &str = "hf2q.text_model.stamp.v1";
/// Training changes this tensor, and no preset or converter does.
pub const STAMPED_TENSOR: &str = "output_norm.weight";

/// Tells a text model from others of its shape, by the values of its [`STAMPED_TENSOR`].
pub fn stamp(values: &[f32]) -> String {
    let bytes: Vec<u8> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
    Sha256::digest(bytes)[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The place of a model's projector: `mmproj-NAME.gguf`, beside `NAME.gguf` or its parts.
pub fn beside(model: &Path) -> PathBuf {
    let name = model.file_name().unwrap_or_default();
    let mut own = std::ffi::OsString::from("mmproj-");
    match name.to_str().and_then(gguf::split_name) {
        Some((stem, ..)) => own.push(format!("{stem}.gguf")),
        None => own.push(name),
    }
    model.with_file_name(own)
}

/// Opening one maps its file, and reads none of its large weights. Clones share the file.
#[derive(Clone)]
pub struct Projector {
    pub(crate) file: Arc<gguf::File>,
    pub(crate) tower: Arc<Tower>,
    /// The tower's own, with the limit that this process has.
    pub(crate) patching: Patching,
}

impl Projector {
    /// The most tokens that an image takes.
    pub fn most_tokens(&self) -> usize {
        self.patching.most_cells()
    }

    /// Scales images to at most this many tokens, or as near as the tower can go.
    pub fn with_tokens(self, tokens: usize) -> Self {
        // Rows that see each other must be in one step.
        let in_a_step =
            if self.tower.reading.mutual == Mutual::Nowhere { crate::MAX_CONTEXT } else { STEP_ROWS };
        let cells = tokens.clamp(1, self.tower.longest_side.min(in_a_step));
        if cells == self.most_tokens() {
            self
        } else {
            Self { patching: self.patching.with_cells(cells), ..self }
        }
    }
}
