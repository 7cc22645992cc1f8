//! How a command ends: 0 for success, 1 for a failure or a difference found, 2 for bad usage.

use std::fmt::Display;
use std::io::Write;
use std::process::ExitCode;

pub type CommandResult = Result<ExitCode, CommandError>;

/// `?` turns any error into one with status 1.
#[derive(Debug)]
pub struct CommandError {
    message: Option<String>,
    status: u8,
}

impl CommandError {
    pub fn new(message: impl Display) -> Self {
        Self { message: Some(message.to_string()), status: 1 }
    }

    pub fn usage(message: impl Display) -> Self {
        Self { status: 2, ..Self::new(message) }
    }

    /// Gives a fault in the command line its own status.
    pub fn classified(error: impl Into<hf2q_library::Error>) -> Self {
        let error = error.into();
        if error.is_usage() { Self::usage(error) } else { Self::new(error) }
    }

    /// Whatever read our output has left, as `head` does, which calls for no message.
    pub fn reader_left() -> Self {
        Self { message: None, status: 1 }
    }

    pub fn is_reader_leaving(&self) -> bool {
        self.message.is_none()
    }

    pub fn message(&self) -> &str {
        self.message.as_deref().unwrap_or_default()
    }

    pub fn report(self) -> ExitCode {
        if let Some(message) = self.message {
            // With standard error closed there is nowhere left to say so.
            let _ = writeln!(std::io::stderr(), "error: {message}");
        }
        ExitCode::from(self.status)
    }
}

impl<E: std::error::Error> From<E> for CommandError {
    fn from(error: E) -> Self {
        Self::new(error)
    }
}
