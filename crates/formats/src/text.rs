//! Text files as people save them.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8};

/// A file's first `limit` bytes, or all of a shorter one. The file may be a pipe, or endless.
pub fn read_start(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// UTF-8, or UTF-16 after a byte-order mark. The mark is dropped.
pub fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let (encoding, mark_bytes) = Encoding::for_bom(bytes).unwrap_or((UTF_8, 0));
    match encoding.decode_without_bom_handling_and_without_replacement(&bytes[mark_bytes..])? {
        // A tool that knew of no mark may have added a second one.
        Cow::Borrowed(text) => Some(text.trim_start_matches('\u{feff}').into()),
        transcoded => Some(transcoded),
    }
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn text_reads_the_same_however_it_was_saved() {
        let marked = "\u{feff}café 猫";
        let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect::<Vec<u8>>();
        let marked_twice = format!("\u{feff}{marked}");
        for bytes in [
            "café 猫".into(),
            marked.into(),
            marked_twice.into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ] {
            assert_eq!(decode(&bytes).unwrap(), "café 猫");
        }
        for (why, bytes) in
            [("Latin-1", &b"caf\xe9"[..]), ("half a unit", b"\xff\xfea"), ("half a pair", b"\xff\xfe\0\xd8")]
        {
            assert!(decode(bytes).is_none(), "{why}");
        }
    }
}
