//! The tree. It is a list in reading order, so text that grows at its end changes only the list's end.

use serde::Serialize;

/// What is nested deeper is shown at this depth.
pub const MAX_DEPTH: usize = 48;

/// Its parent is the nearest node before it of a smaller depth.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Node {
    pub depth: usize,
    #[serde(flatten)]
    pub kind: NodeKind,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", content = "value", rename_all = "snake_case")]
pub enum NodeKind {
    Paragraph,
    /// From 1 to 6.
    Heading(u8),
    Quote,
    /// With its language. Its children are `CodeLine`s.
    CodeBlock(String),
    CodeLine(String),
    /// With its first number, unless it has bullets.
    List(Option<u64>),
    Item,
    /// Whether it is ticked.
    Checkbox(bool),
    Table,
    Row,
    HeadCell(Alignment),
    Cell(Alignment),
    Rule,
    Emphasis,
    Strong,
    Strikethrough,
    Link(String),
    Code(String),
    /// It has no line break.
    Text(String),
    Break,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Alignment {
    #[default]
    Left,
    Center,
    Right,
}
