//! Results, on standard output. Unlike `println!`, these do not panic when the reader has left.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use serde::Serialize;

use crate::failure::Failure;

/// Prints at once, with no newline.
pub fn text(text: impl Display) -> Result<(), Failure> {
    let mut out = std::io::stdout().lock();
    write!(out, "{text}").and_then(|()| out.flush()).map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => Failure::reader_left(),
        _ => Failure::new(format!("could not write the result: {error}")),
    })
}

pub fn line(line: impl Display) -> Result<(), Failure> {
    text(format_args!("{line}\n"))
}

pub fn json(value: &impl Serialize) -> Result<(), Failure> {
    line(serde_json::to_string_pretty(value)?)
}
