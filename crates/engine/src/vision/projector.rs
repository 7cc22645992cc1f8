//! Finds a model's projector, and refuses one that was made for another model.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hf2q_formats::gguf;
use hf2q_models::towers::{self, Tower};
use hf2q_vision::Patching;
use sha2::{Digest, Sha256};

use super::ProjectorError;
use crate::{Model, STEP_ROWS};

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
    pub fn open(path: &Path, model: &Model) -> Result<Self, ProjectorError> {
        let unreadable =
            |source| ProjectorError::Unreadable { path: path.to_owned(), source: Box::new(source) };
        let foreign = |reason: String| ProjectorError::Foreign { path: path.to_owned(), reason };
        let file = Arc::new(gguf::File::open_watched(path).map_err(|error| unreadable(error.into()))?);
        if !towers::is_projector(file.metadata()) {
            return Err(foreign("it holds no image tower".to_owned()));
        }
        let tower = towers::load(&file).map_err(unreadable)?;
        if let Some(reason) = towers::misfit(&tower, file.metadata(), model.metadata()) {
            return Err(foreign(reason));
        } else if has_own_stamp(file.metadata(), model) == Some(false) {
            return Err(foreign("it was made for other weights of the same shape".to_owned()));
        }
        let own = Self { file, patching: tower.patching, tower: Arc::new(tower) };
        let cells = own.most_tokens();
        Ok(own.with_tokens(cells))
    }

    /// The projector of the model whose file is at `path`: the file [`beside`] it, or else one in its folder
    /// that is known to be from the same checkpoint.
    pub fn find(path: &Path, model: &Model) -> Option<PathBuf> {
        if !towers::may_see(model.metadata()) {
            return None;
        } else if beside(path).is_file() {
            return Some(beside(path));
        }
        let is_named = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
            name.contains("mmproj") && name.ends_with(".gguf")
        };
        let is_related = |path: &PathBuf| {
            let Ok(file) = gguf::File::open(path) else { return false };
            let [own, wanted] = [file.metadata(), model.metadata()].map(|keys| keys.get("general.name"));
            towers::is_projector(file.metadata())
                && has_own_stamp(file.metadata(), model).unwrap_or(own.is_some() && own == wanted)
        };
        let entries = std::path::absolute(path).ok()?.parent()?.read_dir().ok()?.flatten();
        entries.map(|entry| entry.path()).filter(is_named).filter(is_related).min()
    }

    /// The most tokens that an image takes.
    pub fn most_tokens(&self) -> usize {
        self.patching.most_cells()
    }

    /// Scales images to at most this many tokens, or as near as the tower can go.
    pub fn with_tokens(self, tokens: usize) -> Self {
        // Rows that see each other must be in one step.
        let in_a_step = if self.tower.reading.is_mutual { STEP_ROWS } else { crate::MAX_CONTEXT };
        let cells = tokens.clamp(1, self.tower.longest_side.min(in_a_step));
        if cells == self.most_tokens() {
            self
        } else {
            Self { patching: self.patching.with_cells(cells), ..self }
        }
    }
}

/// `None` if the projector has no stamp, as those of other converters have not.
fn has_own_stamp(projector: &gguf::Metadata, model: &Model) -> Option<bool> {
    let stamped = model.graph().weights().find(|weight| weight.name() == STAMPED_TENSOR)?;
    Some(projector.get(STAMP_KEY)?.as_str()? == stamp(&stamped.decode()))
}
