//! Pixtral, the tower of Mistral Small 3, Ministral 3 and Devstral 2. In the prompt, a token ends each row of an image.

use hf2q_formats::gguf::{Metadata, Value};
use hf2q_graph::{Activation, Graph, Pairs, Rope, Weight};
use hf2q_vision::{Interpolation, Patching, ResizeRule};
use serde_json::{Map, Value as Json};

use super::block::{Block, Stack, TowerNorm};
use super::matrices::{flattened, transposed};
use super::settings::{self, MAX_AREA, MAX_MERGE, PATCH_MATRIX, TowerShape};
use super::{ImageTokens, LayerRun, Tower, TowerKind};
use crate::Error;
use crate::keys::Keys;
use crate::origin::Transform::{Keep, PairHalves};
use crate::spec::TensorRole::{Bias, Matrix, Norm};
use crate::tensors::{Linear, Tensors};

pub const KIND: TowerKind = TowerKind {
    name: "pixtral",
    architectures: &["mistral3", "llama"],
    types: Some(["mistral3", "pixtral"]),
    first_matrix: "vision_tower.patch_conv.weight",
    modules: &["vision_tower.", "multi_modal_projector."],
    describe: |k, t| weights(t, &config(k)?).map(drop),
    load: |k, t| {
        let config = config(k)?;
        Ok(tower(&config, &weights(t, &config)?))
    },
};

const ROW_BREAK: &str = "[IMG_BREAK]";
const USUAL_ROW_BREAK: usize = 12;
const USUAL_COLOURS: [[f32; 3]; 2] =
    [[0.481_454_66, 0.457_827_5, 0.408_210_73], [0.268_629_54, 0.261_302_6, 0.275_777_1]];
/// transformers has no setting for it.
const EPS: f32 = 1e-5;

/// llama.cpp has given some of these models the architecture `llama`, so the vocabulary must tell.
pub fn is_in_vocabulary(model: &Metadata) -> bool {
    let tokens = model.get("tokenizer.ggml.tokens").and_then(Value::as_strings);
    tokens.is_some_and(|tokens| tokens.iter().any(|token| token == ROW_BREAK))
}

struct TowerConfig {
    shape: TowerShape,
    patching: Patching,
    activation: Activation,
    rope_base: f32,
    /// The first Pixtral has none, and its cells are single patches.
    has_merger: bool,
    merger_eps: f32,
    biased: bool,
    is_gguf: bool,
    /// The text model's tokens, and the row break's place among them.
    vocab: usize,
    row_break: usize,
}

fn config(k: &mut Keys) -> Result<TowerConfig, Error> {
    const LONGEST: (&str, &str) = ("image_processor.size.longest_edge", "vision.preproc_image_size");
    k.record("projector_type", KIND.name.to_owned());
    k.replace("vision_config.rms_norm_eps", EPS);
    k.assume("vision_config.rope_parameters", Map::new());
    k.respell("vision_config.rope_parameters.rope_theta", "vision_config.rope_theta");
    let height = k.raw("image_processor.patch_size.height").clone();
    if !height.is_null() {
        k.replace("image_processor.patch_size", height);
    }
    let shape = TowerShape::read(k, ["num_hidden_layers", "num_attention_heads"], [24, 1024, 4096, 16])?;
    let layer = k.raw("vision_feature_layer");
    if !layer.is_null() && *layer != -1 {
        return Err(k.uncomputed("vision_feature_layer", "", layer));
    }
    k.require("projector_hidden_act", "", "gelu".to_owned())?;
    let usual_merge = if k.is_gguf() { 1 } else { 2 };
    let merge = k.count("spatial_merge_size", "vision.spatial_merge_size", Some(usual_merge), MAX_MERGE)?;
    let size = k.count("vision_config.image_size", "vision.image_size", Some(1024), MAX_AREA.isqrt())?;
    // With this key llama.cpp resizes in another way, so it is written only where it says something new.
    let longest = match k.peek::<usize>(LONGEST.0, LONGEST.1)? {
        Some(longest) if longest != size => k.count(LONGEST.0, LONGEST.1, None, MAX_AREA.isqrt())?,
        _ => size,
    };
    let [mean, deviation] = settings::normalisation(k, USUAL_COLOURS, true)?;
    let interpolation = settings::interpolation(k, Interpolation::Bicubic)?;
    let sizing = ResizeRule::LongestSide(longest);
    let vocab = k.config_only("vocab_size")?.unwrap_or(1 << 17);
    Ok(TowerConfig {
        shape,
        patching: Patching { patch: shape.patch, merge, sizing, interpolation, mean, deviation },
        activation: activation(k)?,
        rope_base: settings::rope_base(k)?,
        has_merger: !k.is_gguf() || merge > 1 || k.stored_shape("mm.patch_merger.weight").is_some(),
        merger_eps: k.get_or("rms_norm_eps", "vision.projector.layer_norm_epsilon", EPS)?,
        biased: k.is_on("multimodal_projector_bias")?,
        is_gguf: k.is_gguf(),
        vocab,
        row_break: row_break(k, vocab)?,
    })
}

