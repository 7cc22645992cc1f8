//! The two long lists of `tokenizer.json`, each of which comes in two shapes.
//! They are read in one pass: an untagged enum would first copy them, which takes twice the time.

use std::fmt;

use serde::de::{Error, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};

#[derive(Default)]
pub(super) enum Entries {
    #[default]
    Absent,
    Ids(Vec<(String, usize)>),
    /// A unigram model's pieces, in the order of their ids.
    Scored(Vec<(String, f32)>),
}

/// `left right`.
pub(super) struct MergeRule(pub String);

struct EntriesVisitor;

impl<'de> Visitor<'de> for EntriesVisitor {
    type Value = Entries;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a map from tokens to ids")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Entries, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Entries::Ids)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Entries, A::Error> {
        std::iter::from_fn(|| list.next_element().transpose()).collect::<Result<_, _>>().map(Entries::Scored)
    }
}

impl<'de> Deserialize<'de> for Entries {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(EntriesVisitor)
    }
}

struct MergeVisitor;

impl<'de> Visitor<'de> for MergeVisitor {
    type Value = MergeRule;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a merge, as a string or a pair of them")
    }

    fn visit_str<E: Error>(self, line: &str) -> Result<MergeRule, E> {
        Ok(MergeRule(line.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut pair: A) -> Result<MergeRule, A::Error> {
        let mut part = |read| {
            let part: String = pair.next_element()?.ok_or_else(|| Error::invalid_length(read, &self))?;
            // A space separates the parts, so GGUF spells one inside a part as byte-level BPE does.
            Ok(if part.contains(' ') { part.replace(' ', "Ġ") } else { part })
        };
        Ok(MergeRule([part(0)?, part(1)?].join(" ")))
    }
}

impl<'de> Deserialize<'de> for MergeRule {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(MergeVisitor)
    }
}
