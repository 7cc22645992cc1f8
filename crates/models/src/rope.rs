//! A rope's settings, and the frequencies that they come to. transformers is the reference.

use std::f64::consts::TAU;
use std::iter::zip;

use hf2q_graph::{Pairs, Rope};

use crate::Error;
use crate::keys::Keys;
use crate::tensors::Tensors;

const TYPE: &str = "rope.scaling.type";
const SHARE: &str = "rope_parameters.partial_rotary_factor";
pub const CHANNELS: &str = "rope.dimension_count";
/// What multiplies the gain that the kind of scaling gives.
pub const GAIN: &str = "rope.scaling.attn_factor";
/// The whole gain, in files of earlier versions of hf2q. llama.cpp's converter also writes a config's `attn_factor`
/// here, which neither transformers nor llama.cpp applies.
pub const YARN_GAIN: &str = "rope.scaling.yarn_attn_factor";
/// A family whose files have this setting records it before it reads its rope. It lowers YaRN's usual gain.
pub const YARN_DAMPING: (&str, &str) = ("rope_parameters.mscale_all_dim", "rope.scaling.yarn_log_multiplier");
pub const FACTOR: (&str, &str) = ("rope_parameters.factor", "rope.scaling.factor");
pub const ORIGINAL: (&str, &str) =
    ("rope_parameters.original_max_position_embeddings", "rope.scaling.original_context_length");

#[derive(Debug)]
pub struct RopeSettings {
    scaled: Rope,
    /// Llama 3's scaling, which a GGUF file holds as a tensor of divisors and not as keys.
    divisors: Option<Vec<f32>>,
    yarn_factor: Option<f32>,
}

impl RopeSettings {
    /// A rope over all `channels` of a head, in a model trained on `context` tokens.
    pub fn read(k: &mut Keys, pairs: Pairs, channels: usize, context: usize) -> Result<RopeSettings, Error> {
        let share = k.config_only::<f32>(SHARE)?.unwrap_or(1.0);
        if k.get_or("head_dim", CHANNELS, channels)? != channels || share != 1.0 {
            return Err(Error::unsupported("a rope over only a part of each head"));
        }
        let base = Self::base(k)?;
        Self::scaled(k, pairs, channels, base, context)
    }

    /// A rope over the first channels of each head: `usual` many, unless the settings say otherwise.
    pub fn partial(
        k: &mut Keys,
        head_dim: usize,
        usual: usize,
        context: usize,
    ) -> Result<RopeSettings, Error> {
        let channels = Self::turned_channels(k, head_dim, usual)?;
        let base = Self::base(k)?;
        Self::scaled(k, Pairs::Halves, channels, base, context)
    }

    /// How many channels [`RopeSettings::partial`] turns.
    pub fn turned_channels(k: &mut Keys, head_dim: usize, usual: usize) -> Result<usize, Error> {
        let given = k.config_only::<f32>(SHARE)?.map(|share| (head_dim as f32 * share) as usize);
        let given = given.or(k.gguf_only(CHANNELS)?);
        Self::channels(k, SHARE, given.unwrap_or(usual), head_dim)
    }

    /// Checks and records how many channels turn. `config` is the setting that they follow from.
    pub fn channels(k: &mut Keys, config: &str, channels: usize, head_dim: usize) -> Result<usize, Error> {
        if !(2..=head_dim).contains(&channels) || !channels.is_multiple_of(2) {
            let expected = format!("an even number of channels from 2 to {head_dim}");
            return Err(k.invalid(config, CHANNELS, format!("{channels} channels"), expected));
        }
        Ok(k.record(CHANNELS, channels))
    }

    pub fn base(k: &mut Keys) -> Result<f32, Error> {
        k.get_or("rope_parameters.rope_theta", "rope.freq_base", 10_000.0)
    }

    /// A rope that no setting scales. A GGUF file holds its `divisors`, if it has any.
    pub fn fixed(rope: Rope, divisors: Option<Vec<f32>>) -> RopeSettings {
        RopeSettings { scaled: rope, divisors, yarn_factor: None }
    }

    /// A rope with the scaling that the settings name.
    pub fn scaled(
        k: &mut Keys,
        pairs: Pairs,
        channels: usize,
        base: f32,
        context: usize,
    ) -> Result<RopeSettings, Error> {
        let mut settings = Self::stretched(k, pairs, channels, base, context)?;
        if let Some(factor) = settings.yarn_factor {
            let damping = yarn_mscale(factor, k.recorded(YARN_DAMPING.1).unwrap_or(0.0));
            settings.scaled.gain = yarn_gain(k, factor, (yarn_mscale(factor, 1.0) / damping) as f32)?;
        }
        settings.with_stored_gain(k)
    }

