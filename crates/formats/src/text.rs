//! Text files as people save them.

use std::borrow::Cow;

/// UTF-8, or UTF-16 after a byte-order mark. The mark is dropped.
pub fn decode(bytes: &[u8]) -> Option<Cow<'_, str>> {
    let (unit, rest): (fn([u8; 2]) -> u16, _) = match bytes {
        [0xff, 0xfe, rest @ ..] => (u16::from_le_bytes, rest),
        [0xfe, 0xff, rest @ ..] => (u16::from_be_bytes, rest),
        _ => return Some(str::from_utf8(bytes).ok()?.trim_start_matches('\u{feff}').into()),
    };
    let (pairs, []) = rest.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>().ok()
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn text_reads_the_same_however_it_was_saved() {
        let marked = "\u{feff}café 猫";
        let utf16 = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect::<Vec<u8>>();
        for bytes in ["café 猫".into(), marked.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
            assert_eq!(decode(&bytes).unwrap(), "café 猫");
        }
        assert!(decode(b"caf\xe9").is_none() && decode(b"\xff\xfea").is_none());
    }
}
