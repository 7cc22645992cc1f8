//! Text and images that users hand to a command, read as they saved them.

use std::fs::File;
use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use hf2q_engine::images::{self, Image};

use crate::failure::CommandError;

const MAX_BYTES: u64 = 1 << 30;

/// The path that `~/NAME` means, where no shell has expanded it.
pub fn in_home(text: &str) -> Option<PathBuf> {
    let rest = text.strip_prefix("~/")?;
    Some(std::env::home_dir()?.join(rest))
}

/// See [`read_text`].
pub fn text_file(path: &Path) -> Result<String, CommandError> {
    let name = path.display().to_string();
    read_text(File::open(path).map_err(|error| unreadable(&name, &error))?, &name)
}

/// All of standard input, or nothing if that is a terminal.
pub fn piped_text() -> Result<String, CommandError> {
    const PATIENCE: Duration = Duration::from_secs(3);
    if std::io::stdin().is_terminal() {
        return Ok(String::new());
    }
    // A script may have left a pipe open by chance, and the wait would look like a hang.
    let (_reading, ended) = mpsc::channel::<()>();
    thread::spawn(move || {
        if ended.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
            tracing::warn!(
                "waiting for the end of standard input. If it has no text for the model, add `</dev/null`"
            );
        }
    });
    read_text(std::io::stdin(), "standard input")
}

/// Reads UTF-8, or UTF-16 with a byte-order mark. The mark is dropped, and CRLF becomes LF.
pub fn read_text(source: impl Read, name: &str) -> Result<String, CommandError> {
    let mut bytes = Vec::new();
    source.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(|error| unreadable(name, &error))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(CommandError::new(format!("{name} is over the limit of 1 GiB: give a part of it")));
    }
    let text = hf2q_formats::text::decode(&bytes)
        .ok_or_else(|| CommandError::new(format!("{name} is not UTF-8 text: save it as UTF-8")))?;
    Ok(text.replace("\r\n", "\n"))
}

pub fn image_files(paths: &[PathBuf]) -> Result<Vec<Image>, CommandError> {
    let read = |path: &PathBuf| {
        let name = path.display().to_string();
        let bytes = hf2q_formats::text::read_start(path, images::MAX_BYTES as u64 + 1);
        let bytes = bytes.map_err(|error| unreadable(&name, &error))?;
        Image::new(bytes).map_err(|error| CommandError::new(format!("{name} is not usable: {error}")))
    };
    paths.iter().map(read).collect()
}

fn unreadable(name: &str, error: &std::io::Error) -> CommandError {
    CommandError::new(format!("could not read {name}: {error}. Check the path"))
}

#[cfg(test)]
mod tests {
    use super::read_text;

    #[test]
    fn a_file_from_windows_gets_plain_line_endings_and_other_encodings_are_refused() {
        assert_eq!(read_text("\u{feff}café\r\n猫".as_bytes(), "text").unwrap(), "café\n猫");
        assert!(read_text(&b"caf\xe9"[..], "text").is_err());
    }
}
