//! What Gemma 4 12B has in place of a tower: each cell's pixels pass two matrices, with no attention between cells.

use hf2q_graph::{Graph, Mutual, Weight};
use hf2q_vision::Patching;

use super::settings::{self, MAX_PATCH, POSITIONS};
use super::{PatchPositions, Tower, TowerKind, gemma4};
use crate::Error;
use crate::blocks::LayerNorm;
use crate::keys::{Keys, MAX_WIDTH};
use crate::origin::Transform::Deal;
use crate::spec::TensorRole::{Matrix, Norm, Precise};
use crate::tensors::{Linear, Tensors};

pub const KIND: TowerKind = TowerKind {
    name: "gemma4uv",
    architectures: &["gemma4"],
    types: Some(["gemma4_unified", "gemma4_unified_vision"]),
    first_matrix: "patch_dense.weight",
    modules: &["vision_embedder.", "embed_vision."],
    describe: |k, t| weights(t, &config(k)?).map(drop),
    load: |k, t| {
        let config = config(k)?;
        Ok(tower(&config, &weights(t, &config)?))
    },
};

/// That of PyTorch's layer norm, which no setting changes.
const LAYER_EPS: f32 = 1e-5;

struct TowerConfig {
    /// A whole cell is one patch.
    patching: Patching,
    width: usize,
    output: usize,
    eps: f32,
    reach: usize,
    is_mutual: bool,
}

fn config(k: &mut Keys) -> Result<TowerConfig, Error> {
    const MUTUAL: &str = "use_bidirectional_attention";
    k.record("vision.projector_type", KIND.name.to_owned());
    k.record("use_gelu", true);
    for absent in ["vision.block_count", "vision.feed_forward_length", "vision.attention.head_count"] {
        k.require("", absent, 0_usize)?;
        k.record(absent, 0_usize);
    }
    settings::refuse_variants(k)?;
    let patch = k.count("vision_config.patch_size", "vision.patch_size", Some(16), MAX_PATCH)?;
    k.require("image_processor.patch_size", "", patch)?;
    let in_patches = gemma4::patching(k, patch)?;
    k.require("vision_config.model_patch_size", "", in_patches.side())?;
    let width = k.count("vision_config.mm_embed_dim", "vision.embedding_length", Some(3840), MAX_WIDTH)?;
    k.require("vision_config.output_proj_dims", "", width)?;
    let is_mutual = !k.states(MUTUAL) || k.raw(MUTUAL) == "vision";
    Ok(TowerConfig {
        patching: Patching { patch: in_patches.side(), merge: 1, ..in_patches },
        width,
        output: k.count("hidden_size", "vision.projection_dim", None, MAX_WIDTH)?,
        eps: k.get_or("vision_config.rms_norm_eps", "vision.attention.layer_norm_epsilon", 1e-6)?,
        reach: gemma4::reach(k, "vision_config.mm_posemb_size", 1120, 1)?,
        is_mutual: k.get_or("attends_within_image", "vision.attends_within_image", is_mutual)?,
    })
}

struct Weights<W> {
    pixel_norm: LayerNorm<W>,
    patch: Linear<W>,
    patch_norm: LayerNorm<W>,
    positions: W,
    placed_norm: LayerNorm<W>,
    projection: Linear<W>,
}

#[rustfmt::skip]
fn weights<W>(t: &mut Tensors<W>, c: &TowerConfig) -> Result<Weights<W>, Error> {
    let TowerConfig { width: w, output, reach, .. } = *c;
    let values = c.patching.width();
    t.alias("vision_embedder.", "embed_vision.");
    t.alias("embedding_projection", "multimodal_embedder.embedding_projection");
    t.alias("model.", "");
    // The checkpoint keeps a pixel's channels together, and a projector a channel's pixels.
    let by_channel = Deal { groups: values / 3, members: 3, size: 1 };
    let gain = t.spec("model.vision_embedder.patch_ln1", "v.patch_norm.1", [values], Norm).reordered(0, by_channel);
    let bias = gain.bias();
    let matrix = t.spec("model.vision_embedder.patch_dense", "v.patch_embd", [w, values], Matrix);
    let matrix_bias = matrix.bias();
    // The checkpoint keeps a place's two vectors together.
    let positions = t.exact_spec("model.vision_embedder.pos_embedding", POSITIONS, &[2, reach, w], Precise)
        .reordered(0, Deal { groups: reach, members: 2, size: 1 })
        .reshaped_from(&[reach, 2, w]);
    let projection = t.weight("model.embed_vision.embedding_projection", "mm.input_projection", [output, w], Matrix)?;
    Ok(Weights {
        pixel_norm:  LayerNorm { gain: t.claim(gain)?, bias: t.claim(bias)? },
        patch:       Linear::biased(t.claim(matrix.with_columns(by_channel))?, t.claim(matrix_bias)?),
        patch_norm:  LayerNorm::claim(t, "model.vision_embedder.patch_ln2", "v.patch_norm.2", w)?,
        positions:   t.claim(positions)?,
        placed_norm: LayerNorm::claim(t, "model.vision_embedder.pos_norm",  "v.patch_norm.3", w)?,
        projection:  Linear::unbiased(projection),
    })
}

fn tower(c: &TowerConfig, w: &Weights<Weight>) -> Tower {
    Tower {
        patching: c.patching,
        longest_side: c.reach,
        embed: Graph::build(|g| {
            let pixels = w.pixel_norm.apply(g.input(c.patching.width()), LAYER_EPS);
            w.patch_norm.apply(w.patch.apply(pixels), LAYER_EPS)
        }),
        positions: Some(PatchPositions::by_axis(w.positions.clone())),
        runs: Vec::new(),
        pooling: None,
        merge: Graph::build(|g| {
            let placed = w.placed_norm.apply(g.input(c.width), LAYER_EPS);
            w.projection.apply(placed.rms(c.eps)) * gemma4::unscaling(c.output)
        }),
        reading: gemma4::reading(if c.is_mutual { Mutual::Everywhere } else { Mutual::Nowhere }),
        wants_per_layer_input: false,
    }
}
