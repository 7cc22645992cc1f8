//! Ctrl-C, which stops an answer.

use std::sync::atomic::{AtomicBool, Ordering};

/// A shell's status for a program that Ctrl-C has ended.
const INTERRUPTED: i32 = 130;

static HAS_COME: AtomicBool = AtomicBool::new(false);
static ENDS_PROGRAM: AtomicBool = AtomicBool::new(false);

/// Until now Ctrl-C has ended the program. This replaces the line editor's handler, which would drop it.
pub fn listen() {
    _ = ctrlc::set_handler(|| {
        if ENDS_PROGRAM.load(Ordering::Relaxed) {
            hf2q_formats::atomic::remove_unfinished();
            std::process::exit(INTERRUPTED);
        }
        HAS_COME.store(true, Ordering::Relaxed);
    });
}

pub fn has_come() -> bool {
    HAS_COME.load(Ordering::Relaxed)
}

pub fn forget() {
    HAS_COME.store(false, Ordering::Relaxed);
}

/// For a download, which may take an hour and has no other way to stop.
pub fn ending_the_program<T>(work: impl FnOnce() -> T) -> T {
    ENDS_PROGRAM.store(true, Ordering::Relaxed);
    let result = work();
    ENDS_PROGRAM.store(false, Ordering::Relaxed);
    result
}
