//! What a family provides, and the two things that are done with it: describing and loading.

use std::sync::Arc;

use hf2q_formats::gguf;
use hf2q_graph::{Builder, Graph, Value, Weight};

use crate::keys::Keys;
use crate::outline::Outline;
use crate::stores::{GgufStore, Store};
use crate::tensors::Tensors;
use crate::{Description, Error, Loaded};

/// A model class of transformers.
pub struct Class {
    pub name: &'static str,
    pub model_type: &'static str,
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
    pub describe: fn(Keys, &dyn Store<Weight = ()>) -> Result<Description, Error>,
    pub describe_gguf: fn(Keys, &dyn Store<Weight = Weight>) -> Result<Description, Error>,
    pub load: fn(&Arc<gguf::File>) -> Result<Loaded, Error>,
}

impl Entry {
    pub const fn of<F: Family>() -> Entry {
        Entry {
            architecture: F::ARCHITECTURE,
            classes: F::CLASSES,
            describe: describe::<F, ()>,
            describe_gguf: describe::<F, Weight>,
            load: load::<F>,
        }
    }
}

fn describe<F: Family, W>(mut keys: Keys, store: &dyn Store<Weight = W>) -> Result<Description, Error> {
    let config = F::config(&mut keys)?;
    let mut tensors = Tensors::new(store);
    config.weights(&mut tensors)?;
    let Outline { vocab_size, favours_values, keeps_stored_types, tokenizer, .. } = config.outline();
    let (metadata, rows) = (keys.into_metadata(), tensors.finish()?);
    Ok(Description { metadata, rows, vocab_size, favours_values, keeps_stored_types, tokenizer })
}

fn load<F: Family>(file: &Arc<gguf::File>) -> Result<Loaded, Error> {
    let config = F::config(&mut Keys::of_gguf(F::ARCHITECTURE, file))?;
    let store = GgufStore(file);
    let mut tensors = Tensors::new(&store);
    let weights = config.weights(&mut tensors)?;
    tensors.finish()?;
    let Outline { trained_context, vocab_size, pooling, .. } = config.outline();
    Ok(Loaded { graph: Graph::build(|g| config.forward(g, &weights)), trained_context, vocab_size, pooling })
}
