//! Keeps a terminal showing a text that grows. Later text can change earlier lines, and those are drawn again.
//! Invariant: no word is lost, even where a line has changed that has left the screen.

use std::iter::zip;

use hf2q_markdown::MarkdownStream;

use super::markdown::{Layout, subtrees};
use super::wrap::{StyledLine, TextStyle};

#[derive(Clone, Copy)]
pub struct ScreenSize {
    pub rows: usize,
    pub columns: usize,
}

pub struct LiveText {
    layout: Layout,
    has_colours: bool,
    stream: MarkdownStream,
    /// The cursor is at the end of the last.
    lines: Vec<StyledLine>,
    blocks: Vec<BlockPlace>,
}

/// A block's first node, and its first line or the empty one before that.
#[derive(Clone, Copy, Default)]
struct BlockPlace {
    node: usize,
    line: usize,
}

impl LiveText {
    pub fn new(size: ScreenSize, style: TextStyle, has_colours: bool) -> Self {
        // Terminals differ on the width of some symbols, and on a line that ends in the last column.
        let layout = Layout { width: size.columns - 1, style };
        Self { layout, has_colours, stream: MarkdownStream::default(), lines: Vec::new(), blocks: Vec::new() }
    }

    /// Gives what to write to the terminal.
    pub fn push(&mut self, more: &str, size: ScreenSize) -> String {
        let kept = self.stream.push(more);
        self.update(kept, size)
    }

    /// It leaves the cursor on a new line.
    pub fn finish(mut self, size: ScreenSize) -> String {
        let kept = self.stream.finish();
        self.update(kept, size) + if self.lines.is_empty() { "" } else { "\n" }
    }

    fn update(&mut self, kept_nodes: usize, size: ScreenSize) -> String {
        self.blocks.truncate(self.blocks.partition_point(|block| block.node < kept_nodes));
        let start = self.blocks.pop().unwrap_or_default();
        let before = self.lines.split_off(start.line);
        let mut node = start.node;
        for block in subtrees(&self.stream.nodes()[node..]) {
            self.blocks.push(BlockPlace { node, line: self.lines.len() });
            if node > 0 {
                self.lines.push(StyledLine::default());
            }
            self.lines.extend(self.layout.block(block));
            node += block.len();
        }
        self.redraw(&before, start.line, size)
    }

    /// `before` are the lines that the screen has from line `start` on.
    fn redraw(&self, before: &[StyledLine], start: usize, size: ScreenSize) -> String {
        let after = &self.lines[start..];
        let same = zip(before, after).take_while(|(old, new)| old == new).count();
        let mut erased = before.len();
        let mut rows = 0;
        while erased > same && rows + before[erased - 1].rows(size.columns) <= size.rows {
            erased -= 1;
            rows += before[erased].rows(size.columns);
        }
        // A line beyond the cursor's reach is written again below if its words have changed.
        let is_true =
            |&index: &usize| after.get(index).is_some_and(|line| words(line) == words(&before[index]));
        let first = same + (same..erased).take_while(is_true).count();
        let shown = |line: &StyledLine| if self.has_colours { line.escaped() } else { line.plain() };
        let new: Vec<String> = after[first..].iter().map(shown).collect();

        let has_line_above = start + erased > 0;
        let mut out = String::new();
        if rows > 0 {
            out += &if rows > 1 { format!("\r\x1b[{}A\x1b[J", rows - 1) } else { "\r\x1b[J".to_owned() };
            if new.is_empty() && has_line_above {
                // Back to the line above. What follows it starts with a line break, so any column will do.
                out += "\x1b[A";
            }
        } else if has_line_above && !new.is_empty() {
            out += "\n";
        }
        out + &new.join("\n")
    }
}

/// Without the padding and the rules, which change as a table grows.
fn words(line: &StyledLine) -> String {
    line.plain().replace([' ', '─'], "")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The rows of a terminal, with those that have scrolled off, after it has shown these pieces.
    fn shown(pieces: &[&str], size: ScreenSize) -> String {
        let mut live = LiveText::new(size, TextStyle::default(), false);
        let streamed: String = pieces.iter().map(|piece| live.push(piece, size)).collect();
        let written = streamed + &live.finish(size);
        let mut rows = vec![String::new()];
        let mut row = 0;
        let mut top = 0;
        let mut rest = written.as_str();
        while let Some(c) = rest.chars().next() {
            if let Some(escape) = rest.strip_prefix("\x1b[") {
                let (count, after) = escape.split_at(escape.find(['A', 'J']).unwrap());
                if after.starts_with('A') {
                    row = top.max(row - count.parse().unwrap_or(1));
                } else {
                    rows.truncate(row);
                    rows.push(String::new());
                }
                rest = &after[1..];
                continue;
            }
            if c == '\n' || (c != '\r' && rows[row].chars().count() == size.columns) {
                row += 1;
                rows.resize(rows.len().max(row + 1), String::new());
                top = top.max((row + 1).saturating_sub(size.rows));
            }
            if !c.is_control() {
                rows[row].push(c);
            }
            rest = &rest[c.len_utf8()..];
        }
        rows.join("\n").trim_end().to_owned()
    }

    #[test]
    fn a_table_that_is_taller_than_the_screen_has_each_row_once() {
        let rows: Vec<String> = (1..9).map(|row| format!("{} | y\n", "x".repeat(row))).collect();
        let pieces: Vec<&str> = ["a | b\n-|-\n"].into_iter().chain(rows.iter().map(String::as_str)).collect();
        let shown = shown(&pieces, ScreenSize { rows: 3, columns: 40 });
        assert_eq!(
            shown.lines().map(|line| line.matches('x').count()).collect::<Vec<_>>(),
            [0, 0, 1, 2, 3, 4, 5, 6, 7, 8]
        );
    }

    fn pieces() -> impl Strategy<Value = Vec<&'static str>> {
        let marks = [
            "word ",
            "é",
            "a-very-long-word",
            " ",
            "\n",
            "\n\n",
            "1. ",
            "- ",
            "-",
            "*",
            "`",
            "```",
            "# ",
            "> ",
            "|",
            "[a]",
            ": ",
        ];
        prop::collection::vec(prop::sample::select(marks.to_vec()), 0..30)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..ProptestConfig::default() })]

        #[test]
        fn the_screen_does_not_depend_on_where_the_text_is_cut(pieces in pieces()) {
            let size = ScreenSize { rows: 200, columns: 14 };
            prop_assert_eq!(shown(&pieces, size), shown(&[&pieces.concat()], size));
        }

        #[test]
        fn a_low_screen_loses_no_letter(pieces in pieces()) {
            let size = ScreenSize { rows: 3, columns: 14 };
            let [streamed, whole] = [shown(&pieces, size), shown(&[&pieces.concat()], size)];
            let mut letters = streamed.chars();
            prop_assert!(whole.chars().filter(|c| c.is_alphabetic()).all(|c| letters.any(|other| other == c)));
        }
    }
}
