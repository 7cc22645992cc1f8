//! The model cache, which keeps each checkpoint that was converted in order to run it.
//!
//! A checkpoint has one folder, `v1/KEY/`, with `PRESET.gguf` files, any MTP heads beside them, a projector that
//! they share, and a copy of its config, from which a preset can be chosen without the source. A local checkpoint's
//! key ends in a stamp of its files, so that a changed one gets a new folder and the old one is removed.

mod entry;
mod records;
mod select;
mod store;

use std::fs;
use std::path::{Path, PathBuf};

pub(crate) use entry::{CacheEntry, commit_of};
use hf2q_formats::folders::create_parent;
use hf2q_formats::{Error as FileError, xdg};
pub(crate) use records::RepoRecords;
pub use select::PruneRules;
pub(crate) use select::select_named;
pub(crate) use store::ConvertedFile;
pub use store::{Condition, ModelStore, StoredModel};

use crate::{Error, Result};

/// The version of the cache's layout.
const VERSION: &str = "v1";
/// The ending of an empty file that says which edition of the converter made its model. Raise the number when a
/// fault in conversion is mended: a model without this mark is converted again if its checkpoint is on disk.
const EDITION: &str = "edition-2";
/// A file that says where the checkpoint is, unless the folder's name does.
const SOURCE: &str = "source";
const LOCK: &str = "lock";
/// The ending of an empty file whose time is when its model last ran.
const USED: &str = "used";

/// `root` takes the place of `hf2q` in the user's cache folder.
fn versioned(root: Option<&Path>) -> Result<PathBuf> {
    let root = root.map(Path::to_owned).or_else(|| Some(xdg::cache_home()?.join("hf2q")));
    Ok(root.ok_or(Error::NoHome)?.join(VERSION))
}

/// Waits until no other process holds `path`, and holds it until the result is dropped.
fn lock(path: &Path) -> Result<fs::File> {
    let failed = FileError::writing(path);
    create_parent(path)?;
    let file = fs::File::options().create(true).append(true).read(true).open(path).map_err(&failed)?;
    // A file system without locks only risks doing the work twice: results are renamed into place.
    if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
        tracing::warn!("waiting for another process that holds {}", path.display());
        file.lock().map_err(&failed)?;
    }
    Ok(file)
}
