//! Translates llama.cpp's GBNF into Lark.
//! Invariant: the two match the same texts. GBNF has no lexer, and llguidance's takes the longest match and never goes
//! back. So a grammar without recursion becomes one terminal, which is fast, and in any other each terminal is one
//! character.

use std::collections::HashMap;

use super::lark::repeated;
use crate::schema::Count;

const MAX_NESTING: usize = 100;
const ROOT: &str = "root";
const ANY_CHARACTER: &str = r"[\x{0}-\x{10ffff}]";

enum GbnfAtom {
    /// Characters in a row, each as a regular expression.
    Characters(Vec<String>),
    Rule(usize),
}

struct GbnfTerm {
    atom: GbnfAtom,
    count: Option<Count>,
}

type Alternatives = Vec<Vec<GbnfTerm>>;

struct GbnfParser<'a> {
    source: &'a str,
    rest: &'a str,
    numbers: HashMap<&'a str, usize>,
    /// A group in brackets is a rule too. One that is named but not yet defined has no alternatives.
    rules: Vec<Alternatives>,
}

/// Whether a grammar begins with a rule of GBNF.
pub fn is_gbnf(source: &str) -> bool {
    starts_rule(skip_space(source))
}

/// The error is the reason why the grammar is refused.
pub fn to_lark(source: &str) -> Result<String, String> {
    let mut parser =
        GbnfParser { source, rest: skip_space(source), numbers: HashMap::new(), rules: Vec::new() };
    let root = parser.number_of(ROOT);
    while !parser.rest.is_empty() {
        parser.definition()?;
    }
    let undefined = parser.numbers.iter().filter(|(_, number)| parser.rules[**number].is_empty());
    if let Some((name, _)) = undefined.min_by_key(|(_, number)| **number) {
        return Err(format!("it has no rule named `{name}`. Define one with `{name} ::= ...`"));
    }
    Ok(write_lark(&parser.rules, root))
}

/// Skips comments too.
fn skip_space(mut text: &str) -> &str {
    loop {
        text = text.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        let Some(comment) = text.strip_prefix('#') else { return text };
        text = comment.trim_start_matches(|c| c != '\n' && c != '\r');
    }
}

/// The name that `text` starts with, which may be empty, and the rest.
fn split_name(text: &str) -> (&str, &str) {
    let rest = text.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '-' || c == '_');
    text.split_at(text.len() - rest.len())
}

fn starts_rule(text: &str) -> bool {
    let (name, rest) = split_name(text);
    !name.is_empty() && skip_space(rest).starts_with("::=")
}

fn escaped(code: u32) -> String {
    format!(r"\x{{{code:x}}}")
}

impl<'a> GbnfParser<'a> {
    fn fault(&self, problem: &str) -> String {
        let read = &self.source[..self.source.len() - self.rest.len()];
        format!("line {} of its GBNF {problem}", 1 + read.matches('\n').count())
    }

    fn eat(&mut self, text: &str) -> bool {
        let Some(rest) = self.rest.strip_prefix(text) else { return false };
        self.rest = rest;
        true
    }

    fn skip_space(&mut self) {
        self.rest = skip_space(self.rest);
    }

