//! A model that is open for conversion, whatever its source.

use std::sync::Arc;

use hf2q_formats::checkpoint::{Checkpoint, Storage};
use hf2q_formats::gguf::{self, Metadata, Value};
use hf2q_models::{Description, WeightSpec, drafters};

use crate::folder::Folder;
use crate::recipe::takes_float_type;
use crate::source::{GgufFile, Held, RandomWeights, Source, Weights};
use crate::{Preset, Result, general, provenance};

/// One of the architecture's own keys, such as `block_count`.
pub fn setting<'m>(metadata: &'m Metadata, key: &str) -> Option<&'m Value> {
    metadata.get(&format!("{}.{key}", metadata.get("general.architecture")?.as_str()?))
}

/// What the weights are read from.
#[derive(Clone, Copy)]
pub enum Input<'a> {
    Checkpoint(&'a Folder, &'a Checkpoint),
    /// The config alone decides the tensors, and their values are noise.
    Config(&'a Folder),
    Gguf(&'a Arc<gguf::File>),
}

pub struct Model<'a> {
    pub name: String,
    /// Its specs are in the order of the file.
    pub description: Description,
    pub input: Input<'a>,
    pub source: Box<dyn Source + 'a>,
}

impl<'a> Model<'a> {
    /// Fails unless each of the source's tensors has its place.
    pub fn open(input: Input<'a>) -> Result<Model<'a>> {
        let describe = |folder: &Folder, weights| {
            hf2q_models::describe_checkpoint(&folder.config, folder.settings(), weights)
        };
        let (name, mut description, source): (_, _, Box<dyn Source>) = match input {
            Input::Checkpoint(folder, checkpoint) => {
                let description = describe(folder, Some(checkpoint))?;
                let weights = Weights::new(checkpoint, description.keeps_stored_types);
                (folder.name.clone(), description, Box::new(weights))
            }
            Input::Config(folder) => {
                (folder.name.clone(), describe(folder, None)?, Box::<RandomWeights>::default())
            }
            Input::Gguf(file) => (name_of(file), describe_gguf(file)?, Box::new(GgufFile(Arc::clone(file)))),
        };
        description.specs.sort_by(|a, b| (a.layer, &a.name).cmp(&(b.layer, &b.name)));
        Ok(Model { name, description, input, source })
    }

    pub fn specs(&self) -> &[WeightSpec] {
        &self.description.specs
    }

    /// Every key that does not depend on the recipe. It takes a while, since it reads the tokenizer.
    pub fn metadata(&self) -> Result<Metadata> {
        let mut metadata = self.description.metadata.clone();
        match self.input {
            Input::Checkpoint(folder, _) | Input::Config(folder) => {
                general::describe(folder, self.specs(), &mut metadata)?;
                let is_real = matches!(self.input, Input::Checkpoint(..));
                let is_needed = is_real && !drafters::is_drafter_config(&folder.config);
                match folder.tokenizer().or(folder.path.as_deref().filter(|_| is_needed)) {
                    Some(path) => hf2q_text::vocab::export_over(
                        path,
                        folder.path.as_deref(),
                        self.description.vocab_size,
                        &mut metadata,
                    )?,
                    None => metadata.set("tokenizer.ggml.model", "none"),
                }
                provenance::record_folder(folder, !is_real, &mut metadata);
            }
            Input::Gguf(file) => provenance::record_gguf(file.path(), &mut metadata),
        }
        Ok(metadata)
    }

    /// How most of a checkpoint's weights are quantized, if any are.
    pub fn quantization(&self) -> Option<Storage> {
        if let Input::Checkpoint(_, checkpoint) = self.input { checkpoint.quantization() } else { None }
    }

    /// Whether it can only draft for another model.
    pub fn is_drafter(&self) -> bool {
        match self.input {
            Input::Checkpoint(folder, _) | Input::Config(folder) => {
                drafters::is_drafter_config(&folder.config)
            }
            Input::Gguf(file) => drafters::is_drafter(file),
        }
    }

    /// Whether the model embeds or reranks, and predicts no tokens.
    pub fn embeds(&self) -> bool {
        let key = |key| setting(&self.description.metadata, key);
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
        let (mut kept, mut widened) = (0, 0);
        for spec in self.specs().iter().filter(|spec| takes_float_type(spec)) {
            let Held { ty, has_blocks, quantization, .. } = self.source.held(spec, None)?;
            let sum = if has_blocks || !ty.is_float() { &mut kept } else { &mut widened };
            *sum += quantization.map_or(0, |_| spec.height() * spec.width());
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
        role: hf2q_models::Role::Precise,
        layer: tensor.name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse().ok()),
    })
}

/// The file's name, less its part number and the preset that ends it.
fn name_of(file: &gguf::File) -> String {
    let stem = crate::resolve::stem(file.path());
    let preset_starts = stem.match_indices(['-', '.']).map(|(at, _)| at).filter(|at| *at > 0);
    let end = preset_starts.into_iter().find(|at| stem[at + 1..].parse::<Preset>().is_ok());
    stem[..end.unwrap_or(stem.len())].to_owned()
}
