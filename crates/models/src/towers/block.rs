//! The layer of most towers: attention and a network, each after a norm.

use hf2q_graph::{Activation, KvCache, Mask, Rope, Value, Weight};

use super::layers::TowerBlock;
use super::settings::TowerShape;
use crate::Error;
use crate::blocks::LayerNorm;
use crate::origin::Transform::Keep;
use crate::spec::TensorRole::Matrix;
use crate::tensors::{Linear, Tensors};

pub enum TowerNorm<W> {
    Layer(LayerNorm<W>),
    Rms(W),
}

pub struct Block<W> {
    pub attn_norm: TowerNorm<W>,
    pub qkv: [Linear<W>; 3],
    pub out: Linear<W>,
    pub ffn_norm: TowerNorm<W>,
    /// Without one, the activation applies to `up`.
    pub gate: Option<Linear<W>>,
    pub up: Linear<W>,
    pub down: Linear<W>,
}

/// What all of a tower's blocks have in common.
#[derive(Clone, Copy)]
pub struct Stack<'a> {
    pub shape: TowerShape,
    pub rope: Option<&'a Rope>,
    pub activation: Activation,
    /// It follows the last block, and has an epsilon of its own.
    pub final_norm: Option<(&'a TowerNorm<Weight>, f32)>,
}

pub struct Layer<'a>(Stack<'a>, &'a Block<Weight>);

/// A matrix with a bias, if the file has one.
pub fn linear<W>(
    t: &mut Tensors<W>,
    source: &str,
    name: &str,
    shape: [usize; 2],
) -> Result<Linear<W>, Error> {
    t.linear(source, name, shape, Matrix, Keep, true)
}

impl TowerNorm<Weight> {
    pub fn apply<'g>(&self, x: Value<'g>, eps: f32) -> Value<'g> {
        match self {
            Self::Layer(norm) => norm.apply(x, eps),
            Self::Rms(gain) => x.rms_norm(gain, eps),
        }
    }
}

impl<'a> Stack<'a> {
    pub fn layers(self, blocks: &'a [Block<Weight>]) -> Vec<Layer<'a>> {
        let mut layers: Vec<_> =
            blocks.iter().map(|block| Layer(Self { final_norm: None, ..self }, block)).collect();
        if let Some(Layer(last, _)) = layers.last_mut() {
            *last = self;
        }
        layers
    }

    fn turn<'g>(self, x: Value<'g>) -> Value<'g> {
        let heads = x.heads(self.shape.heads);
        self.rope.map_or(heads, |rope| heads.rope(rope))
    }
}

impl TowerBlock for Layer<'_> {
    fn attention_input<'g>(&self, x: Value<'g>) -> Value<'g> {
        let Self(stack, b) = self;
        b.attn_norm.apply(x, stack.shape.eps)
    }

    fn keys_and_values<'g>(&self, h: Value<'g>) -> [Value<'g>; 2] {
        let Self(stack, b) = self;
        [stack.turn(b.qkv[1].apply(h)), b.qkv[2].apply(h).heads(stack.shape.heads)]
    }

    fn rest<'g>(&self, mut x: Value<'g>, h: Value<'g>, cache: KvCache) -> Value<'g> {
        let Self(stack, b) = self;
        x += b.out.apply(stack.turn(b.qkv[0].apply(h)).attend(cache, Mask::Whole));
        let h = b.ffn_norm.apply(x, stack.shape.eps);
        x += b.down.apply(match &b.gate {
            Some(gate) => gate.apply(h).gate(stack.activation, b.up.apply(h)),
            None => b.up.apply(h).activate(stack.activation),
        });
        stack.final_norm.map_or(x, |(norm, eps)| norm.apply(x, eps))
    }
}
