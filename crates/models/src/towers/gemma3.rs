//! The tower of Gemma 3: SigLIP, which sees every image as a square of one size.

use hf2q_graph::{Activation, Graph, Mutual, Weight};
use hf2q_vision::{Interpolation, Patching, ResizeRule};

use super::block::{Block, Stack, TowerNorm, linear};
use super::gemma4::unscaling;
use super::matrices::{flattened, transposed};
use super::settings::{self, MAX_MERGE, PATCH_MATRIX, TowerShape};
use super::{CellPooling, ImageTokens, LayerRun, PatchPositions, Tower, TowerKind};
use crate::Error;
use crate::blocks::LayerNorm;
use crate::keys::{Keys, MAX_WIDTH};
use crate::origin::Map::PlusOne;
use crate::spec::TensorRole::{Half, Norm, Precise};
use crate::tensors::Tensors;

pub const KIND: TowerKind = TowerKind {
    name: "gemma3",
    architectures: &["gemma3"],
    types: Some(["gemma3", "siglip_vision_model"]),
    first_matrix: "embeddings.patch_embedding.weight",
    modules: &["vision_tower.", "multi_modal_projector."],
    describe: |k, t| weights(t, &config(k)?).map(drop),
    load: |k, t| {
        let config = config(k)?;
        Ok(tower(&config, &weights(t, &config)?))
    },
};

/// Those of the published models. An image's tokens see each other, so they must fit in one step.
const MOST_CELLS_A_SIDE: usize = 16;

struct TowerConfig {
    shape: TowerShape,
    patching: Patching,
    /// The patches along the square's side.
    side: usize,
    /// Early files from llama.cpp have each of the network's two matrices under the other's name.
    swaps_names: bool,
}

fn config(k: &mut Keys) -> Result<TowerConfig, Error> {
    const SIZE: (&str, &str) = ("vision_config.image_size", "vision.image_size");
    const MERGE: (&str, &str) = ("mm_tokens_per_image", "vision.projector.scale_factor");
    k.record("projector_type", KIND.name.to_owned());
    settings::require_gelu(k, "hidden_act")?;
    k.respell("vision_config.rms_norm_eps", "vision_config.layer_norm_eps");
    let shape = TowerShape::read(k, ["num_hidden_layers", "num_attention_heads"], [12, 768, 3072, 12])?;
    let size = k.count(SIZE.0, SIZE.1, (!k.is_gguf()).then_some(224), MAX_WIDTH)?;
    k.require("image_processor.size.height", "", size)?;
    k.require("image_processor.size.width", "", size)?;
    k.require("image_processor.do_pan_and_scan", "", false)?;
    let side = size / shape.patch;
    let merge = match k.gguf_only(MERGE.1)? {
        Some(merge) => merge,
        None if k.is_gguf() => 4,
        None => side / k.config_only(MERGE.0)?.unwrap_or(256_usize).isqrt().max(1),
    };
    if !(1..=MAX_MERGE).contains(&merge)
        || !size.is_multiple_of(shape.patch * merge)
        || side / merge > MOST_CELLS_A_SIDE
    {
        let patch = shape.patch;
        return Err(Error::unsupported(format!(
            "images of {size} pixels in cells of {merge} patches of {patch}"
        )));
    }
    k.record(MERGE.1, merge);
    let [mean, deviation] = settings::normalisation(k, [[0.5; 3]; 2], true)?;
    let interpolation = settings::interpolation(k, Interpolation::Bilinear)?;
    let sizing = ResizeRule::Square(side / merge);
    Ok(TowerConfig {
        shape,
        patching: Patching { patch: shape.patch, merge, sizing, interpolation, mean, deviation },
        side,
        swaps_names: k
            .stored_shape("v.blk.0.ffn_up.weight")
            .is_some_and(|up| up.last() != Some(&shape.width)),
    })
}

struct Weights<W> {
    patch_matrix: W,
    patch_bias: W,
    positions: W,
    blocks: Vec<Block<W>>,
    final_norm: TowerNorm<W>,
    cell_norm: W,
    /// It has a row for each input.
    projection: W,
}

