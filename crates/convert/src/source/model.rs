//! A model that is open for conversion, whatever its source.

use std::sync::Arc;

use hf2q_formats::checkpoint::{Checkpoint, Storage};
use hf2q_formats::gguf;
use hf2q_models::{Description, WeightSpec, drafters};

use super::checkpoint::CheckpointWeights;
use super::folder::Folder;
use super::gguf::GgufWeights;
use super::random::RandomWeights;
use super::{HeldTensor, WeightSource};
use crate::Result;
use crate::recipe::{Preset, takes_float_type};

/// What the weights are read from.
#[derive(Clone, Copy)]
pub enum ModelInput<'a> {
    Checkpoint(&'a Folder, &'a Checkpoint),
    /// The config alone decides the tensors, and their values are noise.
    Config(&'a Folder),
    Gguf(&'a Arc<gguf::File>),
}

pub struct SourceModel<'a> {
    pub name: String,
    /// Its tensors are in the order of the file.
    pub(crate) description: Description,
    pub(crate) input: ModelInput<'a>,
    pub(crate) source: Box<dyn WeightSource + 'a>,
}

impl<'a> SourceModel<'a> {
    pub(crate) fn new(
        name: String,
        mut description: Description,
        input: ModelInput<'a>,
        source: Box<dyn WeightSource + 'a>,
    ) -> SourceModel<'a> {
        description.specs.sort_by(|a, b| (a.layer, &a.name).cmp(&(b.layer, &b.name)));
        SourceModel { name, description, input, source }
    }

    /// Fails unless each of the source's tensors has its place.
    pub(crate) fn open(input: ModelInput<'a>) -> Result<SourceModel<'a>> {
        match input {
            ModelInput::Checkpoint(folder, checkpoint) => {
                let description =
                    hf2q_models::describe_checkpoint(&folder.config, folder.settings(), Some(checkpoint))?;
                let weights = CheckpointWeights::new(checkpoint, description.keeps_stored_types);
                Ok(SourceModel::new(folder.name.clone(), description, input, Box::new(weights)))
            }
            ModelInput::Config(folder) => {
                let description = hf2q_models::describe_checkpoint(&folder.config, folder.settings(), None)?;
                Ok(SourceModel::new(folder.name.clone(), description, input, Box::<RandomWeights>::default()))
            }
            ModelInput::Gguf(file) => {
                let weights = GgufWeights(Arc::clone(file));
                Ok(SourceModel::new(name_of(file), describe_gguf(file)?, input, Box::new(weights)))
            }
        }
    }

    /// The model that a config describes, for planning without the weights.
    pub fn of_config(folder: &'a Folder) -> Result<SourceModel<'a>> {
        SourceModel::open(ModelInput::Config(folder))
    }

    pub(crate) fn specs(&self) -> &[WeightSpec] {
        &self.description.specs
    }

    /// How most of a checkpoint's weights are quantized, if any are.
    pub fn quantization(&self) -> Option<Storage> {
        if let ModelInput::Checkpoint(_, checkpoint) = self.input { checkpoint.quantization() } else { None }
    }

    /// Whether it can only draft for another model.
    pub fn is_drafter(&self) -> bool {
        match self.input {
            ModelInput::Checkpoint(folder, _) | ModelInput::Config(folder) => {
                drafters::is_drafter_config(&folder.config)
            }
            ModelInput::Gguf(file) => drafters::is_drafter(file),
        }
    }

    /// Whether the model embeds or reranks, and predicts no tokens.
    pub fn embeds(&self) -> bool {
        let key = |key| self.description.metadata.setting(key);
        !self.is_drafter()
            && (key("attention.causal") == Some(&false.into()) || key("pooling_type").is_some())
    }

    /// The widest preset that is chosen to run the model, if that is not q8_0.
    pub fn widest_to_run(&self) -> Result<Option<Preset>> {
        // Embeddings are compared with one another, and q8_0 moves them too far.
        Ok(self.preset_of_source()?.or(self.embeds().then_some(Preset::F16)))
    }

    /// The preset of a quantized source for which none is named: its own blocks, or else as few bits.
    pub fn preset_of_source(&self) -> Result<Option<Preset>> {
        // The quantized values that keep their blocks, and those that must be decoded.
        let mut kept = 0;
        let mut widened = 0;
        for spec in self.specs().iter().filter(|spec| takes_float_type(spec)) {
            let HeldTensor { ty, has_blocks, quantization, .. } = self.source.held(spec, None)?;
            if quantization.is_none() {
                continue;
            }
            if has_blocks || !ty.is_float() {
                kept += spec.height() * spec.width();
            } else {
                widened += spec.height() * spec.width();
            }
        }
        // A few matrices that must be decoded are no reason to quantize all the others again.
        if widened * 10 > kept
            && let Some(Storage::Quantized { bits, .. }) = self.quantization()
        {
            return Ok(Some(Preset::for_codes_of(bits)));
        }
        Ok((kept > 0).then_some(Preset::Copy))
    }
}

/// The file's own keys, and a spec for each of its tensors.
fn describe_gguf(file: &Arc<gguf::File>) -> Result<Description> {
    let mut description = hf2q_models::describe_gguf(file)?;
    description.metadata = hf2q_models::inherited_keys(file);
    description.metadata.remove("general.alignment");
    // A family passes over the tensors that it does not compute with, and another engine may need them.
    description.specs.retain(|spec| file.tensor(&spec.name).is_some());
    let described: std::collections::HashSet<_> =
        description.specs.iter().map(|spec| spec.name.clone()).collect();
    let others = file.tensors().iter().filter(|tensor| !described.contains(&tensor.name));
    description.specs.extend(others.filter_map(spec_as_stored));
    Ok(description)
}

/// A spec that keeps a tensor of a GGUF file as it is, unless that is empty.
pub fn spec_as_stored(tensor: &gguf::TensorInfo) -> Option<WeightSpec> {
    (tensor.elements() > 0).then(|| WeightSpec {
        name: tensor.name.clone(),
        origin: hf2q_models::Origin::Computed(Vec::new()),
        shape: tensor.shape.clone(),
        role: hf2q_models::TensorRole::Precise,
        layer: layer_of(&tensor.name),
    })
}

/// The number in a GGUF name such as `blk.3.attn_q.weight`.
pub fn layer_of(tensor: &str) -> Option<usize> {
    tensor.strip_prefix("blk.")?.split('.').next()?.parse().ok()
}

/// The file's name, less its part number and the preset that ends it.
fn name_of(file: &gguf::File) -> String {
    let stem = gguf::model_stem(file.path());
    let preset_starts = stem.match_indices(['-', '.']).map(|(at, _)| at).filter(|at| *at > 0);
    let end = preset_starts.into_iter().find(|at| stem[at + 1..].parse::<Preset>().is_ok());
    stem[..end.unwrap_or(stem.len())].to_owned()
}
