//! What stands around a model's reasoning, and around its text.

use std::borrow::Cow;

use super::pattern;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Thought {
    pub open: Cow<'static, str>,
    /// A word that follows `open`.
    pub label: Cow<'static, str>,
    pub close: Cow<'static, str>,
    /// What the model writes between `close` and its answer.
    pub gap: Cow<'static, str>,
}

impl Thought {
    pub const TAGS: Self = Self::fixed("<think>", "", "</think>", "\n\n");
    pub const BRACKETS: Self = Self::fixed("[THINK]", "", "[/THINK]", "");
    pub const CHANNEL: Self = Self::fixed("<|channel>", "thought", "<channel|>", "");

    const fn fixed(open: &'static str, label: &'static str, close: &'static str, gap: &'static str) -> Self {
        use Cow::Borrowed;
        Self { open: Borrowed(open), label: Borrowed(label), close: Borrowed(close), gap: Borrowed(gap) }
    }

    /// The text that ends reasoning wherever it has got to.
    pub fn ending(&self) -> String {
        format!("\n{}{}", self.close, self.gap)
    }

    /// Whether reasoning is a message with a header, whose first token may as well begin an answer or a call.
    pub(crate) fn has_header(&self) -> bool {
        pattern::atoms(&self.open).nth(1).is_some()
    }
}

/// The markers around text, such as Cohere's `<|START_RESPONSE|>`. Most models have none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Frame {
    /// The first is that of a final answer.
    pub(crate) opens: Vec<String>,
    /// The longest is first.
    pub(crate) closes: Vec<String>,
    /// The one of `closes` that follows a final answer.
    pub(crate) answer_close: Option<String>,
}
