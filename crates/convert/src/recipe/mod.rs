//! Gives each tensor its type, by `llama-quantize`'s rules or by an APEX tier.
//!
//! Invariant: a preset sees a tensor's role, place and width, and never its name or its family.

mod apex;
mod error;
mod overrides;
mod preset;
mod standard;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::iter::zip;

use apex::Tier;
pub use error::RecipeError;
use hf2q_formats::gguf::Value;
use hf2q_models::{Description, TensorRole, WeightSpec};
use hf2q_quant::BlockType;
pub use overrides::Override;
pub use preset::{FILE_TYPE, Preset, RECIPE, room_for_weights, runs_with_expert_cache};

type Result<T> = std::result::Result<T, RecipeError>;

/// Types by the names of their tensors.
pub type Mix = BTreeMap<String, BlockType>;

/// What the user has chosen.
#[derive(Clone, Copy)]
pub struct Recipe<'a> {
    pub preset: Preset,
    pub overrides: &'a [Override],
    /// It comes after the overrides, and before the preset.
    pub mix: Option<&'a Mix>,
    pub has_imatrix: bool,
}

/// What the rules know of the whole model.
struct Facts {
    /// Those for drafting too.
    blocks: usize,
    experts: usize,
    /// Whether four or more query heads share a key head, so that value matrices are cheap to widen.
    has_few_key_heads: bool,
    favours_values: bool,
    has_imatrix: bool,
    is_tied: bool,
}

/// The matrices that the rules tell apart.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum MatrixKind {
    Head,
    Embedding,
    Query,
    Key,
    Value,
    AttentionOut,
    Gate,
    Up,
    Down,
    Other,
}

/// Where a matrix lies among those of its kind.
#[derive(Clone, Copy)]
struct Ordinal {
    index: usize,
    count: usize,
}

impl Ordinal {
    fn is_early(self) -> bool {
        self.index < self.count / 8
    }

    fn is_late(self) -> bool {
        self.index >= 7 * self.count / 8
    }

    /// The first and the last eighth, and every third one between them.
    fn is_sensitive(self) -> bool {
        self.is_early() || self.is_late() || (self.index - self.count / 8) % 3 == 2
    }
}

impl Facts {
    fn of(model: &Description, has_imatrix: bool) -> Facts {
        // Where layers differ, the first one counts.
        let first = |value: &Value| value.as_u64().or_else(|| value.as_array()?.iter().next()?.as_u64());
        let number = |key| model.metadata.setting(key).and_then(first).map(|number| number as usize);
        let sharing = || number("attention.head_count")?.checked_div(number("attention.head_count_kv")?);
        Facts {
            blocks: number("block_count").unwrap_or(0),
            experts: number("expert_count").unwrap_or(0),
            has_few_key_heads: sharing() >= Some(4),
            favours_values: model.favours_values,
            has_imatrix,
            is_tied: model.specs.iter().all(|spec| spec.role != TensorRole::Output),
        }
    }

    /// `None` for a tensor that is never quantized.
    fn kind_of(&self, spec: &WeightSpec) -> Option<MatrixKind> {
        let kind = match spec.role {
            TensorRole::Output => MatrixKind::Head,
            TensorRole::Embedding | TensorRole::NgramTable if self.is_tied => MatrixKind::Head,
            TensorRole::Embedding | TensorRole::NgramTable => MatrixKind::Embedding,
            TensorRole::AttnQ => MatrixKind::Query,
            TensorRole::AttnK => MatrixKind::Key,
            TensorRole::AttnV => MatrixKind::Value,
            TensorRole::AttnOut => MatrixKind::AttentionOut,
            TensorRole::FfnGate | TensorRole::SharedGate => MatrixKind::Gate,
            TensorRole::FfnUp | TensorRole::SharedUp => MatrixKind::Up,
            TensorRole::FfnDown | TensorRole::SharedDown => MatrixKind::Down,
            TensorRole::Matrix => MatrixKind::Other,
            _ => return None,
        };
        (spec.shape.len() > 1 && spec.height() > 1).then_some(kind)
    }
}

/// Whether the tensor is a stack of routed experts.
pub fn is_routed(spec: &WeightSpec) -> bool {
    spec.shape.len() == 3
        && matches!(spec.role, TensorRole::FfnGate | TensorRole::FfnUp | TensorRole::FfnDown)
}

/// How many matrices the tensor holds.
pub fn experts_in(spec: &WeightSpec) -> usize {
    spec.shape.iter().rev().skip(2).product()
}

/// Whether the tensor is a matrix that has a preset's float type, and not always f32.
pub fn takes_float_type(spec: &WeightSpec) -> bool {
    use TensorRole::*;
    spec.shape.len() > 1
        && !matches!(spec.role, Router | Precise | ExpertTable { .. } | Norm | Bias | Decay | Constant)
}

/// The other types need a scale for the whole tensor, and come only from sources that hold them.
pub fn is_encoded_from_values(ty: BlockType) -> bool {
    !matches!(ty, BlockType::NVFP4 | BlockType::F8E4M3)
}

