//! A radix tree over tokens, whose edges are a page long. A node is named by a hash of all the tokens that
//! lead to it, so a name means the same in memory, on disk and after a restart.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::iter::zip;

use hf2q_graph::PAGE_ROWS;
use sha2::{Digest, Sha256};

/// The first half of a SHA-256, so that no prompt can be made to collide with another.
pub(crate) type PrefixKey = u128;

/// The root of a tree of its own. Prompts share a cached prefix only if they have the same salt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Salt(PrefixKey);

impl Salt {
    pub fn new(text: &str) -> Self {
        // The label keeps a salt from ever spelling a node: its first 16 bytes are no node's key.
        let digest = Sha256::new().chain_update(b"hf2q cache salt:").chain_update(text).finalize();
        Self(key_of(&digest))
    }

    pub fn bytes(self) -> [u8; 16] {
        self.0.to_le_bytes()
    }
}

fn key_of(digest: &[u8]) -> PrefixKey {
    PrefixKey::from_le_bytes(*digest.first_chunk().expect("a digest is longer than a key"))
}

pub fn common_length(a: &[u32], b: &[u32]) -> usize {
    zip(a, b).take_while(|(a, b)| a == b).count()
}

/// Up to a page of tokens, and where they stand in a sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Edge {
    pub parent: PrefixKey,
    pub key: PrefixKey,
    /// The pages before it.
    pub depth: usize,
    pub tokens: Vec<u32>,
}

impl Edge {
    pub fn new(parent: PrefixKey, depth: usize, tokens: &[u32]) -> Self {
        let bytes: Vec<u8> = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
        let digest = Sha256::new().chain_update(parent.to_le_bytes()).chain_update(bytes).finalize();
        Self { parent, key: key_of(&digest), depth, tokens: tokens.to_vec() }
    }

    /// The edges that lead from the root to the end of `tokens`.
    pub fn path(salt: Salt, tokens: &[u32]) -> Vec<Self> {
        let mut path: Vec<Self> = Vec::with_capacity(tokens.len().div_ceil(PAGE_ROWS));
        for block in tokens.chunks(PAGE_ROWS) {
            path.push(Self::new(path.last().map_or(salt.0, |edge| edge.key), path.len(), block));
        }
        path
    }

    pub fn is_whole(&self) -> bool {
        self.tokens.len() == PAGE_ROWS
    }
}

pub(crate) struct RadixNode<T> {
    pub edge: Edge,
    pub used: u64,
    pub value: T,
}

/// A path is used all at once, so with deeper nodes first among equals, the oldest node is a leaf.
type Age = (u64, Reverse<usize>, PrefixKey, PrefixKey);

impl<T> RadixNode<T> {
    fn age(&self) -> Age {
        (self.used, Reverse(self.edge.depth), self.edge.parent, self.edge.key)
    }
}

pub(crate) struct Tree<T> {
    children: HashMap<PrefixKey, Vec<RadixNode<T>>>,
    by_age: BTreeSet<Age>,
}

impl<T> Default for Tree<T> {
    fn default() -> Self {
        Self { children: HashMap::new(), by_age: BTreeSet::new() }
    }
}

impl<T> Tree<T> {
    pub fn children(&self, parent: PrefixKey) -> &[RadixNode<T>] {
        self.children.get(&parent).map_or(&[], Vec::as_slice)
    }

    pub fn oldest_first(&self) -> impl Iterator<Item = &RadixNode<T>> {
        let node = |&(.., parent, key): &Age| self.children(parent).iter().find(|node| node.edge.key == key);
        self.by_age.iter().filter_map(node)
    }

    /// Takes the place of a node with the same edge.
    pub fn insert(&mut self, node: RadixNode<T>) {
        self.remove(node.edge.parent, node.edge.key);
        self.by_age.insert(node.age());
        self.children.entry(node.edge.parent).or_default().push(node);
    }

    pub fn remove(&mut self, parent: PrefixKey, key: PrefixKey) -> Option<RadixNode<T>> {
        let siblings = self.children.get_mut(&parent)?;
        let node = siblings.swap_remove(siblings.iter().position(|node| node.edge.key == key)?);
        if siblings.is_empty() {
            self.children.remove(&parent);
        }
        self.by_age.remove(&node.age());
        Some(node)
    }

    pub fn touch(&mut self, parent: PrefixKey, key: PrefixKey, used: u64) {
        if let Some(node) = self.remove(parent, key) {
            self.insert(RadixNode { used, ..node });
        }
    }
}
