//! The rules that cut text into words before byte-level BPE, under the names that GGUF gives them.
//! Invariant: splitting takes linear time, and the words joined are the text.

use regex_automata::{Input, meta::Regex};

/// How most patterns end: a run of white space leaves its last character to the word after it.
/// The look-ahead needs a backtracking engine, which gives up on long runs, so `Pattern` applies it.
const SPACE_RUN: &str = r"|\s+(?!\S)|\s+";

pub(crate) const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
pub(crate) const DIGIT: &str = r"\p{N}";
const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN2: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const O200K: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const DEEPSEEK_CODER: &[&str] =
    &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u{4e00}-\u{9fa5}\u{800}-\u{4e00}\u{ac00}-\u{d7ff}]+", DIGIT];
const DEEPSEEK_V3: &[&str] = &[
    r"\p{N}{1,3}",
    "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+",
    concat!(
        r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"##,
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
];

/// What a value of `tokenizer.ggml.pre` stands for.
pub(crate) struct Rules {
    /// We write the first name, and read them all.
    pub names: &'static [&'static str],
    /// Each pattern cuts the words of the one before it.
    pub patterns: &'static [&'static str],
    /// A word that is in the vocabulary is one token, whatever the merges would make of it.
    pub whole_words: bool,
    /// These two hold for a file that lacks the key that says otherwise.
    pub adds_bos: bool,
    pub composes: bool,
}

const fn rules(names: &'static [&'static str], patterns: &'static [&'static str]) -> Rules {
    Rules { names, patterns, whole_words: false, adds_bos: false, composes: false }
}

static KNOWN: &[Rules] = &[
    rules(&["gpt-2", "phi-2", "mpt", "olmo", "jais", "gigachat", "mellum", "trillion"], &[GPT2]),
    rules(
        &["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"],
        &[DIGIT, GPT2],
    ),
    Rules {
        whole_words: true,
        adds_bos: true,
        ..rules(&["llama-bpe", "llama3", "llama-v3", "falcon3", "midm-2.0"], &[LLAMA3])
    },
    rules(&["smaug-bpe", "dbrx"], &[LLAMA3]),
    Rules { composes: true, ..rules(&["qwen2", "deepseek-r1-qwen", "megrez"], &[QWEN2]) },
    rules(&["qwen35"], &[QWEN35]),
    Rules { whole_words: true, adds_bos: true, ..rules(&["tekken", "pixtral"], &[TEKKEN]) },
    Rules { whole_words: true, ..rules(&["gpt-4o", "llama4"], &[O200K]) },
    rules(&["minimax-m2"], &[O200K]),
    rules(&["deepseek-coder"], DEEPSEEK_CODER),
    rules(&["deepseek-v3", "joyai-llm", "hunyuan-dense"], DEEPSEEK_V3),
];

impl Rules {
    pub fn named(name: &str) -> Option<&'static Rules> {
        KNOWN.iter().find(|rules| rules.names.contains(&name))
    }

    /// The rules with these patterns. Where two have them, `whole_words` chooses.
    pub fn matching(patterns: &[String], whole_words: bool) -> Option<&'static Rules> {
        // Some files hold a line break where others hold its escape.
        let patterns: Vec<_> = patterns.iter().map(|p| p.replace('\r', r"\r").replace('\n', r"\n")).collect();
        KNOWN.iter().filter(|r| r.patterns == patterns).min_by_key(|r| r.whole_words != whole_words)
    }

    pub fn main_names() -> String {
        KNOWN.iter().map(|rules| rules.names[0]).collect::<Vec<_>>().join(", ")
    }
}

/// One compiled pattern. Its matches are words, and so is the text between them.
pub(crate) struct Pattern(Regex);

impl Pattern {
    fn new(pattern: &'static str) -> Self {
        let regex = match pattern.strip_suffix(SPACE_RUN) {
            Some(rest) => Regex::new_many(&[rest, r"\s+"]).ok(),
            None => Regex::new(pattern).ok(),
        };
        Self(regex.expect("a test compiles every known pattern"))
    }

    pub fn compile(rules: &Rules) -> Vec<Self> {
        rules.patterns.iter().map(|pattern| Self::new(pattern)).collect()
    }

    fn words<'t>(&self, text: &'t str, word: &mut dyn FnMut(&'t str)) {
        let mut at = 0;
        while let Some(found) = self.0.search(&Input::new(text).range(at..)) {
            let mut end = found.end();
            if found.pattern().as_usize() == 1 && end < text.len() {
                let last = text.floor_char_boundary(end - 1);
                end = if last > found.start() { last } else { end };
            }
            if found.start() > at {
                word(&text[at..found.start()]);
            }
            word(&text[found.start()..end]);
            at = end;
        }
        if at < text.len() {
            word(&text[at..]);
        }
    }
}

/// Calls `word` with each word of `text`, in order.
pub(crate) fn words<'t>(patterns: &[Pattern], text: &'t str, word: &mut dyn FnMut(&'t str)) {
    match patterns.split_first() {
        Some((first, rest)) => first.words(text, &mut |part| words(rest, part, word)),
        None => word(text),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed, TestRunner};
    use tokenizers::utils::SysRegex;

    use super::*;

    #[test]
    fn patterns_cut_as_a_backtracking_engine_does() {
        let config = Config {
            cases: 200,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        };
        let text = "( |  |\t|\n|\r\n|\u{3000}|\u{a0}|a|Zb|'S|'ll|7|123|!|/|é|e\u{301}|語|の|🦀){0,14}";
        for pattern in KNOWN.iter().flat_map(|rules| rules.patterns) {
            let (ours, oracle) = (Pattern::new(pattern), SysRegex::new(pattern).unwrap());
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
}
