//! A server's library: the models that it offers, and the pool in which they run.
//! Invariant: finding, planning and loading a model for a request never use the network.

mod changes;
mod facts;
mod loading;
mod model;
mod named;
mod offers;
mod options;
mod plan;

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Instant, SystemTime};

use hf2q_convert::Reporter;
use hf2q_engine::{Compute, Load, Prompter};

pub use self::facts::{ModelDetails, ModelFacts};
pub use self::model::LibraryModel;
use self::model::{ModelInstance, OfferedBy, OfferedModel};
pub use self::named::ModelToServe;
use self::named::NamedModels;
use self::offers::Offers;
pub use self::options::LibraryOptions;
use self::plan::RunningModel;
use crate::Result;
use crate::catalog::{Catalog, EntrySource};
use crate::lookup;
use crate::pool::ModelPool;
use crate::settings::ModelSettings;
use crate::task::ModelTask;

pub struct Library {
    options: LibraryOptions,
    /// Those of `options`, in the form that models share.
    settings: Arc<ModelSettings>,
    configured_settings: Vec<Arc<ModelSettings>>,
    request_room: u64,
    /// The device, less the memory that is set aside. It is opened for the first model that needs it.
    compute: Mutex<Option<Compute>>,
    offers: Mutex<Arc<Offers>>,
    /// Held while the disk is read.
    scanning: Mutex<()>,
    pool: ModelPool<RunningModel>,
    /// It holds the tokenizer of one model that is not loaded.
    prompters: ModelPool<Prompter>,
}

