//! Shows answers. The text is the result, and goes to standard output; reasoning and notes go to standard error.
//! Invariant: no control character that a model or a server wrote reaches a terminal.

use std::io::Write;

use console::Term;

use super::redraw::{LiveText, ScreenSize};
use super::wrap::{StyledLine, TextStyle};
use crate::failure::CommandError;
use crate::logging;
use crate::output::{self, printable};

const MIN_COLUMNS: u16 = 12;

pub struct Screen {
    is_silent: bool,
    /// The reasoning or the text that is being written.
    passage: Option<Passage>,
}

struct Passage {
    is_reasoning: bool,
    /// What has come since it was last drawn.
    pending: String,
    /// Only on a terminal whose cursor can move.
    live: Option<LiveText>,
    ends_a_line: bool,
}

fn size_of(terminal: &Term) -> ScreenSize {
    let (rows, columns) = terminal.size();
    ScreenSize { rows: rows.into(), columns: columns.max(MIN_COLUMNS).into() }
}

fn faint() -> TextStyle {
    TextStyle { faint: true, ..TextStyle::default() }
}

impl Passage {
    fn new(is_reasoning: bool) -> Self {
        let mut passage = Self { is_reasoning, pending: String::new(), live: None, ends_a_line: false };
        let terminal = passage.terminal();
        if terminal.is_term() && std::env::var_os("TERM").is_none_or(|kind| kind != "dumb") {
            passage.live = Some(if is_reasoning {
                LiveText::new(size_of(&terminal), faint(), logging::takes_styles(&std::io::stderr()))
            } else {
                LiveText::new(
                    size_of(&terminal),
                    TextStyle::default(),
                    logging::takes_styles(&std::io::stdout()),
                )
            });
        }
        passage
    }

    fn terminal(&self) -> Term {
        if self.is_reasoning { Term::stderr() } else { Term::stdout() }
    }

    fn write(&self, text: &str) -> Result<(), CommandError> {
        if !self.is_reasoning {
            return output::text(text);
        }
        _ = std::io::stderr().write_all(text.as_bytes());
        Ok(())
    }

    fn draw(&mut self) -> Result<(), CommandError> {
        if self.pending.is_empty() {
            return Ok(());
        }
        let more = std::mem::take(&mut self.pending);
        self.ends_a_line = more.ends_with('\n');
        let terminal = self.terminal();
        let shown = match &mut self.live {
            Some(live) => live.push(&printable(&more), size_of(&terminal)),
            None if self.is_reasoning || terminal.is_term() => printable(&more),
            None => more,
        };
        self.write(&shown)
    }

    fn end(mut self) -> Result<(), CommandError> {
        self.draw()?;
        let last = match self.live.take() {
            Some(live) => live.finish(size_of(&self.terminal())),
            None if self.ends_a_line => String::new(),
            None => "\n".to_owned(),
        };
        self.write(&last)?;
        self.write(if self.is_reasoning { "\n" } else { "" })
    }
}

impl Screen {
    pub fn new(is_silent: bool) -> Self {
        Self { is_silent, passage: None }
    }

    pub fn note(&self, text: &str) {
        let mut log = std::io::stderr();
        let terminal = Term::stderr();
        let width = if terminal.is_term() { size_of(&terminal).columns } else { usize::MAX };
        for line in text.lines().flat_map(|line| StyledLine::new(faint(), line).wrapped(width)) {
            let shown = if logging::takes_styles(&log) { line.escaped() } else { line.plain() };
            _ = writeln!(log, "{shown}");
        }
        _ = writeln!(log);
    }

    pub fn reasoning(&mut self, more: &str) -> Result<(), CommandError> {
        self.add(true, more)
    }

    pub fn text(&mut self, more: &str) -> Result<(), CommandError> {
        self.add(false, more)
    }

    fn add(&mut self, is_reasoning: bool, more: &str) -> Result<(), CommandError> {
        if self.is_silent || more.is_empty() {
            return Ok(());
        }
        if let Some(other) = self.passage.take_if(|passage| passage.is_reasoning != is_reasoning) {
            other.end()?;
        }
        self.passage.get_or_insert_with(|| Passage::new(is_reasoning)).pending += more;
        Ok(())
    }

    /// Shows what has been added. Drawing only when nothing more has come keeps up with any speed.
    pub fn draw(&mut self) -> Result<(), CommandError> {
        self.passage.as_mut().map_or(Ok(()), Passage::draw)
    }

    pub fn end_answer(&mut self) -> Result<(), CommandError> {
        self.passage.take().map_or(Ok(()), Passage::end)
    }
}
