//! A family with its types erased, and what is done with it: describing, loading and attaching its drafter.

use hf2q_formats::gguf::Metadata;
use hf2q_graph::{Graph, Weight};

use crate::class::Class;
use crate::drafting::{DraftTarget, DrafterFamily, Drafting};
use crate::embedding::Embedding;
use crate::embedding::dense::Dense;
use crate::family::Family;
use crate::keys::Keys;
use crate::mlx::MlxLayout;
use crate::outline::{Outline, Pooling};
use crate::stores::TensorStore;
use crate::tensors::Tensors;
use crate::{Description, Error, Loaded};

/// An item of [`FAMILIES`](crate::FAMILIES).
pub struct Registration {
    /// The family's folder in this crate's `src`. It holds the family's `checks.toml`.
    pub folder: &'static str,
    pub classes: &'static [Class],
    pub mlx: Option<MlxLayout>,
    pub(crate) describe: fn(Keys, &dyn TensorStore<Weight = ()>) -> Result<Description, Error>,
    pub(crate) describe_gguf: fn(Keys, &dyn TensorStore<Weight = Weight>) -> Result<Description, Error>,
    pub(crate) load: fn(Keys, &dyn TensorStore<Weight = Weight>) -> Result<Loaded, Error>,
    /// Loads its drafter, if it has or is one.
    pub(crate) attach: Option<Attach>,
    pub is_drafter: bool,
}

type Attach = fn(Keys, &dyn TensorStore<Weight = Weight>, DraftTarget) -> Result<Option<Drafting>, Error>;

impl Registration {
    pub(crate) const fn of<F: Family>(folder: &'static str) -> Registration {
        Registration {
            folder,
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
    pub(crate) const fn with_head<D: DrafterFamily>(self) -> Registration {
        Registration { attach: Some(attach::<D>), ..self }
    }

    pub(crate) const fn of_drafter<D: DrafterFamily>(folder: &'static str) -> Registration {
        Registration {
            folder,
            classes: D::CLASSES,
            mlx: None,
            describe: describe_drafter::<D, ()>,
            describe_gguf: describe_drafter::<D, Weight>,
            load: |_, _| Err(Error::Drafter),
            attach: Some(attach::<D>),
            is_drafter: true,
        }
    }

    /// Whether it is a drafter, or its files may hold one.
    pub fn drafts(&self) -> bool {
        self.attach.is_some()
    }
}

fn describe<F: Family, W>(mut keys: Keys, store: &dyn TensorStore<Weight = W>) -> Result<Description, Error> {
    let config = F::config(&mut keys)?;
    Embedding::read(&mut keys, &config.outline())?;
    let dense = dense_modules(&mut keys, &config.outline())?;
    let metadata = keys.finish()?;
    let mut tensors = Tensors::new(store);
    config.weights(&mut tensors)?;
    Dense::describe(&dense, &mut tensors)?;
    description(metadata, tensors, config.outline())
}

fn dense_modules(keys: &mut Keys, outline: &Outline) -> Result<Vec<Dense>, Error> {
    if outline.pooling.is_none_or(Pooling::reranks) { Ok(Vec::new()) } else { Dense::read(keys) }
}

fn describe_drafter<D: DrafterFamily, W>(
    mut keys: Keys,
    store: &dyn TensorStore<Weight = W>,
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

fn attach<D: DrafterFamily>(
    mut keys: Keys,
    store: &dyn TensorStore<Weight = Weight>,
    target: DraftTarget,
) -> Result<Option<Drafting>, Error> {
    let config = D::config(&mut keys)?;
    keys.finish()?;
    let mut tensors = Tensors::new(store);
    let weights = config.weights(&mut tensors)?;
    tensors.finish()?;
    config.attach(&weights, target)
}

fn load<F: Family>(mut keys: Keys, store: &dyn TensorStore<Weight = Weight>) -> Result<Loaded, Error> {
    let config = F::config(&mut keys)?;
    let embedding = Embedding::read(&mut keys, &config.outline())?;
    let dense = dense_modules(&mut keys, &config.outline())?;
    keys.finish()?;
    let mut tensors = Tensors::new(store);
    let weights = config.weights(&mut tensors)?;
    let dense_weights = Dense::describe(&dense, &mut tensors)?;
    tensors.finish()?;
    let Outline { trained_context, vocab_size, mut pooling, .. } = config.outline();
    // sentence-transformers cuts to its own `truncate_dim` without centring.
    if pooling == Some(Pooling::NestedMean) && embedding.dimensions.is_some() {
        pooling = Some(Pooling::Mean);
    }
    let graph = Graph::build(|g| config.forward(g, &weights));
    let after_pooling = config.after_pooling(&weights).or_else(|| Dense::graph(&dense, &dense_weights));
    Ok(Loaded { graph, trained_context, vocab_size, pooling, embedding, after_pooling })
}