pub struct LoadedModel {
    pub model: Arc<LibraryModel>,
    /// The most that it may take.
    pub bytes: u64,
    pub gpu_bytes: u64,
    /// `None` if it stays until its room is needed.
    pub expires: Option<SystemTime>,
    /// An encoder has none.
    pub load: Option<Load>,
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Library {
    /// Downloads, converts and plans the `named` models, and loads the encoders and the first chat model among them.
    /// With none, it opens no device and reads no file.
    pub fn start(options: LibraryOptions, named: Vec<ModelToServe>, report: Reporter) -> Result<Arc<Self>> {
        let mut library = Self {
            settings: Arc::new(ModelSettings { draft: None, projector: None, ..options.settings.clone() }),
            configured_settings: options
                .configured
                .iter()
                .map(|model| Arc::new(model.settings.clone()))
                .collect(),
            request_room: options.request_room(),
            compute: Mutex::default(),
            offers: Mutex::default(),
            scanning: Mutex::default(),
            pool: ModelPool::new(0),
            prompters: ModelPool::new(1),
            options,
        };
        if !named.is_empty() {
            let NamedModels { offered, compute, request_room } =
                NamedModels::open(named, &library.options, report)?;
            library.pool.set_room(compute.memory());
            library.request_room = request_room;
            library.compute = Mutex::new(Some(compute));
            library.offers = Mutex::new(Arc::new(Offers::new(offered)));
        }
        let library = Arc::new(library);
        let (generators, encoders): (Vec<_>, Vec<_>) =
            library.named().into_iter().partition(|model| model.facts.task == ModelTask::Generate);
        for model in encoders.iter().chain(generators.first()) {
            pollster::block_on(library.acquire(model, None))?;
        }
        Ok(library)
    }

    /// The models of the command line, the chat models first. This reads no disk.
    pub fn named(&self) -> Vec<Arc<LibraryModel>> {
        let offers = self.current_offers();
        let named = offers.models.iter().filter(|model| model.by == OfferedBy::CommandLine);
        named.filter_map(OfferedModel::known).collect()
    }

    /// Whether it offers everything on disk. Only then can it pull.
    pub fn offers_all(&self) -> bool {
        self.options.offers_all
    }

    /// The bytes of the ceiling that the models leave for requests' bodies and replies.
    pub fn request_room(&self) -> u64 {
        self.request_room
    }

    /// Looks at the disk, and gives every model that can run.
    pub fn models(&self) -> Vec<Arc<LibraryModel>> {
        self.rescan().usable().collect()
    }

    /// The models that have been listed or used so far. This reads no disk.
    pub fn known(&self) -> Vec<Arc<LibraryModel>> {
        self.current_offers().models.iter().filter_map(OfferedModel::known).collect()
    }

    /// The model that a request means. With no task, the name must be a model's own, and the model may be of any kind.
    pub fn find(&self, name: Option<&str>, task: Option<ModelTask>) -> Result<Arc<LibraryModel>> {
        let is_loaded = |instance: &ModelInstance| self.pool.inspect(instance.key, |_, _| ()).is_some();
        let name_or_none = name.unwrap_or_default();
        // The usual request costs a look at its own model's files, and no more.
        if let Ok(Some(model)) = self.current_offers().by_name(name_or_none, task, &is_loaded)
            && model.is_unchanged()
        {
            return model.checked();
        }
        let names_none = lookup::is_placeholder(name_or_none);
        if let Some(task) = task
            && names_none
            && let Ok(model) = self.current_offers().by_default(None, task, &is_loaded)
            && model.by == OfferedBy::CommandLine
        {
            return model.checked();
        }
        let offers = self.rescan();
        match (offers.by_name(name_or_none, task, &is_loaded)?, task) {
            (Some(model), _) => model.checked(),
            (None, Some(task)) => offers.by_default(name, task, &is_loaded)?.checked(),
            (None, None) => Err(offers.unknown(name_or_none, None)),
        }
    }

    /// Whether the model was still on disk when that was last looked at.
    pub fn offers(&self, model: &LibraryModel) -> bool {
        self.current_offers().holding(&model.instance).is_some()
    }

    /// This reads no disk.
    pub fn loaded(&self) -> Vec<LoadedModel> {
        let loaded = |model: Arc<LibraryModel>| {
            let plan = model.instance.plan.get()?;
            let (load, expiry) = self.pool.inspect(model.instance.key, |running, expiry| {
                (running.engine().map(|engine| engine.load()), expiry)
            })?;
            let left = expiry.map(|expiry| expiry.saturating_duration_since(Instant::now()));
            let expires = left.and_then(|left| SystemTime::now().checked_add(left));
            Some(LoadedModel { bytes: plan.bytes, gpu_bytes: plan.gpu_bytes(), expires, load, model })
        };
        self.known().into_iter().filter_map(loaded).collect()
    }

    /// How many of the command line's models have stopped, or did not load when they were last asked for.
    /// Any other model spoils only its own requests.
    pub fn broken(&self) -> usize {
        let is_broken = |model: &&Arc<LibraryModel>| {
            let has_stopped = self.pool.inspect(model.instance.key, |running, _| !running.is_running());
            has_stopped.unwrap_or_else(|| model.instance.has_failed.load(Ordering::Relaxed))
        };
        self.named().iter().filter(is_broken).count()
    }

    /// Unloads every model, so that each saves its cache. No lease may be left.
    pub fn close(&self) {
        self.pool.close();
    }

    fn current_offers(&self) -> Arc<Offers> {
        locked(&self.offers).clone()
    }

    /// A model whose files have changed or gone is unloaded once its requests have ended.
    fn rescan(&self) -> Arc<Offers> {
        let LibraryOptions { folders, offers_all, configured, .. } = &self.options;
        if !offers_all && folders.models_dirs.is_empty() {
            return self.current_offers();
        }
        let _scanning = locked(&self.scanning);
        let earlier = self.current_offers();
        let catalog = Catalog::scan(folders);
        let mut models = earlier.models.clone();
        models.retain(|model| model.by == OfferedBy::CommandLine);
        if *offers_all {
            for (model, settings) in configured.iter().zip(&self.configured_settings) {
                models.push(OfferedModel::configured(
                    &model.name,
                    &model.model,
                    settings,
                    &catalog,
                    &earlier.models,
                ));
            }
        }
        for entry in
            catalog.entries.into_iter().filter(|entry| *offers_all || entry.source == EntrySource::Own)
        {
            models.push(OfferedModel::new(entry, OfferedBy::Disk, &self.settings, &earlier.models));
        }
        let offers = Arc::new(Offers::new(models));
        *locked(&self.offers) = offers.clone();
        for gone in earlier.models.iter().filter(|model| offers.holding(&model.instance).is_none()) {
            drop(self.pool.unload(gone.instance.key));
        }
        offers
    }
}
