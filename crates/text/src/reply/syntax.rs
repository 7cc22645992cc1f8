//! How each family spells its reasoning and its calls.

use crate::ChatTemplate;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    /// JSON between `<tool_call>` tags, as in Qwen2 and Qwen3.
    Hermes,
    /// Bare JSON at the start of the answer.
    Llama,
    Gemma,
    QwenXml,
    MiniMax,
    Dsml,
}

/// The tags of a syntax that gives each parameter its own.
pub(crate) struct Tags {
    pub call: [&'static str; 2],
    pub parameter: [&'static str; 2],
    /// What closes a name, before the tag's `>`.
    pub quote: &'static str,
    /// Whether a value has a line break at each end that is not part of it.
    pub is_padded: bool,
}

pub(crate) const GEMMA_QUOTE: &str = "<|\"|>";
pub(crate) const GEMMA_CALL: &str = "call:";

impl Syntax {
    pub const ALL: [Self; 6] =
        [Self::Hermes, Self::Llama, Self::Gemma, Self::QwenXml, Self::MiniMax, Self::Dsml];

    /// By the template, since one architecture can have several.
    pub(crate) fn of(template: &ChatTemplate) -> Option<Self> {
        let signs: [(Self, &[&str]); 6] = [
            (Self::Dsml, &["DSML", "tool_calls>"]),
            (Self::MiniMax, &["<minimax:tool_call>"]),
            (Self::Gemma, &["<|tool_call>"]),
            (Self::QwenXml, &["<tool_call>", "<function="]),
            (Self::Hermes, &["<tool_call>", "\"arguments"]),
            (Self::Llama, &["<|start_header_id|>", "\"parameters\""]),
        ];
        let found = signs.into_iter().find(|(_, signs)| signs.iter().all(|sign| template.mentions(sign)));
        found.map(|(syntax, _)| syntax)
    }

    /// What stands before and after a call, or in MiniMax and DSML all of a turn's calls.
    pub const fn ends(self) -> [&'static str; 2] {
        match self {
            Self::Hermes | Self::QwenXml => ["<tool_call>", "</tool_call>"],
            Self::Llama => ["", ""],
            Self::Gemma => ["<|tool_call>", "<tool_call|>"],
            Self::MiniMax => ["<minimax:tool_call>", "</minimax:tool_call>"],
            Self::Dsml => ["<｜DSML｜tool_calls>", "</｜DSML｜tool_calls>"],
        }
    }

    pub(crate) const fn tags(self) -> Option<&'static Tags> {
        match self {
            Self::Hermes | Self::Llama | Self::Gemma => None,
            Self::QwenXml => Some(&Tags {
                call: ["<function=", "</function>"],
                parameter: ["<parameter=", "</parameter>"],
                quote: "",
                is_padded: true,
            }),
            Self::MiniMax => Some(&Tags {
                call: ["<invoke name=\"", "</invoke>"],
                parameter: ["<parameter name=\"", "</parameter>"],
                quote: "\"",
                is_padded: false,
            }),
            Self::Dsml => Some(&Tags {
                call: ["<｜DSML｜invoke name=\"", "</｜DSML｜invoke>"],
                parameter: ["<｜DSML｜parameter name=\"", "</｜DSML｜parameter>"],
                quote: "\"",
                is_padded: false,
            }),
        }
    }

    /// What may begin a call inside other text. Qwen3-Coder often leaves out its outer tag.
    pub(crate) fn triggers(self) -> impl Iterator<Item = &'static str> + Clone {
        let inner = if self == Self::QwenXml { self.tags().map(|tags| tags.call[0]) } else { None };
        [self.ends()[0]].into_iter().chain(inner).filter(|trigger| !trigger.is_empty())
    }

    pub fn markers(self) -> impl Iterator<Item = &'static str> {
        let tags = self.tags().into_iter().flat_map(|tags| [tags.call, tags.parameter]).flatten();
        let quote = (self == Self::Gemma).then_some(GEMMA_QUOTE);
        self.ends().into_iter().chain(tags).chain(quote).filter(|marker| !marker.is_empty())
    }
}

/// What stands around reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Thought {
    pub open: &'static str,
    /// A word that follows `open`.
    pub label: &'static str,
    pub close: &'static str,
    /// What the model writes between `close` and its answer.
    pub gap: &'static str,
}

impl Thought {
    pub const TAGS: Self = Self { open: "<think>", label: "", close: "</think>", gap: "\n\n" };
    pub const BRACKETS: Self = Self { open: "[THINK]", label: "", close: "[/THINK]", gap: "" };
    pub const CHANNEL: Self = Self { open: "<|channel>", label: "thought", close: "<channel|>", gap: "" };

    pub(crate) fn candidates(syntax: Option<Syntax>) -> impl Iterator<Item = Self> {
        let tags = if syntax == Some(Syntax::Dsml) { Self { gap: "", ..Self::TAGS } } else { Self::TAGS };
        [Self::CHANNEL, tags, Self::BRACKETS].into_iter()
    }

    /// The text that ends reasoning wherever it has got to.
    pub fn ending(self) -> String {
        format!("\n{}{}", self.close, self.gap)
    }
}
