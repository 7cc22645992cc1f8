//! The kernel that makes a tiled operand.

use minijinja::context;

use crate::kernels::builder::KernelBuilder;
use crate::kernels::launch::Grid;
use crate::kernels::operand::{buffer_of, factors, operand_rows};
use crate::kernels::task::{Operand, OperandForm, Precision};
use crate::kernels::{FusedGraph, GpuKernel, Resource, literal};

pub(in crate::kernels) fn stage(fused: FusedGraph, operand: &Operand) -> GpuKernel {
    let mut builder = KernelBuilder::new(fused, operand.x);
    let OperandForm { precision, columns: width, runs, .. } = operand.form;
    let half = precision == Precision::F16;
    builder.takes_fours = width.is_multiple_of(4);
    let element = if width.is_multiple_of(4) { "vec4<f32>" } else { "f32" };
    let input = if width.is_multiple_of(4) && !fused.inlined[operand.x.0] {
        context! { fours => builder.read(Resource::Value(operand.x), element) }
    } else {
        context! { x => builder.input(operand.x) }
    };
    let arguments = context! {
        width,
        runs,
        half,
        gain => operand.norm.as_ref().map(|norm| builder.read(Resource::Vector(norm.gain.clone()), element)),
        eps => operand.norm.as_ref().map(|norm| literal(norm.eps)),
        operand => builder.write(buffer_of(&builder, operand), if half { "vec2<u32>" } else { "vec4<f32>" }),
        operand_rows => operand_rows(&builder, operand.form),
        operand_depth => operand.form.depth,
        factors => builder.write(factors(&builder, operand), "f32"),
        ..input
    };
    let threads = width.div_ceil(16).next_power_of_two().clamp(16, 256);
    builder.detail = format!("of {}", runs * width);
    builder.finish("stage.wgsl", threads, (Grid::Rows { each: 1 }, runs), [runs * width, 0], arguments)
}
