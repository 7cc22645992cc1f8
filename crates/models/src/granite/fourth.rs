//! Granite 4's class, whose checkpoints and MLX folders are laid out unlike Granite 3's.

use hf2q_formats::checkpoint::{Checkpoint, View};
use hf2q_graph::{Builder, Value, Weight};
use serde_json::Value as Json;

use super::config::{Granite, HYBRID};
use crate::Error;
use crate::class::Class;
use crate::family::Family;
use crate::keys::Keys;
use crate::mlx::{MlxExperts, MlxLayout, whole};
use crate::outline::Outline;
use crate::tensors::Tensors;

const LAYOUT: MlxLayout = MlxLayout {
    experts: Some(MlxExperts {
        source: "block_sparse_moe",
        stack: "block_sparse_moe.switch_mlp",
        ..MlxExperts::USUAL
    }),
    convolutions: &["conv1d.weight"],
    routers: &["router.layer.weight"],
    ..MlxLayout::PLAIN
};

pub struct Granite4(Granite);

impl Family for Granite4 {
    const CLASSES: &'static [Class] =
        &[Class { name: "GraniteMoeHybridForCausalLM", model_type: HYBRID, architecture: "granitehybrid" }];
    const MLX: Option<MlxLayout> = Some(LAYOUT);
    type Weights<W> = <Granite as Family>::Weights<W>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        Granite::config(k).map(Self)
    }

    fn outline(&self) -> Outline {
        self.0.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        self.0.weights(t)
    }

    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g> {
        self.0.forward(g, weights)
    }
}

/// With no routed experts, the shared one is the layer's network. It gets the usual three matrices, as in mlx-lm.
pub fn with_split_mlp(config: &Json, checkpoint: Checkpoint) -> Result<Checkpoint, Error> {
    if config["model_type"] != HYBRID || config["num_local_experts"] != 0 {
        return Ok(checkpoint);
    }
    let mut views = Vec::new();
    for (name, tensor) in checkpoint.tensors() {
        if let Some(layer) = name.strip_suffix("shared_mlp.input_linear.weight")
            && let [rows, columns] = tensor.shape[..]
        {
            let half = rows / 2 * columns;
            for (matrix, values) in [("gate", 0..half), ("up", half..2 * half)] {
                let own = whole(name, format!("{layer}mlp.{matrix}_proj.weight"), &[rows / 2, columns]);
                views.push(View { parts: vec![(name.clone(), values)], ..own });
            }
        } else {
            views.push(whole(name, name.replace("shared_mlp.output_linear", "mlp.down_proj"), &tensor.shape));
        }
    }
    Ok(checkpoint.rearranged(views)?)
}
