//! How a model spells its calls. The parser and the grammar both work from this one description.

use std::fmt;
use std::sync::{Arc, LazyLock};

use super::pattern::{self, CHANNEL, ID, INDEX, NAME};

/// A turn's calls are `before head ARGUMENTS (between head ARGUMENTS)* after`. Those four are patterns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Syntax {
    /// The part of `before` that only a call has. It is empty if a call is known only by its whole head.
    pub(crate) open: String,
    pub(crate) before: String,
    /// What models also write for `before`. A call that begins so must name a tool.
    pub(crate) variants: Vec<String>,
    /// From the tool's name to its arguments.
    pub(crate) head: String,
    pub(crate) arguments: ArgumentStyle,
    /// `None` if a turn has one call.
    pub(crate) between: Option<String>,
    pub(crate) after: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ArgumentStyle {
    Json {
        is_compact: bool,
    },
    /// JSON but for its bare keys, and for strings that stand unescaped between two of `quote`.
    BareKeys {
        quote: String,
    },
    /// `(key=value, key=value)`
    Python,
    Tagged(Arc<Tags>),
}

/// Each parameter is `open KEY middle pad VALUE pad close gap`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Tags {
    pub open: String,
    /// For each of JSON's types, by its name. A string's is first.
    pub middles: Vec<(&'static str, String)>,
    pub pad: String,
    pub close: String,
    pub gap: String,
    /// Whether a string may stand in a CDATA section.
    pub has_cdata: bool,
}

pub(crate) const CDATA: [&str; 2] = ["<![CDATA[", "]]>"];

impl Tags {
    pub fn string_middle(&self) -> &str {
        self.middles.first().map_or("", |(_, middle)| middle)
    }

    /// Whether the tag says if its value is a string.
    pub fn marks_strings(&self) -> bool {
        self.middles.iter().any(|(_, middle)| middle != self.string_middle())
    }
}

impl Syntax {
    /// The one that the general prompt teaches.
    pub(crate) fn general() -> Arc<Self> {
        static GENERAL: LazyLock<Arc<Syntax>> = LazyLock::new(|| {
            let before = "<tool_call>\n{\"name\": \"";
            let after = "}\n</tool_call>";
            Arc::new(Syntax {
                open: "<tool_call>".to_owned(),
                before: before.to_owned(),
                variants: Vec::new(),
                head: format!("{NAME}\", \"arguments\": "),
                arguments: ArgumentStyle::Json { is_compact: false },
                between: Some(format!("{after}\n{before}")),
                after: after.to_owned(),
            })
        });
        GENERAL.clone()
    }

    /// The text that opens a call and nothing else, or an empty one if there is none.
    pub fn open(&self) -> &str {
        &self.open
    }

    /// Whether a call is plain JSON, which counts only at the start of the answer.
    pub(crate) fn is_bare(&self) -> bool {
        matches!(pattern::atoms(self.before.trim_start()).next(), Some("{" | "["))
    }

    /// What may begin a call inside other text.
    pub(crate) fn triggers(&self) -> impl Iterator<Item = &str> {
        let starts = [&self.before].into_iter().chain(&self.variants).filter(|_| !self.is_bare());
        starts.filter_map(|start| trigger(start))
    }

    /// Each ends a call's arguments, since a model may leave out those before it.
    pub(crate) fn ends(&self) -> impl Iterator<Item = &str> + Clone {
        pattern::markers(&self.after)
    }

    /// The text that ends a string argument.
    pub fn string_end(&self) -> String {
        match &self.arguments {
            ArgumentStyle::Json { .. } | ArgumentStyle::Python => "\"".to_owned(),
            ArgumentStyle::BareKeys { quote } => quote.clone(),
            ArgumentStyle::Tagged(tags) => format!("{}{}{}", tags.pad, tags.close, tags.gap),
        }
    }

    /// All its fixed text, in the runs between slots.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        let mut texts = vec![&self.before, &self.head, &self.after];
        texts.extend(self.between.iter().chain(&self.variants));
        match &self.arguments {
            ArgumentStyle::Json { .. } | ArgumentStyle::Python => {}
            ArgumentStyle::BareKeys { quote } => texts.push(quote),
            ArgumentStyle::Tagged(tags) => {
                texts.extend([&tags.open, &tags.close]);
                texts.extend(tags.middles.iter().map(|(_, middle)| middle));
            }
        }
        let channel = self.head.contains(CHANNEL).then_some("<|constrain|>");
        let runs = texts.into_iter().flat_map(|text| text.split(pattern::is_slot));
        runs.chain(channel).filter(|run| !run.is_empty())
    }

    /// Its markers, each of which is likely to be one token.
    pub fn markers(&self) -> impl Iterator<Item = &str> {
        self.texts().flat_map(pattern::markers)
    }
}

/// The start of a pattern that every match has letter for letter.
pub(super) fn trigger(pattern: &str) -> Option<&str> {
    let pattern = pattern.trim_start();
    let marker = pattern::atoms(pattern).next().filter(|atom| pattern::is_marker(atom));
    let run = pattern.split(|c: char| c.is_whitespace() || pattern::is_slot(c)).next();
    marker.or(run).filter(|trigger| !trigger.is_empty())
}

/// One call on one line, such as `[TOOL_CALLS]NAME[ARGS]{"KEY": VALUE}`.
impl fmt::Display for Syntax {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let arguments = match &self.arguments {
            ArgumentStyle::Json { .. } => "{\"KEY\": VALUE}".to_owned(),
            ArgumentStyle::BareKeys { quote } => format!("{{KEY:{quote}VALUE{quote}}}"),
            ArgumentStyle::Python => "(KEY=VALUE)".to_owned(),
            ArgumentStyle::Tagged(tags) => {
                format!("{}KEY{}VALUE{}", tags.open, tags.string_middle(), tags.close)
            }
        };
        let mut call = format!("{}{}{arguments}{}", self.before, self.head, self.after).replace('\n', "");
        for (slot, word) in [(NAME, "NAME"), (ID, "ID"), (INDEX, "INDEX"), (CHANNEL, "")] {
            call = call.replace(slot, word);
        }
        f.write_str(&call)
    }
}
