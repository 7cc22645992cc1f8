//! Lays a Markdown tree out in lines for a terminal.
//! Invariant: code is shown as it was written, and never wrapped.

use std::iter::zip;

use hf2q_markdown::{Alignment, Node, NodeKind};

use super::wrap::{StyledLine, TextStyle};

/// Text keeps this many columns, however deep it is nested.
const MIN_WIDTH: usize = 10;
const COLUMN_GAP: &str = " │ ";

/// Each node at the depth of the first, with all that is inside it.
pub fn subtrees(nodes: &[Node]) -> impl Iterator<Item = &[Node]> {
    let depth = nodes.first().map_or(0, |first| first.depth);
    nodes.chunk_by(move |_, next| next.depth > depth)
}

fn is_inline(kind: &NodeKind) -> bool {
    use NodeKind::{Break, Checkbox, Code, Emphasis, Link, Strikethrough, Strong, Text};
    matches!(kind, Emphasis | Strong | Strikethrough | Link(_) | Code(_) | Text(_) | Break | Checkbox(_))
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub width: usize,
    pub style: TextStyle,
}

impl Layout {
    /// `tree` is one block, with all that is inside it.
    pub fn block(self, tree: &[Node]) -> Vec<StyledLine> {
        let inside = &tree[1..];
        match &tree[0].kind {
            NodeKind::Heading(_) => self.styled(|style| style.bold = true).text(inside),
            NodeKind::Quote => {
                let bar = self.faint("│ ");
                prefixed(self.narrower(bar.width()).blocks(inside, true), &bar, &bar)
            }
            NodeKind::CodeBlock(language) => {
                let lines = subtrees(inside).flat_map(|line| self.block(line));
                [self.faint(&format!("```{language}"))]
                    .into_iter()
                    .chain(lines)
                    .chain([self.faint("```")])
                    .collect()
            }
            NodeKind::CodeLine(code) => vec![StyledLine::new(TextStyle { code: true, ..self.style }, code)],
            NodeKind::List(first) => self.list(*first, inside),
            NodeKind::Table => self.table(inside),
            NodeKind::Rule => vec![self.faint(&"─".repeat(self.width))],
            _ => self.blocks(inside, true),
        }
    }

    fn narrower(self, by: usize) -> Self {
        Self { width: self.width.saturating_sub(by).max(MIN_WIDTH), ..self }
    }

    fn styled(mut self, change: fn(&mut TextStyle)) -> Self {
        change(&mut self.style);
        self
    }

    fn faint(self, text: &str) -> StyledLine {
        StyledLine::new(TextStyle { faint: true, ..self.style }, text)
    }

    /// An item may have text beside its blocks.
    fn blocks(self, mut nodes: &[Node], is_spaced: bool) -> Vec<StyledLine> {
        let mut lines = Vec::new();
        while let Some(first) = subtrees(nodes).next() {
            if is_spaced && !lines.is_empty() {
                lines.push(StyledLine::default());
            }
            let text: usize =
                subtrees(nodes).take_while(|tree| is_inline(&tree[0].kind)).map(<[Node]>::len).sum();
            lines.extend(if text > 0 { self.text(&nodes[..text]) } else { self.block(first) });
            nodes = &nodes[text.max(first.len())..];
        }
        lines
    }

    fn text(self, nodes: &[Node]) -> Vec<StyledLine> {
        let mut lines = vec![StyledLine::default()];
        self.spans(nodes, &mut lines);
        lines.iter().flat_map(|line| line.wrapped(self.width)).collect()
    }

    /// Goes on with the last of the lines.
    fn spans(self, nodes: &[Node], lines: &mut Vec<StyledLine>) {
        let write = |lines: &mut Vec<StyledLine>, layout: Self, text: &str| {
            lines.last_mut().expect("there is always a line").push(layout.style, text);
        };
        for tree in subtrees(nodes) {
            let inside = &tree[1..];
            match &tree[0].kind {
                NodeKind::Text(text) => write(lines, self, text),
                NodeKind::Code(code) => write(lines, self.styled(|style| style.code = true), code),
                NodeKind::Checkbox(is_ticked) => write(lines, self, if *is_ticked { "[x] " } else { "[ ] " }),
                NodeKind::Break => lines.push(StyledLine::default()),
                NodeKind::Emphasis => self.styled(|style| style.italic = true).spans(inside, lines),
                NodeKind::Strong => self.styled(|style| style.bold = true).spans(inside, lines),
                NodeKind::Strikethrough => self.styled(|style| style.struck = true).spans(inside, lines),
                NodeKind::Link(address) => {
                    self.styled(|style| style.underlined = true).spans(inside, lines);
                    if !spells(inside, address) {
                        write(lines, self.styled(|style| style.faint = true), &format!(" ({address})"));
                    }
                }
                _ => self.spans(inside, lines),
            }
        }
    }

    fn list(self, first: Option<u64>, items: &[Node]) -> Vec<StyledLine> {
        let item = |(index, item): (u64, &[Node])| {
            let mark = first.map_or("• ".to_owned(), |first| format!("{}. ", first + index));
            let mark = StyledLine::new(self.style, &mark);
            let indent = StyledLine::new(TextStyle::default(), &" ".repeat(mark.width()));
            prefixed(self.narrower(mark.width()).blocks(&item[1..], false), &mark, &indent)
        };
        zip(0.., subtrees(items)).flat_map(item).collect()
    }

