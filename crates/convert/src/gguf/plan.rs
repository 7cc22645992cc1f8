//! Decides everything about a conversion before a byte is written: types, metadata and size.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap};
use std::iter::zip;

use hf2q_formats::gguf::{Metadata, TensorSpec};
use hf2q_formats::imatrix::{Imatrix, ImatrixEntry};
use hf2q_models::{Origin, TensorRole, WeightSpec};
use hf2q_quant::BlockType;
use hf2q_tune::{TargetFormat, TargetFormats};

use crate::metadata::provenance::{self, ImatrixRecord};
use crate::recipe::{FILE_TYPE, Preset, Recipe, experts_in};
use crate::source::{HeldTensor, ModelInput, SourceModel};
use crate::{Error, Result};

const QUANTIZATION_VERSION: &str = "general.quantization_version";
/// The version of GGML's block layouts.
const BLOCK_LAYOUTS: u32 = 2;

/// The bytes of the model's tensors in a preset.
pub fn weight_bytes(model: &SourceModel, preset: Preset) -> Result<u64> {
    Ok(GgufPlan::new(model, Recipe::plain(preset))?.bytes())
}

/// Those of them that must be in memory for it to run.
pub fn resident_bytes(model: &SourceModel, preset: Preset) -> Result<u64> {
    let plan = GgufPlan::new(model, Recipe::plain(preset))?;
    let resident =
        plan.tensors.iter().filter(|tensor| tensor.spec.role != hf2q_models::TensorRole::NgramTable);
    Ok(resident.map(PlannedTensor::bytes).sum())
}

/// The name and the bytes of each of the model's tensors in a preset.
pub fn tensor_bytes(model: &SourceModel, preset: Preset) -> Result<Vec<(String, u64)>> {
    let plan = GgufPlan::new(model, Recipe::plain(preset))?;
    Ok(plan.tensors.iter().map(|tensor| (tensor.spec.name.clone(), tensor.bytes())).collect())
}

pub fn needs_imatrix(model: &SourceModel, preset: Preset) -> Result<bool> {
    Ok(GgufPlan::new(model, Recipe::plain(preset))?.require_imatrix().is_err())
}

pub struct PlannedTensor<'a> {
    pub spec: Cow<'a, WeightSpec>,
    pub ty: BlockType,
    pub reading: ReadAs,
    /// How the source has already quantized it, in words, if it has.
    quantization: Option<String>,
}

/// How a tensor's bytes come from the source.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReadAs {
    /// Its blocks of this type are copied, or decoded if the tensor gets another type.
    Blocks(BlockType),
    /// Its values are rounded to this type, if there is one, and encoded.
    Values(Option<BlockType>),
}

impl PlannedTensor<'_> {
    pub fn is_copied(&self) -> bool {
        self.reading == ReadAs::Blocks(self.ty)
    }

    /// The matrices in the tensor, each of which has its own importances.
    pub fn experts(&self) -> usize {
        experts_in(&self.spec)
    }

    pub fn bytes(&self) -> u64 {
        self.ty.row_bytes(self.spec.height() * self.spec.width()) as u64
    }

    /// How many importances it takes: one for each column of each expert.
    pub fn importance_count(&self) -> usize {
        self.experts() * self.spec.width()
    }

    /// Its importances, if its type takes any.
    pub fn importances<'m>(&self, imatrix: &'m Imatrix) -> Option<&'m ImatrixEntry> {
        let entry = imatrix.entries.get(&self.spec.name)?;
        (self.ty.uses_imatrix() && entry.sums.len() == self.importance_count()).then_some(entry)
    }

    /// The small tensor whose name is that of `spec`, with `ending` for `weight`.
    fn beside(spec: &WeightSpec, ending: &str, values: Vec<f32>) -> Self {
        let name = format!("{}{ending}", spec.name.trim_end_matches("weight"));
        let spec = WeightSpec {
            name,
            shape: vec![values.len()],
            origin: Origin::Computed(values),
            role: TensorRole::Constant,
            layer: spec.layer,
        };
        PlannedTensor {
            spec: Cow::Owned(spec),
            ty: BlockType::F32,
            reading: ReadAs::Values(None),
            quantization: None,
        }
    }

    /// These factors, times those that the model has for the same matrix under the same name, as Gemma 4's experts do.
    fn times(mut self, own: &WeightSpec, model: &SourceModel) -> Result<Self> {
        let mut values = vec![0.0; own.height() * own.width()];
        model.source.read(own, 0..own.height(), &mut values)?;
        if let Origin::Computed(factors) = &mut self.spec.to_mut().origin {
            for (factor, value) in zip(factors, values) {
                *factor *= value;
            }
        }
        Ok(self)
    }
}

