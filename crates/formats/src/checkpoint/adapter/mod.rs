//! An adapter's folder, as PEFT or mlx-lm saves it, and its merge into a base checkpoint.
//!
//! Invariant: every tensor of the adapter changes the base, or the merge is refused.

mod base;
mod config;
mod merge;
mod mlx;
mod peft;

use std::path::Path;

use serde_json::Value as Json;

pub use self::mlx::MlxAdapter;
pub use self::peft::PeftAdapter;
use super::files::read_json;
use super::layout::ADAPTER_CONFIG;
use super::{Checkpoint, Files, LocalFolder};
use crate::Error;

pub enum Adapter {
    Peft(PeftAdapter),
    Mlx(MlxAdapter),
}

impl Adapter {
    pub fn open(folder: &Path) -> Result<Adapter, Error> {
        Adapter::open_from(&LocalFolder(folder.to_owned()))
    }

    pub fn open_from(files: &dyn Files) -> Result<Adapter, Error> {
        let config: Json = read_json(files, ADAPTER_CONFIG)?.unwrap_or_default();
        if mlx::is_its_config(&config) {
            return MlxAdapter::open(files, &config).map(Adapter::Mlx);
        }
        PeftAdapter::open(files).map(Adapter::Peft)
    }

    /// The repository or the folder that the adapter was trained on.
    pub fn base(&self) -> Option<&str> {
        match self {
            Adapter::Peft(adapter) => adapter.base(),
            Adapter::Mlx(adapter) => adapter.base(),
        }
    }

    /// The base's revision.
    pub fn revision(&self) -> Option<&str> {
        if let Adapter::Peft(adapter) = self { adapter.revision() } else { None }
    }

    /// The rows of the adapter's own embedding, if that may have grown past what the base's config says.
    pub fn vocab_size(&self) -> Option<usize> {
        if let Adapter::Peft(adapter) = self { adapter.vocab_size() } else { None }
    }
}

impl Checkpoint {
    /// This checkpoint with the adapter merged into it, by their tensors' names. Nothing is computed until it is read.
    pub fn with_adapter(self, adapter: &Adapter) -> Result<Checkpoint, Error> {
        match adapter {
            Adapter::Peft(adapter) => adapter.merged_into(self),
            Adapter::Mlx(adapter) => adapter.merged_into(self, adapter.trained(), |_, _| None),
        }
    }
}
