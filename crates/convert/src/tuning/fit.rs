//! `--fit` and `--recipe`: the mix of types that has the least divergence within a size, and its file.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use hf2q_engine::{Compute, Engine, EngineOptions, Settings, Size, Speculation};
use hf2q_formats::{Error as FileError, atomic};
use hf2q_models::{Role, WeightSpec};
use hf2q_quant::BlockType;
use hf2q_tune::{Losses, Offer};
use serde::{Deserialize, Serialize};

use super::{Fit, Session};
use crate::model::Model;
use crate::plan::Plan;
use crate::recipe::{Mix, Recipe};
use crate::{Error, Preset, Result, Stage};

const VERSION: u32 = 1;
const MAX_RECIPE_BYTES: u64 = 64 << 20;
/// `auto` leaves room for this context, unless the model's own is shorter.
const USUAL_CONTEXT: usize = 32_768;

/// A recipe's file.
#[derive(Serialize, Deserialize)]
pub struct Saved {
    version: u32,
    /// It gives the types of the tensors that are not listed.
    preset: String,
    tensors: BTreeMap<String, Choice>,
}

#[derive(Serialize, Deserialize)]
struct Choice {
    shape: Vec<usize>,
    #[serde(rename = "type")]
    ty: String,
    /// The mean KL divergence that each type adds.
    #[serde(default)]
    losses: BTreeMap<String, f64>,
}

/// A recipe that has been read or found.
pub struct Fitted {
    pub preset: Preset,
    pub mix: Mix,
    saved: Saved,
}

/// Where the recipe of a model at this path goes.
pub fn recipe_path(model: &Path) -> PathBuf {
    model.with_extension("recipe.json")
}

/// From the narrowest. The lattice types need importances, which a table does not have. Those with short blocks
/// can be the best where a few inputs are far larger than the rest.
fn types_for(spec: &WeightSpec) -> Vec<BlockType> {
    use BlockType::*;
    match (spec.width().is_multiple_of(Q4K.block_len()), spec.role) {
        (false, _) => vec![Q4_0, IQ4NL, Q4_1, Q5_0, Q5_1, Q8_0],
        (true, Role::Embedding) => vec![Q2K, Q3K, IQ4XS, Q4K, Q5K, Q6K, Q8_0],
        (true, _) => vec![
            IQ2XXS, IQ2XS, IQ2S, Q2K, IQ3XXS, Q3K, IQ3S, IQ4XS, IQ4NL, Q4K, Q4_1, Q5_0, Q5K, Q5_1, Q6K, Q8_0,
        ],
    }
}

impl Fitted {
    pub fn read(path: &Path) -> Result<Fitted> {
        let (mut bytes, bad) =
            (Vec::new(), |reason: String| Error::BadRecipe { path: path.to_owned(), reason });
        let read =
            std::fs::File::open(path).and_then(|file| file.take(MAX_RECIPE_BYTES).read_to_end(&mut bytes));
        read.map_err(FileError::reading(path))?;
        let text = hf2q_formats::text::decode(&bytes).ok_or_else(|| bad("it is not UTF-8 text".into()))?;
        let saved: Saved = serde_json::from_str(&text).map_err(|error| bad(error.to_string()))?;
        if saved.version != VERSION {
            return Err(bad(format!("its version is {}, and this hf2q reads {VERSION}", saved.version)));
        }
        let preset = saved.preset.parse().ok().filter(|preset| Recipe::plain(*preset).quantizes());
        let preset = preset.ok_or_else(|| bad(format!("`{}` is no preset that quantizes", saved.preset)))?;
        let typed = |(name, choice): (&String, &Choice)| {
            let ty = choice.ty.parse().ok().filter(|ty| crate::recipe::is_encoded_from_values(*ty));
            Ok((name.clone(), ty.ok_or_else(|| bad(format!("`{}` is no type for `{name}`", choice.ty)))?))
        };
        Ok(Fitted { preset, mix: saved.tensors.iter().map(typed).collect::<Result<_>>()?, saved })
    }

    /// Refuses a model of another shape.
    pub fn check(&self, model: &Model) -> Result<()> {
        let shapes: BTreeMap<_, _> = model.specs().iter().map(|spec| (&spec.name, &spec.shape)).collect();
        let last_layer = |names: &mut dyn Iterator<Item = &String>| {
            names.filter_map(|name| name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok()).max()
        };
        let is_foreign = |(name, choice): &(&String, &Choice)| shapes.get(name) != Some(&&choice.shape);
        if let Some((name, _)) = self.saved.tensors.iter().find(is_foreign) {
            return Err(Error::ForeignRecipe { tensor: name.clone() });
        }
        let [own, listed] = [last_layer(&mut shapes.keys().copied()), last_layer(&mut self.mix.keys())];
        if own > listed {
            tracing::warn!(
                "the recipe leaves out the model's last blocks, which get the types of {}",
                self.preset
            );
        }
        Ok(())
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        Ok(atomic::write(path, &serde_json::to_vec_pretty(&self.saved).unwrap_or_default())?)
    }

    fn losses(&self) -> Losses {
        self.saved.tensors.iter().map(|(name, choice)| (name.clone(), choice.losses.clone())).collect()
    }
}

