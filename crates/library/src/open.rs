//! Opens a model by its name, with its projector and its drafter.

use std::path::{Path, PathBuf};

use hf2q_convert::{Reporter, Workers};
use hf2q_engine::images::{Projector, ProjectorError};
use hf2q_engine::{Compute, Model, Speculate};

use crate::kind::not_a_model;
use crate::name::Named;
use crate::resolve::{
    ResolveOptions, ResolvedModel, resolve, resolve_draft, resolve_projector, resolve_with_projector,
};
use crate::{Error, Result, own_drafter};

/// The most that a model will be given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputKind {
    TokenIds,
    Text,
    Images,
}

/// Opens models for one device. Each is first downloaded and converted, if it needs to be.
pub struct ModelOpener<'a> {
    /// Its memory decides the preset, if a name gives none.
    pub compute: &'a Compute,
    pub input: InputKind,
    /// Where converted models are kept, in place of `hf2q` in the user's cache folder.
    pub cache_dir: Option<&'a Path>,
    pub workers: Workers,
    /// The most tokens that an image is scaled to.
    pub image_max_tokens: Option<usize>,
    pub report: Reporter<'a>,
}

impl ModelOpener<'_> {
    /// If images may come, the model gets the `projector` that is named, or else its own if it has one.
    /// One that is named is checked even if no image will come.
    pub fn open(&self, name: &str, projector: Option<&Path>) -> Result<Named<Model>> {
        let takes_images = self.input == InputKind::Images;
        let wants_own_projector = takes_images && projector.is_none();
        let (ResolvedModel { path, id }, resolved_projector) = self.within_memory(|options| {
            if wants_own_projector {
                resolve_with_projector(name, options, self.report)
            } else {
                Ok((resolve(name, options, self.report)?, None))
            }
        })?;
        let mut model = Model::open(&path).map_err(|error| explained(&path, error))?;
        let projector = match projector {
            Some(named) => {
                Some(Projector::open(&resolve_projector(named, model.metadata(), self.report)?, &model)?)
            }
            None if wants_own_projector => {
                own_projector(resolved_projector.or_else(|| Projector::find(&path, &model)), &model, &id)?
            }
            None => None,
        };
        if takes_images && let Some(projector) = projector {
            model = model.with_projector(self.scaled(projector, &id));
        }
        Ok(Named { id, model })
    }

    /// Gives the model the drafter of this name, unless `mode` uses none.
    pub fn add_drafter(&self, model: Model, drafter: &str, mode: Speculate) -> Result<Model> {
        if matches!(mode, Speculate::Off | Speculate::Ngram) {
            return Ok(model);
        }
        let path =
            self.within_memory(|options| resolve_draft(drafter, &model, mode, options, self.report))?;
        model.with_draft(&path).map_err(|error| explained(&path, error))
    }

    /// Gives the model, which was opened by this name, the drafter in its own repository, if that has one for `mode`.
    pub fn add_own_drafter(&self, model: Model, name: &str, mode: Speculate) -> Model {
        let found = own_drafter::fetch(name, &model, mode, Some(self.compute.memory()), self.report);
        let Some(path) = found else { return model };
        model.with_own_drafter(path).unwrap_or_else(|error| {
            tracing::warn!("the drafter of {name} is left out, since {error}");
            model
        })
    }

    fn scaled(&self, projector: Projector, id: &str) -> Projector {
        let Some(tokens) = self.image_max_tokens else { return projector };
        let projector = projector.with_tokens(tokens);
        if projector.most_tokens() < tokens {
            tracing::warn!("{id} takes at most {} tokens of an image, not {tokens}", projector.most_tokens());
        } else if projector.most_tokens() > tokens {
            tracing::warn!("{id} takes {} tokens of every image, not {tokens}", projector.most_tokens());
        }
        projector
    }

    /// Runs `find` for the device's memory, and if nothing fits there, for the memory that it falls back on.
    fn within_memory<T>(&self, find: impl Fn(&ResolveOptions) -> Result<T>) -> Result<T> {
        let mut options = ResolveOptions {
            memory: Some(self.compute.total_memory()),
            cache_dir: self.cache_dir.map(Path::to_owned),
            workers: self.workers,
            ids_only: self.input == InputKind::TokenIds,
        };
        let found = find(&options);
        if matches!(found, Err(Error::TooLarge { .. }))
            && let Some(memory) = self.compute.fallback_memory()
        {
            options.memory = Some(memory);
            return find(&options);
        }
        found
    }
}

/// A file that is no model at all is called what it is.
fn explained(path: &Path, error: hf2q_engine::Error) -> Error {
    not_a_model(path).unwrap_or(error.into())
}

/// Nobody asked for a projector that hf2q has found by itself, so one that it cannot read does not stop the model.
fn own_projector(path: Option<PathBuf>, model: &Model, id: &str) -> Result<Option<Projector>> {
    let Some(path) = path else { return Ok(None) };
    match Projector::open(&path, model) {
        Err(error @ ProjectorError::Unreadable { .. }) => {
            tracing::warn!("{id} will read only text: {error}");
            Ok(None)
        }
        opened => Ok(Some(opened?)),
    }
}
