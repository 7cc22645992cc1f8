//! Text and images that users hand to a command, read as they saved them.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use hf2q_engine::images::{self, Image};

use crate::failure::Failure;

const MAX_BYTES: u64 = 1 << 30;

/// See [`read_text`].
pub fn text_file(path: &Path) -> Result<String, Failure> {
    let name = path.display().to_string();
    read_text(File::open(path).map_err(|error| unreadable(&name, &error))?, &name)
}

/// Reads UTF-8, or UTF-16 with a byte-order mark. The mark is dropped, and CRLF becomes LF.
pub fn read_text(source: impl Read, name: &str) -> Result<String, Failure> {
    let mut bytes = Vec::new();
    source.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(|error| unreadable(name, &error))?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Failure::new(format!("{name} is over the limit of 1 GiB: give a part of it")));
    }
    let text =
        decode(bytes).ok_or_else(|| Failure::new(format!("{name} is not UTF-8 text: save it as UTF-8")))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

pub fn image_files(paths: &[PathBuf]) -> Result<Vec<Image>, Failure> {
    let read = |path: &PathBuf| {
        let (name, mut bytes) = (path.display().to_string(), Vec::new());
        let whole =
            File::open(path).and_then(|file| file.take(images::MAX_BYTES as u64 + 1).read_to_end(&mut bytes));
        whole.map_err(|error| unreadable(&name, &error))?;
        Image::new(bytes).map_err(|error| Failure::new(format!("{name} is not usable: {error}")))
    };
    paths.iter().map(read).collect()
}

fn unreadable(name: &str, error: &std::io::Error) -> Failure {
    Failure::new(format!("could not read {name}: {error}. Check the path"))
}

fn decode(bytes: Vec<u8>) -> Option<String> {
    let unit: fn([u8; 2]) -> u16 = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => return String::from_utf8(bytes).ok(),
    };
    let (pairs, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
}

#[cfg(test)]
mod tests {
    use super::read_text;

    #[test]
    fn text_reads_the_same_however_it_was_saved() {
        let saved = "\u{feff}café\r\n猫";
        let utf16 = |bytes: fn(u16) -> [u8; 2]| saved.encode_utf16().flat_map(bytes).collect::<Vec<u8>>();
        for bytes in ["café\n猫".into(), saved.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            assert_eq!(read_text(&bytes[..], "text").unwrap(), "café\n猫");
        }
        assert!(read_text(&b"caf\xe9"[..], "text").is_err());
    }
}
