//! The model pool. A model is loaded when it is asked for, and unloaded when it expires or another needs its room.
//! Invariant: one thread loads and unloads, with no lock held, so a request for a loaded model never waits for a load.

mod schedule;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tokio::sync::oneshot;

pub(crate) use self::schedule::ModelKey;
use self::schedule::{Admission, PoolStep, RequestNumber, Schedule};
use crate::heap;
use crate::settings::KeepAlive;

/// Why a model did not load. Every request that waited for it gets a copy.
pub(crate) type LoadFailure = String;
type Loader<T> = Arc<dyn Fn() -> Result<T, LoadFailure> + Send + Sync>;
type LeaseSender<T> = oneshot::Sender<Result<Lease<T>, LoadFailure>>;

const CLOSED: &str = "the server is stopping";

/// A model, which stays loaded while any clone of this lives.
pub struct Lease<T> {
    // It is dropped before the hold, so that the pool's own handle is the last.
    model: Arc<T>,
    hold: Option<Arc<OnDrop>>,
}

struct OnDrop(Box<dyn Fn() + Send + Sync>);

pub(crate) struct ModelPool<T: Send + Sync + 'static> {
    shared: Arc<SharedPool<T>>,
}

struct SharedPool<T> {
    contents: Mutex<PoolContents<T>>,
    changed: Condvar,
}

struct PoolContents<T> {
    schedule: Schedule,
    loaders: HashMap<ModelKey, Loader<T>>,
    loaded: HashMap<ModelKey, Arc<T>>,
    waiting: HashMap<RequestNumber, LeaseSender<T>>,
    /// Each is dropped when its model has left memory.
    awaiting_unload: HashMap<ModelKey, Vec<oneshot::Sender<()>>>,
    is_closed: bool,
}

impl Drop for OnDrop {
    fn drop(&mut self) {
        (self.0)();
    }
}

impl<T> Clone for Lease<T> {
    fn clone(&self) -> Self {
        Self { model: self.model.clone(), hold: self.hold.clone() }
    }
}

impl<T> Deref for Lease<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.model
    }
}

impl<T> Lease<T> {
    /// For something that holds no model in memory.
    pub(crate) fn unpooled(model: Arc<T>) -> Self {
        Self { model, hold: None }
    }

    /// The same lease, on something that the model owns.
    pub(crate) fn narrowed<U>(&self, model: &Arc<U>) -> Lease<U> {
        Lease { model: model.clone(), hold: self.hold.clone() }
    }
}

impl<T: Send + Sync + 'static> ModelPool<T> {
    pub fn new(room: u64) -> Self {
        let contents = PoolContents {
            schedule: Schedule::default(),
            loaders: HashMap::new(),
            loaded: HashMap::new(),
            waiting: HashMap::new(),
            awaiting_unload: HashMap::new(),
            is_closed: false,
        };
        let pool =
            Self { shared: Arc::new(SharedPool { contents: Mutex::new(contents), changed: Condvar::new() }) };
        pool.set_room(room);
        let shared = pool.shared.clone();
        std::thread::spawn(move || shared.work());
        pool
    }

    /// It must be set before the first request.
    pub fn set_room(&self, room: u64) {
        self.shared.lock().schedule.room = room;
    }

    /// Waits for the model, which takes `bytes` and comes from `load`. Dropping the future gives up the place.
    pub async fn acquire(
        &self,
        key: ModelKey,
        bytes: u64,
        keep_alive: KeepAlive,
        load: impl Fn() -> Result<T, LoadFailure> + Send + Sync + 'static,
    ) -> Result<Lease<T>, LoadFailure> {
        let (sender, lease) = oneshot::channel();
        let request = self.shared.enqueue(key, bytes, keep_alive, Arc::new(load), sender)?;
        let shared = self.shared.clone();
        let _place = OnDrop(Box::new(move || {
            let mut contents = shared.lock();
            if contents.waiting.remove(&request).is_some() {
                contents.schedule.withdraw(key, request);
                shared.settle(contents, Vec::new());
            }
        }));
        lease.await.unwrap_or_else(|_| Err(CLOSED.to_owned()))
    }

    /// Has the model unloaded when its leases have ended. The result ends when it is gone, and need not be awaited.
    pub fn unload(&self, key: ModelKey) -> oneshot::Receiver<()> {
        let (sender, gone) = oneshot::channel();
        let mut contents = self.shared.lock();
        if contents.schedule.ask_to_unload(key) {
            contents.awaiting_unload.entry(key).or_default().push(sender);
            self.shared.settle(contents, Vec::new());
        }
        gone
    }

    /// Looks at a model and its expiry, if it is loaded. This does not count as a use, and `look` must be quick.
    pub fn inspect<R>(&self, key: ModelKey, look: impl FnOnce(&T, Option<Instant>) -> R) -> Option<R> {
        let contents = self.shared.lock();
        Some(look(contents.loaded.get(&key)?, contents.schedule.expiry(key, Instant::now())))
    }

    /// Drops the loaded models, so that each saves its cache. A load under way is not waited for.
    pub fn close(&self) {
        let mut contents = self.shared.lock();
        contents.is_closed = true;
        contents.waiting.clear();
        contents.awaiting_unload.clear();
        self.shared.changed.notify_all();
        while contents.schedule.is_unloading() {
            contents = self.shared.changed.wait(contents).unwrap_or_else(PoisonError::into_inner);
        }
        let loaded = std::mem::take(&mut contents.loaded);
        drop(contents);
        drop(loaded);
    }
}

