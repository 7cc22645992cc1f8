//! Tails, and the kernels that take rows value by value.

use hf2q_graph::{Activation, KvType, LogId, Pairs, ValueId};
use minijinja::{Value, context};

use super::{Draft, Grid, Kernel, Resource, Target, attention, literal, products};
use crate::state::Side;
use crate::task::{Norm, Source, Step, Tail, Width};

pub(super) fn map(target: Target, source: &Source, tail: &Tail) -> Kernel {
    let mut draft = Draft::new(target, tail.value);
    let arguments = match source {
        Source::Load(x) | Source::OutputRows(x) => context! {
            x => draft.read(Resource::Value(*x), "f32"),
            gather => matches!(source, Source::OutputRows(_)),
        },
        Source::Merge(attend) => attention::merge(&mut draft, attend),
    };
    draft.add_tail(tail);
    let width = target.graph.node(tail.value).width;
    // A narrow step needs small workgroups to spread over the GPU.
    let threads = if draft.width() == Width::Wide { 256 } else { 64 };
    draft.finish("map.wgsl", threads, (Grid::Rows { each: 1 }, width.div_ceil(threads)), width, arguments)
}

pub(super) fn norm(target: Target, x: ValueId, norm: &Norm, result: ValueId) -> Kernel {
    let mut draft = Draft::new(target, x);
    let (width, length) = (target.graph.node(x).width, norm.gain.columns());
    let arguments = context! {
        width,
        length,
        eps => literal(norm.eps),
        x => draft.read(Resource::Value(x), "f32"),
        gain => draft.read(Resource::Vector(norm.gain.clone()), "f32"),
        result => draft.write(Resource::Value(result), "f32"),
    };
    let threads = length.next_power_of_two().min(256);
    draft.finish("norm.wgsl", threads, (Grid::Rows { each: 1 }, width / length), width, arguments)
}

/// The function in `common.wgsl`.
pub(super) fn function_of(activation: Activation) -> &'static str {
    match activation {
        Activation::Silu => "silu",
        _ => unreachable!("`supported` has passed the graph"),
    }
}

impl Draft<'_> {
    pub(super) fn add_tail(&mut self, tail: &Tail) {
        let Target { graph, kv_type, .. } = self.target;
        let steps: Value = tail.steps.iter().map(|step| self.step(step)).collect();
        let append = |&(log, side): &(LogId, Side)| {
            let shape = graph.logs()[log.0];
            let name = self.write(Resource::Log(log, side), "u32");
            context! { name, heads => shape.heads, dim => side.dim(shape), half => kv_type == KvType::F16 }
        };
        let appends: Value = tail.appends.iter().map(append).collect();
        let tail = context! {
            steps,
            appends,
            width => graph.node(tail.value).width,
            store => tail.is_stored.then(|| self.write(Resource::Value(tail.value), "f32")),
            operand => tail.operand.as_ref().map(|operand| products::narrow_writer(self, operand)),
        };
        self.tails.push(tail);
    }

    fn step(&mut self, step: &Step) -> Value {
        match step {
            Step::Bias(bias) => {
                context! { kind => "bias", other => self.read(Resource::Vector(bias.clone()), "f32") }
            }
            Step::Add(other) => {
                context! { kind => "add", other => self.read(Resource::Value(*other), "f32") }
            }
            Step::GateBy(gate, activation) => context! {
                kind => "gate",
                other => self.read(Resource::Value(*gate), "f32"),
                activation => function_of(*activation),
            },
            Step::Rope { head_dim, rope } => context! {
                kind => "rope",
                head_dim => *head_dim,
                pairs => rope.frequencies.len(),
                apart => if rope.pairs == Pairs::Adjacent { 1 } else { rope.frequencies.len() },
                first_turn => self.target.step.first_turn(rope),
            },
        }
    }
}
