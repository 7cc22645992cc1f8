//! Keeps the process alive when a mapped file is cut short, or its disk goes away.
//!
//! Reading such a page raises SIGBUS. The handler puts zeros in place of the whole mapping and records the fault,
//! so that the reader finishes and its result is then thrown away.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Once, OnceLock};
use std::{io, mem, ptr};

/// A handler may take no lock and allocate nothing, so the table has a fixed size.
const MAX_MAPPINGS: usize = 8192;

#[derive(Debug)]
struct GuardedRange {
    /// Zero while the entry is free.
    start: AtomicUsize,
    length: AtomicUsize,
    has_faulted: AtomicBool,
}

static ENTRIES: [GuardedRange; MAX_MAPPINGS] = [const {
    GuardedRange {
        start: AtomicUsize::new(0),
        length: AtomicUsize::new(0),
        has_faulted: AtomicBool::new(false),
    }
}; MAX_MAPPINGS];
static EARLIER_ACTION: OnceLock<libc::sigaction> = OnceLock::new();

/// Covers one mapping. It must be dropped before that is unmapped.
#[derive(Debug)]
pub(super) struct SigbusGuard(&'static GuardedRange);

impl SigbusGuard {
    pub fn new(mapping: &[u8]) -> io::Result<Self> {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(install);
        let start = mapping.as_ptr() as usize;
        let claim = |entry: &&GuardedRange| entry.start.compare_exchange(0, start, SeqCst, SeqCst).is_ok();
        let Some(entry) = ENTRIES.iter().find(claim) else {
            return Err(io::Error::other(format!("{MAX_MAPPINGS} model files are open already")));
        };
        entry.has_faulted.store(false, SeqCst);
        entry.length.store(mapping.len(), SeqCst);
        Ok(Self(entry))
    }

    pub fn has_faulted(&self) -> bool {
        self.0.has_faulted.load(SeqCst)
    }
}

impl Drop for SigbusGuard {
    fn drop(&mut self) {
        self.0.length.store(0, SeqCst);
        self.0.start.store(0, SeqCst);
    }
}

fn install() {
    // SAFETY: all zeros is a valid `sigaction`, the pointers are to live values, and `on_sigbus` has the signature
    // that `SA_SIGINFO` asks for.
    unsafe {
        let mut earlier: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGBUS, ptr::null(), &mut earlier);
        EARLIER_ACTION.get_or_init(|| earlier);
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = on_sigbus as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    }
}

extern "C" fn on_sigbus(_signal: c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: the system passes a valid `siginfo_t` to a handler that has `SA_SIGINFO`.
    let address = unsafe { (*info).si_addr() } as usize;
    if ENTRIES.iter().any(|entry| entry.zero_if_it_holds(address)) {
        return;
    }
    // The fault is not ours. It happens again on return, and then goes where it would have gone.
    if let Some(earlier) = EARLIER_ACTION.get() {
        // SAFETY: `earlier` came from `sigaction`, which may be called in a handler.
        unsafe { libc::sigaction(libc::SIGBUS, earlier, ptr::null_mut()) };
    }
}

impl GuardedRange {
    fn zero_if_it_holds(&self, address: usize) -> bool {
        let start = self.start.load(SeqCst);
        let length = self.length.load(SeqCst);
        // The second look at `start` rules out a length that belongs to the entry's next owner.
        if !(start..start + length).contains(&address) || self.start.load(SeqCst) != start {
            return false;
        }
        self.has_faulted.store(true, SeqCst);
        let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANON;
        // SAFETY: the range is exactly one read-only mapping, which the faulting thread still borrows. It stays
        // readable, and is unmapped as before.
        unsafe { libc::mmap(start as *mut c_void, length, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
    }
}
