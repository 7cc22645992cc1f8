//! `--fit`: the mix of types that has the least divergence within a size.

use hf2q_engine::{Compute, Engine, EngineOptions, Settings, Size, Speculation};
use hf2q_models::{TensorRole, WeightSpec};
use hf2q_quant::BlockType;
use hf2q_tune::TypeOffer;

use super::recipe_file::FittedRecipe;
use super::tune::TuneSession;
use crate::gguf::GgufPlan;
use crate::options::FitTarget;
use crate::progress::Activity;
use crate::recipe::{Mix, Preset, Recipe};
use crate::source::SourceModel;
use crate::{Error, Result};

/// `auto` leaves room for this context, unless the model's own is shorter.
const USUAL_CONTEXT: usize = 32_768;

/// From the narrowest. The lattice types need importances, which a table does not have. Those with short blocks
/// can be the best where a few inputs are far larger than the rest.
fn types_for(spec: &WeightSpec) -> Vec<BlockType> {
    use BlockType::*;
    match (spec.width().is_multiple_of(Q4K.block_len()), spec.role) {
        (false, _) => vec![Q4_0, IQ4NL, Q4_1, Q5_0, Q5_1, Q8_0],
        (true, TensorRole::Embedding) => vec![Q2K, Q3K, IQ4XS, Q4K, Q5K, Q6K, Q8_0],
        (true, _) => vec![
            IQ2XXS, IQ2XS, IQ2S, Q2K, IQ3XXS, Q3K, IQ3S, IQ4XS, IQ4NL, Q4K, Q4_1, Q5_0, Q5K, Q5_1, Q6K, Q8_0,
        ],
    }
}

/// The time that decoding spends on a weight, in that of reading a bit. On a CPU, a codebook's look-ups take longer
/// than its bytes.
fn decoding_cost(ty: BlockType) -> f64 {
    use BlockType::*;
    match ty {
        IQ3XXS | IQ3S => 9.0,
        IQ2XXS | IQ2XS | IQ2S => 6.5,
        _ => 8.0 * ty.block_bytes() as f64 / ty.block_len() as f64,
    }
}

/// A search for a mix.
pub struct MixSearch<'a> {
    pub model: &'a SourceModel<'a>,
    /// It has the overrides, which stay as they are.
    pub recipe: Recipe<'a>,
    /// The size of the files that a plan gives.
    pub size_of: &'a dyn Fn(&GgufPlan) -> Result<u64>,
}

impl MixSearch<'_> {
    fn size(&self, preset: Preset, mix: &Mix) -> Result<u64> {
        (self.size_of)(&GgufPlan::new(self.model, Recipe { preset, mix: Some(mix), ..self.recipe })?)
    }

    /// The tensors whose type is free.
    fn free_specs(&self) -> Result<Vec<&WeightSpec>> {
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
        let narrowest =
            self.free_specs()?.iter().map(|spec| (spec.name.clone(), types_for(spec)[0])).collect();
        let least = self.size(Q2K, &narrowest)?;
        if least > size { Err(Error::FitTooSmall { size, least }) } else { Ok(Q2K) }
    }

    /// `beside` is what else has to be in memory with the model.
    pub fn run(
        &self,
        fit: FitTarget,
        beside: u64,
        session: &TuneSession,
        earlier: Option<&FittedRecipe>,
    ) -> Result<FittedRecipe> {
        let size = match fit {
            FitTarget::Within(size) => size,
            FitTarget::Auto { context, memory } => {
                room_beside_context(&session.source, context, memory, beside)?
            }
        };
        let preset = self.preset(size)?;
        let mut specs = self.free_specs()?;
        let losses = match earlier {
            Some(earlier) => earlier.losses(),
            None => {
                let types = specs.iter().map(|spec| (spec.name.clone(), types_for(spec))).collect();
                session.tuner.measure(&types, &session.calibration, &session.progress(Activity::Measure))?
            }
        };

        let active = session.tuner.active_weights();
        let priced = |spec: &WeightSpec| -> Vec<(BlockType, TypeOffer)> {
            let offer = |ty: BlockType| {
                let bytes = ty.row_bytes(spec.height() * spec.width()) as u64;
                let time = active.get(&*spec.name).map_or(0.0, |&count| count as f64 * decoding_cost(ty));
                Some((ty, TypeOffer { bytes, time, loss: *losses.get(&spec.name)?.get(ty.name())? }))
            };
            types_for(spec).into_iter().filter_map(offer).collect()
        };
        specs.retain(|spec| !priced(spec).is_empty());
        let offers: Vec<Vec<_>> =
            specs.iter().map(|spec| priced(spec).into_iter().map(|(_, offer)| offer).collect()).collect();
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
        Ok(FittedRecipe::new(preset, mix, &specs, &losses))
    }
}

fn room_beside_context(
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
