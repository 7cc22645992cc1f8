//! The memory that requests may take outside their models: bodies, grammars, images and replies.
//! Invariant: a hold leaves a third of its own size free, so large requests never keep small ones out.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

/// How long a request that holds nothing waits for room.
const FIRST_WAIT: Duration = Duration::from_secs(30);
/// Two requests that each hold a part may be waiting for each other, so they give up sooner.
const LATER_WAIT: Duration = Duration::from_secs(5);
/// New requests leave one part in so many to the replies that are under way.
const RESERVED_SHARE: usize = 16;
/// A request that holds more may take seconds to render and tokenize, and leaves much for the allocator to give back.
pub(crate) const LARGE_BYTES: usize = 2 << 20;

pub(crate) struct RequestBudget {
    limit: usize,
    used: AtomicUsize,
    freed: Notify,
    /// Told when a large hold has ended.
    pub large_freed: Notify,
}

/// A share of the budget, which returns when it is dropped.
pub(crate) struct Hold {
    budget: Arc<RequestBudget>,
    /// The bytes of all its request's holds, so that a request that is in its own way is not told to try again.
    request_bytes: Arc<AtomicUsize>,
    bytes: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Shortage {
    /// It would not fit even alone.
    TooLarge { needed: usize, most: usize },
    /// Other requests have the room.
    Busy,
}

impl RequestBudget {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicUsize::new(0), freed: Notify::new(), large_freed: Notify::new() })
    }

    /// A request's first hold.
    pub fn hold(self: &Arc<Self>) -> Hold {
        Hold { budget: self.clone(), request_bytes: Arc::default(), bytes: 0 }
    }
}

impl Hold {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Another hold of the same request.
    pub fn sibling(&self) -> Self {
        Self { budget: self.budget.clone(), request_bytes: self.request_bytes.clone(), bytes: 0 }
    }

    /// The largest that this hold can be, beside its siblings.
    pub fn most(&self) -> usize {
        self.most_for_request().saturating_sub(self.sibling_bytes())
    }

    fn most_for_request(&self) -> usize {
        self.budget.limit / 4 * 3
    }

    fn sibling_bytes(&self) -> usize {
        self.request_bytes.load(Ordering::SeqCst) - self.bytes
    }

    /// Waits for room, if it must.
    pub async fn resize(&mut self, bytes: usize) -> Result<(), Shortage> {
        let deadline = Instant::now() + if self.bytes == 0 { FIRST_WAIT } else { LATER_WAIT };
        let budget = self.budget.clone();
        loop {
            let freed = budget.freed.notified();
            match self.resize_leaving(bytes, budget.limit / RESERVED_SHARE) {
                Err(Shortage::Busy) => timeout_at(deadline, freed).await.map_err(|_| Shortage::Busy)?,
                settled => return settled,
            }
        }
    }

    /// For work that is under way, and cannot wait.
    pub fn try_add(&mut self, bytes: usize) -> Result<(), Shortage> {
        self.resize_leaving(self.bytes.saturating_add(bytes), 0)
    }

    /// For memory that is already taken, so that a refusal would free nothing.
    pub fn add_anyway(&mut self, bytes: usize) {
        self.budget.used.fetch_add(bytes, Ordering::SeqCst);
        self.request_bytes.fetch_add(bytes, Ordering::SeqCst);
        self.bytes += bytes;
    }

    pub fn release(&mut self, bytes: usize) {
        if bytes > 0 {
            self.bytes -= bytes;
            self.request_bytes.fetch_sub(bytes, Ordering::SeqCst);
            self.budget.used.fetch_sub(bytes, Ordering::SeqCst);
            self.budget.freed.notify_waiters();
        }
    }

    fn resize_leaving(&mut self, bytes: usize, reserved: usize) -> Result<(), Shortage> {
        if bytes <= self.bytes {
            self.release(self.bytes - bytes);
            return Ok(());
        }
        if bytes > self.most() {
            let needed = bytes.saturating_add(self.sibling_bytes());
            return Err(Shortage::TooLarge { needed, most: self.most_for_request() });
        }
        let more = bytes - self.bytes;
        let allowed = self.budget.limit - reserved.max(bytes / 3);
        let take = |used: usize| Some(used + more).filter(|&used| used <= allowed);
        self.budget
            .used
            .fetch_update(Ordering::SeqCst, Ordering::SeqCst, take)
            .map_err(|_| Shortage::Busy)?;
        self.request_bytes.fetch_add(more, Ordering::SeqCst);
        self.bytes = bytes;
        Ok(())
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        if self.bytes > LARGE_BYTES {
            self.budget.large_freed.notify_one();
        }
        self.release(self.bytes);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn the_largest_hold_leaves_room_for_small_ones() {
        let budget = RequestBudget::new(1600);
        let mut large = budget.hold();
        assert_eq!(large.try_add(1201), Err(Shortage::TooLarge { needed: 1201, most: 1200 }));
        assert_eq!(large.try_add(1200), Ok(()));
        assert_eq!(budget.hold().try_add(301), Err(Shortage::Busy));
        assert_eq!(budget.hold().try_add(300), Ok(()));
    }

    #[test]
    fn a_request_that_is_alone_is_never_told_to_wait() {
        let mut body = RequestBudget::new(1600).hold();
        let mut reply = body.sibling();
        assert_eq!(body.try_add(100), Ok(()));
        assert_eq!(reply.try_add(1100), Ok(()));
        assert_eq!(reply.try_add(50), Err(Shortage::TooLarge { needed: 1250, most: 1200 }));
        drop(body);
        assert_eq!(reply.try_add(50), Ok(()));
    }

    #[tokio::test]
    async fn a_request_waits_until_another_ends_and_leaves_room_for_replies() {
        let budget = RequestBudget::new(1600);
        let mut running = budget.hold();
        running.add_anyway(1490);
        let mut newcomer = budget.hold();
        let mut waiting = Box::pin(newcomer.resize(20));
        assert_eq!((&mut waiting).now_or_never(), None);
        assert_eq!(budget.hold().try_add(20), Ok(()));
        drop(running);
        assert_eq!(waiting.await, Ok(()));
        drop(newcomer);
        assert_eq!(budget.used.load(Ordering::SeqCst), 0);
    }
}