    fn table(self, rows: &[Node]) -> Vec<StyledLine> {
        let cells = |row: &[Node]| subtrees(&row[1..]).map(|cell| self.cell(cell)).collect::<Vec<_>>();
        let rows: Vec<_> = subtrees(rows).map(cells).collect();
        let Some((head, body)) = rows.split_first() else { return Vec::new() };
        let widest = |column| {
            rows.iter().filter_map(|row| row.get(column)).map(|cell: &TableCell| cell.text.width()).max()
        };
        let widths: Vec<usize> = (0..head.len()).filter_map(widest).collect();
        let rule = widths.iter().map(|&width| "─".repeat(width)).collect::<Vec<_>>().join("─┼─");
        if rule.chars().count() > self.width && !body.is_empty() {
            let records: Vec<_> = body.iter().map(|row| self.record(head, row)).collect();
            return records.join(&StyledLine::default());
        }
        let mut lines: Vec<_> = rows.iter().map(|row| self.row(row, &widths)).collect();
        lines.insert(1, self.faint(&rule));
        lines
    }

    fn cell(self, cell: &[Node]) -> TableCell {
        let (layout, alignment) = match cell[0].kind {
            NodeKind::HeadCell(alignment) => (self.styled(|style| style.bold = true), alignment),
            NodeKind::Cell(alignment) => (self, alignment),
            _ => (self, Alignment::Left),
        };
        let mut lines = vec![StyledLine::default()];
        layout.spans(&cell[1..], &mut lines);
        let mut text = StyledLine::default();
        for line in &lines {
            text.append(line);
        }
        TableCell { text, alignment }
    }

    fn row(self, cells: &[TableCell], widths: &[usize]) -> StyledLine {
        let mut line = StyledLine::default();
        for (column, (TableCell { text, alignment }, width)) in zip(cells, widths).enumerate() {
            let spare = width - text.width();
            let before = match alignment {
                Alignment::Left => 0,
                Alignment::Center => spare / 2,
                Alignment::Right => spare,
            };
            line.push(TextStyle::default(), &" ".repeat(before));
            line.append(text);
            if column + 1 < widths.len() {
                line.push(TextStyle::default(), &" ".repeat(spare - before));
                line.append(&self.faint(COLUMN_GAP));
            }
        }
        line
    }

    /// A row of a table that is too wide: each cell after its column's name.
    fn record(self, head: &[TableCell], row: &[TableCell]) -> Vec<StyledLine> {
        let named = |(name, cell): (&TableCell, &TableCell)| {
            let mut line = name.text.clone();
            line.push(self.style, ": ");
            line.append(&cell.text);
            line.wrapped(self.width)
        };
        zip(head, row).flat_map(named).collect()
    }
}

struct TableCell {
    text: StyledLine,
    alignment: Alignment,
}

/// Whether a link's words are its address.
fn spells(words: &[Node], address: &str) -> bool {
    let [Node { kind: NodeKind::Text(text), .. }] = words else { return false };
    ["", "https://", "mailto:"].iter().any(|scheme| address.strip_prefix(scheme) == Some(text))
}

fn prefixed(mut lines: Vec<StyledLine>, first: &StyledLine, others: &StyledLine) -> Vec<StyledLine> {
    if lines.is_empty() {
        lines.push(StyledLine::default());
    }
    let with_prefix = |(index, line)| {
        let mut whole = if index == 0 { first.clone() } else { others.clone() };
        whole.append(line);
        whole
    };
    lines.iter().enumerate().map(with_prefix).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(text: &str) -> Vec<StyledLine> {
        Layout { width: 20, style: TextStyle::default() }.blocks(&hf2q_markdown::parse(text), true)
    }

    #[test]
    fn blocks_are_laid_out_and_text_breaks_at_words() {
        let cases = [
            ("The quick brown fox jumps over a **la**zy dog", "The quick brown fox\njumps over a lazy\ndog"),
            (
                "1. one two three four five\n   - six\n2. seven",
                "1. one two three\n   four five\n   • six\n2. seven",
            ),
            ("> one two three four five", "│ one two three four\n│ five"),
            ("一二三四五六七八九十。百", "一二三四五六七八九\n十。百"),
            ("see https://a.example/long/path now", "see\nhttps://a.example/long/path\nnow"),
            ("[a](http://b.c)", "a (http://b.c)"),
            (
                "- ```sh\n  echo  *a* and a line that is long\n  ```\n\nb",
                "• ```sh\n  echo  *a* and a line that is long\n  ```\n\nb",
            ),
            ("a | bb\n-|-:\nx \\| y | 1", "a     │ bb\n──────┼───\nx | y │  1"),
            ("a | b\n-|-\nfar too wide for it | 1\nc | 2", "a: far too wide for\nit\nb: 1\n\na: c\nb: 2"),
            ("&#27;[2J", "\u{fffd}[2J"),
        ];
        for (text, wanted) in cases {
            assert_eq!(lines(text).iter().map(StyledLine::plain).collect::<Vec<_>>().join("\n"), wanted);
        }
    }

    #[test]
    fn marks_become_styles_and_other_stars_stay() {
        let shown = lines("**b** _c_ `d*e` 2 * 3")[0].escaped().replace("\x1b[0", "<");
        assert_eq!(shown, "<;1mb<m <;3mc<m <;36md*e<m 2 * 3");
    }
}
