//! Gives the memory of large requests back. Left alone, glibc keeps up to 64 MB for each thread that has served one,
//! which no budget would see.

use std::sync::Arc;

use hf2q_library::heap;

use crate::budget::RequestBudget;

/// With this much room for requests, what the allocator keeps is small beside the ceiling.
const AMPLE_ROOM: u64 = 512 << 20;

pub(crate) async fn tend(budget: Arc<RequestBudget>, request_room: u64) {
    if request_room >= AMPLE_ROOM {
        return;
    }
    heap::keep_little();
    loop {
        budget.large_freed.notified().await;
        heap::trim();
    }
}
