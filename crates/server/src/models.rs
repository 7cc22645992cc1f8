//! The bridge from async code to the library. No method blocks, and dropping a future gives up its place.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::http::StatusCode;
use hf2q_engine::embed::Embedder;
use hf2q_engine::{Engine, Prompter};
use hf2q_library::{
    Activity, Error as LibraryError, KeepAlive, Lease, Library, LibraryModel, LoadedModel, ModelDetails,
    ModelTask,
};
use tokio::sync::{Mutex, mpsc};

use crate::error::ApiError;

/// Progress that a slow client has not read is dropped beyond this many events.
const PULL_EVENTS: usize = 64;

pub(crate) struct Models {
    pub library: Arc<Library>,
    /// Pulls wait here for their turn, and take no thread.
    pulling: Arc<Mutex<()>>,
}

pub(crate) enum PullEvent {
    Progress { activity: Activity, name: String, done: u64, total: u64 },
    Done,
    Failed(ApiError),
}

fn api_error(error: LibraryError) -> ApiError {
    use hf2q_hub::Error as HubError;
    let (status, code) = match &error {
        LibraryError::UnknownId { .. }
        | LibraryError::AmbiguousName { .. }
        | LibraryError::NotOnHub { .. }
        | LibraryError::NoSuchGguf { .. }
        | LibraryError::Hub(
            HubError::BadRepoName { .. }
            | HubError::RepoNotFound { .. }
            | HubError::RevisionNotFound { .. }
            | HubError::Denied { .. },
        ) => (StatusCode::NOT_FOUND, "model_not_found"),
        LibraryError::NotRemovable { .. } => (StatusCode::FORBIDDEN, "model_not_removable"),
        LibraryError::FixedModels => (StatusCode::FORBIDDEN, "models_are_fixed"),
        LibraryError::LoadFailed { .. } => (StatusCode::SERVICE_UNAVAILABLE, "engine_stopped"),
        LibraryError::Hub(HubError::Network { .. } | HubError::Corrupt { .. }) => {
            (StatusCode::BAD_GATEWAY, "download_failed")
        }
        _ => (StatusCode::BAD_REQUEST, "model_not_supported"),
    };
    match error {
        LibraryError::LoadFailed { .. } => tracing::error!("{error}"),
        LibraryError::Unusable { .. } => tracing::warn!("{error}"),
        _ => {}
    }
    ApiError::new(status, code, error)
}

fn internal(error: impl ToString) -> ApiError {
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", error)
}

impl Models {
    pub fn new(library: Arc<Library>) -> Self {
        Self { library, pulling: Arc::default() }
    }

    /// Looks at the disk again. Files that cannot run are left out.
    pub async fn list(&self) -> Result<Vec<Arc<LibraryModel>>, ApiError> {
        self.on_disk(|library| Ok(library.models())).await
    }

    pub fn loaded(&self) -> Vec<LoadedModel> {
        self.library.loaded()
    }

    /// With no task, the name must be a model's own, and the model may be of any kind.
    pub async fn find(
        &self,
        name: Option<&str>,
        task: Option<ModelTask>,
    ) -> Result<Arc<LibraryModel>, ApiError> {
        let name = name.map(str::to_owned);
        self.on_disk(move |library| library.find(name.as_deref(), task)).await
    }

    /// Waits for the model's turn, and for its load. `keep_alive` counts from when the last lease is dropped.
    pub async fn engine(
        &self,
        model: &Arc<LibraryModel>,
        keep_alive: Option<KeepAlive>,
    ) -> Result<Lease<Engine>, ApiError> {
        self.library.engine(model, keep_alive).await.map_err(api_error)
    }

    pub async fn embedder(
        &self,
        model: &Arc<LibraryModel>,
        keep_alive: Option<KeepAlive>,
    ) -> Result<Lease<Embedder>, ApiError> {
        self.library.embedder(model, keep_alive).await.map_err(api_error)
    }

    /// This loads no weights.
    pub async fn prompter(&self, model: &Arc<LibraryModel>) -> Result<Lease<Prompter>, ApiError> {
        self.library.prompter(model).await.map_err(api_error)
    }

    pub async fn details(&self, model: &Arc<LibraryModel>) -> Result<ModelDetails, ApiError> {
        self.library.details(model).await.map_err(api_error)
    }

    /// Ends once the model's running requests have, and it has left memory.
    pub async fn unload(&self, model: &LibraryModel) {
        self.library.unload(model).await;
    }

    /// The last event is `Done` or `Failed`. Dropping the receiver cancels the download.
    pub fn pull(&self, name: &str) -> mpsc::Receiver<PullEvent> {
        let (sender, events) = mpsc::channel(PULL_EVENTS);
        let library = self.library.clone();
        let pulling = self.pulling.clone();
        let name = name.to_owned();
        tokio::spawn(async move {
            let turn = tokio::select! {
                turn = pulling.lock_owned() => turn,
                () = sender.closed() => return,
            };
            std::thread::spawn(move || {
                let outcome = pull(&library, &name, &sender);
                drop(turn);
                _ = sender.blocking_send(outcome.map_or_else(PullEvent::Failed, |()| PullEvent::Done));
            });
        });
        events
    }

    /// Deletes a model's files, and waits until it has left memory.
    pub async fn remove(&self, name: &str) -> Result<(), ApiError> {
        let in_memory = self.loaded();
        let name = name.to_owned();
        self.on_disk(move |library| library.remove(&name)).await?;
        for LoadedModel { model, .. } in in_memory {
            if !self.library.offers(&model) {
                self.unload(&model).await;
            }
        }
        Ok(())
    }

    async fn on_disk<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Library) -> Result<T, LibraryError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let library = self.library.clone();
        tokio::task::spawn_blocking(move || work(&library)).await.map_err(internal)?.map_err(api_error)
    }
}

fn pull(library: &Library, name: &str, events: &mpsc::Sender<PullEvent>) -> Result<(), ApiError> {
    let cancelled = Arc::new(AtomicBool::new(false));
    let pulled = library.pull(name, cancelled.clone(), &|progress| {
        cancelled.store(events.is_closed(), Ordering::Relaxed);
        _ = events.try_send(PullEvent::Progress {
            activity: progress.activity,
            name: progress.name.to_owned(),
            done: progress.done,
            total: progress.total,
        });
    });
    pulled.map_err(api_error)
}
