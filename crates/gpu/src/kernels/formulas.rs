//! The arguments of `formulas.wgsl` and `epilogue.wgsl`: how a kernel gets each value, and where its own go.

use hf2q_graph::{Activation, Function, Key, KvCacheId, Op, Pairs, ValueId, Weight};
use minijinja::{Value, context};

use super::builder::KernelBuilder;
use super::kv_cache::KvSide;
use super::operand::narrow_writer;
use super::task::Epilogue;
use super::{Resource, literal};

/// The function in `functions.wgsl`.
fn function_of(activation: Activation) -> &'static str {
    match activation {
        Activation::Silu => "silu",
        Activation::Gelu => "gelu",
        Activation::GeluTanh => "gelu_tanh",
        Activation::Sigmoid => "sigmoid",
        Activation::Tanh => "fine_tanh",
        Activation::SquaredRelu => "squared_relu",
        Activation::Identity => "identity",
    }
}

fn element(in_fours: bool) -> &'static str {
    if in_fours { "vec4<f32>" } else { "f32" }
}

impl KernelBuilder<'_> {
    /// The name of a function that gives a value at a place.
    pub(super) fn input(&mut self, id: ValueId) -> String {
        self.function(id, self.fused.inlined[id.0])
    }

    /// `sources` are the template's functions that give the epilogue's origins.
    pub(super) fn add_epilogue(&mut self, epilogue: &Epilogue, sources: &[&str]) {
        for (&id, &function) in epilogue.origins.iter().zip(sources) {
            self.define(id, context! { kind => "origin", function });
        }
        let value =
            if epilogue.is_copy { self.input(epilogue.value) } else { self.function(epilogue.value, true) };
        let appends: Value = epilogue.appends.iter().map(|&(cache, side)| self.append(cache, side)).collect();
        let operands: Value = epilogue.operands.iter().map(|operand| narrow_writer(self, operand)).collect();
        let in_fours = self.in_fours(epilogue.value);
        let store =
            epilogue.is_stored.then(|| self.write(Resource::Value(epilogue.value), element(in_fours)));
        let width = self.fused.width_of(epilogue.value);
        self.epilogues.push(context! { value, appends, operands, store, width, in_fours });
    }

    fn in_fours(&self, id: ValueId) -> bool {
        self.takes_fours && self.fused.width_of(id).is_multiple_of(4)
    }

    fn append(&mut self, cache: KvCacheId, side: KvSide) -> Value {
        let shape = self.fused.setting.graph.kv_caches()[cache.0];
        context! {
            name => self.write_cache(cache, side),
            heads => shape.heads,
            dim => side.dim(shape),
            stride => shape.stride,
            page_entries => shape.page_entries(),
            list => usize::from(shape.window.is_some()),
            kv => self.kv_type(),
        }
    }

    fn function(&mut self, id: ValueId, is_computed: bool) -> String {
        if let Some(name) = self.functions.get(&id) {
            return name.clone();
        }
        let own = if is_computed {
            self.formula(id)
        } else {
            let in_fours = self.in_fours(id);
            context! { kind => "load", in_fours, buffer => self.read(Resource::Value(id), element(in_fours)) }
        };
        self.define(id, own)
    }

    fn define(&mut self, id: ValueId, own: Value) -> String {
        let name = format!("formula_{}", self.formulas.len());
        self.formulas.push(context! { name => &name, width => self.fused.width_of(id), ..own });
        self.functions.insert(id, name.clone());
        name
    }

    fn formula(&mut self, id: ValueId) -> Value {
        let fused = self.fused;
        let width = self.fused.width_of(id);
        let of: Vec<String> = fused.op(id).inputs().into_iter().map(|x| self.input(x)).collect();
        let own = match fused.op(id) {
            Op::Lookup { table, key } => {
                let key = match key {
                    Key::Position => "position_of",
                    Key::TokenType => "token_type_of",
                    Key::Phase => "index_of",
                    Key::Token => unreachable!("the host looks tokens up"),
                };
                context! { kind => "lookup", key, buffer => self.vector(table), rows => table.rows() }
            }
            Op::OutputRows { .. } => context! { kind => "output_rows" },
            Op::Bias { bias, .. } => context! { kind => "bias", buffer => self.vector(bias) },
            Op::Add { .. } => context! { kind => "add" },
            Op::Gated { activation, .. } => context! { kind => "gate", function => function_of(*activation) },
            Op::ClampedSwiglu { swiglu, .. } => {
                context! { kind => "clamped_swiglu", alpha => literal(swiglu.alpha), limit => literal(swiglu.limit) }
            }
            Op::Map { function, .. } => self.map(*function),
            Op::Rotate { run, signs, .. } => {
                context! { kind => "rotate", ..self.rotation(*run, signs.as_ref()) }
            }
            Op::Transpose { lines, size, .. } => {
                context! { kind => "transpose", lines => *lines, size => *size }
            }
            Op::GatedMean { x, .. } => context! { kind => "gated_mean", runs => fused.width_of(*x) / width },
            Op::Spread { x, .. } => context! { kind => "spread", each => fused.width_of(*x) },
            Op::Slice { run, channels, .. } => {
                context! { kind => "slice", run => *run, first => channels.start, taken => channels.len() }
            }
            Op::Concat { a, runs, .. } => {
                context! { kind => "concat", runs => *runs, first_width => fused.width_of(*a) / runs }
            }
            Op::Mix { x, first_share, .. } => {
                context! { kind => "mix", runs => fused.width_of(*x) / width, first_share => *first_share }
            }
            Op::StepConv { changes, taps, .. } => context! {
                kind => "step_conv",
                buffer => self.vector(taps),
                taps => taps.rows(),
                groups => fused.width_of(*changes) / taps.rows(),
            },
            Op::ExpertScale { route, scales, .. } => context! {
                kind => "expert_scale",
                buffer => self.vector(scales),
                experts => scales.columns(),
                outputs => 2 * width / fused.width_of(*route),
            },
            Op::ExpertBias { biases, .. } => context! {
                kind => "expert_bias",
                buffer => self.vector(biases),
                experts => biases.rows(),
                outputs => biases.columns(),
            },
            Op::HyperWrite { update, .. } => {
                context! { kind => "hyper_write", streams => width / fused.width_of(*update) }
            }
            Op::Rope { head_dim, rope, .. } => context! {
                kind => "rope",
                head_dim => *head_dim,
                first_channel => rope.first_channel,
                pairs => rope.frequencies.len(),
                apart => if rope.pairs == Pairs::Adjacent { 1 } else { rope.frequencies.len().max(1) },
                first_turn => fused.setting.step.first_turn(rope),
            },
            _ => unreachable!("only formulas are inlined"),
        };
        context! { of, ..own }
    }

    pub(super) fn rotation(&mut self, run: usize, signs: Option<&Weight>) -> Value {
        context! {
            run,
            gain => literal((run as f32).sqrt().recip()),
            signs => signs.map(|signs| self.vector(signs)),
            sign_count => signs.map(Weight::columns),
        }
    }

    fn map(&mut self, function: Function) -> Value {
        match function {
            Function::Activate(activation) => {
                context! { kind => "activate", function => function_of(activation) }
            }
            Function::Scale(factor) => {
                context! { kind => "scale", buffer => self.read(Resource::Constants(vec![factor.to_bits()]), "f32") }
            }
            Function::SignedRoot { floor } => context! { kind => "signed_root", floor => literal(floor) },
            Function::SoftCap(cap) => context! { kind => "soft_cap", cap => literal(cap) },
            Function::Clamp(low, high) => {
                context! { kind => "clamp", low => literal(low), high => literal(high) }
            }
        }
    }
}
