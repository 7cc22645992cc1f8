//! From the parser's events to nodes.

use linkify::{LinkFinder, LinkKind};
use pulldown_cmark::{CodeBlockKind, Event, LinkType, Options, Parser, Tag};

use crate::node::{Alignment, MAX_DEPTH, Node, NodeKind};

/// TeX is parsed only so that its stars and underscores stay as they were written.
const EXTENSIONS: Options = Options::ENABLE_TABLES
    .union(Options::ENABLE_STRIKETHROUGH)
    .union(Options::ENABLE_TASKLISTS)
    .union(Options::ENABLE_MATH);

pub fn parse(text: &str) -> Vec<Node> {
    TreeBuilder::read(text).nodes
}

/// Where a block that is inside no other begins.
#[derive(Clone, Copy)]
pub(crate) struct BlockStart {
    /// The start of its first line.
    pub byte: usize,
    pub node: usize,
}

#[derive(Default)]
pub(crate) struct TreeBuilder {
    pub nodes: Vec<Node>,
    pub blocks: Vec<BlockStart>,
    open: Vec<NodeKind>,
    /// Tags that are open but have no node, since they lie too deep.
    too_deep: usize,
    /// The parser gives text in fragments, and an address may span several.
    text: String,
    columns: Vec<Alignment>,
    column: usize,
    is_in_head: bool,
}

impl TreeBuilder {
    pub fn read(source: &str) -> Self {
        let mut tree = Self::default();
        let mut events = Parser::new_ext(source, EXTENSIONS).into_offset_iter();
        while let Some((event, range)) = events.next() {
            if tree.open.is_empty() {
                let byte = source[..range.start].rfind(['\n', '\r']).map_or(0, |end| end + 1);
                tree.blocks.push(BlockStart { byte, node: tree.nodes.len() });
            }
            let written = &source[range];
            match event {
                Event::Start(tag) => match tree.kind_of(tag, written) {
                    Some(kind) => tree.start(kind),
                    None => {
                        skip_to_end(events.by_ref().map(|(event, _)| event));
                        tree.text += written;
                    }
                },
                Event::End(_) => tree.end(),
                Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => tree.text += &text,
                Event::InlineMath(tex) => tree.text.extend(["$", &tex, "$"]),
                Event::DisplayMath(tex) => tree.text.extend(["$$", &tex, "$$"]),
                Event::FootnoteReference(_) => tree.text += written,
                Event::Code(code) => tree.leaf(NodeKind::Code(code.into_string())),
                // In a chat, the end of a line is meant.
                Event::SoftBreak | Event::HardBreak => tree.leaf(NodeKind::Break),
                Event::Rule => tree.leaf(NodeKind::Rule),
                Event::TaskListMarker(is_ticked) => tree.leaf(NodeKind::Checkbox(is_ticked)),
            }
        }
        tree
    }