impl Recipe<'_> {
    pub fn plain(preset: Preset) -> Recipe<'static> {
        Recipe { preset, overrides: &[], mix: None, has_imatrix: false }
    }

    /// The type of each of the model's tensors, which must be in the file's order. `None` keeps the source's.
    pub fn types(&self, model: &Description) -> Result<Vec<Option<BlockType>>> {
        if !self.quantizes() {
            return Ok(model.specs.iter().map(|spec| self.unquantized_type(spec)).collect());
        }
        let wanted = zip(&model.specs, self.wanted_types(model)?);
        wanted.map(|(spec, ty)| ty.map(|ty| fitting(ty, spec)).transpose()).collect()
    }

    /// The type that a preset which quantizes gives each matrix, whether or not its blocks divide the rows.
    pub fn wanted_types(&self, model: &Description) -> Result<Vec<Option<BlockType>>> {
        let facts = Facts::of(model, self.has_imatrix);
        let tier = Tier::of(self.preset);
        if tier.is_some() && !model.specs.iter().any(is_routed) {
            return Err(RecipeError::NotAMixture { preset: self.preset.name() });
        }
        let values = model.specs.iter().filter(|spec| spec.role == TensorRole::AttnV).count();
        let mut seen = HashMap::new();
        let mut wanted = |spec: &WeightSpec, kind: MatrixKind| {
            // As in `llama-quantize`, an overridden matrix is not counted, so it shifts the later ones.
            if let Some(matching) = self.overrides.iter().find(|each| each.matches(&spec.name)) {
                return matching.ty;
            }
            let counted = *seen.entry(kind).and_modify(|count| *count += 1).or_insert(0);
            if let Some(ty) = self.mix.and_then(|mix| mix.get(&spec.name)) {
                return *ty;
            }
            let goes_by_layer = facts.experts > 1 && !standard::is_under_three_bits(self.preset);
            let place = match (kind, spec.layer) {
                (MatrixKind::Value, _) => Ordinal { index: counted, count: values },
                (_, Some(layer)) if goes_by_layer => Ordinal { index: layer, count: facts.blocks },
                _ => Ordinal { index: counted, count: facts.blocks },
            };
            match &tier {
                Some(tier) => tier.wanted(spec, facts.blocks),
                None if self.preset == Preset::Mxfp4Moe && is_routed(spec) => BlockType::MXFP4,
                None => standard::wanted(self.preset, &facts, kind, place, spec.width()),
            }
        };
        Ok(model.specs.iter().map(|spec| facts.kind_of(spec).map(|kind| wanted(spec, kind))).collect())
    }

    /// Whether the preset is refused without an importance matrix, whatever types it gives.
    pub fn always_needs_imatrix(&self) -> bool {
        Tier::of(self.preset).is_some_and(|tier| tier.needs_imatrix)
    }

    /// Whether encoding this tensor as `ty` is refused without its importances.
    pub fn needs_importance(&self, spec: &WeightSpec, ty: BlockType) -> bool {
        let is_coarse = ty.needs_imatrix() || self.preset == Preset::Q2KS && ty == BlockType::Q2K;
        is_coarse && !matches!(spec.role, TensorRole::Embedding | TensorRole::NgramTable | TensorRole::Output)
    }

    /// Warns of each override that changes nothing, since that is seldom what was meant.
    pub fn warn_of_idle_overrides(&self, model: &Description) {
        if !self.quantizes() && !self.overrides.is_empty() {
            return tracing::warn!(
                "as in llama-quantize, `--tensor-type` has no effect under {}",
                self.preset
            );
        }
        let facts = Facts::of(model, self.has_imatrix);
        let matrices = model.specs.iter().filter(|spec| facts.kind_of(spec).is_some());
        let used: Vec<_> =
            matrices.filter_map(|spec| self.overrides.iter().position(|o| o.matches(&spec.name))).collect();
        for (_, idle) in self.overrides.iter().enumerate().filter(|(index, _)| !used.contains(index)) {
            tracing::warn!(
                "`--tensor-type {idle}` matches no matrix that is left to quantize. `--dry-run` lists the names"
            );
        }
    }

    pub fn overrides_type_of(&self, spec: &WeightSpec) -> bool {
        self.overrides.iter().any(|each| each.matches(&spec.name))
    }

    /// What a file is named after.
    pub fn name(&self) -> &'static str {
        if self.mix.is_some() { "fit" } else { self.preset.name() }
    }

    pub fn quantizes(&self) -> bool {
        self.preset != Preset::Copy && self.preset.float_type().is_none()
    }

    fn unquantized_type(&self, spec: &WeightSpec) -> Option<BlockType> {
        if spec.role == TensorRole::Half && self.preset != Preset::Copy {
            return Some(BlockType::F16);
        }
        let widens = self.preset == Preset::F32 && !matches!(spec.role, TensorRole::ExpertTable { .. });
        if widens || takes_float_type(spec) { self.preset.float_type() } else { None }
    }
}

/// `wanted`, or a type at least as faithful whose blocks divide the row.
fn fitting(wanted: BlockType, spec: &WeightSpec) -> Result<BlockType> {
    use BlockType::*;
    let divides = |ty: BlockType| spec.width().is_multiple_of(ty.block_len());
    let narrower_blocks = match wanted {
        _ if divides(wanted) => wanted,
        Q6K => Q8_0,
        Q5K => Q5_1,
        Q4K => Q5_0,
        Q3K | Q2K | Q2_0 | TQ2_0 | TQ1_0 => Q4_0,
        IQ4XS | IQ3S | IQ3XXS | IQ2S | IQ2XS | IQ2XXS | IQ1M | IQ1S => IQ4NL,
        Q1_0 => {
            return Err(RecipeError::NoFallback {
                tensor: spec.name.clone(),
                columns: spec.width(),
                ty: wanted,
            });
        }
        other => other,
    };
    Ok(if divides(narrower_blocks) { narrower_blocks } else { F16 })
}
