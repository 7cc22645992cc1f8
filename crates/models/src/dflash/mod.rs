//! DFlash: a few Qwen3 layers fill a block of masks in one step. Their keys and values for the past come from the
//! target's residual streams, and not from layers of their own.

use hf2q_graph::{Graph, Mask, Pairs, Rope, Tap, Value, Weight};

use crate::Error;
use crate::blocks::{Gating, Mlp, Projections, Trunk, Variation, windows};
use crate::class::Class;
use crate::drafting::{DraftStyle, DraftTarget, DrafterFamily, Drafting, wrong_target};
use crate::heads::Heads;
use crate::keys::{Keys, MAX_LAYERS, MAX_WIDTH};
use crate::outline::Outline;
use crate::rope::RopeSettings;
use crate::spec::TensorRole::{Matrix, Norm};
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
}

pub struct Weights<W> {
    rope: Rope,
    fc: W,
    context_norm: W,
    blocks: Vec<Block<W>>,
    norm: W,
}

struct Block<W> {
    attn_norm: W,
    projections: Projections<W>,
    q_norm: W,
    k_norm: W,
    ffn_norm: W,
    ffn: Mlp<W>,
}

/// Some relatives share its architecture's name, and would be computed wrongly.
pub fn refuse_relatives<'a>(names: impl IntoIterator<Item = &'a str>) -> Result<(), Error> {
    let marks = [("DFlash2", ["DFlash2", "selector_"]), ("DSpark", ["DSpark", "markov_"])];
    for name in names {
        if let Some((relative, _)) =
            marks.iter().find(|(_, marks)| marks.iter().any(|mark| name.contains(mark)))
        {
            return Err(Error::unsupported(format!("the {relative} way of drafting")));
        }
    }
    Ok(())
}

impl DrafterFamily for DFlash {
    const CLASSES: &'static [Class] =
        &[Class { name: "DFlashDraftModel", model_type: "dflash", architecture: "dflash" }];
    type Weights<W> = Weights<W>;

    fn config(k: &mut Keys) -> Result<Self, Error> {
        refuse_relatives(k.stored_names())?;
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
        let causal = k.optional("is_causal", "attention.causal")?;
        Ok(Self {
            hidden,
            heads,
            ffn: k.count("intermediate_size", "feed_forward_length", None, MAX_WIDTH)?,
            eps: k.get_or("rms_norm_eps", "attention.layer_norm_rms_epsilon", 1e-6)?,
            vocab: k.config_only("vocab_size")?.unwrap_or(0),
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
        Ok(Weights {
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
            }))?,
        })
    }

    fn attach(&self, w: &Weights<Weight>, target: DraftTarget) -> Result<Option<Drafting>, Error> {
        let [embed, head] = target.tables(self.hidden)?;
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
                let [q, k, v] = self.project(x.rms_norm(&b.attn_norm, self.eps), b, &w.rope);
                x += b.projections.out.apply(q.attend(g.append(kv_caches[i], k, v), self.masks[i]));
                x += b.ffn.apply(x.rms_norm(&b.ffn_norm, self.eps), Gating::SILU);
                g.tap(Tap::Block(i), x);
            }
            let normed = x.rms_norm(&w.norm, self.eps).tapped(Tap::Named("drafter_final_norm_out"));
            let logits = normed.output_rows().matmul(head) * self.logit_scale;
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
        let style = DraftStyle::Block { mask_token: self.mask_token as u32, rows, mutual: self.mutual };
        Ok(Some(Drafting { target: extended, draft, style }))
    }
}

impl DFlash {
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
