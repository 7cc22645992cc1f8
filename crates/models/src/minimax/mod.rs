//! MiniMax-M2: full attention, and experts behind a sigmoid router, in every layer.

mod config;
mod forward;
mod mlx;
mod tensors;

pub use config::MiniMax;
use hf2q_graph::{Builder, Value, Weight};

use crate::Error;
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::mlx::MlxLayout;
use crate::outline::Outline;
use crate::tensors::Tensors;

impl Family for MiniMax {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "MiniMaxM2ForCausalLM", model_type: "minimax_m2", architecture: "minimax-m2" },
    ];
    const MLX: Option<MlxLayout> = Some(mlx::LAYOUT);
    type Weights<W> = tensors::Weights<W>;

    fn config(keys: &mut Keys) -> Result<MiniMax, Error> {
        config::config(keys)
    }

    fn outline(&self) -> Outline {
        self.trunk.outline()
    }

    fn weights<W>(&self, tensors: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        tensors::weights(tensors, self)
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        forward::forward(g, self, weights)
    }
}
