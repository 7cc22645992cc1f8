//! The prefix cache: holds on to what sequences have computed until its room is needed.
//! Invariant: it gives up any unit that no one else holds, so it never keeps a sequence from growing.

use std::iter::zip;
use std::sync::Arc;

use hf2q_graph::{Error, PAGE_ROWS, State, UnitKind};

use crate::hit::{Forest, Search, covers};
use crate::pool::Lease;
use crate::sequence::Point;
use crate::tree::{Edge, RadixNode, Salt};
use crate::{Disk, Hit, OutOfPages, PagePool, Sequence};

pub struct PrefixCache {
    pool: PagePool,
    state: Arc<dyn State>,
    memory: Forest<Lease>,
    clock: u64,
    disk: Option<Disk>,
}

impl PrefixCache {
    pub fn new(pool: PagePool, state: Arc<dyn State>, disk: Option<Disk>) -> Self {
        Self { pool, state, memory: Forest::default(), clock: 0, disk }
    }

    pub fn pool(&self) -> &PagePool {
        &self.pool
    }

    pub fn disk(&self) -> Option<&Disk> {
        self.disk.as_ref()
    }

    pub fn find(&self, salt: Salt, tokens: &[u32]) -> Hit {
        let disk = self.disk.as_ref().map(Disk::catalogue);
        Search { pool: &self.pool, memory: &self.memory, disk: disk.as_ref().map(|disk| &disk.saved) }
            .longest(salt, tokens)
    }

    /// Reads one more unit of a hit on `tokens` from disk. A file that is gone or damaged makes the hit
    /// shorter, and a lack of room ends it.
    pub fn restore(&mut self, hit: &mut Hit, salt: Salt, tokens: &[u32]) -> Result<(), Error> {
        let Some(unit) = hit.units.iter_mut().find(|unit| unit.lease.is_none()) else { return Ok(()) };
        let Some(bytes) = self.disk.as_ref().and_then(|disk| disk.read(unit.kind, &unit.edge)) else {
            *hit = self.find(salt, tokens);
            return Ok(());
        };
        let Some(lease) = self.take(unit.kind) else {
            *hit = Hit::default();
            return Ok(());
        };
        self.state.load(unit.kind, lease.number, &bytes)?;
        self.insert(unit.kind, &unit.edge, &lease);
        unit.lease = Some(lease);
        Ok(())
    }

    /// The sequence that goes on from a hit that is in memory. It is empty if there is no room for its last page.
    pub fn resume(&mut self, hit: Hit) -> Result<Sequence, Error> {
        let len = hit.len;
        let passed = self.pool.passed_at(hit.len);
        let mut pages = Vec::new();
        let mut tokens = Vec::new();
        let mut point = Point { len, passed, ..Point::default() };
        for unit in hit.units {
            let Some(mut lease) = unit.lease else { return Ok(self.pool.sequence()) };
            if unit.kind != UnitKind::Recurrent && unit.edge.depth == len / PAGE_ROWS {
                let Some(own) = self.take(unit.kind) else { return Ok(self.pool.sequence()) };
                self.state.copy(unit.kind, lease.number, own.number)?;
                lease = own;
            }
            match unit.kind {
                UnitKind::Page => {
                    pages.push(lease);
                    tokens.extend_from_slice(&unit.edge.tokens);
                }
                UnitKind::WindowPage => point.window.push_back(lease),
                UnitKind::Recurrent => point.recurrent = Some(lease),
            }
        }
        let mut sequence = Sequence::at(self.pool.clone(), pages, point);
        sequence.tokens = tokens;
        Ok(sequence)
    }

    /// As [`Sequence::reserve`], evicting what it must.
    pub fn reserve(&mut self, sequence: &mut Sequence, rows: usize) -> Result<(), OutOfPages> {
        loop {
            match sequence.reserve(rows) {
                Err(lack) if self.evict(lack.kind) => {}
                result => return result,
            }
        }
    }

    /// Shares the pages of a sequence that has computed the start of `tokens`.
    pub fn keep_pages(&mut self, salt: Salt, tokens: &[u32], sequence: &mut Sequence) {
        self.keep_parts(salt, tokens, sequence, false);
    }

