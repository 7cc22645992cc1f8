//! DFlash: a few Qwen3 layers fill a block of masks in one step. Their keys and values for the past come from the
//! target's residual streams, and not from layers of their own. DFlash 2 adds convolutions and a selector, and DSpark
//! a Markov head.

mod conv;
mod links;

use std::sync::Arc;

use hf2q_graph::{Graph, Mask, Pairs, Rope, Tap, Value, Weight};

use self::conv::{ConvPair, ConvShape};
use self::links::{LinkKind, LinkSettings, LinkWeights};
use crate::Error;
use crate::blocks::{Gating, Mlp, Projections, Trunk, Variation, windows};
use crate::class::Class;
use crate::drafting::{BlockStyle, DraftStyle, DraftTarget, DrafterFamily, Drafting, wrong_target};
use crate::heads::Heads;
use crate::keys::{Keys, MAX_LAYERS, MAX_WIDTH};
use crate::linking::LINK_STATE;
use crate::outline::Outline;
use crate::rope::RopeSettings;
use crate::spec::TensorRole::{Embedding, Matrix, Norm, Output};
use crate::tensors::Tensors;

pub const MASK_TOKEN: &str = "tokenizer.ggml.mask_token_id";
const MAX_BLOCK: usize = 1 << 10;

#[derive(Debug)]
pub struct DFlash {
    hidden: usize,
    ffn: usize,
    eps: f32,
    vocab: usize,
    heads: Heads,
    biased: bool,
    rope: RopeSettings,
    masks: Vec<Mask>,
    /// Whether sliding layers see ahead.
    mutual: bool,
    block: usize,
    mask_token: usize,
    target_layers: Vec<usize>,
    embedding_scale: Option<f32>,
    logit_scale: f32,
    soft_cap: Option<f32>,
    conv: Option<ConvShape>,
    links: Option<LinkSettings>,
    /// Whether a checkpoint's own embedding was trained with it.
    keeps_embedding: bool,
    is_gguf: bool,
}

pub struct Weights<W> {
    rope: Rope,
    fc: W,
    context_norm: W,
    blocks: Vec<Block<W>>,
    norm: W,
    links: Option<LinkWeights<W>>,
    /// In place of the target's.
    embed: Option<W>,
    head: Option<W>,
}

struct Block<W> {
    attn_norm: W,
    projections: Projections<W>,
    q_norm: W,
    k_norm: W,
    ffn_norm: W,
    ffn: Mlp<W>,
    attn_conv: Option<ConvPair<W>>,
    ffn_conv: Option<ConvPair<W>>,
}

