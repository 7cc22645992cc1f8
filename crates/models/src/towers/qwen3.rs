//! The tower of Qwen3-VL, and of Qwen3.5 and later. Only the first also hands on features of its middle layers.

use std::iter::zip;

use hf2q_graph::{Activation, Graph, Pairs, Rope, Value, Weight};
use hf2q_quant::BlockType;
use hf2q_vision::{Interpolation, Patching, ResizeRule};

use super::block::{Block, Stack, TowerNorm, linear};
use super::settings::{self, LEAST_PIXELS, MAX_AREA, MAX_MERGE, MOST_PIXELS, PATCH_MATRIX, TowerShape};
use super::{ImageTokens, LayerRun, PatchPositions, Tower, TowerKind};
use crate::Error;
use crate::blocks::LayerNorm;
use crate::keys::{Keys, MAX_WIDTH};
use crate::origin::SourcePart;
use crate::spec::TensorRole::{Matrix, Precise};
use crate::tensors::{Linear, Tensors};

pub const KIND: TowerKind = TowerKind {
    name: "qwen3vl_merger",
    architectures: &["qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"],
    types: None,
    first_matrix: "visual.patch_embed.proj.weight",
    modules: &["visual."],
    describe: |k, t| weights(t, &config(k)?).map(drop),
    load: |k, t| {
        let config = config(k)?;
        Ok(tower(&config, &weights(t, &config)?))
    },
};

/// The limits of the published processors, and those of llama.cpp, whose files do not state them.
const PUBLISHED_AREAS: [usize; 2] = [1 << 16, 1 << 24];
const PEER_AREAS: [usize; 2] = [8 << 10, 1 << 22];

struct TowerConfig {
    shape: TowerShape,
    patching: Patching,
    /// The side of the table of positions.
    table_side: usize,
    /// The layers whose results become features, in rising order.
    featured: Vec<usize>,
    rope_base: f32,
}

fn config(k: &mut Keys) -> Result<TowerConfig, Error> {
    const MERGE: (&str, &str) = ("vision_config.spatial_merge_size", "vision.spatial_merge_size");
    k.record("projector_type", KIND.name.to_owned());
    settings::require_gelu(k, "hidden_act")?;
    let shape = TowerShape::read(k, ["depth", "num_heads"], [27, 1152, 4304, 16])?;
    let merge = k.count(MERGE.0, MERGE.1, Some(2), MAX_MERGE)?;
    k.require("image_processor.merge_size", "", merge)?;
    let [mean, deviation] = settings::normalisation(k, [[0.5; 3]; 2], true)?;
    let usual = if k.is_gguf() { PEER_AREAS } else { PUBLISHED_AREAS };
    k.respell("image_processor.min_pixels", "image_processor.size.shortest_edge");
    k.respell("image_processor.max_pixels", "image_processor.size.longest_edge");
    let most = k.count("image_processor.max_pixels", MOST_PIXELS, Some(usual[1]), MAX_AREA)?;
    let least = k.count("image_processor.min_pixels", LEAST_PIXELS, Some(usual[0].min(most)), most)?;
    let interpolation = settings::interpolation(k, Interpolation::Bicubic)?;
    let patching = Patching {
        patch: shape.patch,
        merge,
        sizing: ResizeRule::Within { least, most },
        interpolation,
        mean,
        deviation,
    };
    Ok(TowerConfig {
        shape,
        patching,
        table_side: table_side(k, shape.patch)?,
        featured: featured(k, shape.layers)?,
        rope_base: settings::rope_base(k)?,
    })
}

fn table_side(k: &mut Keys, patch: usize) -> Result<usize, Error> {
    const KEYS: (&str, &str) = ("vision_config.num_position_embeddings", "vision.image_size");
    let given = k.count(KEYS.0, KEYS.1, (!k.is_gguf()).then_some(2304), MAX_WIDTH)?;
    let side = if k.is_gguf() { given / patch } else { given.isqrt() }.max(1);
    k.record(KEYS.1, side * patch);
    Ok(side)
}

fn featured(k: &mut Keys, layers: usize) -> Result<Vec<usize>, Error> {
    const KEYS: (&str, &str) = ("vision_config.deepstack_visual_indexes", "vision.is_deepstack_layers");
    if let Some(flags) = k.gguf_only::<Vec<bool>>(KEYS.1)? {
        return Ok(zip(0..layers, flags).filter(|(_, flag)| *flag).map(|(layer, _)| layer).collect());
    }
    let featured: Vec<usize> = k.config_only(KEYS.0)?.unwrap_or_default();
    if !featured.is_sorted_by(|a, b| a < b) || featured.last() >= Some(&layers) {
        return Err(k.invalid(
            KEYS.0,
            KEYS.1,
            format!("{featured:?}"),
            format!("rising, and below {layers}"),
        ));
    }
    k.record(KEYS.1, (0..layers).map(|layer| featured.contains(&layer)).collect::<Vec<_>>());
    Ok(featured)
}

struct Weights<W> {
    /// The convolution spans two frames of a video. A still image is both.
    frames: [W; 2],
    patch_bias: W,
    positions: W,
    blocks: Vec<Block<W>>,
    merger: PatchMerger<W>,
    features: Vec<PatchMerger<W>>,
}

struct PatchMerger<W> {
    norm: LayerNorm<W>,
    up: Linear<W>,
    down: Linear<W>,
}

/// One matrix holds queries, keys and values.
fn qkv<W>(t: &mut Tensors<W>, w: usize) -> Result<[Linear<W>; 3], Error> {
    let [q, k, v] = t.claim_split(t.spec("attn.qkv", "attn_qkv", [3 * w, w], Matrix), [w; 3])?;
    let [q_bias, k_bias, v_bias] = t.claim_split(t.bias_spec("attn.qkv", "attn_qkv", 3 * w), [w; 3])?;
    Ok([Linear::biased(q, q_bias), Linear::biased(k, k_bias), Linear::biased(v, v_bias)])
}