    /// Shares its window and recurrent states too, so that another can go on from exactly here.
    pub fn keep(&mut self, salt: Salt, tokens: &[u32], sequence: &mut Sequence) {
        self.keep_parts(salt, tokens, sequence, true);
    }

    /// Counts the point that was kept nearest to the end of `tokens` as just used.
    pub fn renew(&mut self, salt: Salt, tokens: &[u32]) {
        for unit in self.find(salt, tokens).units.iter().filter(|unit| unit.kind != UnitKind::Page) {
            self.memory[unit.kind as usize].touch(unit.edge.parent, unit.edge.key, self.clock);
        }
    }

    /// Hands the disk as much as it can take without waiting, and says whether more is left.
    pub fn save_some(&mut self) -> bool {
        self.disk.as_mut().is_some_and(|disk| disk.save_some(&*self.state))
    }

    fn keep_parts(&mut self, salt: Salt, tokens: &[u32], sequence: &mut Sequence, is_snapshot: bool) {
        self.clock += 1;
        sequence.shared = sequence.len();
        let path = Edge::path(salt, &tokens[..sequence.len()]);
        let now = &sequence.now;
        let mut units = Vec::new();
        for (edge, lease) in zip(&path, &sequence.leases) {
            units.push((UnitKind::Page, edge, lease));
        }
        if is_snapshot {
            for (edge, lease) in zip(&path[now.passed..], &now.window) {
                units.push((UnitKind::WindowPage, edge, lease));
            }
            if let Some(edge) = path.last()
                && let Some(lease) = &now.recurrent
            {
                units.push((UnitKind::Recurrent, edge, lease));
            }
        }
        let mut worth_saving = Vec::new();
        for (kind, edge, lease) in units {
            let kept = self.insert(kind, edge, lease);
            if is_snapshot || edge.is_whole() {
                worth_saving.push((kind, edge, kept));
            }
        }
        if let Some(disk) = &mut self.disk {
            disk.offer(worth_saving, self.state.layout(), is_snapshot);
        }
    }

    /// Returns the unit that holds these rows now: one that was there already, or else this one.
    fn insert(&mut self, kind: UnitKind, edge: &Edge, lease: &Lease) -> Lease {
        let tree = &mut self.memory[kind as usize];
        let siblings = tree.children(edge.parent);
        if let Some(node) = siblings.iter().find(|node| covers(kind, node, edge)) {
            let key = node.edge.key;
            let kept = node.value.clone();
            tree.touch(edge.parent, key, self.clock);
            return kept;
        }
        let is_outgrown = |node: &&RadixNode<Lease>| {
            kind != UnitKind::Recurrent && edge.tokens.starts_with(&node.edge.tokens)
        };
        if let Some(key) = siblings.iter().find(is_outgrown).map(|node| node.edge.key) {
            tree.remove(edge.parent, key);
        }
        tree.insert(RadixNode { edge: edge.clone(), used: self.clock, value: lease.clone() });
        lease.clone()
    }

    fn take(&mut self, kind: UnitKind) -> Option<Lease> {
        while self.pool.free_units(kind) == 0 && self.evict(kind) {}
        self.pool.take(kind, 1).ok()?.pop()
    }

    /// Pages go by least recent use. Snapshots are few, so a run of side requests would flush a long
    /// conversation's that way: of the older half, the one that saves the fewest tokens for its age goes.
    fn evict(&mut self, kind: UnitKind) -> bool {
        let tree = &mut self.memory[kind as usize];
        let victim = {
            let mut idle = tree.oldest_first().filter(|node| Arc::strong_count(&node.value) == 1);
            let worth =
                |node: &RadixNode<Lease>| (node.edge.depth + 1) as f64 / (self.clock + 1 - node.used) as f64;
            if kind == UnitKind::Page {
                idle.next()
            } else {
                let idle: Vec<_> = idle.collect();
                idle[..idle.len().div_ceil(2)].iter().copied().min_by(|a, b| worth(a).total_cmp(&worth(b)))
            }
        };
        let victim = victim.map(|node| (node.edge.parent, node.edge.key));
        victim.and_then(|(parent, key)| tree.remove(parent, key)).is_some()
    }
}