    /// DeepSeek's rope, and a factor for the scores. With `mscale_all_dim`, YaRN sharpens all of a score and not
    /// only its turned channels.
    pub fn with_score_factor(
        k: &mut Keys,
        channels: usize,
        context: usize,
    ) -> Result<(RopeSettings, f32), Error> {
        let base = Self::base(k)?;
        let mut settings = Self::stretched(k, Pairs::Adjacent, channels, base, context)?;
        // For this architecture a GGUF file has a tenth of the setting.
        let mut tenth = k.peek::<f32>(YARN_DAMPING.0, YARN_DAMPING.1)?;
        if let Some(given) = k.raw(YARN_DAMPING.0).as_f64() {
            tenth = Some((0.1 * given) as f32);
        }
        let strength = tenth.map_or(0.0, |tenth| 10.0 * k.record(YARN_DAMPING.1, tenth));
        if let Some(factor) = settings.yarn_factor {
            let usual = if strength == 0.0 { yarn_mscale(factor, 1.0) as f32 } else { 1.0 };
            settings.scaled.gain = yarn_gain(k, factor, usual)?;
        }
        let sharpening = yarn_mscale(k.recorded(FACTOR.1).unwrap_or(1.0), strength);
        Ok((settings.with_stored_gain(k)?, sharpening.powi(2) as f32))
    }

    fn with_stored_gain(mut self, k: &mut Keys) -> Result<RopeSettings, Error> {
        if let Some(gain) = k.gguf_only::<f32>(GAIN)? {
            self.scaled.gain *= k.record(GAIN, gain);
        }
        Ok(self)
    }

    /// As [`RopeSettings::scaled`], where only the frequencies change, and attention is not sharpened.
    pub fn stretched(
        k: &mut Keys,
        pairs: Pairs,
        channels: usize,
        base: f32,
        context: usize,
    ) -> Result<RopeSettings, Error> {
        let mut settings = RopeSettings::fixed(Rope::new(pairs, channels, base), None);
        let rope = &mut settings.scaled;

        // A GGUF file may give a factor and no type, and the oldest have another name for it.
        let stored = k.gguf_only(FACTOR.1)?.or(k.gguf_only("rope.scale_linear")?);
        let kind = k.peek::<String>("rope_parameters.rope_type", TYPE)?;
        match kind.map(|kind| kind.to_lowercase()).as_deref() {
            Some("default" | "none") => {}
            None if stored.is_none() => {}
            None | Some("linear") => {
                if let Some(factor) =
                    stored.or(k.config_only(FACTOR.0)?).filter(|factor: &f32| *factor != 0.0)
                {
                    k.record(TYPE, "linear".to_owned());
                    k.record(FACTOR.1, factor);
                    for frequency in rope.frequencies.iter_mut() {
                        *frequency /= factor;
                    }
                }
            }
            Some("yarn") => settings.yarn_factor = Some(stretch_by_yarn(k, rope, base, context)?),
            Some("llama3") if !k.is_gguf() => settings.divisors = Some(llama3_divisors(k, rope, context)?),
            Some(other) => return Err(Error::unsupported(format!("the rope scaling {other:?}"))),
        }
        Ok(settings)
    }

    /// Deals the pairs in turn among three axes: time, height and width. Each of the last two gets as many as
    /// its section says. A text token has the same position on all three, which is the ordinary rope.
    pub fn on_three_axes(mut self, k: &mut Keys, usual: [usize; 3]) -> Result<RopeSettings, Error> {
        const SECTIONS: &str = "rope.dimension_sections";
        let given = k.peek("rope_parameters.mrope_section", SECTIONS)?;
        // This is Ollama's name for them.
        let mut sections: Vec<usize> = given.or(k.gguf_only("rope.mrope_section")?).unwrap_or(usual.into());
        sections.resize(4, 0);
        let axis = |pair: usize| if pair < 3 * sections[pair % 3] { (pair % 3) as u8 } else { 0 };
        self.scaled.axes = (0..self.scaled.frequencies.len()).map(axis).collect();
        k.record(SECTIONS, sections);
        Ok(self)
    }

    /// Claims the tensor of divisors, if there is one, and gives the finished rope.
    pub fn resolve<W>(&self, t: &mut Tensors<W>) -> Result<Rope, Error> {
        // Old checkpoints saved the frequencies, which follow from the config.
        t.skip(".rotary_emb.inv_freq");
        let mut rope = self.scaled.clone();
        let divisors = t.computed("rope_freqs", rope.frequencies.len(), self.divisors.as_deref())?;
        for (frequency, divisor) in zip(&mut rope.frequencies, divisors.unwrap_or_default()) {
            *frequency /= divisor;
        }
        finite(rope)
    }
}

