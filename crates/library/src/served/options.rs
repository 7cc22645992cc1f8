//! What a server's library is started with.

use std::path::Path;

use hf2q_convert::{Reporter, Workers};
use hf2q_engine::{Compute, Model, Persistence, Settings, Size};

use crate::Result;
use crate::catalog::LibraryFolders;
use crate::name::Named;
use crate::open::{InputKind, ModelOpener};
use crate::settings::{ConfiguredModel, ModelSettings};

const MOST_REQUEST_ROOM: u64 = 512 << 20;
/// Requests get one part in so many of `--memory`. A model that is named may take some of it back, and one that
/// comes later may not, so they get less where all are offered.
const REQUEST_SHARE: u64 = 8;
const REQUEST_SHARE_WITH_ALL: u64 = 16;

#[derive(Clone, Default)]
pub struct LibraryOptions {
    /// Its context and its type of KV cache are left to each model's settings.
    pub device: Settings,
    pub folders: LibraryFolders,
    /// Whether everything on disk is offered. Otherwise only the named models are, and those in the user's folders.
    pub offers_all: bool,
    /// For the models on disk that have none of their own. Its drafter and its projector are not used.
    pub settings: ModelSettings,
    pub configured: Vec<ConfiguredModel>,
    pub persistence: Option<Persistence>,
}

impl LibraryOptions {
    pub(super) fn request_room(&self) -> u64 {
        let share = if self.offers_all { REQUEST_SHARE_WITH_ALL } else { REQUEST_SHARE };
        self.device.memory.map_or(MOST_REQUEST_ROOM, |Size(ceiling)| MOST_REQUEST_ROOM.min(ceiling / share))
    }

    pub(super) fn workers(&self) -> Workers {
        Workers { threads: self.device.threads, isa: self.device.isa }
    }

    /// Opens a model with its projector and its drafter.
    pub(super) fn open(
        &self,
        name: &str,
        projector: Option<&Path>,
        settings: &ModelSettings,
        compute: &Compute,
        report: Reporter,
    ) -> Result<Named<Model>> {
        let opener = ModelOpener {
            compute,
            input: if settings.is_text_only { InputKind::Text } else { InputKind::Images },
            cache_dir: self.folders.cache_dir.as_deref(),
            workers: self.workers(),
            image_max_tokens: settings.image_max_tokens,
            report,
        };
        let Named { id, mut model } = opener.open(name, projector)?;
        if let Some(draft) = &settings.draft {
            let expanded = self.folders.expand(draft)?;
            let draft = expanded.first().map_or(draft, |named| &named.model);
            model = opener.add_drafter(model, draft, settings.speculation.mode)?;
        } else {
            model = opener.add_own_drafter(model, name, settings.speculation.mode);
        }
        Ok(Named { id, model })
    }
}
