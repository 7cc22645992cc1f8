//! SentencePiece's table that rewrites characters, which the `tokenizers` crate applies.
//!
//! It holds the size of a trie, that trie as a double array, and the replacements. The library indexes by the trie's
//! numbers without a check, so each is checked here first.

use tokenizers::normalizers::Precompiled;

use crate::vocab::keys;
use crate::{Error, Result};

/// A node's children lie within one aligned run of this many units.
const BLOCK: usize = 256;
const IS_VALUE: u32 = 1 << 31;
const HAS_LONG_OFFSET: u32 = 1 << 9;
const ENDS_KEY: u32 = 1 << 8;

pub(super) struct CharacterMap(Precompiled);

impl CharacterMap {
    /// `None` if there are no `bytes`.
    pub fn new(bytes: &[u8]) -> Result<Option<Self>> {
        if bytes.is_empty() {
            return Ok(None);
        }
        let map = check(bytes).and_then(|()| Precompiled::from(bytes).ok());
        let damaged = || Error::Metadata { key: keys::CHARACTER_MAP, problem: "is damaged".into() };
        Ok(Some(Self(map.ok_or_else(damaged)?)))
    }

    pub fn apply(&self, text: &str) -> String {
        self.0.normalize_string(text)
    }
}

/// `None` unless every step through the trie stays inside it, and every key leads to the start of a replacement.
fn check(bytes: &[u8]) -> Option<()> {
    let (size, rest) = bytes.split_first_chunk()?;
    let (trie, replacements) = rest.split_at_checked(u32::from_le_bytes(*size) as usize)?;
    let replacements = str::from_utf8(replacements).ok()?;
    let units: Vec<u32> = trie.as_chunks().0.iter().map(|unit| u32::from_le_bytes(*unit)).collect();
    if !trie.len().is_multiple_of(4 * BLOCK) || units.first()? & IS_VALUE != 0 {
        return None;
    }
    for (index, &unit) in units.iter().enumerate().filter(|(_, unit)| *unit & IS_VALUE == 0) {
        let offset = (unit as usize >> 10) << if unit & HAS_LONG_OFFSET == 0 { 0 } else { 8 };
        let value = units.get(index ^ offset)? & !IS_VALUE;
        if unit & ENDS_KEY != 0 && !replacements.is_char_boundary(value as usize) {
            return None;
        }
    }
    Some(())
}
