//! Limits on all that one piece of work asks of the Hub, however deep the call that asks.
//! Invariant: a limit holds on the thread that set it, until its work returns.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

#[derive(Clone, Default)]
pub(crate) struct NetworkScope {
    pub is_offline: bool,
    pub cancelled: Option<Arc<AtomicBool>>,
}

thread_local! {
    static CURRENT: RefCell<NetworkScope> = RefCell::default();
}

/// Puts the outer scope back, after a panic too.
struct OuterScope(NetworkScope);

impl Drop for OuterScope {
    fn drop(&mut self) {
        CURRENT.set(std::mem::take(&mut self.0));
    }
}

impl NetworkScope {
    pub fn current() -> Self {
        CURRENT.with_borrow(Self::clone)
    }

    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        let _outer = OuterScope(CURRENT.replace(self));
        work()
    }
}

/// Runs `work` as `HF_HUB_OFFLINE` would have it run.
pub fn without_network<T>(work: impl FnOnce() -> T) -> T {
    NetworkScope { is_offline: true, ..NetworkScope::current() }.run(work)
}

/// Runs `work`, whose downloads fail once `cancelled` is set. What has arrived is kept for the next try.
pub fn cancellable<T>(cancelled: Arc<AtomicBool>, work: impl FnOnce() -> T) -> T {
    NetworkScope { cancelled: Some(cancelled), ..NetworkScope::current() }.run(work)
}
