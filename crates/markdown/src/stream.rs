//! The tree of a text that is still being written. Only its last blocks are parsed again.
//! Invariant: once it is finished, the tree is that of the whole text, wherever the text was cut.

use std::iter::zip;

use crate::node::Node;
use crate::parse::{TreeBuilder, parse};

/// The last block may yet turn out to belong to the one before it, as `2` does when it becomes `2.`.
const OPEN_BLOCKS: usize = 2;

#[derive(Default)]
pub struct MarkdownStream {
    text: String,
    nodes: Vec<Node>,
    settled_bytes: usize,
    settled_nodes: usize,
}

impl MarkdownStream {
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Returns how many nodes are as they were.
    pub fn push(&mut self, more: &str) -> usize {
        self.text += more;
        let tail = TreeBuilder::read(&self.text[self.settled_bytes..]);
        let kept = self.replace_from(self.settled_nodes, tail.nodes);
        if let Some(first_open) = tail.blocks.iter().nth_back(OPEN_BLOCKS - 1) {
            self.settled_bytes += first_open.byte;
            self.settled_nodes += first_open.node;
        }
        kept
    }

    /// Resolves links whose addresses stand in other blocks. Returns how many nodes are as they were.
    pub fn finish(&mut self) -> usize {
        self.settled_bytes = 0;
        self.settled_nodes = 0;
        self.replace_from(0, parse(&self.text))
    }

    fn replace_from(&mut self, start: usize, tail: Vec<Node>) -> usize {
        let same = zip(&self.nodes[start..], &tail).take_while(|(old, new)| old == new).count();
        self.nodes.truncate(start);
        self.nodes.extend(tail);
        start + same
    }
}
