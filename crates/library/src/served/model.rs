//! A model that a server offers.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use hf2q_engine::Model;

use super::facts::ModelFacts;
use super::plan::ModelPlan;
use crate::catalog::{CatalogEntry, FileStamps};
use crate::pool::ModelKey;
use crate::settings::ModelSettings;
use crate::{Error, Result};

/// A model as a request finds it.
pub struct LibraryModel {
    pub id: String,
    pub facts: Arc<ModelFacts>,
    pub settings: Arc<ModelSettings>,
    pub(super) instance: Arc<ModelInstance>,
}

/// One state of a model's files, with one set of settings. It outlives a change of its id.
pub struct ModelInstance {
    pub key: ModelKey,
    pub settings: Arc<ModelSettings>,
    /// A model of the command line is opened once, so it stays the same whatever becomes of its file's name.
    pub opened: Option<Model>,
    /// The `MODEL` that opens any other.
    pub name: String,
    /// Or why it cannot run.
    pub facts: OnceLock<Result<Arc<ModelFacts>, String>>,
    pub plan: OnceLock<ModelPlan>,
    /// Held while it is converted and planned.
    pub planning: Arc<tokio::sync::Mutex<()>>,
    pub has_failed: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OfferedBy {
    CommandLine,
    Config,
    Disk,
}

#[derive(Clone)]
pub struct OfferedModel {
    pub entry: CatalogEntry,
    pub by: OfferedBy,
    pub instance: Arc<ModelInstance>,
    /// Its own files, when it was found.
    pub stamps: FileStamps,
    /// These files, its folder and its pointers.
    pub watched: Vec<PathBuf>,
    pub watched_stamps: FileStamps,
}

impl LibraryModel {
    /// The most tokens in a sequence. Until the model is first used, memory may yet cut it.
    pub fn context(&self) -> usize {
        match self.instance.plan.get() {
            Some(plan) => plan.context,
            None => self.settings.context.unwrap_or(self.facts.trained_context),
        }
    }

    /// How many requests generate at once. Until the model is first used, the device may yet give it more.
    pub fn slots(&self) -> usize {
        const USUAL_SLOTS: usize = 8;
        let planned = self.instance.plan.get().map(|plan| plan.options.slots.max(1));
        planned.or(self.settings.max_slots).unwrap_or(USUAL_SLOTS)
    }
}

impl ModelInstance {
    pub fn new(name: String, settings: Arc<ModelSettings>, opened: Option<Model>) -> Self {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(0);
        Self {
            key: NEXT_KEY.fetch_add(1, Ordering::Relaxed),
            settings,
            opened,
            name,
            facts: OnceLock::new(),
            plan: OnceLock::new(),
            planning: Arc::default(),
            has_failed: AtomicBool::new(false),
        }
    }
}

impl OfferedModel {
    /// It takes the instance of one of the `earlier` models if that has the same files and settings.
    pub fn new(
        entry: CatalogEntry,
        by: OfferedBy,
        settings: &Arc<ModelSettings>,
        earlier: &[OfferedModel],
    ) -> Self {
        let files = entry.files();
        let stamps = FileStamps::of(&files);
        let is_same = |other: &&OfferedModel| {
            other.entry.name == entry.name
                && other.stamps == stamps
                && Arc::ptr_eq(&other.instance.settings, settings)
        };
        let instance = match earlier.iter().find(is_same) {
            Some(other) => other.instance.clone(),
            None => Arc::new(ModelInstance::new(entry.name.clone(), settings.clone(), None)),
        };
        let folder = files.first().and_then(|file| file.parent()).map(PathBuf::from);
        let watched: Vec<_> = files.into_iter().chain(folder).chain(entry.pointers.clone()).collect();
        Self { entry, by, instance, stamps, watched_stamps: FileStamps::of(&watched), watched }
    }

    /// A model whose files are not watched.
    pub fn fixed(entry: CatalogEntry, by: OfferedBy, instance: ModelInstance) -> Self {
        let stamps = FileStamps::of(&[]);
        Self {
            entry,
            by,
            instance: Arc::new(instance),
            watched: Vec::new(),
            watched_stamps: stamps.clone(),
            stamps,
        }
    }

    pub fn is_unchanged(&self) -> bool {
        FileStamps::of(&self.watched) == self.watched_stamps
    }

    /// Reads its header, the first time.
    pub fn checked(&self) -> Result<Arc<LibraryModel>> {
        let id = &self.entry.id;
        let facts = self.instance.facts.get_or_init(|| {
            let facts = ModelFacts::of_entry(&self.entry, &self.instance.settings);
            facts.map(Arc::new).map_err(|error| {
                // The Hub's cache holds other programs' models too.
                if self.entry.path.is_file() && !matches!(error, Error::NotAModel { .. }) {
                    tracing::warn!("{id} is not offered: {error}");
                }
                error.to_string()
            })
        });
        let facts = facts.clone().map_err(|reason| Error::Unusable { id: id.clone(), reason })?;
        let instance = self.instance.clone();
        Ok(Arc::new(LibraryModel { id: id.clone(), facts, settings: instance.settings.clone(), instance }))
    }

    /// As [`OfferedModel::checked`], if that has succeeded before. It reads nothing.
    pub fn known(&self) -> Option<Arc<LibraryModel>> {
        self.instance.facts.get()?;
        self.checked().ok()
    }
}
