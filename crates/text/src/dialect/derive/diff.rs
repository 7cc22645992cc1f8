//! What two renderings have in common. It never ends inside a marker or a word.

use std::iter::zip;

use crate::reply::pattern::atoms;

pub fn common_prefix<'a>(text: &'a str, other: &str) -> &'a str {
    &text[..shared_length(atoms(text), atoms(other))]
}

pub fn common_suffix<'a>(text: &'a str, other: &'a str) -> &'a str {
    let backwards = |text| atoms(text).collect::<Vec<_>>().into_iter().rev();
    &text[text.len() - shared_length(backwards(text), backwards(other))..]
}

fn shared_length<'a, 'b>(one: impl Iterator<Item = &'a str>, other: impl Iterator<Item = &'b str>) -> usize {
    zip(one, other).take_while(|(a, b)| a == b).map(|(atom, _)| atom.len()).sum()
}

/// The text after `prefix` and any space before that, or all of it.
pub fn without<'a>(text: &'a str, prefix: &str) -> &'a str {
    if prefix.is_empty() { text } else { text.trim_start().strip_prefix(prefix).unwrap_or(text) }
}
