//! The fixed text of a syntax, with a slot for whatever differs from call to call.
//! It is compared atom by atom: a marker, a word or a sign. Models are careless with the space between atoms.

use super::scan::{Scan, Scanned};

/// The tool's name. Slots are characters for private use, which no template writes.
pub const NAME: char = '\u{e001}';
/// A call's id. The server makes its own, so the model's is dropped.
pub const ID: char = '\u{e002}';
/// A call's number in its turn, which is dropped too.
pub const INDEX: char = '\u{e003}';
/// In Harmony, the channel and the content type that may follow a tool's name.
pub const CHANNEL: char = '\u{e004}';

pub fn is_slot(c: char) -> bool {
    ('\u{e001}'..='\u{e0ff}').contains(&c)
}

pub fn is_word(atom: &str) -> bool {
    atom.starts_with(|c: char| c.is_alphanumeric() || c == '_')
}

/// Such as `<tool_call>` or `[TOOL_CALLS]`, or the start of a tag that has attributes, such as `<invoke`.
pub fn is_marker(atom: &str) -> bool {
    atom.len() > 1 && atom.starts_with(['<', '['])
}

pub fn markers(text: &str) -> impl Iterator<Item = &str> + Clone {
    atoms(text).filter(|atom| is_marker(atom))
}

pub fn has_marker(text: &str) -> bool {
    markers(text).next().is_some()
}

pub fn atoms(mut text: &str) -> impl Iterator<Item = &str> + Clone {
    std::iter::from_fn(move || {
        let atom;
        (atom, text) = text.split_at(atom_length(text)?);
        Some(atom)
    })
}

fn atom_length(text: &str) -> Option<usize> {
    let first = text.chars().next()?;
    let end = |ends: fn(char) -> bool| {
        let start = first.len_utf8();
        text[start..].find(ends).map_or(text.len(), |at| start + at)
    };
    Some(match first {
        '<' => {
            let end = end(|c| c.is_whitespace() || matches!(c, '<' | '>' | '=') || is_slot(c));
            end + usize::from(text[end..].starts_with('>'))
        }
        '[' => {
            let end = end(|c| !(c.is_ascii_uppercase() || matches!(c, '_' | '/')));
            if end > 1 && text[end..].starts_with(']') { end + 1 } else { 1 }
        }
        _ if is_word(text) => end(|c| !(c.is_alphanumeric() || c == '_')),
        _ => first.len_utf8(),
    })
}

/// Eats `pattern` if it comes next, and nothing otherwise. A blank one never comes.
pub fn eat(scan: &mut Scan, pattern: &str) -> Scanned<bool> {
    Ok(!pattern.trim().is_empty() && read(scan, pattern)?.is_some())
}

/// As [`eat`], but it gives what stood for [`NAME`], and a blank pattern always comes.
pub fn read<'a>(scan: &mut Scan<'a>, pattern: &str) -> Scanned<Option<&'a str>> {
    let mut ahead = *scan;
    let mut name = "";
    let mut rest = pattern;
    for atom in atoms(pattern) {
        rest = &rest[atom.len()..];
        if atom.trim().is_empty() {
            continue;
        }
        ahead.skip_space();
        let is_found = if atom.starts_with(CHANNEL) {
            ahead.skip_to(rest)?
        } else if atom.starts_with(is_slot) {
            let word = fill(&mut ahead, rest.chars().next())?;
            if atom.starts_with(NAME) {
                name = word;
            }
            !word.is_empty()
        } else if matches!(atom, "arguments" | "parameters") {
            // Models take one of these keys for the other.
            ahead.eat("arguments")? || ahead.eat("parameters")?
        } else {
            ahead.eat(atom)?
        };
        if !is_found {
            return Ok(None);
        }
    }
    *scan = ahead;
    Ok(Some(name))
}

/// Eats the word in a slot, which the pattern's `next` character follows. It is empty if there is none.
fn fill<'a>(scan: &mut Scan<'a>, next: Option<char>) -> Scanned<&'a str> {
    let word = match next {
        Some(next) if !next.is_whitespace() && !is_slot(next) => scan.word_before(&[next])?,
        _ => scan.word_before(&['\n', '<', '{', '('])?,
    };
    // A name with an escape is left to a JSON parser.
    Ok(word.filter(|word| !word.contains('\\')).unwrap_or_default().trim().trim_matches('"'))
}
