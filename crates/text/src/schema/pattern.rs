//! A schema's `pattern`, which searches a string, as expressions that must each match all of it.

use regex_syntax::ast::parse::Parser;
use regex_syntax::ast::{AssertionKind, Ast, GroupKind, Span};

use super::formats;

const ANYTHING: &str = "(?s:.*)";
const MAX_BYTES: usize = 64 << 10;

/// `None` if a grammar cannot hold it: it has a back reference, a word boundary, or a look-around other than
/// `^(?=…)` at its start.
pub fn whole_matches(source: &str) -> Option<Vec<String>> {
    if source.len() > MAX_BYTES {
        return None;
    } else if let Some(within) = formats::within_zod_pattern(source) {
        return Some(vec![within]);
    }
    let mut patterns = Vec::new();
    let mut source = source.to_owned();
    while let Some(rest) = source.strip_prefix("^(?=") {
        let (ahead, after) = split_at_closing(rest)?;
        // In `^(?=a)b|c` the look-ahead holds for one branch alone.
        if !after.starts_with("(?=") && matches!(Parser::new().parse(after), Ok(Ast::Alternation(_))) {
            return None;
        }
        patterns.push(whole_match(&format!("^(?:{ahead})"))?);
        source = format!("^{after}");
    }
    patterns.push(whole_match(&source)?);
    Some(patterns)
}

/// The text before and after the parenthesis that closes an open group.
fn split_at_closing(text: &str) -> Option<(&str, &str)> {
    let mut depth = 0;
    let mut in_class = false;
    let mut characters = text.char_indices();
    while let Some((at, character)) = characters.next() {
        match character {
            '\\' => drop(characters.next()),
            '[' => in_class = true,
            ']' => in_class = false,
            '(' if !in_class => depth += 1,
            ')' if !in_class && depth == 0 => return Some((&text[..at], &text[at + 1..])),
            ')' if !in_class => depth -= 1,
            _ => {}
        }
    }
    None
}

fn whole_match(source: &str) -> Option<String> {
    if let Some(rest) = source.strip_prefix("(?i)") {
        return Some(format!("(?i:{})", whole_match(rest)?));
    }
    // JSON Schema's `\d` and `\w` are ASCII.
    let source = llguidance::regex_to_lark(source, "dw");
    let ast = Parser::new().parse(&source).ok()?;
    let pattern = without_anchors(&source, &ast, [ANYTHING; 2]);
    let has_no_assertion = regex_syntax::parse(&pattern).ok()?.properties().look_set().is_empty();
    has_no_assertion.then_some(pattern)
}

/// `ends` are what may stand before and after the match, where no anchor forbids it.
fn without_anchors(source: &str, ast: &Ast, ends: [&str; 2]) -> String {
    let [mut before, mut after] = ends;
    let mut items = match ast {
        Ast::Alternation(alternation) => {
            let branches: Vec<_> =
                alternation.asts.iter().map(|branch| without_anchors(source, branch, ends)).collect();
            return format!("(?:{})", branches.join("|"));
        }
        Ast::Concat(concatenation) => concatenation.asts.as_slice(),
        other => std::slice::from_ref(other),
    };
    while let [Ast::Assertion(first), rest @ ..] = items
        && matches!(first.kind, AssertionKind::StartLine | AssertionKind::StartText)
    {
        before = "";
        items = rest;
    }
    while let [rest @ .., Ast::Assertion(last)] = items
        && matches!(last.kind, AssertionKind::EndLine | AssertionKind::EndText)
    {
        after = "";
        items = rest;
    }
    if let [Ast::Group(group)] = items
        && !matches!(&group.kind, GroupKind::NonCapturing(flags) if !flags.items.is_empty())
    {
        return without_anchors(source, &group.ast, [before, after]);
    }
    let spelling = |span: &Span| &source[span.start.offset..span.end.offset];
    let body: String = items.iter().map(|item| spelling(item.span())).collect();
    format!("{before}(?:{body}){after}")
}

#[cfg(test)]
mod tests {
    use regex_automata::meta::Regex;

    use super::*;

    #[test]
    fn a_whole_match_is_what_a_search_would_find() {
        let cases: [(&str, &[&str], &[&str]); 8] = [
            (r"b+", &["b", "abba"], &["", "a"]),
            (r"^a\/b\d$|^c$", &["a/b1", "c"], &["a/b1c", "cc", "a/b٣"]),
            (r"^$|^(?:ab)+$", &["", "abab"], &["aba"]),
            (r"^(a|b$)", &["a", "ax", "b"], &["bx", "xa"]),
            (r"price\$", &["a price$ b"], &["price"]),
            (r"(?i)^ab$", &["AB"], &["abc"]),
            (r"^(?=.*[A-Z])(?=.*[)\d]).{3,}$", &["aA1", "A)b"], &["aaa1", "AAAA", "A1"]),
            (r"^[\w-\.]+$", &["a-b.c"], &["a b"]),
        ];
        for (source, found, not_found) in cases {
            let patterns = whole_matches(source).expect(source);
            let matches =
                |text| patterns.iter().all(|p| Regex::new(&format!("^(?:{p})$")).unwrap().is_match(text));
            assert!(found.iter().all(|text| matches(*text)), "{source}: {patterns:?}");
            assert!(!not_found.iter().any(|text| matches(*text)), "{source}: {patterns:?}");
        }
    }

    #[test]
    fn what_a_grammar_cannot_hold_is_not_guessed_at() {
        for source in [r"^(?!-)a", r"a(?=b)", r"(a)\1", r"\ba", r"a^b", r"^(?=a)b|c", "(", "^(?=a"] {
            assert_eq!(whole_matches(source), None, "{source}");
        }
    }
}
