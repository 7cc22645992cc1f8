//! Makes glibc give the memory of large requests back. Left alone, it keeps up to 64 MB for each thread that has
//! served one, which no budget would see.
#![allow(unsafe_code)]

use std::sync::Arc;

use crate::budget::RequestBudget;

/// With this much room for requests, what the allocator keeps is small beside the ceiling.
const AMPLE_ROOM: u64 = 512 << 20;
/// Blocks of this size go straight back to the system, and so does as much at the end of a thread's heap.
const LARGE_BLOCK: libc::c_int = 1 << 20;

pub(crate) async fn tend(budget: Arc<RequestBudget>, request_room: u64) {
    if request_room >= AMPLE_ROOM {
        return;
    }
    keep_little();
    loop {
        budget.large_freed.notified().await;
        trim();
    }
}

/// It makes large allocations slower, so it is for a server with little memory to spare.
fn keep_little() {
    for setting in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: it takes no pointer, and sets a number under the allocator's own lock.
        unsafe { libc::mallopt(setting, LARGE_BLOCK) };
    }
}

/// Gives back the free pages that lie among small blocks.
fn trim() {
    // SAFETY: it takes no pointer, and touches only free memory, under the allocator's own locks.
    unsafe { libc::malloc_trim(0) };
}
