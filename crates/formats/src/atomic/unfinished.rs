//! The hidden names of the files being written, which must not outlive the process.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn add(path: &Path) {
    let mut paths = unfinished();
    paths.push(path.to_owned());
    #[cfg(unix)]
    signals::catch();
}

pub(super) fn forget(path: &Path) {
    let mut paths = unfinished();
    paths.retain(|other| other != path);
    #[cfg(unix)]
    if paths.is_empty() {
        signals::release();
    }
}

/// Removes every file that is still being written. A program calls this before it exits with threads at work.
pub fn remove_unfinished() {
    for path in unfinished().drain(..) {
        _ = std::fs::remove_file(path);
    }
}

/// A signal that would end the process removes the files first. One that the program handles or ignores is left alone.
#[cfg(unix)]
#[allow(unsafe_code)]
mod signals {
    use std::os::unix::ffi::OsStrExt;

    use libc::{SIG_DFL, c_int, sighandler_t};

    const ENDING: [c_int; 3] = [libc::SIGHUP, libc::SIGINT, libc::SIGTERM];

    fn ours() -> sighandler_t {
        on_signal as extern "C" fn(c_int) as sighandler_t
    }

    /// Returns whether the handler was `old`.
    fn replace(signal: c_int, old: sighandler_t, new: sighandler_t) -> bool {
        // SAFETY: zeros are a valid `sigaction`, a null action only reads, and `new` is the default or `on_signal`.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action.sa_sigaction == old && libc::signal(signal, new) != libc::SIG_ERR
        }
    }

    pub fn catch() {
        for signal in ENDING {
            replace(signal, SIG_DFL, ours());
        }
    }

    pub fn release() {
        for signal in ENDING {
            replace(signal, ours(), SIG_DFL);
        }
    }

    /// It neither allocates nor waits.
    extern "C" fn on_signal(signal: c_int) {
        // A handler that came later may pass the signal on, and then decides what it means.
        if !replace(signal, ours(), SIG_DFL) {
            return;
        }
        if let Ok(paths) = super::UNFINISHED.try_lock() {
            for path in paths.iter() {
                unlink(path.as_os_str().as_bytes());
            }
        }
        // SAFETY: it takes no pointer.
        unsafe { libc::raise(signal) };
    }

    fn unlink(path: &[u8]) {
        let mut terminated = [0; libc::PATH_MAX as usize];
        if path.len() < terminated.len() {
            terminated[..path.len()].copy_from_slice(path);
            // SAFETY: the array ends with a zero.
            unsafe { libc::unlink(terminated.as_ptr().cast()) };
        }
    }
}

#[cfg(all(test, unix))]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::os::unix::process::ExitStatusExt;
    use std::process::{Command, Stdio};

    use crate::atomic::AtomicFile;

    const TARGET: &str = "UNFINISHED_TARGET";

    #[test]
    fn a_signal_that_ends_the_process_leaves_no_hidden_file() {
        // The test starts itself again, as the process that is ended.
        if let Some(target) = std::env::var_os(TARGET) {
            let _file = AtomicFile::create_hidden(target.as_ref()).unwrap();
            eprintln!("writing");
            _ = std::io::stdin().read_line(&mut String::new());
            return;
        }
        let folder = tempfile::tempdir().unwrap();
        let mut writer = Command::new(std::env::current_exe().unwrap());
        writer.args(["--nocapture", "a_signal_that_ends"]).env(TARGET, folder.path().join("model.gguf"));
        let mut writer =
            writer.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let _input = writer.stdin.take();
        assert_eq!(BufReader::new(writer.stderr.take().unwrap()).lines().next().unwrap().unwrap(), "writing");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
        Command::new("sh").args(["-c", &format!("kill -TERM {}", writer.id())]).status().unwrap();
        assert_eq!(writer.wait().unwrap().signal(), Some(libc::SIGTERM));
        assert_eq!(folder.path().read_dir().unwrap().count(), 0);
    }
}
