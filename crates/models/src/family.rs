//! What a family provides, and the two things that are done with it: describing and loading.

use std::sync::Arc;

use hf2q_formats::gguf;
use hf2q_formats::safetensors::Checkpoint;
use hf2q_graph::{Builder, Graph, Value, Weight};
use serde_json::Value as Json;

use crate::keys::Keys;
use crate::stores::{ConfigAlone, GgufStore};
use crate::tensors::Tensors;
use crate::{Description, Error, Loaded};

/// A model class of transformers.
pub struct Class {
    pub name: &'static str,
    pub model_type: &'static str,
}

/// What the code outside a family needs from its config.
pub struct Outline {
    pub trained_context: usize,
    pub vocab_size: usize,
    pub favours_values: bool,
}

/// A family, implemented by its validated config.
pub trait Family: Sized {
    /// `general.architecture` in a GGUF file.
    const ARCHITECTURE: &'static str;
    const CLASSES: &'static [Class];
    /// `W` is a [`Weight`] when loading, and nothing when describing.
    type Weights<W>;

    fn config(keys: &mut Keys) -> Result<Self, Error>;
    fn outline(&self) -> Outline;
    fn weights<W>(&self, tensors: &mut Tensors<W>) -> Result<Self::Weights<W>, Error>;
    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g>;
}

/// A family with its types erased, for the registry.
pub struct Entry {
    pub architecture: &'static str,
    pub classes: &'static [Class],
    pub describe: fn(&Json, &'static str, Option<&Checkpoint>) -> Result<Description, Error>,
    pub load: fn(&Arc<gguf::File>) -> Result<Loaded, Error>,
}

impl Entry {
    pub const fn of<F: Family>() -> Entry {
        Entry { architecture: F::ARCHITECTURE, classes: F::CLASSES, describe: describe::<F>, load: load::<F> }
    }
}

fn describe<F: Family>(
    json: &Json,
    model_type: &'static str,
    weights: Option<&Checkpoint>,
) -> Result<Description, Error> {
    let mut keys = Keys::of_config(F::ARCHITECTURE, json, model_type);
    if let Some(method) = keys.config_only::<String>("quantization_config.quant_method")? {
        return Err(Error::unsupported(format!("weights already quantized with {method:?}")));
    }
    let config = F::config(&mut keys)?;
    let mut tensors = weights.map_or_else(|| Tensors::new(&ConfigAlone), |weights| Tensors::new(weights));
    config.weights(&mut tensors)?;
    let Outline { vocab_size, favours_values, .. } = config.outline();
    Ok(Description { metadata: keys.into_metadata(), rows: tensors.finish()?, vocab_size, favours_values })
}

fn load<F: Family>(file: &Arc<gguf::File>) -> Result<Loaded, Error> {
    let config = F::config(&mut Keys::of_gguf(F::ARCHITECTURE, file))?;
    let store = GgufStore(file);
    let mut tensors = Tensors::new(&store);
    let weights = config.weights(&mut tensors)?;
    tensors.finish()?;
    let Outline { trained_context, vocab_size, .. } = config.outline();
    Ok(Loaded { graph: Graph::build(|g| config.forward(g, &weights)), trained_context, vocab_size })
}