#[rustfmt::skip]
fn weights<W>(t: &mut Tensors<W>, c: &TowerConfig) -> Result<Weights<W>, Error> {
    const PATCHES: &str = "vision_tower.vision_model.embeddings.patch_embedding";
    let TowerShape { layers, width: w, ffn, output, patch, .. } = c.shape;
    // `save_pretrained` may give these forms.
    t.alias("vision_model.", "");
    t.alias("", "model.");
    // SigLIP's own pooling, which Gemma does not use.
    t.skip(".head.");
    let [up, down] = if c.swaps_names { ["ffn_down", "ffn_up"] } else { ["ffn_up", "ffn_down"] };
    let norm = |t: &mut Tensors<W>, source: &str, name: &str| LayerNorm::claim(t, source, name, w).map(TowerNorm::Layer);
    Ok(Weights {
        patch_matrix: t.exact(&format!("{PATCHES}.weight"), PATCH_MATRIX, [w, 3, patch, patch], Precise)?,
        patch_bias:   t.claim(t.bias_spec(PATCHES, "v.patch_embd", w))?,
        positions:    t.weight("vision_tower.vision_model.embeddings.position_embedding", "v.position_embd", [c.side.pow(2), w], Precise)?,
        final_norm:   norm(t, "vision_tower.vision_model.post_layernorm", "v.post_ln")?,
        cell_norm:    t.claim(t.spec("multi_modal_projector.mm_soft_emb_norm", "mm.soft_emb_norm", [w], Norm).mapped(PlusOne))?,
        projection:   t.exact("multi_modal_projector.mm_input_projection_weight", "mm.input_projection.weight", [w, output], Half)?,
        blocks: t.repeat(layers, "vision_tower.vision_model.encoder.layers", "v.blk", |t| Ok(Block {
            attn_norm: norm(t, "layer_norm1", "ln1")?,
            qkv: [
                linear(t, "self_attn.q_proj", "attn_q", [w, w])?,
                linear(t, "self_attn.k_proj", "attn_k", [w, w])?,
                linear(t, "self_attn.v_proj", "attn_v", [w, w])?,
            ],
            out:       linear(t, "self_attn.out_proj", "attn_out", [w, w])?,
            ffn_norm:  norm(t, "layer_norm2", "ln2")?,
            gate:      None,
            up:        linear(t, "mlp.fc1", up,   [ffn, w])?,
            down:      linear(t, "mlp.fc2", down, [w, ffn])?,
        }))?,
    })
}

fn tower(c: &TowerConfig, w: &Weights<Weight>) -> Tower {
    let TowerShape { width, output, eps, .. } = c.shape;
    let patching = c.patching;
    let patch_matrix = flattened(&w.patch_matrix, width);
    let projection = transposed(&w.projection, [width, output], [output, width]);
    let stack = Stack {
        shape: c.shape,
        rope: None,
        activation: Activation::GeluTanh,
        final_norm: Some((&w.final_norm, eps)),
    };
    Tower {
        patching,
        longest_side: usize::MAX,
        embed: Graph::build(|g| g.input(patching.width()).matmul(&patch_matrix).bias(Some(&w.patch_bias))),
        positions: Some(PatchPositions::stretched(w.positions.clone())),
        runs: LayerRun::all(width, &stack.layers(&w.blocks), |_| None),
        pooling: Some(CellPooling {
            share: (patching.cell_patches() as f32).recip(),
            centre: vec![0.0; width],
            scale: vec![1.0; width],
        }),
        merge: Graph::build(|g| {
            g.input(width).rms_norm(&w.cell_norm, eps).matmul(&projection) * unscaling(output)
        }),
        reading: ImageTokens {
            padding: Some("\n\n"),
            mutual: Mutual::Everywhere,
            // Many GGUF files end their vocabulary just before the first.
            ..ImageTokens::between("<start_of_image>", &["<image_soft_token>", "<pad>"], "<end_of_image>")
        },
        wants_per_layer_input: false,
    }
}
