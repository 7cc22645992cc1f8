//! Changes to text before it is cut, by the `tokenizers` crate, so that its Unicode tables apply.
//! That library keeps two offsets for every byte, so it gets text in parts.

use std::borrow::Cow;

use tokenizers::normalizers::BertNormalizer;
use tokenizers::{NormalizedString, Normalizer as _};

use crate::vocab::{Folding, Normalizer};

/// A longer run of text without white space is changed in parts.
const LONGEST_PART: usize = 1 << 20;

/// Nothing composes or reorders across white space.
fn parts(text: &str) -> impl Iterator<Item = &str> {
    text.split_inclusive([' ', '\n']).flat_map(|mut word| {
        std::iter::from_fn(move || {
            let part;
            (part, word) = word.split_at(word.floor_char_boundary(LONGEST_PART));
            (!part.is_empty()).then_some(part)
        })
    })
}

pub(super) fn apply(text: &str, normalizer: Normalizer) -> Cow<'_, str> {
    let mut text = Cow::from(text);
    if normalizer.lowercase {
        // Letter by letter, as in `tokenizers`, so a final sigma is like any other.
        text = text.chars().flat_map(char::to_lowercase).collect();
    }
    if normalizer.composes && !text.is_ascii() {
        text = compose(&text).into();
    }
    text
}

/// Unicode's composed form, NFC.
fn compose(text: &str) -> String {
    let mut composed = String::with_capacity(text.len());
    for part in parts(text) {
        if part.is_ascii() {
            composed.push_str(part);
        } else {
            composed.push_str(NormalizedString::from(part).nfc().get());
        }
    }
    composed
}

/// BERT's: drops control characters, and may put spaces around ideographs and drop case and accents.
pub(super) fn fold(text: &str, folding: Folding) -> String {
    let normalizer =
        BertNormalizer::new(true, folding.splits_ideographs, folding.strip_accents, folding.lowercase);
    let mut folded = String::with_capacity(text.len());
    for part in parts(text) {
        if part.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
            folded.extend(part.chars().map(|c| if folding.lowercase { c.to_ascii_lowercase() } else { c }));
        } else {
            let mut part = NormalizedString::from(part);
            normalizer.normalize(&mut part).expect("BERT's normalizer has no failing step");
            folded.push_str(part.get());
        }
    }
    folded
}
