//! Styled text in lines that fit a terminal, broken at words.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TextStyle {
    pub bold: bool,
    pub faint: bool,
    pub italic: bool,
    pub underlined: bool,
    pub struck: bool,
    pub code: bool,
}

impl TextStyle {
    fn escape(self) -> String {
        let codes = [
            (self.bold, ";1"),
            (self.faint, ";2"),
            (self.italic, ";3"),
            (self.underlined, ";4"),
            (self.struck, ";9"),
            (self.code, ";36"),
        ];
        format!(
            "\x1b[0{}m",
            codes.iter().filter(|(is_on, _)| *is_on).map(|(_, code)| *code).collect::<String>()
        )
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct StyledLine(Vec<(TextStyle, String)>);

impl StyledLine {
    pub fn new(style: TextStyle, text: &str) -> Self {
        let mut line = Self::default();
        line.push(style, text);
        line
    }

    /// An entity such as `&#27;` becomes a control character only when it is parsed, so this is where they end.
    pub fn push(&mut self, style: TextStyle, text: &str) {
        let text = text.replace(|c: char| c.is_control() && c != '\t', "\u{fffd}");
        match self.0.last_mut() {
            _ if text.is_empty() => {}
            Some((last, before)) if *last == style => *before += &text,
            _ => self.0.push((style, text)),
        }
    }

    pub fn append(&mut self, other: &Self) {
        for (style, text) in &other.0 {
            self.push(*style, text);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn plain(&self) -> String {
        self.0.iter().map(|(_, text)| text.as_str()).collect()
    }

    pub fn width(&self) -> usize {
        self.0.iter().map(|(_, text)| text.width()).sum()
    }

    /// It ends every style that it begins.
    pub fn escaped(&self) -> String {
        let styled = |(style, text): &(TextStyle, String)| {
            if *style == TextStyle::default() {
                text.clone()
            } else {
                format!("{}{text}\x1b[0m", style.escape())
            }
        };
        self.0.iter().map(styled).collect()
    }

    /// The rows that it takes on a terminal, which breaks a line that is too long by itself.
    pub fn rows(&self, columns: usize) -> usize {
        let mut rows = 1;
        let mut column: usize = 0;
        for c in self.plain().chars() {
            let width = c.width().unwrap_or(0);
            if c == '\t' {
                column = (column + 1).next_multiple_of(8).min(columns - 1).max(column);
            } else if column + width > columns {
                rows += 1;
                column = width;
            } else {
                column += width;
            }
        }
        rows
    }

    /// A word that is wider than a line, such as an address, stays whole so that it can be copied.
    pub fn wrapped(&self, width: usize) -> Vec<Self> {
        let mut lines = Vec::new();
        let mut line = Self::default();
        let mut used = 0;
        for Word { space, letters } in self.words() {
            let needed = space.width() + letters.width();
            if used > 0 && used + needed > width {
                lines.push(std::mem::take(&mut line));
                used = letters.width();
            } else {
                line.append(&space);
                used += needed;
            }
            line.append(&letters);
        }
        lines.push(line);
        lines
    }

    /// Chinese and Japanese have no spaces, so each wide character begins a word.
    fn words(&self) -> Vec<Word> {
        let mut words = Vec::new();
        let mut word = Word::default();
        for (style, text) in &self.0 {
            for c in text.chars() {
                let is_space = matches!(c, ' ' | '\t');
                let is_wide_letter = c.width() == Some(2) && c.is_alphabetic();
                if (is_space || is_wide_letter) && !word.letters.is_empty() {
                    words.push(std::mem::take(&mut word));
                }
                if is_space {
                    word.space.push(*style, " ");
                } else {
                    word.letters.push(*style, c.encode_utf8(&mut [0; 4]));
                }
            }
        }
        if !word.letters.is_empty() {
            words.push(word);
        }
        words
    }
}

/// With the space before it.
#[derive(Default)]
struct Word {
    space: StyledLine,
    letters: StyledLine,
}
