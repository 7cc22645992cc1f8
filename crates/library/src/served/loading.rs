//! From a model that was found to one that answers. Whatever takes long runs on a thread of its own.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use hf2q_engine::embed::Embedder;
use hf2q_engine::{Compute, Engine, Model, Prompter, Size};
use tokio::sync::oneshot;

use super::facts::ModelDetails;
use super::model::LibraryModel;
use super::plan::{ModelPlan, RunningModel};
use super::{Library, locked};
use crate::pool::Lease;
use crate::settings::KeepAlive;
use crate::task::ModelTask;
use crate::{Error, Result};

/// For a model that is not on the command line, as in Ollama.
const USUAL_KEEP_ALIVE: KeepAlive = KeepAlive::For(Duration::from_secs(300));
const PROMPTER_KEEP_ALIVE: KeepAlive = KeepAlive::For(Duration::from_secs(60));

impl Lease<Engine> {
    /// It too keeps the model loaded.
    pub fn on_prompter(&self) -> Lease<Prompter> {
        self.narrowed(self.prompter())
    }
}

impl LibraryModel {
    fn is_named(&self) -> bool {
        self.instance.opened.is_some()
    }

    fn failed(&self, reason: impl ToString) -> Error {
        let id = self.id.clone();
        let reason = reason.to_string();
        if self.is_named() { Error::LoadFailed { id, reason } } else { Error::Unusable { id, reason } }
    }

    fn plan(&self) -> Result<&ModelPlan> {
        self.instance.plan.get().ok_or_else(|| self.failed("it has not been planned"))
    }

    fn lacks(&self, wanted: ModelTask) -> Error {
        Error::WrongTask { id: self.id.clone(), found: self.facts.task, wanted }
    }

    /// The work goes on if the future is dropped.
    async fn on_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, done) = oneshot::channel();
        std::thread::Builder::new()
            .spawn(move || drop(sender.send(work())))
            .map_err(|error| self.failed(error))?;
        done.await.map_err(|_| self.failed("opening it panicked"))?.map_err(|error| self.failed(error))
    }
}

impl Library {
    /// Waits for the model's turn, and for its load. `keep_alive` takes the place of the model's own.
    pub async fn engine(
        self: &Arc<Self>,
        model: &Arc<LibraryModel>,
        keep_alive: Option<KeepAlive>,
    ) -> Result<Lease<Engine>> {
        let lease = self.acquire(model, keep_alive).await?;
        Ok(lease.narrowed(lease.engine().ok_or_else(|| model.lacks(ModelTask::Generate))?))
    }

    /// As [`Library::engine`], for a model that embeds or reranks.
    pub async fn embedder(
        self: &Arc<Self>,
        model: &Arc<LibraryModel>,
        keep_alive: Option<KeepAlive>,
    ) -> Result<Lease<Embedder>> {
        let lease = self.acquire(model, keep_alive).await?;
        Ok(lease.narrowed(lease.embedder().ok_or_else(|| model.lacks(ModelTask::Embed))?))
    }

    /// A chat model's tokenizer and template. This loads no weights, and does not count as a use of the model.
    pub async fn prompter(self: &Arc<Self>, model: &Arc<LibraryModel>) -> Result<Lease<Prompter>> {
        if model.facts.task != ModelTask::Generate {
            return Err(model.lacks(ModelTask::Generate));
        }
        let model = self.planned(model).await?;
        let key = model.instance.key;
        let of_engine = self.pool.inspect(key, |running, _| Some(running.engine()?.prompter().clone()));
        if let Some(prompter) = of_engine.flatten() {
            return Ok(Lease::unpooled(prompter));
        }
        let load = self.loader(&model, |opened, plan| {
            Ok(Engine::prompter_of(opened, &plan.compute, plan.options.clone())?)
        });
        self.prompters.acquire(key, 1, PROMPTER_KEEP_ALIVE, load).await.map_err(|reason| model.failed(reason))
    }

    /// Settles a GGUF file's context, so that the one reported is the one that requests will get. Clients ask about
    /// every model that is listed, so no checkpoint is converted, and a model that cannot fit keeps its trained length.
    pub async fn settle_context(self: &Arc<Self>, model: &Arc<LibraryModel>) {
        if !model.facts.path.is_dir() {
            _ = self.planned(model).await;
        }
    }

    /// This settles its context too.
    pub async fn details(self: &Arc<Self>, model: &Arc<LibraryModel>) -> Result<ModelDetails> {
        self.settle_context(model).await;
        let wanted = model.clone();
        let read = move || match &wanted.instance.opened {
            Some(opened) => Ok(ModelDetails::new(opened.metadata(), &wanted.settings)),
            None => ModelDetails::read(&wanted.facts.path, &wanted.settings),
        };
        model.on_thread(read).await
    }

