//! Records a forward pass. The number of rows stays symbolic.
//! A family validates its config and tensors first, so a mismatch of shapes here is a bug and panics.

mod attention;
mod experts;
mod extension;
mod folded;
mod recurrent;
mod rows;
mod streams;

use std::cell::{Cell, RefCell};
use std::sync::Arc;

pub use attention::{Compressed, KvCache};
pub use experts::Route;
pub use extension::Extension;
pub use streams::Shares;

use crate::{Graph, Key, KvCacheShape, NgramHash, Node, Op, Rows, Tap, ValueId, Weight};

#[derive(Default)]
pub struct Builder {
    nodes: RefCell<Vec<Node>>,
    kv_caches: RefCell<Vec<KvCacheShape>>,
    /// How many of the first KV caches are another graph's, which has settled their windows.
    inherited_caches: Cell<usize>,
    recurrent_states: RefCell<Vec<usize>>,
    taps: RefCell<Vec<(Tap, ValueId)>>,
    folded_inputs: RefCell<folded::FoldedInputs>,
}

#[derive(Clone, Copy)]
pub struct Value<'g> {
    builder: &'g Builder,
    id: ValueId,
    width: usize,
    rows: Rows,
    heads: usize,
}

impl Graph {
    /// Records `forward`, whose result is the graph's output.
    pub fn build(forward: impl for<'g> FnOnce(&'g Builder) -> Value<'g>) -> Self {
        let builder = Builder::default();
        let output = forward(&builder).id;
        builder.finish(output)
    }
}

impl Builder {
    /// The step's rows: each is its token's row of `table`, or a ready embedding.
    pub fn embed(&self, table: &Weight) -> Value<'_> {
        self.embed_with(table, 0)
    }

    /// [`Builder::embed`], where a ready row has `further` channels after its embedding. A token's are zeros.
    pub fn embed_with(&self, table: &Weight, further: usize) -> Value<'_> {
        assert_eq!(table.factor(), 1.0, "ready rows would be scaled too");
        self.push(Op::Embed { table: Some(table.clone()) }, table.columns() + further, Rows::All)
    }

    /// The step's rows, for a graph that takes only ready embeddings.
    pub fn input(&self, width: usize) -> Value<'_> {
        self.push(Op::Embed { table: None }, width, Rows::All)
    }

    pub fn look_up(&self, table: &Weight, key: Key) -> Value<'_> {
        self.push(Op::Lookup { table: table.clone(), key }, table.columns(), Rows::All) * table.factor()
    }

    /// See [`NgramHash`].
    pub fn look_up_ngrams(&self, table: &Weight, hash: &NgramHash) -> Value<'_> {
        let NgramHash { multipliers, heads, .. } = hash;
        assert!((2..=NgramHash::MAX_TOKENS).contains(&multipliers.len()), "{multipliers:?}");
        assert!(!heads.is_empty() && heads.len().is_multiple_of(multipliers.len() - 1), "{heads:?}");
        assert!(heads.iter().all(|rows| !rows.is_empty() && rows.end <= table.rows()), "{heads:?}");
        let op = Op::Ngrams { table: table.clone(), hash: Arc::new(hash.clone()) };
        self.push(op, heads.len() * table.columns(), Rows::All)
    }

    pub fn tap(&self, tap: Tap, value: Value) {
        self.taps.borrow_mut().push((tap, value.id));
    }

    fn finish(self, output: ValueId) -> Graph {
        let nodes = self.nodes.into_inner();
        let mut kv_caches = self.kv_caches.into_inner();
        attention::find_windows(&nodes, &mut kv_caches, self.inherited_caches.get());
        Graph {
            nodes,
            kv_caches,
            recurrent_states: self.recurrent_states.into_inner(),
            taps: self.taps.into_inner(),
            output,
        }
    }

    fn push(&self, op: Op, width: usize, rows: Rows) -> Value<'_> {
        let mut nodes = self.nodes.borrow_mut();
        nodes.push(Node { op, width, rows });
        Value { builder: self, id: ValueId(nodes.len() - 1), width, rows, heads: 1 }
    }
}

impl<'g> Value<'g> {
    /// The same value, seen as `heads` equal runs of channels.
    pub fn heads(self, heads: usize) -> Self {
        assert!(heads > 0 && self.width.is_multiple_of(heads), "{heads} heads in {}", self.width);
        Self { heads, ..self }
    }

    pub fn width(self) -> usize {
        self.width
    }

    pub fn builder(self) -> &'g Builder {
        self.builder
    }

    /// The same value, under a name.
    pub fn tapped(self, tap: Tap) -> Self {
        self.builder.tap(tap, self);
        self
    }

    pub fn output_rows(self) -> Self {
        assert_eq!(self.rows, Rows::All, "the output rows are already chosen");
        self.builder.push(Op::OutputRows { x: self.id }, self.width, Rows::Output).heads(self.heads)
    }

    fn head_dim(self) -> usize {
        self.width / self.heads
    }

    fn then(self, op: Op, width: usize) -> Self {
        self.builder.push(op, width, self.rows)
    }

    fn same_shape(self, op: Op) -> Self {
        self.then(op, self.width).heads(self.heads)
    }

    fn assert_shape(self, width: usize, rows: Rows) {
        assert_eq!((self.width, self.rows), (width, rows), "the shape of an operand");
    }
}

fn assert_vector(weight: &Weight, length: usize) {
    assert_eq!([weight.rows(), weight.columns()], [1, length], "{weight:?}");
}
