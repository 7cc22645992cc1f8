//! An RMS norm with its gain.

use hf2q_graph::{Value, Weight};

use crate::Error;
use crate::origin::Map;
use crate::spec::TensorRole::Norm;
use crate::tensors::Tensors;

pub struct RmsNorm<W> {
    pub gain: W,
    pub eps: f32,
}

impl<W> RmsNorm<W> {
    /// `names` are those in a checkpoint and in a GGUF file, and `map` leads from the one's values to the other's.
    pub fn claim(
        t: &mut Tensors<W>,
        names: [&str; 2],
        width: usize,
        map: Map,
        eps: f32,
    ) -> Result<Self, Error> {
        Ok(RmsNorm { gain: t.claim(t.spec(names[0], names[1], [width], Norm).mapped(map))?, eps })
    }
}

impl RmsNorm<Weight> {
    /// Normalises each run of as many channels as the gain has: a head, or the whole row.
    pub fn apply<'g>(&self, x: Value<'g>) -> Value<'g> {
        x.heads(x.width() / self.gain.columns()).rms_norm(&self.gain, self.eps)
    }
}