    fn name(&mut self) -> &'a str {
        let (name, rest) = split_name(self.rest);
        self.rest = rest;
        name
    }

    fn number_of(&mut self, name: &'a str) -> usize {
        *self.numbers.entry(name).or_insert_with(|| {
            self.rules.push(Vec::new());
            self.rules.len() - 1
        })
    }

    fn group(&mut self, alternatives: Alternatives) -> GbnfAtom {
        self.rules.push(alternatives);
        GbnfAtom::Rule(self.rules.len() - 1)
    }

    /// As in llama.cpp, a second definition takes the place of the first.
    fn definition(&mut self) -> Result<(), String> {
        if !starts_rule(self.rest) {
            return Err(self.fault("has something that is no part of a rule, such as an unmatched `)`"));
        }
        let name = self.name();
        let number = self.number_of(name);
        self.skip_space();
        self.eat("::=");
        self.rules[number] = self.alternatives(0)?;
        Ok(())
    }

    fn alternatives(&mut self, depth: usize) -> Result<Alternatives, String> {
        if depth > MAX_NESTING {
            return Err(
                self.fault(&format!("nests brackets over {MAX_NESTING} deep. Give some groups a rule"))
            );
        }
        let mut alternatives = vec![self.sequence(depth)?];
        while self.eat("|") {
            alternatives.push(self.sequence(depth)?);
        }
        Ok(alternatives)
    }

    fn sequence(&mut self, depth: usize) -> Result<Vec<GbnfTerm>, String> {
        let mut terms = Vec::new();
        while let Some(atom) = self.atom(depth)? {
            let mut term = GbnfTerm { atom, count: self.count()? };
            while let Some(count) = self.count()? {
                term = GbnfTerm { atom: self.group(vec![vec![term]]), count: Some(count) };
            }
            terms.push(term);
        }
        Ok(terms)
    }

    /// `None` at the end of a sequence.
    fn atom(&mut self, depth: usize) -> Result<Option<GbnfAtom>, String> {
        self.skip_space();
        let atom = if self.eat("\"") {
            GbnfAtom::Characters(self.literal()?)
        } else if self.eat("[") {
            GbnfAtom::Characters(vec![self.class()?])
        } else if self.eat(".") {
            GbnfAtom::Characters(vec![ANY_CHARACTER.to_owned()])
        } else if self.eat("(") {
            let alternatives = self.alternatives(depth + 1)?;
            if !self.eat(")") {
                return Err(self.fault("lacks a `)`"));
            }
            self.group(alternatives)
        } else if self.rest.starts_with(['<', '!']) {
            return Err(self.fault("names a token, which hf2q does not match. Write its text in quotes"));
        } else if split_name(self.rest).0.is_empty() || starts_rule(self.rest) {
            return Ok(None);
        } else {
            let name = self.name();
            GbnfAtom::Rule(self.number_of(name))
        };
        Ok(Some(atom))
    }

    fn count(&mut self) -> Result<Option<Count>, String> {
        self.skip_space();
        let count = if self.eat("*") {
            Count { least: 0, most: None }
        } else if self.eat("+") {
            Count { least: 1, most: None }
        } else if self.eat("?") {
            Count { least: 0, most: Some(1) }
        } else if self.eat("{") {
            self.braces().ok_or_else(|| {
                self.fault("has a count that is not `{m}`, `{m,}` or `{m,n}` with m up to n")
            })?
        } else {
            return Ok(None);
        };
        Ok(Some(count))
    }

    fn braces(&mut self) -> Option<Count> {
        let number = |text: &str| text.trim().parse::<u16>().ok().map(u64::from);
        let (inside, rest) = self.rest.split_once('}')?;
        let (least, most) = inside.split_once(',').unwrap_or((inside, inside));
        let least = number(least)?;
        let most = if most.trim().is_empty() { None } else { Some(number(most)?) };
        if most.is_some_and(|most| most < least) {
            return None;
        }
        self.rest = rest;
        Some(Count { least, most })
    }

    fn literal(&mut self) -> Result<Vec<String>, String> {
        let mut characters = Vec::new();
        while !self.eat("\"") {
            characters.push(escaped(self.character()?));
        }
        Ok(characters)
    }

    fn class(&mut self) -> Result<String, String> {
        let negation = if self.eat("^") { "^" } else { "" };
        let mut ranges = String::new();
        while !self.eat("]") {
            let mut first = self.character()?;
            let is_range = !self.rest.starts_with("-]") && self.eat("-");
            let mut last = if is_range { self.character()? } else { first };
            // No text has a surrogate, and a regular expression may not name one.
            if char::from_u32(first).is_none() {
                first = first.max(0xe000);
            }
            if char::from_u32(last).is_none() {
                last = if last < 0xe000 { 0xd7ff } else { char::MAX.into() };
            }
            if first <= last {
                ranges += &format!("{}-{}", escaped(first), escaped(last));
            }
        }
        if ranges.is_empty() {
            return Err(self.fault("has a class with no character in it"));
        }
        Ok(format!("[{negation}{ranges}]"))
    }

    fn next(&mut self) -> Result<char, String> {
        let next = self.rest.chars().next().ok_or_else(|| self.fault("ends inside quotes or a class"))?;
        self.rest = &self.rest[next.len_utf8()..];
        Ok(next)
    }

    /// A code point, which may be escaped.
    fn character(&mut self) -> Result<u32, String> {
        if !self.eat("\\") {
            return Ok(self.next()?.into());
        }
        match self.next()? {
            'x' => self.hexadecimal(2),
            'u' => self.hexadecimal(4),
            'U' => self.hexadecimal(8),
            't' => Ok('\t'.into()),
            'r' => Ok('\r'.into()),
            'n' => Ok('\n'.into()),
            other if other.is_ascii_punctuation() => Ok(other.into()),
            _ => Err(self.fault(r"has an unknown escape. Use \n, \r, \t, \xXX, \uXXXX or \UXXXXXXXX")),
        }
    }

    fn hexadecimal(&mut self, digits: usize) -> Result<u32, String> {
        let mut code = 0;
        for _ in 0..digits {
            let digit = self.next()?.to_digit(16);
            code = code << 4
                | digit
                    .ok_or_else(|| self.fault(&format!("has an escape that needs {digits} hex digits")))?;
        }
        Ok(code)
    }
}

