//! How the two kinds of vocabulary spell bytes, and the other characters that stand for something.

/// A noncharacter, which Unicode sets aside for a program's own use. A hidden character is
/// written as its number in hexadecimal, between two of these.
pub(crate) const SHIELD: char = '\u{fdd0}';

/// SentencePiece's stand-in for a space.
pub(crate) const SPACE: char = '▁';

/// Byte-level BPE keeps each visible Latin-1 byte as that character, and numbers the rest from U+0100.
const CHARS: [char; 256] = {
    let mut chars = ['\0'; 256];
    let mut byte = 0;
    let mut hidden = 0;
    while byte < 256 {
        let visible = matches!(byte, 0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff);
        chars[byte as usize] = char::from_u32(if visible { byte } else { 256 + hidden }).unwrap();
        hidden += !visible as u32;
        byte += 1;
    }
    chars
};

const BYTES: [Option<u8>; 324] = {
    let mut bytes = [None; 324];
    let mut byte = 0;
    while byte < 256 {
        bytes[CHARS[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    bytes
};

pub(crate) fn char_of(byte: u8) -> char {
    CHARS[usize::from(byte)]
}

/// The bytes of a byte-level piece, or `None` if it has a character outside the alphabet.
pub(crate) fn bytes_of(piece: &str) -> Option<Vec<u8>> {
    piece.chars().map(|c| BYTES.get(c as usize).copied().flatten()).collect()
}

/// The byte of a `<0xNN>` piece.
pub(crate) fn fallback_byte(piece: &str) -> Option<u8> {
    let digits = piece.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}
