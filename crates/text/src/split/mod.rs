//! Cuts text into words before byte-level BPE.
//! Invariant: splitting takes linear time, and the words joined are the text.

mod patterns;
mod rules;

use regex_automata::{Anchored, Input, Match, meta::Regex};

pub(crate) use self::patterns::{DIGIT, DIGITS, GPT2};
pub(crate) use self::rules::Rules;

/// What becomes of a match.
#[derive(Clone, Copy)]
enum Cut {
    Whole,
    /// A run of white space leaves its last character to the word after it.
    BeforeLastSpace,
    /// A number is cut in threes, counted from its end.
    Thousands,
}

/// A look-ahead needs a backtracking engine, which gives up on long runs. So each published one is replaced
/// by a plain pattern, whose matches are then cut.
const LOOK_AHEADS: [(&str, &str, Cut); 3] = [
    (r"\s+(?!\S)|\s+", r"\s+", Cut::BeforeLastSpace),
    (r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}", r"\p{N}+", Cut::Thousands),
    (patterns::THOUSANDS, r"\d+\b", Cut::Thousands),
];

/// The alternatives of a published pattern, in order, with no look-ahead left in them.
fn alternatives(pattern: &'static str) -> Vec<(&'static str, Cut)> {
    for (published, plain, cut) in LOOK_AHEADS {
        if let Some((before, after)) = pattern.split_once(published) {
            let before = alternatives(before.trim_end_matches('|'));
            let after = alternatives(after.trim_start_matches('|'));
            return [before, vec![(plain, cut)], after].concat();
        }
    }
    if pattern.is_empty() { Vec::new() } else { vec![(pattern, Cut::Whole)] }
}

/// One compiled pattern. Its matches are words, and so is the text between them.
pub(crate) struct SplitPattern {
    regex: Regex,
    /// For each of its alternatives.
    cuts: Vec<Cut>,
}

impl SplitPattern {
    fn new(pattern: &'static str) -> Self {
        let (plain, cuts): (Vec<_>, Vec<_>) = alternatives(pattern).into_iter().unzip();
        let regex = Regex::new_many(&plain).expect("a test compiles every known pattern");
        Self { regex, cuts }
    }

    pub fn compile(rules: &Rules) -> Vec<Self> {
        rules.patterns.iter().map(|pattern| Self::new(pattern)).collect()
    }

    /// Most patterns match at once, and an anchored search needs no second pass to find where a match starts.
    fn next_match(&self, text: &str, at: usize) -> Option<Match> {
        let rest = Input::new(text).range(at..);
        self.regex.search(&rest.clone().anchored(Anchored::Yes)).or_else(|| self.regex.search(&rest))
    }

    fn words<'t>(&self, text: &'t str, word: &mut dyn FnMut(&'t str)) {
        let mut at = 0;
        while let Some(found) = self.next_match(text, at) {
            if found.start() > at {
                word(&text[at..found.start()]);
            }
            at = found.end();
            match self.cuts[found.pattern().as_usize()] {
                Cut::Whole => word(&text[found.range()]),
                Cut::BeforeLastSpace => {
                    let last = text.floor_char_boundary(at - 1);
                    if at < text.len() && last > found.start() {
                        at = last;
                    }
                    word(&text[found.start()..at]);
                }
                Cut::Thousands => thousands(&text[found.range()], word),
            }
        }
        if at < text.len() {
            word(&text[at..]);
        }
    }
}

fn thousands<'t>(number: &'t str, word: &mut dyn FnMut(&'t str)) {
    let mut digits_left = number.chars().count();
    let mut start = 0;
    for (at, digit) in number.char_indices() {
        digits_left -= 1;
        if digits_left.is_multiple_of(3) {
            let end = at + digit.len_utf8();
            word(&number[start..end]);
            start = end;
        }
    }
}

/// Calls `word` with each word of `text`, in order.
pub(crate) fn words<'t>(patterns: &[SplitPattern], text: &'t str, word: &mut dyn FnMut(&'t str)) {
    match patterns.split_first() {
        Some((first, rest)) => first.words(text, &mut |part| words(rest, part, word)),
        None => word(text),
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed, TestRunner};
    use tokenizers::utils::SysRegex;

    use super::rules::KNOWN;
    use super::*;

    #[test]
    fn patterns_cut_as_a_backtracking_engine_does() {
        let config = Config {
            cases: 200,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let text = "( |  |\t|\n|\r\n|\u{3000}|\u{a0}|a|Zb|'S|'ll|7|123|½|٣|_|!|/|。|é|e\u{301}|\u{200c}|語|の|🦀){0,14}";
        let patterns: BTreeSet<_> = KNOWN.iter().flat_map(|rules| rules.patterns).collect();
        for pattern in patterns {
            let ours = SplitPattern::new(pattern);
            let oracle = SysRegex::new(pattern).unwrap();
            let check = |text: String| {
                let mut cuts: Vec<_> = oracle.find_iter(&text).flat_map(<[usize; 2]>::from).collect();
                cuts.insert(0, 0);
                cuts.push(text.len());
                cuts.dedup();
                let want: Vec<_> = cuts.windows(2).map(|cut| &text[cut[0]..cut[1]]).collect();
                let mut got = Vec::new();
                ours.words(&text, &mut |word| got.push(word));
                prop_assert_eq!(got, want, "{}", pattern);
                Ok(())
            };
            TestRunner::new(config.clone()).run(&text, check).unwrap();
        }
    }

    #[test]
    fn a_name_stands_for_one_row() {
        let names: Vec<_> = KNOWN.iter().flat_map(|rules| rules.names).collect();
        assert_eq!(BTreeSet::from_iter(&names).len(), names.len());
    }
}
