//! A layer norm with its gain and its bias.

use hf2q_graph::{Value, Weight};

use crate::Error;
use crate::spec::TensorRole::Norm;
use crate::tensors::Tensors;

pub struct LayerNorm<W> {
    pub gain: W,
    pub bias: W,
}

impl<W> LayerNorm<W> {
    pub fn claim(t: &mut Tensors<W>, source: &str, name: &str, width: usize) -> Result<Self, Error> {
        Ok(Self {
            gain: t.weight(source, name, [width], Norm)?,
            bias: t.claim(t.bias_spec(source, name, width))?,
        })
    }
}

impl LayerNorm<Weight> {
    pub fn apply<'g>(&self, x: Value<'g>, eps: f32) -> Value<'g> {
        x.layer_norm(&self.gain, Some(&self.bias), eps)
    }
}
