//! Takes a name such as `Qwen/Qwen3-30B-A3B-Instruct-2507` apart, by GGUF's naming convention.

/// What a word of a name says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Word {
    Version,
    /// A number format, such as `bf16` or `q4_k_m`.
    Format,
    Size,
    /// `instruct` and its like, or a context's length.
    Tuning,
    Other,
}

/// The parts of a model's name. Those that it lacks are empty.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct ModelId {
    pub organization: String,
    /// The whole name, less its owner, as a title.
    pub name: String,
    pub basename: String,
    pub size_label: String,
    pub finetune: String,
    pub version: String,
}

impl ModelId {
    /// A size in the name counts as one only if it is near the number of `parameters`.
    pub fn parse(id: &str, parameters: u64) -> ModelId {
        if id.contains(' ') {
            return ModelId { name: title(id), ..ModelId::default() };
        }
        let (owner, name) = id.split_once('/').unwrap_or(("", id));
        let words = name.split('-').filter(|word| !word.is_empty()).enumerate();
        let mut words: Vec<_> = words.map(|(index, word)| classify(word, index == 0, parameters)).collect();
        let is_numbered = |text: &str| text.contains(|c: char| c.is_ascii_digit());
        if words.iter().any(|(kind, text)| *kind == Word::Size && is_numbered(text)) {
            let vague = words.iter_mut().filter(|(kind, text)| *kind == Word::Size && !is_numbered(text));
            for (kind, _) in vague {
                *kind = Word::Other;
            }
        }

        let may_be_base = |(kind, text): &(Word, String)| {
            *kind == Word::Version || *kind == Word::Other && text.starts_with(char::is_alphabetic)
        };
        // A version is part of the base's name, as in `Llama-3.1-8B`, unless nothing follows it.
        let without_versions =
            words.iter().rposition(|(kind, _)| *kind != Word::Version).map_or(0, |at| at + 1);
        let (base, rest) =
            words.split_at(words.iter().position(|w| !may_be_base(w)).unwrap_or(without_versions));
        let of = |kinds: &[Word]| -> Vec<&str> {
            rest.iter().filter(|(kind, _)| kinds.contains(kind)).map(|(_, text)| text.as_str()).collect()
        };
        let mut sizes = of(&[Word::Size]);
        sizes.dedup();
        let says_more = rest.iter().any(|(kind, _)| *kind != Word::Format);
        let base = if says_more { base } else { &[] };
        let base: Vec<_> = base.iter().map(|(_, text)| text.as_str()).collect();
        ModelId {
            organization: title(owner),
            name: title(name),
            basename: base.join("-"),
            size_label: sizes.join("-"),
            finetune: of(&[Word::Tuning, Word::Other]).join("-"),
            version: of(&[Word::Version]).join("-"),
        }
    }
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

/// `2` or `3.1`.
fn is_dotted(text: &str) -> bool {
    text.split('.').all(is_digits)
}

/// The kind of a word, and its spelling in the metadata.
fn classify(word: &str, is_first: bool, parameters: u64) -> (Word, String) {
    let lower = word.to_ascii_lowercase();
    let is_one_of = |words: &[&str]| words.contains(&lower.as_str());
    let is_quantization = lower.strip_prefix('i').unwrap_or(&lower).strip_prefix('q').is_some_and(|rest| {
        rest.starts_with(|c: char| c.is_ascii_digit()) && rest.split('_').all(|part| part.len() == 1)
    });
    let kind = if ["", "v", "iter"].iter().any(|prefix| lower.strip_prefix(prefix).is_some_and(is_dotted)) {
        Word::Version
    } else if is_quantization || is_one_of(&["f16", "f32", "fp16", "fp32", "bf16", "bf32", "bfp16", "bfp32"])
    {
        Word::Format
    } else if is_first {
        Word::Other
    } else if let Some(size) = sized(word, parameters) {
        return size;
    } else if is_one_of(&["mini", "small", "medium", "large", "xl", "xxl"]) {
        Word::Size
    } else if is_one_of(&["chat", "instruct", "vision", "lora"]) {
        Word::Tuning
    } else {
        Word::Other
    };
    (kind, word.to_owned())
}

/// A word such as `7b`, `1_8B`, `8x7B`, `A3B` or Bloom's `7b1`. One far from the true size, as `32k`, is a context.
fn sized(word: &str, parameters: u64) -> Option<(Word, String)> {
    let (number, tenths) = word.rsplit_once(|c: char| "kmbt".contains(c.to_ascii_lowercase()))?;
    let unit = word[number.len()..].chars().next()?.to_ascii_uppercase();
    let number = number.replace('_', ".");
    let (prefix, count) = number.split_at(number.find(['a', 'A', 'x', 'X']).map_or(0, |at| at + 1));
    let is_prefix =
        ["", "a", "A"].contains(&prefix) || prefix.strip_suffix(['x', 'X']).is_some_and(is_digits);
    let number = match tenths {
        _ if !is_prefix || !is_dotted(count) || count.matches('.').count() > 1 => return None,
        "" => number,
        _ if tenths.len() == 1 && is_digits(tenths) => format!("{number}.{tenths}"),
        _ => return None,
    };
    let claimed = || Some(number.parse::<f64>().ok()? * 1e3_f64.powi(" KMBT".find(unit)? as i32));
    Some(match claimed() {
        Some(claimed) if (claimed - parameters as f64).abs() > (7 * parameters / 8) as f64 => {
            (Word::Tuning, format!("{number}{}", unit.to_ascii_lowercase()))
        }
        _ => (Word::Size, format!("{number}{unit}")),
    })
}

/// Spaces for dashes, and capitals for the words that have none and are no numbers.
fn title(text: &str) -> String {
    let capitalized = |word: &str| {
        let is_number =
            word.starts_with(|c: char| c.is_ascii_digit()) || word.strip_prefix('v').is_some_and(is_dotted);
        if is_number || word.contains(char::is_uppercase) {
            return word.to_owned();
        }
        let runs = word.split_inclusive(|c: char| !c.is_alphabetic());
        runs.flat_map(|run| run.chars().take(1).flat_map(char::to_uppercase).chain(run.chars().skip(1)))
            .collect()
    };
    text.replace('-', " ").split_whitespace().map(capitalized).collect::<Vec<_>>().join(" ")
}

/// At least two digits and a unit, such as `135M` or `1.7B`.
pub fn size_label(parameters: u64) -> String {
    let units = [(1e12, "T"), (1e9, "B"), (1e6, "M")];
    let (unit, letter) = units.into_iter().find(|(unit, _)| parameters as f64 > *unit).unwrap_or((1e3, "K"));
    let count = parameters as f64 / unit;
    format!("{count:.*}{letter}", usize::from(count.round() < 10.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_come_apart_as_in_llama_cpp() {
        // The name, millions of parameters, and then organization, name, base, size, tuning and version.
        let cases = [
            (
                "Qwen/Qwen3-30B-A3B-Instruct-2507",
                30_000,
                "Qwen|Qwen3 30B A3B Instruct 2507|Qwen3|30B-A3B|Instruct|2507",
            ),
            ("meta-llama/Llama-3.1-8B", 8_000, "Meta Llama|Llama 3.1 8B|Llama-3.1|8B||"),
            ("Mixtral-8x7B-v0.1", 46_000, "|Mixtral 8x7B v0.1|Mixtral|8x7B||v0.1"),
            ("Phi-3-mini-128k-instruct", 3_800, "|Phi 3 Mini 128k Instruct|Phi-3|mini|128k-instruct|"),
            ("bloom-7b1-small", 7_000, "|Bloom 7b1 Small|bloom|7.1B|small|"),
            ("all-MiniLM-L6-v2", 22, "|All MiniLM L6 v2|all-MiniLM-L6|||v2"),
            ("my_tiny2model-bf16", 1, "|My_Tiny2Model Bf16||||"),
            ("a name/with spaces", 1, "|A Name/With Spaces||||"),
            ("é-×b--", 1, "|É ×B|é||×b|"),
        ];
        for (id, millions, expected) in cases {
            let id = ModelId::parse(id, millions * 1_000_000);
            let parts = [id.organization, id.name, id.basename, id.size_label, id.finetune, id.version];
            assert_eq!(parts.join("|"), expected);
        }
    }
}