/// A search for a mix.
pub struct Fitting<'a> {
    pub model: &'a Model<'a>,
    /// It has the overrides, which stay as they are.
    pub recipe: Recipe<'a>,
    /// The size of the files that a plan gives.
    pub size_of: &'a dyn Fn(&Plan) -> Result<u64>,
}

impl Fitting<'_> {
    fn size(&self, preset: Preset, mix: &Mix) -> Result<u64> {
        (self.size_of)(&Plan::new(self.model, Recipe { preset, mix: Some(mix), ..self.recipe })?)
    }

    /// The tensors whose type is free.
    fn specs(&self) -> Result<Vec<&WeightSpec>> {
        let types = Recipe::plain(Preset::Q8_0).types(&self.model.description)?;
        let specs = self.model.specs().iter().zip(types).filter(|(_, ty)| *ty == Some(BlockType::Q8_0));
        Ok(specs.map(|(spec, _)| spec).filter(|spec| !self.recipe.overrides_type_of(spec)).collect())
    }

    /// The widest that is within the size. It names the file's type, and gives those of the tensors that no text reaches.
    pub fn preset(&self, size: u64) -> Result<Preset> {
        use Preset::*;
        for preset in [Q8_0, Q6K, Q5KM, Q4KM, Q3KM] {
            if self.size(preset, &Mix::new())? <= size {
                return Ok(preset);
            }
        }
        let least = self
            .size(Q2K, &self.specs()?.iter().map(|spec| (spec.name.clone(), types_for(spec)[0])).collect())?;
        if least > size { Err(Error::FitTooSmall { size, least }) } else { Ok(Q2K) }
    }

    /// `beside` is what else has to be in memory with the model.
    pub fn run(&self, fit: Fit, beside: u64, session: &Session, earlier: Option<&Fitted>) -> Result<Fitted> {
        let size = match fit {
            Fit::Within(size) => size,
            Fit::Auto { context, memory } => room_for_weights(&session.source, context, memory, beside)?,
        };
        let (preset, mut specs) = (self.preset(size)?, self.specs()?);
        let types = specs.iter().map(|spec| (spec.name.clone(), types_for(spec))).collect();
        let measure =
            || session.tuner.measure(&types, &session.calibration, &session.progress(Stage::Measure));
        let losses = earlier.map_or_else(measure, |earlier| Ok(earlier.losses()))?;

        let priced = |spec: &WeightSpec| -> Vec<(BlockType, Offer)> {
            let offer = |ty: BlockType| {
                let bytes = ty.row_bytes(spec.height() * spec.width()) as u64;
                Some((ty, Offer { bytes, loss: *losses.get(&spec.name)?.get(ty.name())? }))
            };
            types_for(spec).into_iter().filter_map(offer).collect()
        };
        specs.retain(|spec| !priced(spec).is_empty());
        let offers: Vec<Vec<_>> =
            specs.iter().map(|spec| priced(spec).into_iter().map(|each| each.1).collect()).collect();
        let mix_of = |chosen: &[usize]| {
            specs.iter().zip(chosen).map(|(spec, at)| (spec.name.clone(), priced(spec)[*at].0)).collect()
        };
        let least = self.size(preset, &mix_of(&vec![0; specs.len()]))?;
        let mut budget = (size + offers.iter().map(|each| each[0].bytes).sum::<u64>()).saturating_sub(least);
        // Padding, and the headers of parts, are known only once the types are.
        let mix: Mix = loop {
            let mix = mix_of(&hf2q_tune::choose(&offers, budget).ok_or(Error::FitTooSmall { size, least })?);
            match self.size(preset, &mix)?.saturating_sub(size) {
                0 => break mix,
                _ if budget == 0 => return Err(Error::FitTooSmall { size, least }),
                excess => budget = budget.saturating_sub(excess),
            }
        };
        let choice = |spec: &&WeightSpec| {
            let (shape, ty, losses) =
                (spec.shape.clone(), mix[&spec.name].to_string(), losses[&spec.name].clone());
            (spec.name.clone(), Choice { shape, ty, losses })
        };
        let saved = Saved {
            version: VERSION,
            preset: preset.to_string(),
            tensors: specs.iter().map(choice).collect(),
        };
        Ok(Fitted { preset, mix, saved })
    }
}

fn room_for_weights(
    model: &hf2q_engine::Model,
    context: Option<usize>,
    memory: Option<u64>,
    beside: u64,
) -> Result<u64> {
    let context = context.unwrap_or(model.trained_context().min(USUAL_CONTEXT));
    let compute =
        Compute::open(Settings { context: Some(context), ..Settings::default() }).map_err(Error::Running)?;
    let options = EngineOptions { slots: 1, speculation: Speculation::OFF, ..EngineOptions::default() };
    let plan = Engine::plan(model, &compute.within(Size(u64::MAX / 4)), &options).map_err(Error::Running)?;
    let memory = memory.unwrap_or(compute.memory());
    // A device's own form of the weights is somewhat larger, and it may hold a tied embedding twice.
    let room = memory.saturating_sub(plan.buffers + plan.least_state + beside) / 8 * 7;
    tracing::info!(
        "{} of memory leave {} for the model, beside a context of {context}",
        Size(memory),
        Size(room)
    );
    Ok(room)
}