fn rules_used_by(rule: &Alternatives) -> impl Iterator<Item = usize> {
    rule.iter().flatten().filter_map(|term| match term.atom {
        GbnfAtom::Rule(number) => Some(number),
        GbnfAtom::Characters(_) => None,
    })
}

/// The rules that the root leads to, and the root.
fn reachable(rules: &[Alternatives], root: usize) -> Vec<usize> {
    let mut is_found = vec![false; rules.len()];
    let mut unvisited = vec![root];
    let mut found = Vec::new();
    while let Some(number) = unvisited.pop() {
        if !is_found[number] {
            is_found[number] = true;
            found.push(number);
            unvisited.extend(rules_used_by(&rules[number]));
        }
    }
    found
}

/// Takes away each rule that nothing uses, until none is left or all that are left are used.
fn is_recursive(rules: &[Alternatives], reached: &[usize]) -> bool {
    let mut uses = vec![0usize; rules.len()];
    for used in reached.iter().flat_map(|&number| rules_used_by(&rules[number])) {
        uses[used] += 1;
    }
    let mut unused: Vec<usize> = reached.iter().copied().filter(|&number| uses[number] == 0).collect();
    while let Some(number) = unused.pop() {
        for used in rules_used_by(&rules[number]) {
            uses[used] -= 1;
            if uses[used] == 0 {
                unused.push(used);
            }
        }
    }
    uses.iter().any(|&count| count > 0)
}

fn write_lark(rules: &[Alternatives], root: usize) -> String {
    let reached = reachable(rules, root);
    let as_terminals = !is_recursive(rules, &reached);
    let mut lark = format!("start: {}\n", lark_name(root, as_terminals));
    for number in reached {
        let alternatives: Vec<_> =
            rules[number].iter().map(|terms| write_sequence(terms, as_terminals)).collect();
        lark += &format!("{}: {}\n", lark_name(number, as_terminals), alternatives.join(" | "));
    }
    lark
}

/// In Lark, a terminal's name is in capitals.
fn lark_name(number: usize, is_terminal: bool) -> String {
    format!("{}{number}", if is_terminal { "G" } else { "g" })
}

fn write_sequence(terms: &[GbnfTerm], as_terminals: bool) -> String {
    const NOTHING: &str = "\"\"";
    let mut written = Vec::new();
    for GbnfTerm { atom, count } in terms {
        let atom = match atom {
            GbnfAtom::Rule(number) => lark_name(*number, as_terminals),
            GbnfAtom::Characters(characters) if characters.is_empty() => continue,
            GbnfAtom::Characters(characters) => {
                format!("/{}/", characters.join(if as_terminals { "" } else { "/ /" }))
            }
        };
        written.push(match count {
            Some(count) => repeated(&atom, *count),
            None => atom,
        });
    }
    if written.is_empty() { NOTHING.to_owned() } else { written.join(" ") }
}
