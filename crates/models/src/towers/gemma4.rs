//! The tower of Gemma 4. The E series clips what goes into and out of each matrix, and the larger models
//! standardise the pooled cells.

use hf2q_graph::{Graph, KvCache, Mask, Mutual, Pairs, Rope, Value, Weight};
use hf2q_vision::{Interpolation, Patching, ResizeRule};

use super::layers::TowerBlock;
use super::matrices::flattened;
use super::settings::{self, MAX_AREA, MAX_MERGE, MOST_PIXELS, PATCH_MATRIX, POSITIONS, TowerShape};
use super::{CellPooling, ImageTokens, LayerRun, PatchPositions, Tower, TowerKind};
use crate::Error;
use crate::blocks::Gating;
use crate::keys::{Keys, MAX_WIDTH};
use crate::origin::Transform::Deal;
use crate::rope;
use crate::spec::TensorRole::{Bias, Bound, Matrix, Norm, Precise};
use crate::tensors::Tensors;

pub const KIND: TowerKind = TowerKind {
    name: "gemma4v",
    architectures: &["gemma4"],
    types: None,
    first_matrix: "patch_embedder.input_proj.weight",
    modules: &["vision_tower.", "embed_vision."],
    describe: |k, t| weights(t, &config(k)?).map(drop),
    load: |k, t| {
        let config = config(k)?;
        Ok(tower(&config, &weights(t, &config)?))
    },
};

const USUAL_CELLS: usize = 280;
const USUAL_ROPE_BASE: f32 = 100.0;

struct TowerConfig {
    shape: TowerShape,
    patching: Patching,
    /// The rope over half of a head.
    rope: Rope,
    /// The patches along a side that have a position.
    reach: usize,
    is_gguf: bool,
    clips: bool,
    standardises: bool,
    is_mutual: bool,
}

/// The processor's settings, which the 12B model has too.
pub fn patching(k: &mut Keys, patch: usize) -> Result<Patching, Error> {
    const MERGE: (&str, &str) = ("vision_config.pooling_kernel_size", "vision.projector.scale_factor");
    // llama.cpp requires a size, and does not use it.
    k.record("vision.image_size", 224_usize);
    let merge = k.count(MERGE.0, MERGE.1, Some(3), MAX_MERGE)?;
    k.require("image_processor.pooling_kernel_size", "", merge)?;
    let cell_area = (patch * merge).pow(2);
    let cells: usize = k.config_only("image_processor.max_soft_tokens")?.unwrap_or(USUAL_CELLS);
    let area =
        k.count("image_processor.pixels", MOST_PIXELS, Some(cells.saturating_mul(cell_area)), MAX_AREA)?;
    let [mean, deviation] = settings::normalisation(k, [[0.0; 3], [1.0; 3]], false)?;
    let interpolation = settings::interpolation(k, Interpolation::Bicubic)?;
    Ok(Patching { patch, merge, sizing: ResizeRule::Filling(area), interpolation, mean, deviation })
}

/// The places along a side that the table of positions has. A projector has no key for it.
pub fn reach(k: &Keys, setting: &str, usual: usize, least: usize) -> Result<usize, Error> {
    let stored = k.stored_shape(POSITIONS).and_then(|shape| shape.get(1).copied());
    let reach = stored.or(k.config_only(setting)?).unwrap_or(usual);
    if !(least..=MAX_WIDTH).contains(&reach) {
        return Err(k.invalid(setting, POSITIONS, reach, format!("from {least} to {MAX_WIDTH}")));
    }
    Ok(reach)
}

pub fn reading(mutual: Mutual) -> ImageTokens {
    ImageTokens { mutual, ..ImageTokens::between("<|image>", &["<|image|>"], "<image|>") }
}

