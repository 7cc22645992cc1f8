//! Lets one thread stop the templates and tokenizers that another is running.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

thread_local! {
    /// A template calls back from deep inside its library, where no argument of ours reaches.
    static CURRENT: RefCell<Option<Cancellation>> = const { RefCell::new(None) };
}

/// Clones share their state.
#[derive(Clone, Default)]
pub struct Cancellation(Arc<AtomicBool>);

/// Puts back the thread's earlier cancellation, even after a panic.
struct RestoreOnDrop(Option<Cancellation>);

impl Drop for RestoreOnDrop {
    fn drop(&mut self) {
        CURRENT.set(self.0.take());
    }
}

impl Cancellation {
    pub fn cancel(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    /// Runs `work`, unless it is already cancelled. Once it is, templates and tokenizers in `work` fail with
    /// [`Error::Cancelled`](crate::Error::Cancelled).
    pub fn run<T>(&self, work: impl FnOnce() -> T) -> Option<T> {
        let _restore = RestoreOnDrop(CURRENT.replace(Some(self.clone())));
        (!is_cancelled()).then(work)
    }
}

pub(crate) fn is_cancelled() -> bool {
    CURRENT.with_borrow(|current| current.as_ref().is_some_and(|current| current.0.load(Ordering::Relaxed)))
}
