//! Adds work to a finished graph, such as filling a drafter's KV caches from the model's own values.
//! Invariant: the graph's output, KV caches and recurrent states keep their values and their numbers.

use std::cell::RefCell;
use std::collections::HashMap;

use super::{Builder, Value};
use crate::{Graph, Op, Rows, Tap, ValueId};

/// A graph that is being extended.
#[derive(Clone, Copy)]
pub struct Extension<'g> {
    pub builder: &'g Builder,
    base: &'g Graph,
    /// The values that the extension may read as they are.
    shared: &'g [bool],
    copies: &'g RefCell<HashMap<ValueId, ValueId>>,
}

impl Graph {
    /// This graph and what `extend` records.
    ///
    /// A value that this graph needs only for its output rows may be wanted for all rows. With `apart` it is then
    /// computed twice, for a device on which the number of rows can change a result.
    pub fn extended(&self, apart: bool, extend: impl FnOnce(Extension)) -> Self {
        let needed = Self { taps: Vec::new(), ..self.clone() }.needed_rows();
        let is_shared = |(node, needed): (&crate::Node, Option<Rows>)| {
            node.rows == Rows::All && !(apart && needed == Some(Rows::Output))
        };
        let shared: Vec<bool> = self.nodes.iter().zip(needed).map(is_shared).collect();
        let builder = Builder {
            nodes: self.nodes.clone().into(),
            kv_caches: self.kv_caches.clone().into(),
            inherited_caches: self.kv_caches.len().into(),
            recurrent_states: self.recurrent_states.clone().into(),
            taps: self.taps.clone().into(),
            ..Builder::default()
        };
        extend(Extension { builder: &builder, base: self, shared: &shared, copies: &RefCell::default() });
        builder.finish(self.output)
    }
}

impl<'g> Extension<'g> {
    /// A tapped value, for every row of the step.
    pub fn tapped(self, tap: Tap) -> Option<Value<'g>> {
        let id = self.base.tapped(tap)?;
        let width = self.base.node(id).width;
        let id = self.for_all_rows(id);
        Some(Value { builder: self.builder, id, width, rows: Rows::All, heads: 1 })
    }

    fn for_all_rows(self, id: ValueId) -> ValueId {
        let node = self.base.node(id);
        if self.shared[id.0] {
            return id;
        }
        if let Op::OutputRows { x } = node.op {
            return self.for_all_rows(x);
        }
        if let Some(&copy) = self.copies.borrow().get(&id) {
            return copy;
        }
        let mut op = node.op.clone();
        for input in op.inputs_mut() {
            *input = self.for_all_rows(*input);
        }
        let copy = self.builder.push(op, node.width, Rows::All).id;
        self.copies.borrow_mut().insert(id, copy);
        copy
    }
}
