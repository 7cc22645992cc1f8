//! Finds the tokens of a word that came earlier in the same text, which is much quicker than merging it again.
//! Invariant: it lives for one text, so no request learns anything of another.

use std::ops::Range;

use crate::Result;
use crate::cancel::is_cancelled;

/// A word and its length fit a key. Longer ones seldom come twice.
const LONGEST_WORD: usize = size_of::<u128>() - 1;
const BYTES_PER_SLOT: usize = 16;
const MOST_SLOTS: usize = 1 << 14;

/// A word has one slot, which it takes over. So no choice of words can make a look-up slow.
pub(super) struct RepeatedWords(Vec<Slot>);

#[derive(Clone, Default)]
struct Slot {
    /// An empty slot has that of the empty word.
    key: u128,
    /// Where its tokens are among those of the text.
    tokens: Range<usize>,
}

impl RepeatedWords {
    pub fn for_text(text: &str) -> Self {
        Self(vec![Slot::default(); (text.len() / BYTES_PER_SLOT).min(MOST_SLOTS).next_power_of_two()])
    }

    /// Appends the word's tokens to `ids`, by `merge` if it is new. Between calls, `ids` may only grow.
    pub fn encode(
        &mut self,
        word: &str,
        ids: &mut Vec<u32>,
        merge: impl FnOnce(&mut Vec<u32>) -> Result<()>,
    ) -> Result<()> {
        // Merging is what reports a cancellation.
        if word.len() > LONGEST_WORD || is_cancelled() {
            return merge(ids);
        }
        let key = word.bytes().fold(word.len() as u128, |key, byte| key << 8 | u128::from(byte));
        let hash = (key as u64 ^ (key >> 64) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        let index = hash as usize & (self.0.len() - 1);
        let slot = &mut self.0[index];
        if slot.key == key {
            ids.extend_from_within(slot.tokens.clone());
            return Ok(());
        }
        let start = ids.len();
        merge(ids)?;
        *slot = Slot { key, tokens: start..ids.len() };
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed, TestRunner};

    use super::*;

    #[test]
    fn every_word_gets_the_tokens_that_merging_gives() {
        let config = Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
        // Words differ in zero bytes, and in either end, on both sides of the longest that is kept.
        let words = prop::collection::vec("[\0\u{1}a]{0,2}(é{6}|\0{12})?[\0b]{0,2}", 0..200);
        let check = |words: Vec<String>| {
            let text = words.concat();
            let mut repeats = RepeatedWords::for_text(&text);
            let mut ids = Vec::new();
            for word in &words {
                let merge = |ids: &mut Vec<u32>| {
                    ids.extend(word.bytes().map(u32::from));
                    Ok(())
                };
                repeats.encode(word, &mut ids, merge).unwrap();
            }
            prop_assert_eq!(ids, Vec::from_iter(text.bytes().map(u32::from)));
            Ok(())
        };
        TestRunner::new(config).run(&words, check).unwrap();
    }

    #[test]
    fn a_word_is_merged_once() {
        let mut repeats = RepeatedWords::for_text("");
        let mut ids = vec![9];
        let merge = |ids: &mut Vec<u32>| {
            ids.extend([1, 2]);
            Ok(())
        };
        repeats.encode("word", &mut ids, merge).unwrap();
        repeats.encode("word", &mut ids, |_| panic!("it was merged again")).unwrap();
        assert_eq!(ids, [9, 1, 2, 1, 2]);
    }
}
