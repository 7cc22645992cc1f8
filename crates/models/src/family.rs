//! What a family provides, and the two things that are done with it: describing and loading.

use hf2q_formats::gguf::Metadata;
use hf2q_graph::{Builder, Graph, Value, Weight};

use crate::drafters::{Drafter, Drafting, Target};
use crate::embedding::Embedding;
use crate::keys::Keys;
use crate::mlx::MlxLayout;
use crate::outline::{Outline, Pooling};
use crate::stores::Store;
use crate::tensors::Tensors;
use crate::{Description, Error, Loaded};

/// A model class of transformers.
pub struct Class {
    pub name: &'static str,
    pub model_type: &'static str,
    /// `general.architecture` in a GGUF file.
    pub architecture: &'static str,
}

impl Class {
    /// Whether `name` is this class without its head, such as `LlamaModel` for `LlamaForCausalLM`.
    pub fn is_headless_as(&self, name: &str) -> bool {
        let stem = self.name.split_once("For").map(|(stem, _)| stem);
        stem.and_then(|stem| name.strip_prefix(stem))
            .is_some_and(|rest| ["Model", "TextModel"].contains(&rest))
    }
}

/// A family, implemented by its validated config.
pub trait Family: Sized {
    const CLASSES: &'static [Class];
    /// `None` if mlx-lm does not have the family.
    const MLX: Option<MlxLayout> = None;
    /// `W` is a [`Weight`] when loading, and nothing when describing.
    type Weights<W>;

    fn config(keys: &mut Keys) -> Result<Self, Error>;
    fn outline(&self) -> Outline;
    fn weights<W>(&self, tensors: &mut Tensors<W>) -> Result<Self::Weights<W>, Error>;
    fn forward<'g>(&self, g: &'g Builder, weights: &Self::Weights<Weight>) -> Value<'g>;
}

/// A family with its types erased, for the registry.
pub struct Entry {
    pub classes: &'static [Class],
    pub mlx: Option<MlxLayout>,
    pub describe: fn(Keys, &dyn Store<Weight = ()>) -> Result<Description, Error>,
    pub describe_gguf: fn(Keys, &dyn Store<Weight = Weight>) -> Result<Description, Error>,
    pub load: fn(Keys, &dyn Store<Weight = Weight>) -> Result<Loaded, Error>,
    /// Loads its drafter, if it has or is one.
    pub attach: Option<Attach>,
    pub is_drafter: bool,
}

type Attach = fn(Keys, &dyn Store<Weight = Weight>, Target) -> Result<Option<Drafting>, Error>;

impl Entry {
    pub const fn of<F: Family>() -> Entry {
        Entry {
            classes: F::CLASSES,
            mlx: F::MLX,
            describe: describe::<F, ()>,
            describe_gguf: describe::<F, Weight>,
            load: load::<F>,
            attach: None,
            is_drafter: false,
        }
    }

    /// A family whose files may hold a draft block.
    pub const fn with_head<D: Drafter>(self) -> Entry {
        Entry { attach: Some(attach::<D>), ..self }
    }

    pub const fn of_drafter<D: Drafter>() -> Entry {
        Entry {
            classes: D::CLASSES,
            mlx: None,
            describe: describe_drafter::<D, ()>,
            describe_gguf: describe_drafter::<D, Weight>,
            load: |_, _| Err(Error::Drafter),
            attach: Some(attach::<D>),
            is_drafter: true,
        }
    }
}

fn describe<F: Family, W>(mut keys: Keys, store: &dyn Store<Weight = W>) -> Result<Description, Error> {
    let config = F::config(&mut keys)?;
    Embedding::read(&mut keys, &config.outline())?;
    let metadata = keys.finish()?;
    let mut tensors = Tensors::new(store);
    config.weights(&mut tensors)?;
    description(metadata, tensors, config.outline())
}

fn describe_drafter<D: Drafter, W>(
    mut keys: Keys,
    store: &dyn Store<Weight = W>,
) -> Result<Description, Error> {
    let config = D::config(&mut keys)?;
    let metadata = keys.finish()?;
    let mut tensors = Tensors::new(store);
    config.weights(&mut tensors)?;
    description(metadata, tensors, config.outline())
}

fn description<W>(metadata: Metadata, tensors: Tensors<W>, outline: Outline) -> Result<Description, Error> {
    let Outline { vocab_size, favours_values, keeps_stored_types, .. } = outline;
    let specs = tensors.finish()?;
    Ok(Description { metadata, specs, vocab_size, favours_values, keeps_stored_types })
}

fn attach<D: Drafter>(
    mut keys: Keys,
    store: &dyn Store<Weight = Weight>,
    target: Target,
) -> Result<Option<Drafting>, Error> {
    let config = D::config(&mut keys)?;
    keys.finish()?;
    let mut tensors = Tensors::new(store);
    let weights = config.weights(&mut tensors)?;
    tensors.finish()?;
    config.attach(&weights, target)
}

fn load<F: Family>(mut keys: Keys, store: &dyn Store<Weight = Weight>) -> Result<Loaded, Error> {
    let config = F::config(&mut keys)?;
    let embedding = Embedding::read(&mut keys, &config.outline())?;
    keys.finish()?;
    let mut tensors = Tensors::new(store);
    let weights = config.weights(&mut tensors)?;
    tensors.finish()?;
    let Outline { trained_context, vocab_size, mut pooling, .. } = config.outline();
    // sentence-transformers cuts to its own `truncate_dim` without centring.
    if pooling == Some(Pooling::NestedMean) && embedding.dimensions.is_some() {
        pooling = Some(Pooling::Mean);
    }
    let graph = Graph::build(|g| config.forward(g, &weights));
    Ok(Loaded { graph, trained_context, vocab_size, pooling, embedding })
}
