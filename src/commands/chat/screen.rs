//! Shows answers. The text is the result, and goes to standard output; reasoning and notes go to standard error.
//! Invariant: no control character that a model or a server wrote reaches a terminal.

use std::io::{IsTerminal, Write};

use super::markdown::Markdown;
use crate::failure::CommandError;
use crate::logging;
use crate::output::{self, printable};

pub struct Screen {
    is_silent: bool,
    /// Only for a terminal that takes styles.
    markdown: Option<Markdown>,
    is_reasoning: bool,
    /// The last character of the answer so far.
    last: Option<char>,
}

fn aside(text: &str) {
    let text = printable(text);
    let mut log = std::io::stderr();
    drop(if logging::takes_styles(&log) {
        write!(log, "\x1b[2m{text}\x1b[0m")
    } else {
        write!(log, "{text}")
    });
}

impl Screen {
    pub fn new(is_silent: bool) -> Self {
        let markdown = logging::takes_styles(&std::io::stdout()).then(Markdown::default);
        Self { is_silent, markdown, is_reasoning: false, last: None }
    }

    pub fn note(&self, text: &str) {
        aside(&format!("{text}\n\n"));
    }

    pub fn reasoning(&mut self, more: &str) -> Result<(), CommandError> {
        if !self.is_silent && !more.is_empty() {
            self.is_reasoning = true;
            aside(more);
        }
        Ok(())
    }

    pub fn text(&mut self, more: &str) -> Result<(), CommandError> {
        if self.is_silent || more.is_empty() {
            return Ok(());
        }
        if std::mem::take(&mut self.is_reasoning) {
            aside("\n\n");
        }
        self.last = more.chars().last();
        match &mut self.markdown {
            Some(markdown) => output::text(markdown.push(&printable(more))),
            None if std::io::stdout().is_terminal() => output::text(printable(more)),
            None => output::text(more),
        }
    }

    pub fn end_answer(&mut self) -> Result<(), CommandError> {
        if std::mem::take(&mut self.is_reasoning) {
            aside("\n");
        }
        let held =
            self.markdown.as_mut().map(|markdown| std::mem::take(markdown).finish()).unwrap_or_default();
        output::text(held + if self.last.take().is_some_and(|last| last != '\n') { "\n" } else { "" })
    }
}
