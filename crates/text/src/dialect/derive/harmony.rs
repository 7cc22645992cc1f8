//! Harmony, the format of gpt-oss. Its models write their headers in more ways than its template does.

use crate::reply::pattern::{CHANNEL, NAME};
use crate::reply::{Frame, Syntax, Thought};

const RECIPIENT: &str = "to=functions.";

pub fn is_used(thought: &Thought) -> bool {
    thought.open == "<|channel|>analysis<|message|>"
}

/// The template names a tool before the channel, and the model after it. The model also remarks on its calls, in a
/// channel where the template never puts text.
pub fn widen(syntax: Option<&mut Syntax>, frame: &mut Frame) {
    frame.opens.push("<|channel|>commentary<|message|>".to_owned());
    let Some(syntax) = syntax else { return };
    syntax.open = RECIPIENT.to_owned();
    syntax.before = format!("<|channel|>commentary {RECIPIENT}");
    syntax.variants = vec![RECIPIENT.to_owned(), format!("<|channel|>analysis {RECIPIENT}")];
    syntax.head = format!("{NAME}{CHANNEL}<|message|>");
}
