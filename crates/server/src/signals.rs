//! Ctrl-C and SIGTERM.

use std::io;

/// While it lives, no signal that it hears ends the process.
#[cfg(unix)]
pub(crate) struct Signals {
    interrupt: tokio::signal::unix::Signal,
    terminate: tokio::signal::unix::Signal,
}

#[cfg(unix)]
impl Signals {
    pub fn new() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self { interrupt: signal(SignalKind::interrupt())?, terminate: signal(SignalKind::terminate())? })
    }

    pub async fn any(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
    }

    pub async fn terminate(&mut self) {
        self.terminate.recv().await;
    }
}

#[cfg(windows)]
pub(crate) struct Signals(tokio::signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    pub fn new() -> io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    pub async fn any(&mut self) {
        self.0.recv().await;
    }

    pub async fn terminate(&mut self) {
        std::future::pending().await
    }
}

/// Has a second signal end the process at once, whatever is running or being saved by then.
pub(crate) fn exit_on_second_signal() -> io::Result<()> {
    // The server's own runtime is gone by the time that the models save their caches.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let mut signals = runtime.block_on(async { Signals::new() })?;
    std::thread::Builder::new().name("signals".into()).spawn(move || {
        runtime.block_on(signals.any());
        runtime.block_on(signals.any());
        hf2q_library::remove_unfinished();
        std::process::exit(0);
    })?;
    Ok(())
}