fn activation(k: &mut Keys) -> Result<Activation, Error> {
    let is_silu = match k.config_only::<String>("vision_config.hidden_act")?.as_deref() {
        Some("silu") => true,
        Some("gelu") => false,
        None => k.is_gguf() && k.gguf_only("use_gelu")? != Some(true),
        Some(other) => {
            return Err(Error::unsupported(format!("an image tower with the activation {other:?}")));
        }
    };
    k.require("", "use_silu", is_silu)?;
    k.record(if is_silu { "use_silu" } else { "use_gelu" }, true);
    Ok(if is_silu { Activation::Silu } else { Activation::Gelu })
}

/// Its id, in whichever of the tokenizer's files lists it.
fn row_break(k: &Keys, vocab: usize) -> Result<usize, Error> {
    let lists = [
        ("tokenizer.json", ["added_tokens", "content", "id"]),
        ("tekken.json", ["special_tokens", "token_str", "rank"]),
    ];
    let mut found = None;
    for (file, [list, spelling, id]) in lists {
        let is_it = |token: &&Json| token[spelling] == ROW_BREAK;
        if found.is_none()
            && let Some(file) = k.side_file(file)?
        {
            found = file[list].as_array().and_then(|tokens| tokens.iter().find(is_it)?[id].as_u64());
        }
    }
    match found.map_or(USUAL_ROW_BREAK, |id| id as usize) {
        id if id < vocab => Ok(id),
        id => Err(k.invalid("vocab_size", "", vocab, format!("above the id of {ROW_BREAK}, which is {id}"))),
    }
}

struct Weights<W> {
    patch_matrix: W,
    patch_norm: W,
    blocks: Vec<Block<W>>,
    /// A norm of each patch, and a matrix whose inputs go channel by channel.
    merger: Option<(TowerNorm<W>, W)>,
    up: Linear<W>,
    down: Linear<W>,
}

