//! Records a forward pass. The number of rows stays symbolic.
//! A family validates its config and tensors first, so a mismatch of shapes here is a bug and panics.

use std::cell::RefCell;
use std::ops::{Add, AddAssign};
use std::sync::Arc;

use crate::{
    Activation, Attention, Graph, LogId, LogShape, Mask, Node, Op, Rope, Rows, Tap, ValueId, Weight,
};

#[derive(Default)]
pub struct Builder {
    nodes: RefCell<Vec<Node>>,
    logs: RefCell<Vec<LogShape>>,
    taps: RefCell<Vec<(Tap, ValueId)>>,
}

#[derive(Clone, Copy)]
pub struct Value<'g> {
    builder: &'g Builder,
    id: ValueId,
    width: usize,
    rows: Rows,
    heads: usize,
}

/// Keys and values that queries can attend to.
#[derive(Clone, Copy)]
pub struct Log {
    node: ValueId,
    shape: LogShape,
}

impl Graph {
    /// Records `forward`, whose result is the graph's output.
    pub fn build(forward: impl for<'g> FnOnce(&'g Builder) -> Value<'g>) -> Self {
        let builder = Builder::default();
        let output = forward(&builder).id;
        let Builder { nodes, logs, taps } = builder;
        Self { nodes: nodes.into_inner(), logs: logs.into_inner(), taps: taps.into_inner(), output }
    }
}

impl Builder {
    /// The step's rows: each is its token's row of `table`, or a ready embedding.
    pub fn embed(&self, table: &Weight) -> Value<'_> {
        self.push(Op::Embed { table: Some(table.clone()) }, table.columns(), Rows::All)
    }

    /// The step's rows, for a graph that takes only ready embeddings.
    pub fn input(&self, width: usize) -> Value<'_> {
        self.push(Op::Embed { table: None }, width, Rows::All)
    }

    /// A new log, to which each step appends. Both values must have been cut into [`Value::heads`].
    pub fn log(&self, keys: Value, values: Value) -> Log {
        assert_eq!(keys.heads, values.heads, "key and value heads");
        assert!(keys.rows == Rows::All && values.rows == Rows::All, "a log holds every row");
        let shape = LogShape { heads: keys.heads, key_dim: keys.head_dim(), value_dim: values.head_dim() };
        self.push_log(shape, Some((keys.id, values.id)))
    }

    /// The logs of `writer`, for a graph that is planned on that graph's state and only reads it.
    pub fn logs_of(&self, writer: &Graph) -> Vec<Log> {
        assert!(self.logs.borrow().is_empty(), "another graph's logs come first");
        writer.logs().iter().map(|&shape| self.push_log(shape, None)).collect()
    }

    pub fn tap(&self, tap: Tap, value: Value) {
        self.taps.borrow_mut().push((tap, value.id));
    }

    fn push_log(&self, shape: LogShape, append: Option<(ValueId, ValueId)>) -> Log {
        let log = LogId(self.logs.borrow().len());
        self.logs.borrow_mut().push(shape);
        Log { node: self.push(Op::Log { log, append }, 0, Rows::All).id, shape }
    }

    fn push(&self, op: Op, width: usize, rows: Rows) -> Value<'_> {
        let mut nodes = self.nodes.borrow_mut();
        nodes.push(Node { op, width, rows });
        Value { builder: self, id: ValueId(nodes.len() - 1), width, rows, heads: 1 }
    }
}

impl Value<'_> {
    /// The same value, seen as `heads` equal runs of channels.
    pub fn heads(self, heads: usize) -> Self {
        assert!(heads > 0 && self.width.is_multiple_of(heads), "{heads} heads in {}", self.width);
        Self { heads, ..self }
    }

    /// Normalises each head, or the whole row if it has not been cut into heads.
    pub fn rms_norm(self, gain: &Weight, eps: f32) -> Self {
        assert_eq!([gain.rows(), gain.columns()], [1, self.head_dim()], "{gain:?}");
        self.same_shape(Op::RmsNorm { x: self.id, gain: gain.clone(), eps })
    }

    pub fn matmul(self, weight: &Weight) -> Self {
        assert_eq!(weight.columns(), self.width, "{weight:?}");
        self.builder.push(Op::Matmul { x: self.id, weight: weight.clone() }, weight.rows(), self.rows)
    }

    /// Adds the bias, if there is one.
    pub fn bias(self, bias: Option<&Weight>) -> Self {
        let Some(bias) = bias else { return self };
        assert_eq!([bias.rows(), bias.columns()], [1, self.width], "{bias:?}");
        self.same_shape(Op::Bias { x: self.id, bias: bias.clone() })
    }

    /// `activation(self) * up`.
    pub fn gate(self, activation: Activation, up: Self) -> Self {
        self.assert_shape_of(up);
        self.same_shape(Op::Gated { gate: self.id, up: up.id, activation })
    }

    pub fn rope(self, rope: &Rope) -> Self {
        assert!(2 * rope.frequencies.len() <= self.head_dim(), "rope is wider than a head");
        assert_eq!(self.rows, Rows::All, "rope needs each row's position");
        self.same_shape(Op::Rope { x: self.id, head_dim: self.head_dim(), rope: Arc::new(rope.clone()) })
    }

    /// Attends with scores scaled by `1 / sqrt(head size)`.
    pub fn attend(self, log: Log, mask: Mask) -> Self {
        assert_eq!(self.head_dim(), log.shape.key_dim, "query and key size");
        assert!(self.heads.is_multiple_of(log.shape.heads), "query heads divide among key heads");
        assert_eq!(self.rows, Rows::All, "attention needs each row's index");
        assert_ne!(mask, Mask::Window(0), "a row sees at least itself");
        let scale = (self.head_dim() as f64).powf(-0.5) as f32;
        let attention = Attention { heads: self.heads, scale, mask };
        let op = Op::Attend { q: self.id, log: log.node, attention };
        self.builder.push(op, self.heads * log.shape.value_dim, Rows::All)
    }

    pub fn output_rows(self) -> Self {
        assert_eq!(self.rows, Rows::All, "the output rows are already chosen");
        self.builder.push(Op::OutputRows { x: self.id }, self.width, Rows::Output)
    }

    fn head_dim(self) -> usize {
        self.width / self.heads
    }

    fn same_shape(self, op: Op) -> Self {
        self.builder.push(op, self.width, self.rows).heads(self.heads)
    }

    fn assert_shape_of(self, other: Self) {
        assert_eq!((self.width, self.rows), (other.width, other.rows), "shapes of two operands");
    }
}

impl Add for Value<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.assert_shape_of(other);
        self.same_shape(Op::Add { a: self.id, b: other.id })
    }
}

impl AddAssign for Value<'_> {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}
