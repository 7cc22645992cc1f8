//! Logs our own notices on standard error, and nothing from libraries, unless `RUST_LOG` says otherwise.

use std::io::IsTerminal;
use std::sync::atomic::{AtomicBool, Ordering};

use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::writer::MakeWriterExt;

static IS_QUIET: AtomicBool = AtomicBool::new(false);

pub fn start() {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("hf2q=info"));
    // That module dumps each request's bytes, and so its token.
    let filter = filter.add_directive("ureq_proto::util=off".parse().expect("the directive is valid"));
    let writer = std::io::stderr.with_filter(|_| !IS_QUIET.load(Ordering::Relaxed));
    let logger = tracing_subscriber::fmt().with_env_filter(filter).with_writer(writer);
    logger.with_ansi(takes_styles(&std::io::stderr())).with_target(false).without_time().init();
}

pub fn takes_styles(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// Stops writing where another program is about to draw.
pub fn leave_the_terminal() {
    IS_QUIET.store(std::io::stderr().is_terminal(), Ordering::Relaxed);
}