impl DrafterFamily for DFlash {
    #[rustfmt::skip]
    const CLASSES: &'static [Class] = &[
        Class { name: "DFlashDraftModel",  model_type: "dflash",  architecture: "dflash" },
        Class { name: "DFlash2DraftModel", model_type: "dflash2", architecture: "dflash" },
        Class { name: "Qwen3DSparkModel",  model_type: "dspark",  architecture: "dflash" },
        Class { name: "DSparkDraftModel",  model_type: "dspark",  architecture: "dflash" },
    ];
    type Weights<W> = Weights<W>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        Gating::SILU.require(k, "hidden_act")?;
        k.follow_publishers_code();
        k.assume("head_dim", 128);
        k.assume("dflash_config", serde_json::Map::new());
        let own = ["block_size", "mask_token_id", "target_layer_ids"];
        for name in
            own.into_iter().chain(["input_embedding_scale", "output_multiplier", "final_logit_softcapping"])
        {
            k.respell(&format!("dflash_config.{name}"), name);
        }
        k.respell("is_causal", "dflash_config.causal");
        let layers = k.count("num_hidden_layers", "block_count", None, MAX_LAYERS)?;
        let hidden = k.count("hidden_size", "embedding_length", None, MAX_WIDTH)?;
        let context = k.get_or("max_position_embeddings", "context_length", 32_768)?;
        let heads = Heads::read(k, hidden, None)?;
        k.require("rope_is_neox_style", "", true)?;
        let links = LinkSettings::read(k)?;
        let kind = links.map(|links| links.kind);
        let is_dspark = matches!(kind, Some(LinkKind::Markov { .. }));
        let has_conv = matches!(kind, Some(LinkKind::Selector { .. }));
        // The `dflash` package makes sliding layers causal. DSpark is not in it, and llama.cpp does not.
        let causal = k.optional("is_causal", "attention.causal")?.or(is_dspark.then_some(false));
        let stored_vocab = ["token_embd.weight", "output.weight"]
            .iter()
            .find_map(|name| k.stored_shape(name)?.first().copied());
        Ok(Self {
            conv: has_conv.then(|| ConvShape::read(k, hidden)).transpose()?,
            links,
            keeps_embedding: k.config_only("has_embed_tokens")?.unwrap_or(true),
            is_gguf: k.is_gguf(),
            hidden,
            heads,
            ffn: k.count("intermediate_size", "feed_forward_length", None, MAX_WIDTH)?,
            eps: k.get_or("rms_norm_eps", "attention.layer_norm_rms_epsilon", 1e-6)?,
            vocab: k.config_only("vocab_size")?.or(stored_vocab).unwrap_or(0),
            biased: k.is_on("attention_bias")?,
            rope: RopeSettings::read(k, Pairs::Halves, heads.dim, context)?,
            masks: masks(k, layers, causal == Some(true))?,
            mutual: causal == Some(false),
            block: k.count("dflash_config.block_size", "block_size", Some(16), MAX_BLOCK)?,
            mask_token: k.whole_key("dflash_config.mask_token_id", MASK_TOKEN)?,
            target_layers: target_layers(k)?,
            embedding_scale: k.optional("dflash_config.input_embedding_scale", "embedding_scale")?,
            logit_scale: k.optional("dflash_config.output_multiplier", "logit_scale")?.unwrap_or(1.0),
            soft_cap: k
                .optional("dflash_config.final_logit_softcapping", "final_logit_softcapping")?
                .filter(|cap| *cap > 0.0),
        })
    }

    fn outline(&self) -> Outline {
        Outline { vocab_size: self.vocab, ..Outline::default() }
    }

    #[rustfmt::skip]
    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Weights<W>, Error> {
        let d = self.hidden;
        let h = self.heads.dim;
        let variation = Variation { biased: self.biased, biased_output: self.biased, ..Variation::PLAIN };
        let conv = |t: &mut Tensors<W>, source, name| self.conv.map(|conv| conv.describe(t, source, name, d)).transpose();
        // A DSpark checkpoint's head is a copy of its target's.
        let keeps_head = self.is_gguf || self.markov().is_none();
        let table = |t: &mut Tensors<W>, source: &str, name, role, is_kept: bool| {
            if !is_kept {
                t.skip(source);
                return Ok(None);
            }
            t.claim_if_there(t.spec(source, name, [self.vocab.max(1), d], role), false)
        };
        Ok(Weights {
            embed:        table(t, "embed_tokens", "token_embd", Embedding, self.keeps_embedding)?,
            head:         table(t, "lm_head",      "output",     Output,    keeps_head)?,
            links:        self.links.map(|links| links.describe(t, d)).transpose()?,
            rope:         self.rope.resolve(t)?,
            fc:           t.weight("fc",          "fc",              [d, self.target_layers.len() * d], Matrix)?,
            context_norm: t.weight("hidden_norm", "enc.output_norm", [d], Norm)?,
            norm:         t.weight("norm",        "output_norm",     [d], Norm)?,
            blocks: t.repeat(self.masks.len(), "layers", "blk", |t| Ok(Block {
                attn_norm:   t.weight("input_layernorm",          "attn_norm",   [d], Norm)?,
                q_norm:      t.weight("self_attn.q_norm",         "attn_q_norm", [h], Norm)?,
                k_norm:      t.weight("self_attn.k_norm",         "attn_k_norm", [h], Norm)?,
                ffn_norm:    t.weight("post_attention_layernorm", "ffn_norm",    [d], Norm)?,
                projections: Projections::describe(t, d, self.heads, variation)?,
                ffn:         Mlp::dense(t, d, self.ffn, false)?,
                attn_conv:   conv(t, "attention_conv", "attn_conv")?,
                ffn_conv:    conv(t, "mlp_conv",       "ffn_conv")?,
            }))?,
        })
    }

    fn attach(&self, w: &Weights<Weight>, target: DraftTarget) -> Result<Option<Drafting>, Error> {
        let [embed, head] = target.tables(self.hidden)?;
        let vocab = embed.rows().max(head.rows());
        if w.embed.iter().chain(&w.head).any(|own| own.rows() != vocab) {
            return Err(wrong_target(format!(
                "a vocabulary of {} tokens, and the model's has {vocab}",
                self.vocab
            )));
        }
        let embed = w.embed.as_ref().unwrap_or(embed);
        let head = w.head.as_ref().unwrap_or(head);
        let linking = self.links.zip(w.links.as_ref()).map(|(links, w)| links.linking(w, vocab));
        let linking = linking.transpose()?.map(Arc::new);
        for &layer in &self.target_layers {
            target.require(Tap::Block(layer), self.hidden)?;
        }
        if self.mask_token >= embed.rows() {
            return Err(wrong_target(format!("a vocabulary that has the token {}", self.mask_token)));
        }
        let extended = target.graph.extended(target.apart, |target| {
            let streams = self.target_layers.iter().filter_map(|&layer| target.tapped(Tap::Block(layer)));
            let features = streams.reduce(Value::concat).expect("there is a target layer");
            let mixed = features.tapped(Tap::Named("drafter_input_concat")).matmul(&w.fc);
            let context = mixed.tapped(Tap::Named("drafter_fc_out")).rms_norm(&w.context_norm, self.eps);
            for b in &w.blocks {
                let [_, k, v] = self.project(context, b, &w.rope);
                target.builder.kv_cache(k, v);
            }
        });
        let scale = self.embedding_scale.or(embedding_scale(target.architecture, self.hidden));
        let draft = Graph::build(|g| {
            let kv_caches = g.kv_caches_of(&extended).split_off(target.graph.kv_caches().len());
            let mut x = g.embed(embed) * scale.unwrap_or(1.0);
            for (i, b) in w.blocks.iter().enumerate() {
                x += conv::around(b.attn_conv.as_ref(), x.rms_norm(&b.attn_norm, self.eps), |h| {
                    let [q, k, v] = self.project(h, b, &w.rope);
                    b.projections.out.apply(q.attend(g.append(kv_caches[i], k, v), self.masks[i]))
                });
                let h = x.rms_norm(&b.ffn_norm, self.eps);
                x += conv::around(b.ffn_conv.as_ref(), h, |h| b.ffn.apply(h, Gating::SILU));
                g.tap(Tap::Block(i), x);
            }
            let normed = x.rms_norm(&w.norm, self.eps).tapped(Tap::Named("drafter_final_norm_out"));
            let rows = normed.output_rows();
            if let Some(links) = &w.links {
                g.tap(LINK_STATE, links.state(rows));
            }
            // The Markov bias is added to the head's own logits.
            if self.markov().is_some() {
                return rows.matmul(head);
            }
            let logits = rows.matmul(head) * self.logit_scale;
            self.soft_cap.map_or(logits, |cap| logits.soft_cap(cap))
        });
        // A mutual row sees its whole block, which must then lie within the window.
        let reach = |mask: &Mask| {
            if let Mask::Window(window) = mask
                && self.mutual
            {
                *window
            } else {
                MAX_BLOCK
            }
        };
        let rows = self.masks.iter().map(reach).fold(self.block, usize::min);
        let style = DraftStyle::Block(BlockStyle {
            mask_token: self.mask_token as u32,
            rows,
            mutual: self.mutual,
            is_shifted: matches!(self.markov(), Some(LinkKind::Markov { is_shifted: true, .. })),
            linking,
        });
        Ok(Some(Drafting { target: extended, draft, style }))
    }
}

