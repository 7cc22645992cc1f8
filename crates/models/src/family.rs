//! What a family provides.

use hf2q_graph::{Builder, Graph, Value, Weight};

use crate::Error;
use crate::class::Class;
use crate::keys::Keys;
use crate::mlx::MlxLayout;
use crate::outline::Outline;
use crate::tensors::Tensors;

/// A family, implemented by its validated config.
pub trait Family: Sized {
    const CLASSES: &'static [Class];
    /// `None` if hf2q writes no MLX folder of the family.
    const MLX: Option<MlxLayout> = None;
    /// `W` is a [`Weight`] when loading, and nothing when describing.
    type Weights<W>;

    fn config(keys: &mut Keys) -> Result<Self, Error>;
    fn outline(&self) -> Outline;
    fn weights<W>(&self, tensors: &mut Tensors<W>) -> Result<Self::Weights<W>, Error>;
    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g>;

    /// What an encoder does with the vector that its rows are pooled into.
    fn after_pooling(&self, _weights: &Self::Weights<Weight>) -> Option<Graph> {
        None
    }
}
