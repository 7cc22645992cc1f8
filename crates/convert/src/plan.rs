//! Decides everything about a conversion before a byte is written: metadata, order, types and size.

use std::io::{self, Write};

use hf2q_formats::gguf::{Metadata, TensorSpec, Writer};
use hf2q_formats::safetensors::Checkpoint;
use hf2q_models::{Description, Row};
use hf2q_quant::BlockType;

use crate::folder::{Folder, TOKENIZERS};
use crate::recipe::Recipe;
use crate::{Preset, Result, general};

/// The version of GGML's block layouts.
const QUANTIZATION_VERSION: u32 = 2;

pub struct Planned {
    pub row: Row,
    pub ty: BlockType,
}

impl Planned {
    pub fn values(&self) -> usize {
        self.row.shape.iter().product()
    }

    /// The values in one row. A vector counts as a column, since transforms move its elements.
    pub fn width(&self) -> usize {
        if let [_, .., columns] = self.row.shape[..] { columns } else { 1 }
    }
}

pub struct Plan {
    /// Such as `SmolLM2-135M-q8_0`.
    pub name: String,
    pub metadata: Metadata,
    pub tensors: Vec<Planned>,
}

/// The bytes of a model's tensors under a preset.
pub fn weight_bytes(model: &Description, preset: Preset) -> u64 {
    let recipe = Recipe::new(preset, model);
    model.rows.iter().map(|row| recipe.type_of(row).row_bytes(row.shape.iter().product()) as u64).sum()
}

impl Plan {
    /// Without `weights`, the config alone decides the tensors, and a tokenizer is optional.
    pub fn new(folder: &Folder, weights: Option<&Checkpoint>, preset: Preset) -> Result<Plan> {
        let model = hf2q_models::describe(&folder.config, weights)?;
        let recipe = Recipe::new(preset, &model);
        let mut tensors: Vec<_> =
            model.rows.into_iter().map(|row| Planned { ty: recipe.type_of(&row), row }).collect();
        tensors.sort_by(|a, b| (a.row.layer, &a.row.name).cmp(&(b.row.layer, &b.row.name)));

        let mut metadata = model.metadata;
        general::describe(folder, tensors.iter().map(|tensor| tensor.values() as u64).sum(), &mut metadata)?;
        let needs_tokenizer = weights.is_some() || TOKENIZERS.iter().any(|name| folder.file(name).is_some());
        match folder.path.as_ref().filter(|_| needs_tokenizer) {
            Some(path) => hf2q_text::vocab::export(path, model.vocab_size, &mut metadata)?,
            None => metadata.set("tokenizer.ggml.model", "none"),
        }
        metadata.set("general.quantization_version", QUANTIZATION_VERSION);
        metadata.set("general.file_type", preset.file_type());
        Ok(Plan { name: format!("{}-{preset}", folder.name), metadata, tensors })
    }

    pub fn specs(&self) -> Vec<TensorSpec> {
        let spec = |Planned { row, ty }: &Planned| TensorSpec {
            name: row.name.clone(),
            shape: row.shape.clone(),
            ty: (*ty).into(),
        };
        self.tensors.iter().map(spec).collect()
    }

    /// Writes the header.
    pub fn start<W: Write>(&self, out: W) -> io::Result<Writer<W>> {
        Writer::new(out, &self.metadata, &self.specs())
    }
}
