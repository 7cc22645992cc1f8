//! The file in which `--fit` saves its mix of types, and which `--recipe` reads.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hf2q_formats::{Error as FileError, atomic, text};
use hf2q_models::WeightSpec;
use hf2q_tune::Losses;
use serde::{Deserialize, Serialize};

use crate::recipe::{Mix, Preset, Recipe, is_encoded_from_values};
use crate::source::{SourceModel, layer_of};
use crate::{Error, Result};

const VERSION: u32 = 1;
const MAX_RECIPE_BYTES: u64 = 64 << 20;

#[derive(Serialize, Deserialize)]
struct RecipeFile {
    version: u32,
    /// It gives the types of the tensors that are not listed.
    preset: String,
    tensors: BTreeMap<String, TensorChoice>,
}

#[derive(Serialize, Deserialize)]
struct TensorChoice {
    shape: Vec<usize>,
    #[serde(rename = "type")]
    ty: String,
    /// The mean KL divergence that each type adds.
    #[serde(default)]
    losses: BTreeMap<String, f64>,
}

/// A recipe that has been read or found.
pub struct FittedRecipe {
    pub preset: Preset,
    pub mix: Mix,
    file: RecipeFile,
}

/// Where the recipe of a model at this path goes.
pub fn recipe_path(model: &Path) -> PathBuf {
    model.with_extension("recipe.json")
}

impl FittedRecipe {
    /// Each of the tensors has its type in `mix`, and its measurements in `losses`.
    pub fn new(preset: Preset, mix: Mix, specs: &[&WeightSpec], losses: &Losses) -> FittedRecipe {
        let mut tensors = BTreeMap::new();
        for WeightSpec { name, shape, .. } in specs {
            let choice = TensorChoice {
                shape: shape.clone(),
                ty: mix[name].to_string(),
                losses: losses[name].clone(),
            };
            tensors.insert(name.clone(), choice);
        }
        FittedRecipe {
            preset,
            mix,
            file: RecipeFile { version: VERSION, preset: preset.to_string(), tensors },
        }
    }

    pub fn read(path: &Path) -> Result<FittedRecipe> {
        let bad = |reason: String| Error::BadRecipe { path: path.to_owned(), reason };
        let bytes = text::read_start(path, MAX_RECIPE_BYTES).map_err(FileError::reading(path))?;
        let text = text::decode(&bytes).ok_or_else(|| bad("it is not UTF-8 text".into()))?;
        let file: RecipeFile = serde_json::from_str(&text).map_err(|error| bad(error.to_string()))?;
        if file.version != VERSION {
            return Err(bad(format!("its version is {}, and this hf2q reads {VERSION}", file.version)));
        }
        let preset = file.preset.parse().ok().filter(|preset| Recipe::plain(*preset).quantizes());
        let preset = preset.ok_or_else(|| bad(format!("`{}` is no preset that quantizes", file.preset)))?;
        let mut mix = Mix::new();
        for (name, choice) in &file.tensors {
            let ty = choice.ty.parse().ok().filter(|ty| is_encoded_from_values(*ty));
            let ty = ty.ok_or_else(|| bad(format!("`{}` is no type for `{name}`", choice.ty)))?;
            mix.insert(name.clone(), ty);
        }
        Ok(FittedRecipe { preset, mix, file })
    }

    /// Refuses a model of another shape.
    pub fn check(&self, model: &SourceModel) -> Result<()> {
        let shapes: BTreeMap<_, _> = model.specs().iter().map(|spec| (&spec.name, &spec.shape)).collect();
        for (name, choice) in &self.file.tensors {
            if shapes.get(name) != Some(&&choice.shape) {
                return Err(Error::ForeignRecipe { tensor: name.clone() });
            }
        }
        let last_layer = shapes.keys().filter_map(|name| layer_of(name)).max();
        let last_listed = self.mix.keys().filter_map(|name| layer_of(name)).max();
        if last_layer > last_listed {
            tracing::warn!(
                "the recipe leaves out the model's last blocks, which get the types of {}",
                self.preset
            );
        }
        Ok(())
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        Ok(atomic::write(path, &serde_json::to_vec_pretty(&self.file).unwrap_or_default())?)
    }

    pub fn losses(&self) -> Losses {
        self.file.tensors.iter().map(|(name, choice)| (name.clone(), choice.losses.clone())).collect()
    }
}
