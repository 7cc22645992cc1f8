//! Makes glibc give freed memory back to the system. With other allocators these do nothing.
#![allow(unsafe_code)]

/// Returns blocks of 1 MiB or more as they are freed, and as much at the end of a thread's heap. It makes large
/// allocations slower, so it is for a process with little memory to spare.
pub fn keep_little() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    for setting in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: it takes no pointer, and sets a number under the allocator's own lock.
        unsafe { libc::mallopt(setting, 1 << 20) };
    }
}

/// Returns the free pages that lie among small blocks.
pub fn trim() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes no pointer, and touches only free memory, under the allocator's own locks.
    unsafe {
        libc::malloc_trim(0);
    }
}
