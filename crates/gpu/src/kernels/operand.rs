//! The buffers from which matmuls read their input.

use minijinja::{Value, context};

use super::builder::KernelBuilder;
use super::task::{NARROW_ROWS, Operand, OperandForm, Precision};
use super::{Resource, ScratchBuffer};
use crate::weights::SPAN;

/// The columns that the plain tiled kernel takes at a time.
pub(super) const PLAIN_DEPTH: usize = 32;
/// Every kernel's tile divides this, so that it reads whole tiles of its operand.
const OPERAND_ROW_STEP: usize = 128;

/// The arguments with which an epilogue writes an operand that is not tiled.
pub(super) fn narrow_writer(builder: &mut KernelBuilder, operand: &Operand) -> Value {
    let OperandForm { precision, columns, has_sums, .. } = operand.form;
    context! {
        columns,
        has_sums,
        name => builder.write(buffer_of(builder, operand), "u32"),
        gain => operand.norm.as_ref().map(|norm| builder.vector(&norm.gain)),
        int8 => precision == Precision::Int8,
        spans => columns.div_ceil(SPAN),
        span_words => span_words(operand.form),
    }
}

/// The 16-byte words in a span of a narrow operand, as `matvec.wgsl` describes it.
pub(super) fn span_words(form: OperandForm) -> usize {
    match form.precision {
        Precision::Int8 => 16 + 8 + 4,
        _ if form.has_sums => 64 + 4 + 4,
        _ => 64 + 4,
    }
}

pub(super) fn operand_rows(builder: &KernelBuilder, form: OperandForm) -> usize {
    let step = if form.is_tiled { OPERAND_ROW_STEP } else { NARROW_ROWS };
    (builder.capacity() * form.runs).next_multiple_of(step)
}

pub(super) fn buffer_of(builder: &KernelBuilder, operand: &Operand) -> Resource {
    let form = operand.form;
    let row_bytes = match (form.is_tiled, form.precision) {
        (true, Precision::F16) => 2 * form.columns.next_multiple_of(SPAN),
        (true, _) => 4 * form.columns.next_multiple_of(PLAIN_DEPTH),
        (false, _) => 16 * span_words(form) * form.columns.div_ceil(SPAN),
    };
    Resource::Scratch(ScratchBuffer::Operand(form, operand.slot), operand_rows(builder, form) * row_bytes)
}

pub(super) fn factors(builder: &KernelBuilder, operand: &Operand) -> Resource {
    Resource::Scratch(
        ScratchBuffer::Factors(operand.form, operand.slot),
        4 * operand_rows(builder, operand.form),
    )
}
