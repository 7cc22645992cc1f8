//! The settings, from either file. The defaults are those of transformers.

use crate::Error;
use crate::blocks::{DeepSeekFfn, Trunk, count_further_layers};
use crate::heads::Heads;
use crate::keys::Keys;
use crate::rope::RopeSettings;

pub struct Glm4Moe {
    /// Its layers leave out the draft blocks.
    pub trunk: Trunk,
    pub draft_blocks: usize,
    pub heads: Heads,
    pub rope: RopeSettings,
    pub attention_bias: bool,
    /// Whether queries and keys are normalised.
    pub normed: bool,
    pub ffn: DeepSeekFfn,
}

pub fn config(k: &mut Keys) -> Result<Glm4Moe, Error> {
    k.assume("rms_norm_eps", 1e-5);
    k.assume("first_k_dense_replace", 1);
    let mut trunk = Trunk::read(k, 131_072)?;
    let draft_blocks = count_further_layers(k, &mut trunk)?;
    let heads = Heads::read(k, trunk.hidden, Some(8))?;
    Ok(Glm4Moe {
        trunk,
        draft_blocks,
        heads,
        rope: RopeSettings::partial(k, heads.dim, heads.dim / 2, trunk.context)?,
        attention_bias: k.is_on("attention_bias")?,
        normed: k.is_on("use_qk_norm")?
            || k.stored_names().iter().any(|name| name.ends_with("attn_q_norm.weight")),
        ffn: DeepSeekFfn::read(k)?,
    })
}
