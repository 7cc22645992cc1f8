//! Finds the longest start of a prompt whose state is already computed.
//! Invariant: a hit ends where every layer can resume. A log can be cut at any token, but a window needs
//! its last pages, and a fold must have been kept at exactly that token.

use hf2q_graph::{PAGE_ROWS, Part};

use crate::PagePool;
use crate::content::outside_content;
use crate::pool::Lease;
use crate::tree::{Edge, Node, Salt, Tree, common_length};

/// Holds the units that it names, so that nothing evicts them.
#[derive(Debug, Default)]
pub struct Hit {
    pub(crate) len: usize,
    pub(crate) matched: usize,
    pub(crate) units: Vec<Found>,
}

#[derive(Debug)]
pub(crate) struct Found {
    pub part: Part,
    pub edge: Edge,
    /// `None` while it is only on disk.
    pub lease: Option<Lease>,
}

impl Hit {
    /// The tokens that need not be read again.
    pub fn tokens(&self) -> usize {
        self.len
    }

    /// Where the prompt parts from all that are cached. It may be past the last point that was kept.
    pub fn parting(&self) -> usize {
        self.matched
    }

    /// The pages in memory that a sequence will share, and not copy.
    pub fn shared_pages(&self) -> impl Iterator<Item = u32> {
        let whole = self.units.iter().take(self.len / PAGE_ROWS);
        whole.filter_map(|unit| Some(unit.lease.as_ref()?.number))
    }

    pub fn is_in_memory(&self) -> bool {
        self.units.iter().all(|unit| unit.lease.is_some())
    }
}

/// A tree for each part.
pub(crate) type Forest<T> = [Tree<T>; 3];

pub(crate) struct Search<'a> {
    pub pool: &'a PagePool,
    pub memory: &'a Forest<Lease>,
    pub disk: Option<&'a Forest<()>>,
}

/// Whether a node holds all that `edge` would.
pub(crate) fn covers<T>(part: Part, node: &Node<T>, edge: &Edge) -> bool {
    if part == Part::Fold { node.edge.key == edge.key } else { node.edge.tokens.starts_with(&edge.tokens) }
}

impl Search<'_> {
    pub fn longest(&self, salt: Salt, tokens: &[u32]) -> Hit {
        let path = Edge::path(salt, tokens);
        let mut matched = 0;
        for edge in &path {
            let reach = self.reaches(Part::Page, edge).max().unwrap_or(0);
            matched += reach;
            if reach < PAGE_ROWS {
                break;
            }
        }
        let matched = outside_content(tokens, matched);
        let last_part = match (self.pool.has_folds, self.pool.window) {
            (true, _) => Part::Fold,
            (false, Some(_)) => Part::WindowPage,
            (false, None) => Part::Page,
        };
        for edge in path[..matched.div_ceil(PAGE_ROWS)].iter().rev() {
            let ends = self.reaches(last_part, edge).filter(|&rows| rows > 0);
            let ends = ends.map(|rows| outside_content(tokens, matched.min(edge.depth * PAGE_ROWS + rows)));
            let mut ends: Vec<_> = ends.filter(|&len| len > edge.depth * PAGE_ROWS).collect();
            ends.sort_unstable();
            ends.dedup();
            let hit = |len| Some(Hit { len, matched, units: self.units(&path, len)? });
            if let Some(hit) = ends.into_iter().rev().find_map(hit) {
                return hit;
            }
        }
        Hit { matched, ..Hit::default() }
    }

    /// For each node beside `edge`, how many of its tokens they share.
    fn reaches(&self, part: Part, edge: &Edge) -> impl Iterator<Item = usize> {
        let memory = self.memory[part as usize].children(edge.parent).iter().map(|node| &node.edge);
        let disk = self.disk.into_iter().flat_map(move |disk| disk[part as usize].children(edge.parent));
        memory.chain(disk.map(|node| &node.edge)).map(|other| common_length(&other.tokens, &edge.tokens))
    }

    /// All that it takes to go on after `len` tokens of the path: its pages, then its window, then its fold.
    fn units(&self, path: &[Edge], len: usize) -> Option<Vec<Found>> {
        let (pages, end) = (len.div_ceil(PAGE_ROWS), &path[(len - 1) / PAGE_ROWS]);
        let end = Edge::new(end.parent, end.depth, &end.tokens[..len - end.depth * PAGE_ROWS]);
        let each = |part, first| -> Option<Vec<Found>> {
            (first..pages)
                .map(|depth| self.find(part, if depth == end.depth { &end } else { &path[depth] }))
                .collect()
        };
        let fold = each(Part::Fold, if self.pool.has_folds { end.depth } else { pages })?;
        let window = each(Part::WindowPage, self.pool.window.map_or(pages, |_| self.pool.passed_at(len)))?;
        Some(each(Part::Page, 0)?.into_iter().chain(window).chain(fold).collect())
    }

    fn find(&self, part: Part, edge: &Edge) -> Option<Found> {
        let mut memory = self.memory[part as usize].children(edge.parent).iter();
        if let Some(node) = memory.find(|node| covers(part, node, edge)) {
            return Some(Found { part, edge: node.edge.clone(), lease: Some(node.value.clone()) });
        }
        let node =
            self.disk?[part as usize].children(edge.parent).iter().find(|node| covers(part, node, edge))?;
        Some(Found { part, edge: node.edge.clone(), lease: None })
    }
}