#[rustfmt::skip]
fn weights<W>(t: &mut Tensors<W>, c: &TowerConfig) -> Result<Weights<W>, Error> {
    let TowerShape { layers, width: w, ffn, output, patch, .. } = c.shape;
    let cell = w * c.patching.cell_patches();
    t.alias("model.visual.", "model.language_model.visual.");
    t.alias("model.visual.", "visual.");
    let feature = |(nth, &layer): (usize, &usize)| {
        t.within(layer, &format!("model.visual.deepstack_merger_list.{nth}"), "v.deepstack", |t| Ok(PatchMerger {
            norm: LayerNorm::claim(t, "norm", "norm", cell)?,
            up:   linear(t, "linear_fc1", "fc1",  [cell, cell])?,
            down: linear(t, "linear_fc2", "fc2",  [output, cell])?,
        }))
    };
    Ok(Weights {
        features:   c.featured.iter().enumerate().map(feature).collect::<Result<_, Error>>()?,
        frames:     [frame(t, 0, PATCH_MATRIX, w, patch)?, frame(t, 1, "v.patch_embd.weight.1", w, patch)?],
        patch_bias: t.claim(t.bias_spec("model.visual.patch_embed.proj", "v.patch_embd", w))?,
        positions:  t.weight("model.visual.pos_embed", "v.position_embd", [c.table_side.pow(2), w], Precise)?,
        blocks: t.repeat(layers, "model.visual.blocks", "v.blk", |t| Ok(Block {
            attn_norm: TowerNorm::Layer(LayerNorm::claim(t, "norm1", "ln1", w)?),
            qkv:       qkv(t, w)?,
            out:       linear(t, "attn.proj",      "attn_out", [w, w])?,
            ffn_norm:  TowerNorm::Layer(LayerNorm::claim(t, "norm2", "ln2", w)?),
            gate:      None,
            up:        linear(t, "mlp.linear_fc1", "ffn_up",   [ffn, w])?,
            down:      linear(t, "mlp.linear_fc2", "ffn_down", [w, ffn])?,
        }))?,
        merger: PatchMerger {
            norm: LayerNorm::claim(t, "model.visual.merger.norm", "v.post_ln", w)?,
            up:   linear(t, "model.visual.merger.linear_fc1", "mm.0",      [cell, cell])?,
            down: linear(t, "model.visual.merger.linear_fc2", "mm.2",      [output, cell])?,
        },
    })
}

/// In the checkpoint the two frames alternate, a square for each channel of each output.
fn frame<W>(t: &mut Tensors<W>, frame: usize, name: &str, width: usize, patch: usize) -> Result<W, Error> {
    let both = t.part("model.visual.patch_embed.proj.weight", &[width, 3, 2, patch, patch]);
    let square = SourcePart { rows: frame * patch..(frame + 1) * patch, stride: 2 * patch, ..both };
    t.claim(t.exact_spec("", name, &[width, 3, patch, patch], Matrix).edit(|assembly| {
        assembly.parts = vec![square];
        assembly.experts = 3 * width;
    }))
}

impl PatchMerger<Weight> {
    /// The norm covers each patch or the whole cell, as its length says.
    fn graph(&self, cell: usize, eps: f32) -> Graph {
        Graph::build(|g| {
            let x = g.input(cell);
            let run = self.norm.gain.columns();
            let part = |first: usize| if run == cell { x } else { x.slice(first..first + run) };
            let normed = (0..cell).step_by(run).map(|first| self.norm.apply(part(first), eps));
            let joined = normed.reduce(Value::concat).expect("a cell has a patch");
            self.down.apply(self.up.apply(joined).activate(Activation::Gelu))
        })
    }
}

fn tower(c: &TowerConfig, w: &Weights<Weight>) -> Tower {
    let TowerShape { width, eps, .. } = c.shape;
    let patching = c.patching;
    // The first half of the pairs turns by the row, and the second, at the same frequencies, by the column.
    let half = Rope::new(Pairs::Halves, c.shape.head_dim() / 2, c.rope_base);
    let axes = [1, 2].map(|axis| vec![axis; half.frequencies.len()]).concat();
    let rope = Rope { frequencies: half.frequencies.repeat(2), axes, ..half };

    let both: Vec<f32> = zip(w.frames[0].decode(), w.frames[1].decode()).map(|(a, b)| a + b).collect();
    let patch_matrix = Weight::encode(PATCH_MATRIX, BlockType::F32, [width, patching.width()], &both);
    let cell = width * patching.cell_patches();
    let stack =
        Stack { shape: c.shape, rope: Some(&rope), activation: Activation::GeluTanh, final_norm: None };
    let layers = stack.layers(&w.blocks);
    let feature_after = |layer| {
        let (_, merger) = zip(&c.featured, &w.features).find(|(at, _)| **at == layer)?;
        Some(merger.graph(cell, eps))
    };
    Tower {
        patching,
        longest_side: usize::MAX,
        embed: Graph::build(|g| g.input(patching.width()).matmul(&patch_matrix).bias(Some(&w.patch_bias))),
        positions: Some(PatchPositions::stretched(w.positions.clone())),
        runs: LayerRun::all(width, &layers, feature_after),
        pooling: None,
        merge: w.merger.graph(cell, eps),
        reading: ImageTokens {
            is_spatial: true,
            ..ImageTokens::between("<|vision_start|>", &["<|image_pad|>"], "<|vision_end|>")
        },
        wants_per_layer_input: false,
    }
}