fn config(k: &mut Keys) -> Result<TowerConfig, Error> {
    k.record("vision.projector_type", KIND.name.to_owned());
    settings::require_gelu(k, "hidden_activation")?;
    let shape = TowerShape::read(k, ["num_hidden_layers", "num_attention_heads"], [16, 768, 3072, 12])?;
    let mut patching = patching(k, shape.patch)?;
    // The model itself doubles each value, and takes away 1.
    patching.deviation = patching.deviation.map(|deviation| deviation / 2.0);
    patching.mean = [0, 1, 2].map(|c| patching.mean[c] + patching.deviation[c]);
    let reach = reach(k, "vision_config.position_embedding_size", 10 << 10, patching.merge)?;
    let has = |k: &Keys, setting: &str, tensor| -> Result<bool, Error> {
        Ok(k.is_on(&format!("vision_config.{setting}"))? || k.stored_shape(tensor).is_some())
    };
    let clips = has(k, "use_clipped_linears", "v.blk.0.attn_q.input_max")?;
    // llama.cpp's files do not say. Of the published models, only the E series is causal within an image.
    let is_mutual = if k.is_gguf() { !clips } else { k.raw("use_bidirectional_attention") == "vision" };
    let base =
        k.get_or("vision_config.rope_parameters.rope_theta", "vision.rope.freq_base", USUAL_ROPE_BASE)?;
    Ok(TowerConfig {
        shape,
        patching,
        rope: rope::finite(Rope::new(Pairs::Halves, shape.head_dim() / 2, base))?,
        reach,
        is_gguf: k.is_gguf(),
        clips,
        standardises: has(k, "standardize", "v.std_scale")?,
        is_mutual: k.get_or("attends_within_image", "vision.attends_within_image", is_mutual)?,
    })
}

struct Weights<W> {
    patch_matrix: W,
    positions: W,
    blocks: Vec<Block<W>>,
    /// The centre and the scale.
    standard: Option<[W; 2]>,
    projection: W,
}

struct Block<W> {
    attn_norm: W,
    q: Clipped<W>,
    k: Clipped<W>,
    v: Clipped<W>,
    q_norm: W,
    k_norm: W,
    out: Clipped<W>,
    post_attn_norm: W,
    ffn_norm: W,
    gate: Clipped<W>,
    up: Clipped<W>,
    down: Clipped<W>,
    post_ffn_norm: W,
}

struct Clipped<W> {
    matrix: W,
    /// The least and the most of its input, and then of its output.
    bounds: Vec<W>,
}

fn clipped<W>(
    t: &mut Tensors<W>,
    c: &TowerConfig,
    source: &str,
    name: &str,
    shape: [usize; 2],
) -> Result<Clipped<W>, Error> {
    let matrix = t.weight(&format!("{source}.linear"), name, shape, Matrix)?;
    let ends: &[&str] = if c.clips { &["input_min", "input_max", "output_min", "output_max"] } else { &[] };
    let bound = |end: &str| {
        t.exact(
            &format!("{source}.{end}"),
            &format!("{name}.{end}"),
            [1],
            Bound { upper: end.ends_with("max") },
        )
    };
    Ok(Clipped { matrix, bounds: ends.iter().copied().map(bound).collect::<Result<_, _>>()? })
}

#[rustfmt::skip]
fn weights<W>(t: &mut Tensors<W>, c: &TowerConfig) -> Result<Weights<W>, Error> {
    let TowerShape { layers, width: w, ffn, output, .. } = c.shape;
    let d = c.shape.head_dim();
    t.alias("model.", "");
    let standard = |t: &mut Tensors<W>| Ok::<_, Error>([
        t.exact("model.vision_tower.std_bias",  "v.std_bias",  [w], Bias)?,
        t.exact("model.vision_tower.std_scale", "v.std_scale", [w], Norm)?,
    ]);
    Ok(Weights {
        patch_matrix: patch_matrix(t, c)?,
        positions:    t.exact("model.vision_tower.patch_embedder.position_embedding_table", POSITIONS, [2, c.reach, w], Precise)?,
        standard:     c.standardises.then(|| standard(t)).transpose()?,
        projection:   t.weight("model.embed_vision.embedding_projection", "mm.input_projection", [output, w], Matrix)?,
        blocks: t.repeat(layers, "model.vision_tower.encoder.layers", "v.blk", |t| Ok(Block {
            attn_norm:      t.weight("input_layernorm",            "ln1",            [w], Norm)?,
            q_norm:         t.weight("self_attn.q_norm",           "attn_q_norm",    [d], Norm)?,
            k_norm:         t.weight("self_attn.k_norm",           "attn_k_norm",    [d], Norm)?,
            post_attn_norm: t.weight("post_attention_layernorm",   "attn_post_norm", [w], Norm)?,
            ffn_norm:       t.weight("pre_feedforward_layernorm",  "ln2",            [w], Norm)?,
            post_ffn_norm:  t.weight("post_feedforward_layernorm", "ffn_post_norm",  [w], Norm)?,
            q:              clipped(t, c, "self_attn.q_proj",      "attn_q",         [w, w])?,
            k:              clipped(t, c, "self_attn.k_proj",      "attn_k",         [w, w])?,
            v:              clipped(t, c, "self_attn.v_proj",      "attn_v",         [w, w])?,
            out:            clipped(t, c, "self_attn.o_proj",      "attn_out",       [w, w])?,
            gate:           clipped(t, c, "mlp.gate_proj",         "ffn_gate",       [ffn, w])?,
            up:             clipped(t, c, "mlp.up_proj",           "ffn_up",         [ffn, w])?,
            down:           clipped(t, c, "mlp.down_proj",         "ffn_down",       [w, ffn])?,
        }))?,
    })
}