pub fn finite(rope: Rope) -> Result<Rope, Error> {
    if !rope.frequencies.iter().chain([&rope.gain]).all(|x| x.is_finite()) {
        return Err(Error::unsupported("rope settings that give an infinite or undefined frequency"));
    }
    Ok(rope)
}

/// Slow pairs are stretched by the whole factor, fast ones not at all, and those between by a blend.
///
/// The bytes must be the converter's, so each step rounds as PyTorch's does: there, a number
/// divided by a tensor is the number times the tensor's reciprocal.
fn llama3_divisors(k: &Keys, rope: &Rope, context: usize) -> Result<Vec<f32>, Error> {
    let setting = |name, default: f32| k.config_only(name).map(|value| value.unwrap_or(default));
    let factor = setting(FACTOR.0, 8.0)?;
    let low = setting("rope_parameters.low_freq_factor", 1.0)?;
    let high = setting("rope_parameters.high_freq_factor", 4.0)?;
    let original = setting(ORIGINAL.0, context as f32)?;
    let divisor = |frequency: &f32| match frequency.recip() * TAU as f32 {
        wavelength if wavelength < original / high => 1.0,
        wavelength if wavelength > original / low => factor,
        wavelength => {
            let blend = (wavelength.recip() * original - low) / (high - low);
            ((1.0 - blend) / factor + blend).recip()
        }
    };
    Ok(rope.frequencies.iter().map(divisor).collect())
}

/// YaRN blends by the pair's index, between the pair that turns `beta_fast` times over the original
/// context and the one that turns `beta_slow` times. Gives the factor.
fn stretch_by_yarn(k: &mut Keys, rope: &mut Rope, base: f32, context: usize) -> Result<f32, Error> {
    if k.gguf_only::<f32>("rope.scaling.yarn_ext_factor")?.is_some_and(|mix| mix != 1.0) {
        return Err(Error::unsupported("YaRN with an extrapolation factor"));
    }
    k.record(TYPE, "yarn".to_owned());
    let original = k.count(ORIGINAL.0, ORIGINAL.1, Some(context), u32::MAX as usize)?;
    let factor = k.get_or(FACTOR.0, FACTOR.1, context as f32 / original as f32)?;
    let truncate = k.optional("rope_parameters.truncate", "rope.scaling.yarn_truncate")?.unwrap_or(true);

    let channels = 2.0 * rope.frequencies.len() as f64;
    let mut pair_that_turns = |name: &str, default: f32| -> Result<f64, Error> {
        let turns = k.optional(&format!("rope_parameters.{name}"), &format!("rope.scaling.yarn_{name}"))?;
        let turns = f64::from(turns.filter(|turns| *turns != 0.0).unwrap_or(default));
        Ok(channels * (original as f64 / (turns * TAU)).ln() / (2.0 * f64::from(base).ln()))
    };
    let first = pair_that_turns("beta_fast", 32.0)?;
    let last = pair_that_turns("beta_slow", 1.0)?;
    let (first, last) = if truncate { (first.floor(), last.ceil()) } else { (first, last) };
    let first = first.max(0.0);
    let last = last.min(channels - 1.0);
    let span = if last == first { 0.001 } else { last - first };
    for (pair, frequency) in rope.frequencies.iter_mut().enumerate() {
        let stretched = ((pair as f64 - first) / span).clamp(0.0, 1.0) as f32;
        *frequency = *frequency / factor * stretched + *frequency * (1.0 - stretched);
    }
    Ok(factor)
}

fn yarn_mscale(factor: f32, strength: f32) -> f64 {
    1.0 + 0.1 * f64::from(strength) * f64::from(factor.max(1.0)).ln()
}

/// YaRN also sharpens attention. A config's own gain is recorded as a multiple of the `usual` one, which llama.cpp obeys.
fn yarn_gain(k: &mut Keys, factor: f32, usual: f32) -> Result<f32, Error> {
    let gain = |strength: f32| yarn_mscale(factor, strength);
    if k.is_own_file() {
        return Ok(k.optional("", YARN_GAIN)?.unwrap_or(usual));
    }
    let strength =
        |name| k.config_only::<f32>(name).map(|strength| strength.filter(|strength| *strength != 0.0));
    let own = strength("rope_parameters.mscale")?;
    let shared = strength(YARN_DAMPING.0)?;
    let implied = match (own, shared) {
        (Some(own), Some(shared)) => Some((gain(own) / gain(shared)) as f32),
        _ => None,
    };
    let unstated = if k.is_gguf() { usual } else { gain(1.0) as f32 };
    let given = k.config_only("rope_parameters.attention_factor")?.or(implied).unwrap_or(unstated);
    if given != usual {
        k.record(GAIN, given / usual);
    }
    Ok(given)
}