    /// `None` for what is to be shown as it was written.
    fn kind_of(&mut self, tag: Tag, written: &str) -> Option<NodeKind> {
        Some(match tag {
            Tag::Paragraph | Tag::HtmlBlock => NodeKind::Paragraph,
            Tag::Heading { level, .. } => NodeKind::Heading(level as u8),
            Tag::BlockQuote(_) => NodeKind::Quote,
            Tag::CodeBlock(CodeBlockKind::Indented) => NodeKind::CodeBlock(String::new()),
            Tag::CodeBlock(CodeBlockKind::Fenced(info)) => {
                NodeKind::CodeBlock(info.split_whitespace().next().unwrap_or_default().to_owned())
            }
            Tag::List(first) => NodeKind::List(first),
            Tag::Item => NodeKind::Item,
            Tag::Table(columns) => {
                self.columns = columns.into_iter().map(alignment).collect();
                NodeKind::Table
            }
            Tag::TableHead | Tag::TableRow => {
                self.is_in_head = tag == Tag::TableHead;
                self.column = 0;
                NodeKind::Row
            }
            Tag::TableCell => {
                let alignment = self.columns.get(self.column).copied().unwrap_or_default();
                self.column += 1;
                if self.is_in_head { NodeKind::HeadCell(alignment) } else { NodeKind::Cell(alignment) }
            }
            Tag::Emphasis => NodeKind::Emphasis,
            Tag::Strong => NodeKind::Strong,
            // A single tilde means "about".
            Tag::Strikethrough if written.starts_with("~~") => NodeKind::Strikethrough,
            Tag::Link { link_type: LinkType::Email, dest_url, .. } => {
                NodeKind::Link(format!("mailto:{dest_url}"))
            }
            // With no words, a link could not be seen.
            Tag::Link { .. } | Tag::Image { .. } if written.trim_start_matches('!').starts_with("[]") => {
                return None;
            }
            Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } if is_safe(&dest_url) => {
                NodeKind::Link(dest_url.into_string())
            }
            _ => return None,
        })
    }

    fn start(&mut self, kind: NodeKind) {
        if self.open.len() == MAX_DEPTH {
            self.too_deep += 1;
            return;
        }
        self.leaf(kind.clone());
        self.open.push(kind);
    }

    fn end(&mut self) {
        if self.too_deep > 0 {
            self.too_deep -= 1;
            return;
        }
        // A block of code or of HTML ends with its last line's break.
        let has_last_break = self.text.ends_with('\n');
        if has_last_break {
            self.text.pop();
        }
        if !matches!(self.open.last(), Some(NodeKind::CodeBlock(_))) {
            self.end_text();
        } else if has_last_break || !self.text.is_empty() {
            for line in std::mem::take(&mut self.text).split('\n') {
                self.push(0, NodeKind::CodeLine(line.to_owned()));
            }
        }
        self.open.pop();
    }

    fn leaf(&mut self, kind: NodeKind) {
        self.end_text();
        self.push(0, kind);
    }

    fn push(&mut self, further: usize, kind: NodeKind) {
        self.nodes.push(Node { depth: self.open.len() + further, kind });
    }

    fn push_text(&mut self, further: usize, text: &str) {
        if !text.is_empty() {
            self.push(further, NodeKind::Text(text.to_owned()));
        }
    }

    fn end_text(&mut self) {
        for (index, line) in std::mem::take(&mut self.text).split('\n').enumerate() {
            if index > 0 {
                self.push(0, NodeKind::Break);
            }
            self.push_line(line);
        }
    }

    /// Bare addresses become links.
    fn push_line(&mut self, line: &str) {
        let is_in_link = self.open.iter().any(|kind| matches!(kind, NodeKind::Link(_)));
        if is_in_link {
            return self.push_text(0, line);
        }
        let mut finder = LinkFinder::new();
        finder.url_must_have_scheme(!line.contains("www."));
        let mut done = 0;
        for found in finder.links(line) {
            let address = match found.as_str() {
                mail if *found.kind() == LinkKind::Email => format!("mailto:{mail}"),
                site if site.starts_with("www.") => format!("https://{site}"),
                url if is_safe(url) => url.to_owned(),
                _ => continue,
            };
            self.push_text(0, &line[done..found.start()]);
            self.push(0, NodeKind::Link(address));
            self.push_text(1, found.as_str());
            done = found.end();
        }
        self.push_text(0, &line[done..]);
    }
}

fn is_safe(address: &str) -> bool {
    let starts_with =
        |scheme: &&str| address.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme));
    ["http://", "https://", "mailto:"].iter().any(starts_with)
}

fn alignment(column: pulldown_cmark::Alignment) -> Alignment {
    match column {
        pulldown_cmark::Alignment::None | pulldown_cmark::Alignment::Left => Alignment::Left,
        pulldown_cmark::Alignment::Center => Alignment::Center,
        pulldown_cmark::Alignment::Right => Alignment::Right,
    }
}

/// Takes the events of a tag that has just started.
fn skip_to_end<'a>(events: impl Iterator<Item = Event<'a>>) {
    let mut open = 1;
    for event in events {
        match event {
            Event::Start(_) => open += 1,
            Event::End(_) if open == 1 => return,
            Event::End(_) => open -= 1,
            _ => {}
        }
    }
}