pub struct GgufPlan<'a> {
    pub model: &'a SourceModel<'a>,
    pub recipe: Recipe<'a>,
    /// In the order of the file.
    pub tensors: Vec<PlannedTensor<'a>>,
}

impl<'a> GgufPlan<'a> {
    pub fn new(model: &'a SourceModel<'a>, recipe: Recipe<'a>) -> Result<GgufPlan<'a>> {
        // llama.cpp's converter writes the float types itself, with no file in between.
        let is_direct = recipe.preset.float_type().is_some() && !model.description.keeps_stored_types;
        let shapes: HashMap<_, _> = model.specs().iter().map(|spec| (&spec.name, &spec.shape)).collect();
        let mut tensors = Vec::new();
        let mut shared = Vec::new();
        for (spec, wanted) in zip(model.specs(), recipe.types(&model.description)?) {
            let HeldTensor { ty: held, has_blocks, factors, rounding, quantization } =
                model.source.held(spec, wanted)?;
            let factors: Vec<_> =
                factors.into_iter().map(|(end, values)| PlannedTensor::beside(spec, end, values)).collect();
            // Factors go into the values if the file is to hold plain floats, or has another use for their names.
            let clashes = |factor: &PlannedTensor| {
                shapes.get(&factor.spec.name).is_some_and(|own| **own != factor.spec.shape)
            };
            let is_folded = factors.iter().any(|factor| is_direct || clashes(factor));
            let ty = wanted.unwrap_or(if is_folded { BlockType::BF16 } else { held });
            let reading = if has_blocks && !is_folded && (ty == held || !factors.is_empty()) {
                ReadAs::Blocks(held)
            } else if is_direct {
                ReadAs::Values(None)
            } else {
                ReadAs::Values(rounding)
            };
            tensors.push(PlannedTensor { spec: Cow::Borrowed(spec), ty, reading, quantization });
            if is_folded {
                continue;
            }
            for factor in factors {
                if shapes.contains_key(&factor.spec.name) {
                    shared.push(factor);
                } else {
                    tensors.push(factor);
                }
            }
        }
        for factor in shared {
            if let Some(own) = tensors.iter_mut().find(|tensor| tensor.spec.name == factor.spec.name) {
                *own = factor.times(&own.spec, model)?;
            }
        }
        tensors.sort_by(|a, b| (a.spec.layer, &a.spec.name).cmp(&(b.spec.layer, &b.spec.name)));
        Ok(GgufPlan { model, recipe, tensors })
    }

    /// Such as `SmolLM2-135M-q8_0`.
    pub fn name(&self) -> String {
        format!("{}-{}", self.model.name, self.recipe.name())
    }

    /// The bytes of the tensors.
    pub fn bytes(&self) -> u64 {
        self.tensors.iter().map(PlannedTensor::bytes).sum()
    }

    pub fn specs(&self) -> Vec<TensorSpec> {
        let spec = |PlannedTensor { spec, ty, .. }: &PlannedTensor| TensorSpec {
            name: spec.name.clone(),
            shape: spec.shape.clone(),
            ty: (*ty).into(),
        };
        self.tensors.iter().map(spec).collect()
    }

    /// Refuses a recipe that needs an importance matrix and has none.
    pub fn require_imatrix(&self) -> Result<()> {
        // A plan from the config alone cannot know what will be copied.
        let is_sketch = matches!(self.model.input, ModelInput::Config(_));
        let needs =
            |t: &&PlannedTensor| (is_sketch || !t.is_copied()) && self.recipe.needs_importance(&t.spec, t.ty);
        let tensor = self.tensors.iter().find(needs).map(|tensor| (tensor.spec.name.clone(), tensor.ty));
        if !self.recipe.has_imatrix && (tensor.is_some() || self.recipe.always_needs_imatrix()) {
            return Err(Error::NeedsImatrix { preset: self.recipe.preset, tensor });
        }
        Ok(())
    }

    pub fn warn_if_quantized(&self) {
        let name = &self.model.name;
        let Some(source) = self.requantized_from() else {
            let Some(source) = quantizations(self.tensors.iter()) else { return };
            return tracing::warn!(
                "{name} is already quantized ({source}), and those blocks are kept as they are"
            );
        };
        let is_quantized_again =
            self.encoded().any(|tensor| tensor.quantization.is_some() && !tensor.ty.is_float());
        let outcome = if is_quantized_again {
            "requantizing adds a second error to the first"
        } else {
            "requantizing to a wider type does not bring back what was lost"
        };
        tracing::warn!(
            "{name} is already quantized ({source}), and {outcome}. Prefer an unquantized source, if there is one"
        );
    }

    /// Warns if most matrices do not get the preset's types, since the file is then not what its name says.
    pub fn warn_of_fallbacks(&self) {
        if !self.recipe.quantizes() {
            return;
        }
        let wanted = self.recipe.wanted_types(&self.model.description).unwrap_or_default();
        let matrices: Vec<_> =
            zip(self.model.specs(), wanted).filter_map(|(spec, ty)| Some((spec, ty?))).collect();
        let fallen: Vec<_> =
            matrices.iter().filter(|(spec, ty)| !spec.width().is_multiple_of(ty.block_len())).collect();
        if let Some((spec, ty)) = fallen.first()
            && 2 * fallen.len() > matrices.len()
        {
            tracing::warn!(
                "{} of {} matrices fall back to a wider type than {} gives, since blocks of {} do not divide rows of \
                 {}. `hf2q convert --dry-run` shows each type, and the size",
                fallen.len(),
                matrices.len(),
                self.recipe.preset,
                ty.block_len(),
                spec.width()
            );
        }
    }

    /// The tensors that are not merely copied.
    pub fn encoded(&self) -> impl Iterator<Item = &PlannedTensor<'a>> {
        self.tensors.iter().filter(|tensor| !tensor.is_copied())
    }

