//! A model's Markdown as a tree, for the page and the terminal. `pulldown-cmark` parses it.
//! Invariant: HTML is text, an image is a link, and a link leads only to a web or mail address.

mod node;
mod parse;
mod stream;

pub use crate::node::{Alignment, MAX_DEPTH, Node, NodeKind};
pub use crate::parse::parse;
pub use crate::stream::MarkdownStream;
