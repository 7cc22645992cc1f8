//! LongRoPE: each frequency has one divisor for the original context, and another for longer ones.
//!
//! A model whose context is the longer uses those for every prompt, so that no key in a KV cache goes stale.

use std::iter::zip;

use hf2q_graph::{Pairs, Rope};

use crate::Error;
use crate::keys::Keys;
use crate::rope::{self, FACTOR, GAIN, ORIGINAL, RopeSettings};
use crate::tensors::Tensors;

pub struct LongRope {
    plain: Rope,
    /// A config's divisors, the short ones first. A GGUF file holds them as tensors.
    divisors: [Option<Vec<f32>>; 2],
    is_long: bool,
}

impl LongRope {
    pub fn read(k: &mut Keys, head_dim: usize, context: usize) -> Result<LongRope, Error> {
        let channels = RopeSettings::turned_channels(k, head_dim, head_dim)?;
        let mut plain = Rope::new(Pairs::Halves, channels, RopeSettings::base(k)?);
        k.assume(ORIGINAL.0, 4096);
        let original = k.count(ORIGINAL.0, ORIGINAL.1, Some(context), u32::MAX as usize)?;
        let mut divisors = [None, None];
        match k.peek::<String>("rope_parameters.rope_type", "rope.scaling.type")?.as_deref() {
            None | Some("default" | "none") if !k.is_gguf() => {}
            None | Some("none" | "longrope") if k.is_gguf() => {
                plain.gain = k.optional("", GAIN)?.unwrap_or(1.0)
            }
            // The first checkpoints called it by the other two names.
            Some("longrope" | "su" | "yarn") if !k.is_gguf() => {
                divisors = [Some(listed(k, "short", channels / 2)?), Some(listed(k, "long", channels / 2)?)];
                let gain = gain(k, context, original)?;
                plain.gain = k.record(GAIN, gain);
            }
            other => {
                return Err(Error::unsupported(format!("the rope scaling {:?}", other.unwrap_or_default())));
            }
        }
        Ok(LongRope { plain, divisors, is_long: context > original })
    }

    pub fn resolve<W>(&self, t: &mut Tensors<W>) -> Result<Rope, Error> {
        let mut rope = self.plain.clone();
        let pairs = rope.frequencies.len();
        let short = t.computed("rope_factors_short", pairs, self.divisors[0].as_deref())?;
        let long = t.computed("rope_factors_long", pairs, self.divisors[1].as_deref())?;
        let divisors = if self.is_long { long } else { short };
        for (frequency, divisor) in zip(&mut rope.frequencies, divisors.unwrap_or_default()) {
            *frequency /= divisor;
        }
        rope::finite(rope)
    }
}

fn listed(k: &Keys, kind: &str, pairs: usize) -> Result<Vec<f32>, Error> {
    let name = format!("rope_parameters.{kind}_factor");
    let divisors: Vec<f32> = k.config_only(&name)?.ok_or_else(|| k.missing(&name, ""))?;
    if divisors.len() != pairs {
        return Err(k.invalid(
            &name,
            "",
            format!("a list of {}", divisors.len()),
            format!("a list of {pairs}"),
        ));
    }
    Ok(divisors)
}

fn gain(k: &Keys, context: usize, original: usize) -> Result<f32, Error> {
    let stretch = k.config_only::<f32>(FACTOR.0)?.map_or(context as f64 / original as f64, f64::from);
    let usual = (1.0 + stretch.max(1.0).ln() / (original as f64).ln()).sqrt();
    Ok(k.config_only("rope_parameters.attention_factor")?.unwrap_or(usual as f32))
}