#[rustfmt::skip]
fn weights<W>(t: &mut Tensors<W>, c: &TowerConfig) -> Result<Weights<W>, Error> {
    let TowerShape { layers, width: w, ffn, output, patch, .. } = c.shape;
    t.alias("model.", "model.language_model.");
    t.alias("", "model.");
    // llama.cpp takes the row break's embedding from here. hf2q runs it as the token that it is, so a file may lack it.
    let row_break = t.exact_spec("model.embed_tokens.weight", "v.token_embd.img_break", &[output], Bias);
    let values = c.row_break * output..(c.row_break + 1) * output;
    t.claim_or_do_without(row_break.cut_from(&[c.vocab, output], std::iter::once(values)), !c.is_gguf)?;
    let paired = PairHalves(c.shape.head_dim());
    let matrix = |t: &mut Tensors<W>, source, name, shape, order| t.linear(source, name, shape, Matrix, order, false);
    let norm = |t: &mut Tensors<W>, source, name| t.weight(source, name, [w], Norm).map(TowerNorm::Rms);
    let merger = |t: &mut Tensors<W>| Ok::<_, Error>((
        norm(t, "multi_modal_projector.norm", "mm.input_norm")?,
        t.weight("multi_modal_projector.patch_merger.merging_layer", "mm.patch_merger", [w, w * c.patching.cell_patches()], Matrix)?,
    ));
    Ok(Weights {
        patch_matrix: t.exact("vision_tower.patch_conv.weight", PATCH_MATRIX, [w, 3, patch, patch], Matrix)?,
        patch_norm:   t.weight("vision_tower.ln_pre", "v.pre_ln", [w], Norm)?,
        merger:       c.has_merger.then(|| merger(t)).transpose()?,
        up:           t.linear("multi_modal_projector.linear_1", "mm.1", [output, w],      Matrix, Keep, c.biased)?,
        down:         t.linear("multi_modal_projector.linear_2", "mm.2", [output, output], Matrix, Keep, c.biased)?,
        blocks: t.repeat(layers, "vision_tower.transformer.layers", "v.blk", |t| Ok(Block {
            attn_norm: norm(t, "attention_norm", "ln1")?,
            qkv: [
                matrix(t, "attention.q_proj", "attn_q", [w, w], paired)?,
                matrix(t, "attention.k_proj", "attn_k", [w, w], paired)?,
                matrix(t, "attention.v_proj", "attn_v", [w, w], Keep)?,
            ],
            out:       matrix(t, "attention.o_proj", "attn_out", [w, w], Keep)?,
            ffn_norm:  norm(t, "ffn_norm", "ln2")?,
            gate:      Some(matrix(t, "feed_forward.gate_proj", "ffn_gate", [ffn, w], Keep)?),
            up:        matrix(t, "feed_forward.up_proj",        "ffn_up",   [ffn, w], Keep)?,
            down:      matrix(t, "feed_forward.down_proj",      "ffn_down", [w, ffn], Keep)?,
        }))?,
    })
}

/// The first half of the pairs turns by the row at the even frequencies, and the second by the column at the odd.
fn rope(c: &TowerConfig) -> Rope {
    let whole = Rope::new(Pairs::Adjacent, c.shape.head_dim(), c.rope_base);
    let frequencies =
        (0..2).flat_map(|first| whole.frequencies[first..].iter().step_by(2)).copied().collect();
    let axes = [1, 2].map(|axis| vec![axis; whole.frequencies.len() / 2]).concat();
    Rope { frequencies, axes, ..whole }
}

fn tower(c: &TowerConfig, w: &Weights<Weight>) -> Tower {
    let TowerShape { width, eps, .. } = c.shape;
    let patching = c.patching;
    let cell = width * patching.cell_patches();
    let patch_matrix = flattened(&w.patch_matrix, width);
    let merger = w
        .merger
        .as_ref()
        .map(|(_, matrix)| transposed(matrix, [width, patching.cell_patches()], [width, cell]));
    let final_norm = w.merger.as_ref().map(|(norm, _)| (norm, c.merger_eps));
    let stack = Stack { shape: c.shape, rope: Some(&rope(c)), activation: c.activation, final_norm };
    Tower {
        patching,
        longest_side: usize::MAX,
        embed: Graph::build(|g| g.input(patching.width()).matmul(&patch_matrix).rms_norm(&w.patch_norm, eps)),
        positions: None,
        runs: LayerRun::all(width, &stack.layers(&w.blocks), |_| None),
        pooling: None,
        merge: Graph::build(|g| {
            let x = g.input(cell);
            let merged = merger.as_ref().map_or(x, |merger| x.matmul(merger));
            w.down.apply(w.up.apply(merged).activate(Activation::Gelu))
        }),
        reading: ImageTokens {
            open: None,
            row_break: Some(ROW_BREAK),
            ..ImageTokens::between("", &["[IMG]"], "[IMG_END]")
        },
        wants_per_layer_input: false,
    }
}
