//! An MTP block: one attention layer that reads a token beside the model's state at the token before.
//! Its entry for that pair has the token's index, so a page depends on no token after it.

use hf2q_graph::{Graph, Key, KvCache, Mask, Tap, Value, Weight};

use super::attention::SelfAttention;
use super::decoder::Layer;
use super::latent_attention::LatentAttention;
use super::rms_norm::RmsNorm;
use super::trunk::{NORMED, Trunk};
use crate::Error;
use crate::class::Class;
use crate::drafting::{DraftStyle, DraftTarget, DrafterFamily, Drafting, NEXT_STATE};
use crate::family::Family;
use crate::keys::{Keys, MAX_LAYERS};
use crate::origin::Map;
use crate::outline::Outline;
use crate::spec::TensorRole::{Matrix, Norm};
use crate::tensors::Tensors;

/// How many blocks follow the layers. A GGUF file counts them among its layers, and `trunk` stops doing so.
///
/// A checkpoint's tensors decide, since fine-tunes drop the block and keep the `setting`, or the reverse.
/// `block_of` gives the number of the block that holds a tensor.
pub fn count_draft_blocks(
    k: &mut Keys,
    trunk: &mut Trunk,
    setting: &str,
    block_of: impl Fn(&str) -> Option<u16>,
) -> Result<usize, Error> {
    const KEY: &str = "nextn_predict_layers";
    let declared = k.peek(setting, KEY)?.unwrap_or(0);
    let count = |names: &[&str]| {
        names.iter().filter_map(|name| block_of(name)).max().map_or(0, |last| usize::from(last) + 1)
    };
    let found = k.tensor_names().map(count);
    if found == Some(0) && declared > 0 {
        tracing::warn!(
            "the config declares an MTP block, but its tensors are not there: the file will have no draft layer"
        );
    }
    let blocks = found.unwrap_or(declared);
    let most = if k.is_gguf() { trunk.layers - 1 } else { MAX_LAYERS - trunk.layers };
    if blocks > most {
        return Err(k.invalid(setting, KEY, blocks, format!("at most {most}")));
    }
    if k.is_gguf() {
        trunk.layers -= blocks;
    }
    if blocks > 0 {
        k.record("block_count", trunk.layers + blocks);
        k.record(KEY, blocks);
    }
    Ok(blocks)
}

/// [`count_draft_blocks`], where a checkpoint has them as further layers.
pub fn count_further_layers(k: &mut Keys, trunk: &mut Trunk) -> Result<usize, Error> {
    k.respell("num_nextn_predict_layers", "num_mtp_layers");
    let layers = trunk.layers as u16;
    let block_of = |tensor: &str| {
        tensor.split_once("layers.")?.1.split_once('.')?.0.parse::<u16>().ok()?.checked_sub(layers)
    };
    count_draft_blocks(k, trunk, "num_nextn_predict_layers", block_of)
}

/// Where a checkpoint keeps a block.
pub struct DraftNames {
    /// The module of its layer, and that of the other tensors.
    pub modules: [String; 2],
    pub join: &'static str,
    pub token_norm: &'static str,
    pub state_norm: &'static str,
    pub norm: &'static str,
    pub output: &'static str,
    /// What is done to the gains.
    pub map: Map,
    /// Whether it has an embedding and an output head, if there is only a config to say so.
    pub has_tables: bool,
}

impl DraftNames {
    /// For a block that is a further layer, of this number.
    pub fn of_layer(layer: usize) -> Self {
        let module = format!("model.layers.{layer}");
        DraftNames {
            modules: [module.clone(), module],
            join: "eh_proj",
            token_norm: "enorm",
            state_norm: "hnorm",
            norm: "shared_head.norm",
            output: "shared_head.head",
            map: Map::Keep,
            has_tables: true,
        }
    }
}

pub enum DraftAttention<W> {
    Plain(SelfAttention<W>),
    Latent(LatentAttention<W>),
}

impl<W> From<SelfAttention<W>> for DraftAttention<W> {
    fn from(mut attention: SelfAttention<W>) -> Self {
        attention.mask = Mask::PastFirst;
        Self::Plain(attention)
    }
}

impl<W> From<LatentAttention<W>> for DraftAttention<W> {
    fn from(mut attention: LatentAttention<W>) -> Self {
        attention.mask = Mask::PastFirst;
        Self::Latent(attention)
    }
}

impl DraftAttention<Weight> {
    /// Appends to `cache`, or else to a new one.
    fn apply<'g>(&self, h: Value<'g>, cache: Option<KvCache>) -> Value<'g> {
        let g = h.builder();
        match (self, cache) {
            (Self::Plain(attention), None) => attention.apply(h),
            (Self::Plain(attention), Some(cache)) => {
                attention.apply_with(h, None, |k, v| g.append(cache, k, v))
            }
            (Self::Latent(attention), None) => attention.apply(h),
            (Self::Latent(attention), Some(cache)) => {
                attention.apply_with(h, |both| g.append(cache, both, both))
            }
        }
    }
}

pub struct DraftBlock<W> {
    token_norm: RmsNorm<W>,
    state_norm: RmsNorm<W>,
    join: W,
    layer: Layer<W, DraftAttention<W>>,
    norm: RmsNorm<W>,
    /// Without these two, it uses the model's.
    embed: Option<W>,
    output: Option<W>,
}