/// The checkpoint keeps a pixel's channels together, and a projector a channel's pixels.
fn patch_matrix<W>(t: &mut Tensors<W>, c: &TowerConfig) -> Result<W, Error> {
    let TowerShape { width, patch, .. } = c.shape;
    let shape = if c.is_gguf { vec![width, 3, patch, patch] } else { vec![width, c.patching.width()] };
    let spec =
        t.exact_spec("model.vision_tower.patch_embedder.input_proj.weight", PATCH_MATRIX, &shape, Matrix);
    t.claim(spec.with_columns(Deal { groups: patch * patch, members: 3, size: 1 }))
}

impl Clipped<Weight> {
    fn apply<'g>(&self, x: Value<'g>) -> Value<'g> {
        match self.bounds.iter().flat_map(Weight::decode).collect::<Vec<_>>()[..] {
            [least_in, most_in, least, most] => {
                x.clamp(least_in, most_in).matmul(&self.matrix).clamp(least, most)
            }
            _ => x.matmul(&self.matrix),
        }
    }
}

/// Each half of a head turns by itself: the first by the column, and the second by the row.
fn turn<'g>(heads: Value<'g>, half: &Rope) -> Value<'g> {
    let pairs = half.frequencies.len();
    let on = |axis, first_channel| Rope { axes: vec![axis; pairs], first_channel, ..half.clone() };
    heads.rope(&on(2, 0)).rope(&on(1, 2 * pairs))
}

struct Layer<'a>(&'a TowerConfig, &'a Block<Weight>);

impl TowerBlock for Layer<'_> {
    fn attention_input<'g>(&self, x: Value<'g>) -> Value<'g> {
        let Self(c, b) = self;
        x.rms_norm(&b.attn_norm, c.shape.eps)
    }

    fn keys_and_values<'g>(&self, h: Value<'g>) -> [Value<'g>; 2] {
        let Self(c, b) = self;
        let TowerShape { heads, eps, .. } = c.shape;
        [
            turn(b.k.apply(h).heads(heads).rms_norm(&b.k_norm, eps), &c.rope),
            b.v.apply(h).heads(heads).rms(eps),
        ]
    }

    fn rest<'g>(&self, mut x: Value<'g>, h: Value<'g>, cache: KvCache) -> Value<'g> {
        let Self(c, b) = self;
        let TowerShape { heads, eps, .. } = c.shape;
        let q = b.q.apply(h).heads(heads).rms_norm(&b.q_norm, eps);
        let attended = turn(q, &c.rope).attend_scaled(cache, Mask::Whole, 1.0);
        x += b.out.apply(attended).rms_norm(&b.post_attn_norm, eps);
        let h = x.rms_norm(&b.ffn_norm, eps);
        x + b.down.apply(Gating::GELU.apply(b.gate.apply(h), b.up.apply(h))).rms_norm(&b.post_ffn_norm, eps)
    }
}

/// Gemma's text models multiply every row by the root of their width, which an image's must be spared.
pub fn unscaling(width: usize) -> f32 {
    (width as f32).sqrt().recip()
}

fn tower(c: &TowerConfig, w: &Weights<Weight>) -> Tower {
    let TowerShape { width, output, eps, .. } = c.shape;
    let patching = c.patching;
    let patch_matrix = flattened(&w.patch_matrix, width);
    let neutral = || [vec![0.0; width], vec![1.0; width]];
    let [centre, scale] =
        w.standard.as_ref().map_or_else(neutral, |both| both.each_ref().map(Weight::decode));
    let layers: Vec<Layer> = w.blocks.iter().map(|block| Layer(c, block)).collect();
    Tower {
        patching,
        longest_side: c.reach / patching.merge,
        embed: Graph::build(|g| g.input(patching.width()).matmul(&patch_matrix)),
        positions: Some(PatchPositions::by_axis(w.positions.clone())),
        runs: LayerRun::all(width, &layers, |_| None),
        pooling: Some(CellPooling {
            share: (width as f32).sqrt() / patching.cell_patches() as f32,
            centre,
            scale,
        }),
        merge: Graph::build(|g| g.input(width).rms(eps).matmul(&w.projection) * unscaling(output)),
        reading: reading(if c.is_mutual { Mutual::InWindows } else { Mutual::Nowhere }),
        wants_per_layer_input: c.clips,
    }
}
