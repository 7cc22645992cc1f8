//! The YAML at the top of a model card.
//!
//! Only texts and lists of texts at the top level are kept. Nothing nested is built and no alias is
//! expanded, so a card costs no more memory than its size.

use std::collections::HashMap;

use saphyr_parser::{Event, Parser, ScalarStyle, ScanError};

const FENCE: &str = "---";

#[derive(Debug, Default)]
pub struct FrontMatter(HashMap<String, Vec<String>>);

impl FrontMatter {
    /// A card without front matter has no keys.
    pub fn parse(card: &str) -> Result<FrontMatter, ScanError> {
        let mut lines = card.trim_start_matches('\u{feff}').lines();
        if lines.next().map(str::trim_end) != Some(FENCE) {
            return Ok(FrontMatter::default());
        }
        let lines: Vec<_> = lines.take_while(|line| line.trim_end() != FENCE).collect();
        // YAML forbids indenting with tabs, and published cards do it.
        let yaml = lines.join("\n").replace('\t', "  ") + "\n";

        let mut keys = HashMap::new();
        let mut key = None;
        let mut values = Vec::new();
        // For each open collection, whether it is a list.
        let mut open = Vec::new();
        for event in Parser::new_from_str(&yaml) {
            let event = event?.0;
            match &event {
                Event::MappingStart(..) => open.push(false),
                Event::SequenceStart(..) => open.push(true),
                Event::MappingEnd | Event::SequenceEnd => drop(open.pop()),
                Event::Scalar(text, ..) if open == [false] && key.is_none() => {
                    key = Some(text.to_string());
                    continue;
                }
                Event::Scalar(text, style, ..) if matches!(open[..], [false] | [false, true]) => {
                    let is_null = *style == ScalarStyle::Plain && ["", "~", "null"].contains(&&**text);
                    if !is_null {
                        values.push(text.to_string());
                    }
                }
                _ => {}
            }
            if open == [false]
                && let Some(key) = key.take()
            {
                keys.insert(key, std::mem::take(&mut values));
            }
        }
        Ok(FrontMatter(keys))
    }

    /// The texts under the first of these keys that the card has.
    pub fn first_of(&self, keys: &[&str]) -> Option<&[String]> {
        keys.iter().find_map(|key| self.0.get(*key)).map(Vec::as_slice)
    }

    /// The texts under all of these keys.
    pub fn all_of(&self, keys: &[&str]) -> Vec<String> {
        keys.iter().filter_map(|key| self.0.get(*key)).flatten().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_and_lists_are_kept_and_the_rest_is_passed_over() {
        let card = "\u{feff}---\r\nlicense: &l 'mit' # free\r\nlanguage:\r\n\t- en\r\n\t- no\r\nmodel-index:\r\n\
                    - name: x\r\n  tags: [inner]\r\nother: *l\r\nempty:\r\ntags: [a, \"b c\"]\r\n---\r\ntags: text\r\n";
        let front = FrontMatter::parse(card).unwrap();
        assert_eq!(front.all_of(&["license", "language", "tags"]), ["mit", "en", "no", "a", "b c"]);
        assert!(front.all_of(&["model-index", "name", "other", "empty"]).is_empty());
        assert!(FrontMatter::parse("# Title\nlicense: mit").unwrap().first_of(&["license"]).is_none());
        assert!(FrontMatter::parse("---\ntags: [open\n---").is_err());
        assert!(FrontMatter::parse(&format!("---\ntags: {}\n---", "[".repeat(100_000))).is_err());
    }
}