    /// Ends once the model's running requests have, and it has left memory.
    pub async fn unload(&self, model: &LibraryModel) {
        _ = self.pool.unload(model.instance.key).await;
    }

    /// The model with its context settled. A checkpoint is converted first.
    async fn planned(self: &Arc<Self>, model: &Arc<LibraryModel>) -> Result<Arc<LibraryModel>> {
        if model.instance.plan.get().is_some() {
            return Ok(model.clone());
        }
        let turn = model.instance.planning.clone().lock_owned().await;
        let library = self.clone();
        let wanted = model.clone();
        let plan = move || {
            let _turn = turn;
            library.plan(wanted)
        };
        model.on_thread(plan).await
    }

    fn plan(&self, mut model: Arc<LibraryModel>) -> Result<Arc<LibraryModel>> {
        if model.instance.plan.get().is_some() {
            return Ok(model);
        }
        let mut opened = self.open(&model)?;
        // Opening may have converted it, and later requests will then find the conversion.
        let offers = self.rescan();
        if offers.holding(&model.instance).is_none()
            && let Some(successor) = offers.models.iter().find(|offered| offered.entry.id == model.id)
        {
            model = successor.checked()?;
            opened = self.open(&model)?;
        }
        let persistence = self.options.persistence.as_ref();
        let alone =
            ModelPlan::alone(&opened, opened.embeds(), &self.compute()?, &model.settings, persistence)?;
        model.instance.plan.get_or_init(|| alone.leaving_room(&opened));
        Ok(model)
    }

    pub(super) async fn acquire(
        self: &Arc<Self>,
        model: &Arc<LibraryModel>,
        keep_alive: Option<KeepAlive>,
    ) -> Result<Lease<RunningModel>> {
        let model = self.planned(model).await?;
        let key = model.instance.key;
        // Its memory was set aside at the start, and it is not started again on a file that has changed.
        let is_named_encoder = model.is_named() && model.facts.task != ModelTask::Generate;
        if !is_named_encoder && self.pool.inspect(key, |running, _| running.is_running()) == Some(false) {
            drop(self.pool.unload(key));
        }
        let bytes = if is_named_encoder { 0 } else { model.plan()?.bytes };
        let usual = if model.is_named() { KeepAlive::Forever } else { USUAL_KEEP_ALIVE };
        let keep_alive = keep_alive.or(model.settings.keep_alive).unwrap_or(usual);
        let id = model.id.clone();
        let load = self.loader(&model, move |opened, plan| plan.start(&id, opened));
        let lease = self.pool.acquire(key, bytes, keep_alive, load).await;
        model.instance.has_failed.store(lease.is_err(), Ordering::Relaxed);
        lease.map_err(|reason| model.failed(reason))
    }

    fn loader<T, Start: Fn(&Model, &ModelPlan) -> Result<T>>(
        self: &Arc<Self>,
        model: &Arc<LibraryModel>,
        start: Start,
    ) -> impl Fn() -> Result<T, String> + use<T, Start> {
        // The pool keeps this, and the library keeps the pool.
        let library = Arc::downgrade(self);
        let model = model.clone();
        move || {
            let library = library.upgrade().ok_or("the server is stopping")?;
            let started = library.open(&model).and_then(|opened| start(&opened, model.plan()?));
            started.map_err(|error| error.to_string())
        }
    }

    fn open(&self, model: &LibraryModel) -> Result<Model> {
        if let Some(opened) = &model.instance.opened {
            return Ok(opened.clone());
        }
        let compute = self.compute()?;
        let settings = &model.settings;
        let projector = settings.projector.as_ref().or(model.facts.projector.as_ref());
        let open = || {
            self.options.open(
                &model.instance.name,
                projector.map(|path| &**path),
                settings,
                &compute,
                &|_| {},
            )
        };
        match hf2q_hub::without_network(open) {
            Ok(named) => Ok(named.model),
            Err(Error::Hub(hf2q_hub::Error::Offline { repo, .. })) => Err(Error::NotPulled { name: repo }),
            Err(error) => Err(error),
        }
    }

    /// Opens the device, the first time.
    pub(super) fn compute(&self) -> Result<Compute> {
        let mut known = locked(&self.compute);
        if let Some(compute) = &*known {
            return Ok(compute.clone());
        }
        let mut compute = Compute::open(self.options.device.clone())?;
        if let Some(Size(ceiling)) = self.options.device.memory
            && compute.uses_host_memory()
        {
            compute = compute.within(Size(ceiling - self.request_room));
        }
        self.pool.set_room(compute.memory());
        Ok(known.insert(compute).clone())
    }
}
