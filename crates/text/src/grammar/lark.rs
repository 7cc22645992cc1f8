//! Writes a grammar in llguidance's dialect of Lark.

use serde_json::Value as Json;

#[derive(Default)]
pub struct Lark(Vec<String>);

pub fn literal(text: &str) -> String {
    Json::from(text).to_string()
}

pub fn regex(pattern: &str) -> String {
    format!("/{}/", llguidance::regex_to_lark(if pattern.is_empty() { "()" } else { pattern }, ""))
}

impl Lark {
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// Returns the name of a new rule.
    pub fn rule(&mut self, body: String) -> String {
        self.define("r", "", body)
    }

    /// A rule that may name itself.
    pub fn recursive(&mut self, body: impl FnOnce(&str) -> String) -> String {
        self.rule(body(&format!("r{}", self.0.len())))
    }

    /// Any text, up to and with the first `end`.
    pub fn until(&mut self, end: &str) -> String {
        self.define("r", "[lazy]", format!("/(?s:.*)/ {}", literal(end)))
    }

    /// A string that is written as it is and followed by `end`, within a schema's length and pattern.
    pub fn raw_string(&mut self, schema: &Json, end: &str) -> String {
        let [least, most] = ["minLength", "maxLength"].map(|key| schema[key].as_u64());
        let pattern = schema["pattern"].as_str().map(|pattern| {
            let open = pattern.strip_prefix('^').map_or(("(?s:.*)", pattern), |rest| ("", rest));
            let anchored = open.1.strip_suffix('$').filter(|rest| !rest.ends_with('\\'));
            format!(
                " & {}",
                regex(&format!(
                    "{}(?:{}){}",
                    open.0,
                    anchored.unwrap_or(open.1),
                    anchored.map_or("(?s:.*)", |_| "")
                ))
            )
        });
        if least.is_none() && most.is_none() && pattern.is_none() {
            return self.until(end);
        }
        let (least, most) = (least.unwrap_or(0), most.map(|most| most.to_string()).unwrap_or_default());
        let (pattern, end) = (pattern.unwrap_or_default(), literal(end));
        self.define(
            "T",
            "",
            format!("(/(?s:.{{{least},{most}}})/{pattern} & ~(/(?s:.*)/ {end} /(?s:.*)/)) {end}"),
        )
    }

    fn define(&mut self, kind: &str, options: &str, body: String) -> String {
        let name = format!("{kind}{}", self.0.len());
        self.0.push(format!("{name}{options}: {body}"));
        name
    }

    pub fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}\n", self.0.join("\n"))
    }
}