    /// The tensors that are rounded to blocks.
    pub fn formats(&self) -> TargetFormats {
        let quantized = self.encoded().filter(|tensor| !tensor.ty.is_float());
        quantized.map(|tensor| (tensor.spec.name.clone(), TargetFormat::Block(tensor.ty))).collect()
    }

    /// Adds the recipe's keys to the model's.
    pub fn metadata(&self, mut metadata: Metadata, imatrix: Option<&ImatrixRecord>) -> Metadata {
        let is_duplicate =
            self.recipe.preset == Preset::Copy && matches!(self.model.input, ModelInput::Gguf(_));
        let file_type = match metadata.remove(FILE_TYPE) {
            Some(kept) if is_duplicate => kept,
            _ => self.file_type().into(),
        };
        metadata.remove(QUANTIZATION_VERSION);
        metadata.set(QUANTIZATION_VERSION, BLOCK_LAYOUTS);
        metadata.set(FILE_TYPE, file_type);
        if !is_duplicate {
            provenance::record_recipe(&self.recipe, self.requantized_from(), imatrix, &mut metadata);
        }
        metadata
    }

    fn requantized_from(&self) -> Option<String> {
        quantizations(self.encoded())
    }

    /// A copy is known by its narrowest type.
    fn file_type(&self) -> u32 {
        let narrowest = self.tensors.iter().map(|tensor| tensor.ty).min_by_key(|ty| ty.row_bytes(256));
        match (self.recipe.preset, narrowest) {
            (Preset::Copy, Some(BlockType::NVFP4)) => 39,
            (Preset::Copy, Some(BlockType::F8E4M3)) => 42,
            (Preset::Copy, ty) => {
                Preset::ALL.into_iter().find(|p| Some(p.base_type()) == ty).map_or(0, Preset::file_type)
            }
            (preset, _) => preset.file_type(),
        }
    }
}

/// The ways in which the source has quantized these tensors, if it has any of them.
fn quantizations<'t>(tensors: impl Iterator<Item = &'t PlannedTensor<'t>>) -> Option<String> {
    let ways: BTreeSet<_> = tensors.filter_map(|tensor| tensor.quantization.as_deref()).collect();
    (!ways.is_empty()).then(|| Vec::from_iter(ways).join(", "))
}
