//! Decides everything about a conversion before a byte is written: types, metadata and size.

use std::borrow::Cow;
use std::collections::HashSet;
use std::iter::zip;

use hf2q_formats::gguf::{Metadata, TensorSpec};
use hf2q_models::{Origin, Role, Row};
use hf2q_quant::BlockType;

use crate::importance::Summary;
use crate::model::{Input, Model};
use crate::provenance::{self, FILE_TYPE};
use crate::recipe::{Recipe, experts_in};
use crate::{Error, Preset, Result};

const QUANTIZATION_VERSION: &str = "general.quantization_version";
/// The version of GGML's block layouts.
const BLOCK_LAYOUTS: u32 = 2;

pub struct Planned<'a> {
    pub row: Cow<'a, Row>,
    pub ty: BlockType,
    pub reading: Reading,
    /// Whether the source has already quantized it.
    was_quantized: bool,
}

/// How a tensor's bytes come from the source.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reading {
    /// Its blocks of this type are copied, or decoded if the tensor gets another type.
    Blocks(BlockType),
    /// Its values are rounded to this type, if there is one, and encoded.
    Values(Option<BlockType>),
}

impl Planned<'_> {
    pub fn is_copied(&self) -> bool {
        self.reading == Reading::Blocks(self.ty)
    }

    /// The matrices in the tensor, each of which has its own importances.
    pub fn experts(&self) -> usize {
        experts_in(&self.row)
    }

    pub fn bytes(&self) -> u64 {
        self.ty.row_bytes(self.row.height() * self.row.width()) as u64
    }

    fn is_requantized(&self) -> bool {
        self.was_quantized && !self.is_copied()
    }

    /// The small tensor whose name is that of `row`, with `ending` for `weight`.
    fn beside(row: &Row, ending: &str, values: Vec<f32>) -> Self {
        let name = format!("{}{ending}", row.name.trim_end_matches("weight"));
        let row = Row {
            name,
            shape: vec![values.len()],
            origin: Origin::Computed(values),
            role: Role::Constant,
            layer: row.layer,
        };
        Planned {
            row: Cow::Owned(row),
            ty: BlockType::F32,
            reading: Reading::Values(None),
            was_quantized: false,
        }
    }
}

pub struct Plan<'a> {
    pub model: &'a Model<'a>,
    pub recipe: Recipe<'a>,
    /// In the order of the file.
    pub tensors: Vec<Planned<'a>>,
}

impl<'a> Plan<'a> {
    pub fn new(model: &'a Model<'a>, recipe: Recipe<'a>) -> Result<Plan<'a>> {
        // llama.cpp's converter writes the float types itself, with no file in between.
        let is_direct = recipe.preset.float_type().is_some() && !model.description.keeps_stored_types;
        let names: HashSet<_> = model.rows().iter().map(|row| &row.name).collect();
        let mut tensors = Vec::new();
        for (row, wanted) in zip(model.rows(), recipe.types(&model.description)?) {
            let held = model.source.held(row, wanted)?;
            let ty = wanted.unwrap_or(held.ty);
            let mut factors: Vec<_> =
                held.factors.into_iter().map(|(end, values)| Planned::beside(row, end, values)).collect();
            let is_folded = is_direct || factors.iter().any(|factor| names.contains(&factor.row.name));
            let reading = match held.has_blocks {
                true if factors.is_empty() && ty == held.ty || !factors.is_empty() && !is_folded => {
                    Reading::Blocks(held.ty)
                }
                _ => Reading::Values(held.rounding.filter(|_| !is_direct)),
            };
            let ty = if wanted.is_none() && !factors.is_empty() && is_folded { BlockType::BF16 } else { ty };
            tensors.push(Planned { row: Cow::Borrowed(row), ty, reading, was_quantized: held.is_quantized });
            tensors.extend(factors.drain(..).filter(|_| !is_folded));
        }
        tensors.sort_by(|a, b| (a.row.layer, &a.row.name).cmp(&(b.row.layer, &b.row.name)));
        Ok(Plan { model, recipe, tensors })
    }

    /// Such as `SmolLM2-135M-q8_0`.
    pub fn name(&self) -> String {
        format!("{}-{}", self.model.name, self.recipe.preset)
    }

    /// The bytes of the tensors.
    pub fn bytes(&self) -> u64 {
        self.tensors.iter().map(Planned::bytes).sum()
    }

    pub fn specs(&self) -> Vec<TensorSpec> {
        let spec = |Planned { row, ty, .. }: &Planned| TensorSpec {
            name: row.name.clone(),
            shape: row.shape.clone(),
            ty: (*ty).into(),
        };
        self.tensors.iter().map(spec).collect()
    }

    /// Refuses a recipe that needs an importance matrix and has none.
    pub fn require_imatrix(&self) -> Result<()> {
        // A plan from the config alone cannot know what will be copied.
        let is_sketch = matches!(self.model.input, Input::Config(_));
        let needs =
            |t: &&Planned| (is_sketch || !t.is_copied()) && self.recipe.needs_importance(&t.row, t.ty);
        let tensor = self.tensors.iter().find(needs).map(|tensor| (tensor.row.name.clone(), tensor.ty));
        if !self.recipe.has_imatrix && (tensor.is_some() || self.recipe.always_needs_imatrix()) {
            return Err(Error::NeedsImatrix { preset: self.recipe.preset, tensor });
        }
        Ok(())
    }

    /// Warns of a source that is already quantized, unless its blocks are only copied.
    pub fn warn_of_requantizing(&self) {
        let Some(source) = self.requantized_from() else { return };
        let outcome = match self
            .tensors
            .iter()
            .filter(|tensor| tensor.is_requantized())
            .all(|tensor| tensor.ty.is_float())
        {
            true => "and a wider type does not bring back what that lost",
            false => "and quantizing it again adds a second error",
        };
        tracing::warn!(
            "{} is already quantized ({source}), {outcome}. The unquantized checkpoint gives a better file",
            self.model.name
        );
    }

    /// Adds the recipe's keys to the model's.
    pub fn metadata(&self, mut metadata: Metadata, imatrix: Option<&Summary>) -> Metadata {
        let is_duplicate = self.recipe.preset == Preset::Copy && matches!(self.model.input, Input::Gguf(_));
        let kept_type = metadata.remove(FILE_TYPE).filter(|_| is_duplicate);
        metadata.remove(QUANTIZATION_VERSION);
        metadata.set(QUANTIZATION_VERSION, BLOCK_LAYOUTS);
        metadata.set(FILE_TYPE, kept_type.unwrap_or(self.file_type().into()));
        if !is_duplicate {
            provenance::record_recipe(&self.recipe, self.requantized_from(), imatrix, &mut metadata);
        }
        metadata
    }

    fn requantized_from(&self) -> Option<String> {
        self.model.quantization().filter(|_| self.tensors.iter().any(Planned::is_requantized))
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