impl<T: Send + Sync + 'static> Drop for ModelPool<T> {
    fn drop(&mut self) {
        self.close();
    }
}

impl<T: Send + Sync + 'static> SharedPool<T> {
    fn lock(&self) -> MutexGuard<'_, PoolContents<T>> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn enqueue(
        self: &Arc<Self>,
        key: ModelKey,
        bytes: u64,
        keep_alive: KeepAlive,
        load: Loader<T>,
        sender: LeaseSender<T>,
    ) -> Result<RequestNumber, LoadFailure> {
        let mut contents = self.lock();
        if contents.is_closed {
            return Err(CLOSED.to_owned());
        }
        contents.loaders.entry(key).or_insert(load);
        let request = contents.schedule.request(key, bytes, keep_alive, Instant::now());
        contents.waiting.insert(request, sender);
        self.settle(contents, Vec::new());
        Ok(request)
    }

    /// Ends a change: hands out the leases that it allows, beside those `admitted` already, and wakes the pool's thread.
    fn settle(self: &Arc<Self>, mut guard: MutexGuard<PoolContents<T>>, mut admitted: Vec<Admission>) {
        let contents = &mut *guard;
        admitted.extend(contents.schedule.admit());
        contents.loaders.retain(|key, _| contents.schedule.knows(*key));
        let mut leases = Vec::new();
        for Admission { key, request } in admitted {
            if let Some(model) = contents.loaded.get(&key)
                && let Some(sender) = contents.waiting.remove(&request)
            {
                leases.push((sender, self.lease(key, model.clone())));
            }
        }
        // A lease that nobody takes is dropped here, and that takes the lock.
        drop(guard);
        self.changed.notify_all();
        for (sender, lease) in leases {
            _ = sender.send(Ok(lease));
        }
    }

    fn lease(self: &Arc<Self>, key: ModelKey, model: Arc<T>) -> Lease<T> {
        let shared = self.clone();
        let release = move || {
            let mut contents = shared.lock();
            contents.schedule.release(key, Instant::now());
            shared.settle(contents, Vec::new());
        };
        Lease { model, hold: Some(Arc::new(OnDrop(Box::new(release)))) }
    }

    fn work(self: &Arc<Self>) {
        loop {
            let mut contents = self.lock();
            if contents.is_closed {
                return;
            }
            match contents.schedule.next_step(Instant::now()) {
                PoolStep::Load(key) => self.load(contents, key),
                PoolStep::Unload(key) => self.unload(contents, key),
                PoolStep::Wait(None) => drop(self.changed.wait(contents)),
                PoolStep::Wait(Some(until)) => {
                    drop(
                        self.changed.wait_timeout(contents, until.saturating_duration_since(Instant::now())),
                    );
                }
            }
        }
    }

    fn load(self: &Arc<Self>, contents: MutexGuard<PoolContents<T>>, key: ModelKey) {
        let load = contents.loaders[&key].clone();
        self.settle(contents, Vec::new());
        let outcome = catch_unwind(AssertUnwindSafe(|| load()));
        let outcome = outcome.unwrap_or_else(|_| Err("loading it panicked".to_owned()));

        let mut contents = self.lock();
        let mut admitted = Vec::new();
        match outcome {
            Ok(model) => {
                contents.loaded.insert(key, Arc::new(model));
                admitted = contents.schedule.loaded(key, Instant::now());
            }
            Err(failure) => {
                contents.awaiting_unload.remove(&key);
                for request in contents.schedule.load_failed(key) {
                    if let Some(sender) = contents.waiting.remove(&request) {
                        _ = sender.send(Err(failure.clone()));
                    }
                }
            }
        }
        self.settle(contents, admitted);
    }

    fn unload(self: &Arc<Self>, mut contents: MutexGuard<PoolContents<T>>, key: ModelKey) {
        let model = contents.loaded.remove(&key);
        self.settle(contents, Vec::new());
        drop(model);
        // A tokenizer is tens of megabytes of small blocks.
        heap::trim();

        let mut contents = self.lock();
        contents.schedule.unloaded(key);
        contents.awaiting_unload.remove(&key);
        self.settle(contents, Vec::new());
    }
}
