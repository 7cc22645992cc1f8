//! The settings, from either file. The defaults are those of transformers.

use hf2q_graph::Activation;

use crate::Error;
use crate::blocks::{FeedForwardSettings, Trunk, count_draft_blocks, windows};
use crate::heads::{Heads, MAX_HEAD_DIM, MAX_HEADS};
use crate::keys::{Keys, MAX_LAYERS};
use crate::rope::RopeSettings;

const NEXT: &str = "qwen3next";
const MAX_TAPS: usize = 64;

#[derive(Debug)]
pub struct Qwen35 {
    /// Its layers leave out the draft blocks.
    pub trunk: Trunk,
    /// The blocks after the layers that predict a further token. Drafting runs the first.
    pub draft_blocks: usize,
    /// For each layer, whether it is a Gated DeltaNet and not attention.
    pub recurrent: Vec<bool>,
    pub heads: Heads,
    pub rope: RopeSettings,
    pub delta: DeltaNetConfig,
    pub gate: Activation,
    pub ffn: FeedForwardSettings,
    /// Whether conversion joins the DeltaNet's four input matrices into two.
    pub fuse: bool,
    /// Qwen3-Next packs its DeltaNet's matrices by key head, and publishes its experts one by one.
    pub is_next: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct DeltaNetConfig {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// The length of the convolution.
    pub taps: usize,
}

impl Qwen35 {
    /// `gate` is the activation of the DeltaNet's output gate.
    pub fn read(k: &mut Keys, has_experts: bool, gate: Activation) -> Result<Qwen35, Error> {
        k.assume("head_dim", 256);
        k.require("attn_output_gate", "", true)?;
        let is_next = k.architecture() == NEXT;
        let mut trunk = Trunk::read(k, 32_768)?;
        let draft_blocks = count_draft_blocks(k, &mut trunk, "mtp_num_hidden_layers", draft_block_of)?;
        let heads = Heads::read(k, trunk.hidden, None)?;
        let recurrent = recurrent(k, trunk.layers, draft_blocks)?;
        let rope = RopeSettings::partial(k, heads.dim, heads.dim / 4, trunk.context)?;
        if is_next {
            k.require("norm_topk_prob", "", true)?;
        }
        Ok(Qwen35 {
            trunk,
            draft_blocks,
            recurrent,
            heads,
            rope: if is_next { rope } else { rope.on_three_axes(k, [11, 11, 10])? },
            is_next,
            delta: delta(k)?,
            gate,
            ffn: if has_experts {
                FeedForwardSettings::mixture(k, true, true)?
            } else {
                FeedForwardSettings::dense(k)?
            },
            // As in llama.cpp's converter: a quantized source may have a scale for each matrix.
            fuse: k.raw("quantization_config").as_object().is_none_or(|given| given.is_empty()),
        })
    }
}

fn draft_block_of(tensor: &str) -> Option<u16> {
    tensor.split_once("mtp.layers.")?.1.split_once('.')?.0.parse().ok()
}

fn recurrent(k: &mut Keys, layers: usize, draft_blocks: usize) -> Result<Vec<bool>, Error> {
    const LIST: &str = "attention.recurrent_layers";
    let interval = k.count("full_attention_interval", "full_attention_interval", Some(4), MAX_LAYERS)?;
    let listed = Trunk::kinds(k, "linear_attention", LIST, layers)?;
    let is_recorded = listed.is_some() || k.architecture() == NEXT;
    let recurrent = listed.unwrap_or_else(|| windows::all_but_every(interval, layers));
    if is_recorded {
        k.record(LIST, [&recurrent[..], &vec![false; draft_blocks]].concat());
    }
    Ok(recurrent)
}

fn delta(k: &mut Keys) -> Result<DeltaNetConfig, Error> {
    const VALUE_HEADS: (&str, &str) = ("linear_num_value_heads", "ssm.time_step_rank");
    const VALUE_DIM: (&str, &str) = ("linear_value_head_dim", "ssm.inner_size");
    const TAPS: (&str, &str) = ("linear_conv_kernel_dim", "ssm.conv_kernel");
    let key_heads = k.count("linear_num_key_heads", "ssm.group_count", Some(16), MAX_HEADS)?;
    let value_heads = k.count(VALUE_HEADS.0, VALUE_HEADS.1, Some(32), MAX_HEADS)?;
    if !value_heads.is_multiple_of(key_heads) {
        return Err(k.invalid(
            VALUE_HEADS.0,
            VALUE_HEADS.1,
            value_heads,
            format!("a multiple of the {key_heads} key heads"),
        ));
    }
    let key_dim = k.count("linear_key_head_dim", "ssm.state_size", Some(128), MAX_HEAD_DIM)?;
    // A GGUF file gives the width of all the value heads together.
    let heads_counted = if k.is_gguf() { value_heads } else { 1 };
    let given = k.count(VALUE_DIM.0, VALUE_DIM.1, Some(128 * heads_counted), MAX_HEAD_DIM * heads_counted)?;
    if !given.is_multiple_of(heads_counted) {
        return Err(k.invalid(
            VALUE_DIM.0,
            VALUE_DIM.1,
            given,
            format!("a multiple of the {value_heads} value heads"),
        ));
    }
    let value_dim = given / heads_counted;
    k.record(VALUE_DIM.1, value_heads * value_dim);
    match k.count(TAPS.0, TAPS.1, Some(4), MAX_TAPS)? {
        1 => Err(k.invalid(TAPS.0, TAPS.1, 1, "at least 2")),
        taps => Ok(DeltaNetConfig { key_heads, value_heads, key_dim, value_dim, taps }),
    }
}
