//! Finds the longest start of a prompt whose state is already computed.
//! Invariant: a hit ends where every layer can resume. A KV cache can be cut at any token, but a window needs
//! its last pages, and a recurrent state must have been kept at exactly that token.

use hf2q_graph::{PAGE_ROWS, UnitKind};

use crate::PagePool;
use crate::content::outside_content;
use crate::pool::Lease;
use crate::tree::{Edge, RadixNode, Salt, Tree, common_length};

/// Holds the units that it names, so that nothing evicts them.
#[derive(Debug, Default)]
pub struct Hit {
    pub(crate) len: usize,
    pub(crate) matched: usize,
    pub(crate) units: Vec<Found>,
}

#[derive(Debug)]
pub(crate) struct Found {
    pub kind: UnitKind,
    pub edge: Edge,
    /// `None` while it is only on disk.
    pub lease: Option<Lease>,
}

impl Hit {
    /// The tokens that need not be prefilled again.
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

/// A tree for each kind of unit.
pub(crate) type Forest<T> = [Tree<T>; 3];

pub(crate) struct Search<'a> {
    pub pool: &'a PagePool,
    pub memory: &'a Forest<Lease>,
    pub disk: Option<&'a Forest<()>>,
}

/// Whether a node holds all that `edge` would.
pub(crate) fn covers<T>(kind: UnitKind, node: &RadixNode<T>, edge: &Edge) -> bool {
    if kind == UnitKind::Recurrent {
        node.edge.key == edge.key
    } else {
        node.edge.tokens.starts_with(&edge.tokens)
    }
}

impl Search<'_> {
    pub fn longest(&self, salt: Salt, tokens: &[u32]) -> Hit {
        let path = Edge::path(salt, tokens);
        let mut matched = 0;
        for edge in &path {
            let reach = self.reaches(UnitKind::Page, edge).max().unwrap_or(0);
            matched += reach;
            if reach < PAGE_ROWS {
                break;
            }
        }
        let matched = outside_content(tokens, matched);
        let last_kind = match (self.pool.is_recurrent, self.pool.window) {
            (true, _) => UnitKind::Recurrent,
            (false, Some(_)) => UnitKind::WindowPage,
            (false, None) => UnitKind::Page,
        };
        for edge in path[..matched.div_ceil(PAGE_ROWS)].iter().rev() {
            let ends = self.reaches(last_kind, edge).filter(|&rows| rows > 0);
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
    fn reaches(&self, kind: UnitKind, edge: &Edge) -> impl Iterator<Item = usize> {
        let memory = self.memory[kind as usize].children(edge.parent).iter().map(|node| &node.edge);
        let disk = self.disk.into_iter().flat_map(move |disk| disk[kind as usize].children(edge.parent));
        memory.chain(disk.map(|node| &node.edge)).map(|other| common_length(&other.tokens, &edge.tokens))
    }

    /// All that it takes to go on after `len` tokens of the path: its pages, then its window, then its recurrent state.
    fn units(&self, path: &[Edge], len: usize) -> Option<Vec<Found>> {
        let pages = len.div_ceil(PAGE_ROWS);
        let end = &path[(len - 1) / PAGE_ROWS];
        let end = Edge::new(end.parent, end.depth, &end.tokens[..len - end.depth * PAGE_ROWS]);
        let each = |kind, first| -> Option<Vec<Found>> {
            (first..pages)
                .map(|depth| self.find(kind, if depth == end.depth { &end } else { &path[depth] }))
                .collect()
        };
        let recurrent = each(UnitKind::Recurrent, if self.pool.is_recurrent { end.depth } else { pages })?;
        let window =
            each(UnitKind::WindowPage, self.pool.window.map_or(pages, |_| self.pool.passed_at(len)))?;
        Some(each(UnitKind::Page, 0)?.into_iter().chain(window).chain(recurrent).collect())
    }

    fn find(&self, kind: UnitKind, edge: &Edge) -> Option<Found> {
        let mut memory = self.memory[kind as usize].children(edge.parent).iter();
        if let Some(node) = memory.find(|node| covers(kind, node, edge)) {
            return Some(Found { kind, edge: node.edge.clone(), lease: Some(node.value.clone()) });
        }
        let node =
            self.disk?[kind as usize].children(edge.parent).iter().find(|node| covers(kind, node, edge))?;
        Some(Found { kind, edge: node.edge.clone(), lease: None })
    }
}