impl DFlash {
    fn markov(&self) -> Option<LinkKind> {
        self.links.map(|links| links.kind).filter(|kind| matches!(kind, LinkKind::Markov { .. }))
    }

    fn project<'g>(&self, h: Value<'g>, b: &Block<Weight>, rope: &Rope) -> [Value<'g>; 3] {
        let (q, k, v) = b.projections.apply(h);
        [
            q.heads(self.heads.q).rms_norm(&b.q_norm, self.eps).rope(rope),
            k.heads(self.heads.kv).rms_norm(&b.k_norm, self.eps).rope(rope),
            v.heads(self.heads.kv),
        ]
    }
}

/// Gemma scales its embeddings, and its drafters were trained on those.
pub fn embedding_scale(architecture: &str, hidden: usize) -> Option<f32> {
    architecture.starts_with("gemma").then(|| (hidden as f32).sqrt())
}

fn masks(k: &mut Keys, layers: usize, causal: bool) -> Result<Vec<Mask>, Error> {
    let full = if causal { Mask::Causal } else { Mask::Whole };
    const WINDOW: (&str, &str) = ("dflash_config.swa_window_size", windows::SIZE.1);
    let mut slides = Trunk::kinds(k, "sliding_attention", windows::PATTERN, layers)?.unwrap_or_default();
    if k.is_on("dflash_config.use_swa")? {
        slides = vec![true; layers];
    }
    k.respell(WINDOW.0, "sliding_window");
    k.pass_over(WINDOW.0, WINDOW.1);
    if !slides.contains(&true) {
        return Ok(vec![full; layers]);
    }
    let window = k.count(WINDOW.0, WINDOW.1, None, u32::MAX as usize)?;
    Ok(k.record(windows::PATTERN, slides)
        .into_iter()
        .map(|slide| if slide { Mask::Window(window) } else { full })
        .collect())
}

/// A GGUF file counts them from 1.
fn target_layers(k: &mut Keys) -> Result<Vec<usize>, Error> {
    const KEYS: (&str, &str) = ("dflash_config.target_layer_ids", "target_layers");
    let given: Vec<usize> = k.peek(KEYS.0, KEYS.1)?.ok_or_else(|| k.missing(KEYS.0, KEYS.1))?;
    let first = usize::from(k.is_gguf());
    if !(1..=MAX_LAYERS).contains(&given.len()) || given.iter().any(|id| !(first..MAX_LAYERS).contains(id)) {
        return Err(k.invalid(
            KEYS.0,
            KEYS.1,
            format!("{given:?}"),
            format!("some layers, counted from {first}"),
        ));
    }
    let layers: Vec<usize> = given.into_iter().map(|id| id - first).collect();
    k.record(KEYS.1, layers.iter().map(|layer| layer + 1).collect::<Vec<_>>());
    Ok(layers)
}