impl<W> DraftBlock<W> {
    /// The block of this `number`. `None` if the file has left it out, or it is only a layer.
    pub fn describe<M: Into<DraftAttention<W>>>(
        t: &mut Tensors<W>,
        trunk: Trunk,
        number: usize,
        names: &DraftNames,
        layer: impl FnOnce(&mut Tensors<W>) -> Result<Layer<W, M>, Error>,
    ) -> Result<Option<Self>, Error> {
        let Trunk { hidden: d, vocab, eps, .. } = trunk;
        let index = trunk.layers + number;
        let [own, shared] = &names.modules;
        // Some tools strip the block from a GGUF file and leave its count.
        if !t.within(index, own, "blk", |t| t.has_form(&t.spec("", "attn_norm", [d], Norm), true)) {
            return Ok(None);
        }
        let Layer { mixer, ffn, before, after } = t.within(index, own, "blk", layer)?;
        let layer = Layer { mixer: mixer.into(), ffn, before, after };
        // Tensors that all the blocks share go with the first.
        if number > 0 && own != shared {
            return Ok(None);
        }
        let head_norm = t.within(index, shared, "blk", |t| {
            t.claim_if_there(t.spec(names.norm, "nextn.shared_head_norm", [d], Norm).mapped(names.map), true)
        })?;
        let gain = match head_norm {
            Some(gain) => gain,
            None => t.borrow(t.spec("model.norm", "output_norm", [d], Norm))?,
        };
        t.within(index, shared, "blk", |t| {
            let embed = t.spec("embed_tokens", "nextn.embed_tokens", [vocab, d], Matrix);
            let output = t.spec(names.output, "nextn.shared_head_head", [vocab, d], Matrix);
            Ok(Some(DraftBlock {
                layer,
                join: t.weight(names.join, "nextn.eh_proj", [d, 2 * d], Matrix)?,
                token_norm: RmsNorm::claim(t, [names.token_norm, "nextn.enorm"], d, names.map, eps)?,
                state_norm: RmsNorm::claim(t, [names.state_norm, "nextn.hnorm"], d, names.map, eps)?,
                norm: RmsNorm { gain, eps },
                embed: t.claim_if_there(embed, names.has_tables)?,
                output: t.claim_if_there(output, names.has_tables)?,
            }))
        })
    }
}

impl DraftBlock<Weight> {
    fn attach(&self, target: DraftTarget) -> Result<Drafting, Error> {
        let hidden = self.join.rows();
        let [embed, output] = target.tables(hidden)?;
        target.require(Tap::Embedding, hidden)?;
        target.require(NORMED, hidden)?;
        let extended = target.graph.extended(target.apart, |target| {
            let g = target.builder;
            let [e, h] = [Tap::Embedding, NORMED].map(|tap| target.tapped(tap).expect("required"));
            let e = self.embed.as_ref().map_or(e, |own| g.look_up(own, Key::Token));
            // Only the keys and values survive pruning.
            self.link(e, h.previous(), None);
        });
        let draft = Graph::build(|g| {
            let cache = g.kv_caches_of(&extended)[target.graph.kv_caches().len()];
            let h = g.input(hidden).tapped(Tap::Named("input_hidden"));
            let e =
                g.look_up(self.embed.as_ref().unwrap_or(embed), Key::Token).tapped(Tap::Named("input_embed"));
            let next = self.link(e, h, Some(cache)).output_rows().tapped(NEXT_STATE);
            next.matmul(self.output.as_ref().unwrap_or(output))
        });
        Ok(Drafting { target: extended, draft, style: DraftStyle::Chain { state: NORMED, advances: true } })
    }

    fn link<'g>(&self, e: Value<'g>, h: Value<'g>, cache: Option<KvCache>) -> Value<'g> {
        let Layer { mixer, ffn, before: [mixer_norm, ffn_norm], .. } = &self.layer;
        let normed = |x: Value<'g>, norm: &RmsNorm<Weight>, name| norm.apply(x).tapped(Tap::Named(name));
        let pair = normed(e, &self.token_norm, "enorm_out").concat(normed(h, &self.state_norm, "hnorm_out"));
        let mut x = pair.matmul(&self.join).tapped(Tap::Named("eh_proj_out"));
        x += mixer.apply(normed(x, mixer_norm, "attn_norm_out"), cache).tapped(Tap::Named("attn_out"));
        x += ffn.apply(normed(x, ffn_norm, "post_attn_norm_out"));
        normed(x.tapped(Tap::Named("ffn_out")), &self.norm, "shared_head_norm_out")
    }
}

/// A family whose files may hold an MTP block.
pub trait HasDraftBlock: Family {
    /// The first block, which is the one that drafts.
    fn draft_block<W>(&self, t: &mut Tensors<W>) -> Result<Option<DraftBlock<W>>, Error>;
}

/// Such a family's block, as its drafter.
pub struct MtpHead<F>(F);

impl<F: HasDraftBlock> DrafterFamily for MtpHead<F> {
    const CLASSES: &'static [Class] = &[];
    type Weights<W> = Option<DraftBlock<W>>;

    fn config(keys: &mut Keys) -> Result<Self, Error> {
        F::config(keys).map(Self)
    }

    fn outline(&self) -> Outline {
        self.0.outline()
    }

    fn weights<W>(&self, t: &mut Tensors<W>) -> Result<Self::Weights<W>, Error> {
        // The rest of the file is the model's.
        t.skip("");
        self.0.draft_block(t)
    }

    fn attach(&self, block: &Self::Weights<Weight>, target: DraftTarget) -> Result<Option<Drafting>, Error> {
        block.as_ref().map(|block| block.attach(target)).transpose()
    }
}
