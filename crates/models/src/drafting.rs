//! What a drafter provides. Drafters are small networks that guess a model's next tokens from its states.
//!
//! Invariant: what a drafter remembers of a sequence is written by its target's graph, into further KV caches of
//! the target's state. So it is paged, rolled back and cached with the rest.

use std::sync::Arc;

use hf2q_graph::{Graph, Op, Tap, Weight};

use crate::Error;
use crate::class::Class;
use crate::keys::Keys;
use crate::linking::Linking;
use crate::outline::Outline;
use crate::tensors::Tensors;

/// In a chain's graph: the state for its next link.
pub const NEXT_STATE: Tap = Tap::Named("next_state");

/// A drafter, joined to its target.
#[derive(Clone, Debug)]
pub struct Drafting {
    /// The target's graph, which also fills the drafter's KV caches.
    pub target: Graph,
    /// Planned on the target's state. Its output is logits.
    pub draft: Graph,
    pub style: DraftStyle,
}

impl Drafting {
    pub fn linking(&self) -> Option<&Arc<Linking>> {
        if let DraftStyle::Block(block) = &self.style { block.linking.as_ref() } else { None }
    }

    /// The graphs of its own steps.
    pub fn graphs(&self) -> impl Iterator<Item = &Graph> {
        [&self.draft].into_iter().chain(self.linking().and_then(|linking| linking.graph()))
    }
}

#[derive(Clone, Debug)]
pub enum DraftStyle {
    Block(BlockStyle),
    /// Each step turns a token and a state, which comes as a ready row, into a draft and [`NEXT_STATE`].
    Chain {
        /// In the target's graph: the first state, for each output row.
        state: Tap,
        /// Whether a link adds an entry. If not, every link has the first one's place, and sees what the target wrote.
        advances: bool,
    },
}

/// One step turns the last token and some masks into a draft for each mask.
#[derive(Clone, Debug)]
pub struct BlockStyle {
    pub mask_token: u32,
    /// The most rows, with the token's.
    pub rows: usize,
    /// Whether the rows see each other in a window too.
    pub mutual: bool,
    /// Whether each row drafts the token after its place, so that the first row has a draft too.
    pub is_shifted: bool,
    pub linking: Option<Arc<Linking>>,
}

impl BlockStyle {
    pub fn most_drafts(&self) -> usize {
        self.rows - usize::from(!self.is_shifted)
    }
}

/// The model that a drafter serves.
#[derive(Clone, Copy)]
pub struct DraftTarget<'a> {
    pub graph: &'a Graph,
    pub architecture: &'a str,
    /// See [`Graph::extended`].
    pub apart: bool,
}

/// A drafter's network, implemented by its validated config.
pub(crate) trait DrafterFamily: Sized {
    const CLASSES: &'static [Class];
    type Weights<W>;

    fn config(keys: &mut Keys) -> Result<Self, Error>;
    fn outline(&self) -> Outline;
    fn weights<W>(&self, tensors: &mut Tensors<W>) -> Result<Self::Weights<W>, Error>;
    /// `None` if the file has left the drafter out.
    fn attach(&self, weights: &Self::Weights<Weight>, target: DraftTarget)
    -> Result<Option<Drafting>, Error>;
}

impl DraftTarget<'_> {
    /// Its embedding and its output head, which must be `hidden` wide.
    pub(crate) fn tables(&self, hidden: usize) -> Result<[&Weight; 2], Error> {
        const PREDICTS: &str = "a model that predicts tokens";
        let mut ops = self.graph.nodes().iter().map(|node| &node.op);
        let embed = ops.find(|op| matches!(op, Op::Embed { .. })).and_then(Op::weight);
        let head = ops.rfind(|op| matches!(op, Op::Matmul { .. })).and_then(Op::weight);
        let Some(embed) = embed else { return Err(wrong_target(PREDICTS)) };
        let Some(head) = head else { return Err(wrong_target(PREDICTS)) };
        if embed.columns() != hidden {
            let found = embed.columns();
            return Err(wrong_target(format!("a hidden size of {hidden}, and the model's is {found}")));
        }
        Ok([embed, head])
    }

    /// Checks that a tap is there, and is this wide.
    pub(crate) fn require(&self, tap: Tap, width: usize) -> Result<(), Error> {
        match self.graph.tapped(tap).map(|id| self.graph.node(id).width) {
            Some(found) if found == width => Ok(()),
            _ => Err(wrong_target(format!("a model whose `{tap}` has {width} channels"))),
        }
    }
}

pub(crate) fn wrong_target(wanted: impl Into<String>) -> Error {
    Error::WrongTarget { wanted: wanted.into() }
}
