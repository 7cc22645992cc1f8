//! Logs, and the operations that read them.

use std::sync::Arc;

use super::{Builder, Value, assert_vector};
use crate::{
    Attention, Graph, LatentAttention, LogId, LogShape, Mask, Node, Op, Rope, Rows, ValueId, Weight,
};

/// Keys and values that queries can attend to.
#[derive(Clone, Copy)]
pub struct Log {
    node: ValueId,
    id: LogId,
    shape: LogShape,
}

impl Log {
    pub fn shape(self) -> LogShape {
        self.shape
    }
}

/// The compressed entries that latent attention sees beside its window.
#[derive(Clone, Copy)]
pub enum Compressed<'g> {
    None,
    All(Log),
    /// Those that [`Value::select`] gave.
    Chosen(Log, Value<'g>),
}

impl Builder {
    /// A new log, to which each step appends. Both values must have been cut into [`Value::heads`].
    /// If it is only read through windows, it keeps no more than the widest.
    pub fn log(&self, keys: Value, values: Value) -> Log {
        assert_eq!(keys.heads, values.heads, "key and value heads");
        assert!(keys.rows == Rows::All && values.rows == Rows::All, "a log holds every row");
        let shape = LogShape::new(keys.heads, keys.head_dim(), values.head_dim());
        self.push_log(shape, Some((keys.id, values.id)))
    }

    /// A new latent log, with the last of each `stride` rows.
    pub fn latent_log(&self, entries: Value, stride: usize) -> Log {
        assert!(entries.rows == Rows::All && stride > 0, "a log is offered every row");
        let shape = LogShape { stride, ..LogShape::new(1, entries.width, 0) };
        self.push_log(shape, Some((entries.id, entries.id)))
    }

    /// The logs of `writer`, for a graph that is planned on that graph's state.
    pub fn logs_of(&self, writer: &Graph) -> Vec<Log> {
        assert!(self.logs.borrow().is_empty(), "another graph's logs come first");
        self.inherited_logs.set(writer.logs().len());
        writer.logs().iter().map(|&shape| self.push_log(shape, None)).collect()
    }

    /// Writes this step's rows into one of [`Builder::logs_of`]. A latent log takes its entries as both.
    pub fn append(&self, log: Log, keys: Value, values: Value) -> Log {
        let LogShape { heads, key_dim, value_dim, .. } = log.shape;
        keys.assert_shape(heads * key_dim, Rows::All);
        values.assert_shape(heads * if log.shape.is_latent() { key_dim } else { value_dim }, Rows::All);
        let op = Op::Log { log: log.id, append: Some((keys.id, values.id)) };
        Log { node: self.push(op, 0, Rows::All).id, ..log }
    }

    fn push_log(&self, shape: LogShape, append: Option<(ValueId, ValueId)>) -> Log {
        let log = LogId(self.logs.borrow().len());
        self.logs.borrow_mut().push(shape);
        Log { node: self.push(Op::Log { log, append }, 0, Rows::All).id, id: log, shape }
    }
}

impl<'g> Value<'g> {
    pub fn rope(self, rope: &Rope) -> Self {
        let end = rope.first_channel + 2 * rope.frequencies.len();
        assert!(end <= self.head_dim() && rope.first_channel.is_multiple_of(2), "rope fits in a head");
        assert_eq!(self.rows, Rows::All, "rope needs each row's position");
        self.same_shape(Op::Rope { x: self.id, head_dim: self.head_dim(), rope: Arc::new(rope.clone()) })
    }

    /// Attends with scores scaled by `1 / sqrt(head size)`.
    pub fn attend(self, log: Log, mask: Mask) -> Self {
        self.attend_scaled(log, mask, self.usual_scale())
    }

    pub fn attend_scaled(self, log: Log, mask: Mask, scale: f32) -> Self {
        self.assert_queries(log, false);
        assert_ne!(mask, Mask::Window(0), "a row sees at least itself");
        let attention = Attention { heads: self.heads, scale, mask };
        self.then(Op::Attend { q: self.id, log: log.node, attention }, self.heads * log.shape.value_dim)
    }

    /// See [`LatentAttention`]. The result keeps the heads.
    pub fn attend_latent(
        self,
        recent: Log,
        window: usize,
        compressed: Compressed<'g>,
        sinks: &Weight,
    ) -> Self {
        let (compressed, chosen) = match compressed {
            Compressed::None => (None, None),
            Compressed::All(log) => (Some(log), None),
            Compressed::Chosen(log, chosen) => (Some(log), Some(chosen.id)),
        };
        compressed.into_iter().chain([recent]).for_each(|log| self.assert_queries(log, true));
        assert!(window > 0 && recent.shape.stride == 1, "a row sees at least itself");
        assert_vector(sinks, self.heads);
        let attention =
            LatentAttention { heads: self.heads, scale: self.usual_scale(), window, sinks: sinks.clone() };
        let compressed = compressed.map(|log| log.node);
        self.same_shape(Op::AttendLatent { q: self.id, recent: recent.node, compressed, chosen, attention })
    }

    /// The `most` entries of a latent log that these query heads score highest: see [`Op::Select`].
    pub fn select(self, shares: Self, log: Log, most: usize) -> Self {
        self.assert_queries(log, true);
        shares.assert_shape(self.heads, Rows::All);
        assert!(most > 0, "something is selected");
        self.then(Op::Select { q: self.id, shares: shares.id, log: log.node }, most)
    }

    fn usual_scale(self) -> f32 {
        (self.head_dim() as f64).powf(-0.5) as f32
    }

    fn assert_queries(self, log: Log, latent: bool) {
        assert_eq!(log.shape.is_latent(), latent, "the kind of log");
        assert_eq!(self.head_dim(), log.shape.key_dim, "query and key size");
        assert!(self.heads.is_multiple_of(log.shape.heads), "query heads divide among key heads");
        assert_eq!(self.rows, Rows::All, "attention needs each row's index");
    }
}

/// Gives each log that the graph writes the widest window of its readers, if all of them have one.
pub(super) fn find_windows(nodes: &[Node], logs: &mut [LogShape], inherited: usize) {
    const UNBOUNDED: usize = usize::MAX;
    let mut reach = vec![0; nodes.len()];
    for node in nodes {
        for input in node.op.inputs() {
            let window = match &node.op {
                Op::Attend { attention: Attention { mask: Mask::Window(window), .. }, .. } => *window,
                Op::AttendLatent { recent, attention, .. } if *recent == input => attention.window,
                _ => UNBOUNDED,
            };
            reach[input.0] = window.max(reach[input.0]);
        }
    }
    for (node, reach) in nodes.iter().zip(reach) {
        match node.op {
            Op::Log { log, append: Some(_) } if log.0 >= inherited => {
                logs[log.0].window = (1..UNBOUNDED).contains(&reach).then_some(reach)
            }
            Op::Log { log, .. } => {
                assert!(logs[log.0].window.is_none_or(|kept| reach <= kept), "a log's window")
            }
            _ => {}
        }
    }
}
