//! Rotates the inputs of weights that have a [`Folding`].

use std::collections::HashMap;
use std::sync::Arc;

use hf2q_quant::BlockType;

use super::Value;
use crate::{Folding, Op, ValueId, Weight};

/// Each value that has been rotated, by the address of the folding.
pub(super) type FoldedInputs = HashMap<(ValueId, usize), ValueId>;

impl Value<'_> {
    /// This value in the basis that `weight` is stored in.
    pub(super) fn input_of(self, weight: &Weight) -> Self {
        let Some(folding) = weight.folding() else { return self };
        let mut known = self.builder.folded_inputs.borrow_mut();
        let key = (self.id, Arc::as_ptr(folding).addr());
        Self { id: *known.entry(key).or_insert_with(|| self.folded(folding).id), ..self }
    }

    fn folded(mut self, folding: &Folding) -> Self {
        let Folding { run, ref signs, transposed } = *folding;
        assert!(run.is_power_of_two() && self.width.is_multiple_of(run), "runs of {run} in {}", self.width);
        if let Some([lines, size]) = transposed {
            assert!(self.width.is_multiple_of(lines * size), "{lines} lines of cells of {size}");
            self = self.same_shape(Op::Transpose { x: self.id, lines, size });
        }
        let signs =
            (!signs.is_empty()).then(|| Weight::encode("signs", BlockType::F32, [1, signs.len()], signs));
        self.same_shape(Op::Rotate { x: self.id, run, signs })
    }
}
