//! Results, on standard output. Unlike `println!`, these do not panic when the reader has left.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use serde::Serialize;

use crate::failure::CommandError;

/// Prints at once, with no newline.
pub fn text(text: impl Display) -> Result<(), CommandError> {
    let mut out = std::io::stdout().lock();
    write!(out, "{text}").and_then(|()| out.flush()).map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => CommandError::reader_left(),
        _ => CommandError::new(format!("could not write the result: {error}")),
    })
}

pub fn line(line: impl Display) -> Result<(), CommandError> {
    text(format_args!("{line}\n"))
}

pub fn json(value: &impl Serialize) -> Result<(), CommandError> {
    line(serde_json::to_string_pretty(value)?)
}

/// A model's or a server's text, with nothing in it that a terminal would obey.
pub fn printable(text: &str) -> String {
    let shown =
        |c: char| if c.is_control() && !matches!(c, '\n' | '\t') { char::REPLACEMENT_CHARACTER } else { c };
    text.chars().filter(|&c| c != '\r').map(shown).collect()
}
