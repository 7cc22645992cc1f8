//! Finds a model's projector, and refuses one that was made for another model.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hf2q_formats::gguf;
use hf2q_models::towers;

use super::Model;
use crate::vision::{Projector, ProjectorError, STAMP_KEY, STAMPED_TENSOR, beside, stamp};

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
}

/// `None` if the projector has no stamp, as those of other converters have not.
fn has_own_stamp(projector: &gguf::Metadata, model: &Model) -> Option<bool> {
    let stamped = model.graph().weights().find(|weight| weight.name() == STAMPED_TENSOR)?;
    Some(projector.get(STAMP_KEY)?.as_str()? == stamp(&stamped.decode()))
}
