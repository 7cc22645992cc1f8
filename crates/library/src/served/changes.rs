//! Pulling and removing, for a server's clients.
//! Invariant: a client's name is never read as a path, and nothing is removed that hf2q did not make or fetch for a pull.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use hf2q_convert::Reporter;

use super::Library;
use super::model::{LibraryModel, OfferedBy, OfferedModel};
use crate::cache::ModelStore;
use crate::catalog::EntrySource;
use crate::name::ModelName;
use crate::pull::{is_pulled, pull};
use crate::removal::Removal;
use crate::resolve::ResolveOptions;
use crate::{Error, Result};

impl OfferedModel {
    fn reason_to_keep(&self) -> Option<&'static str> {
        match (self.by, &self.entry.source) {
            (OfferedBy::CommandLine, _) => Some("it is named on the server's command line"),
            (OfferedBy::Config, _) => Some("it is named in the config file"),
            (_, EntrySource::Own) => Some("it is your own file, which hf2q only reads"),
            (_, EntrySource::Converted(_)) => None,
            _ if self.entry.path.ancestors().any(is_pulled) => None,
            _ => Some(
                "no pull made its download, which other programs may use. Run `hf2q cache remove --downloads`",
            ),
        }
    }
}

impl Library {
    /// Downloads or updates a model, by its Hub name or its id. It stops downloading once `cancelled` is set.
    pub fn pull(&self, name: &str, cancelled: Arc<AtomicBool>, report: Reporter) -> Result<()> {
        self.allow_changes()?;
        let Some(on_hub) = self.name_on_hub(name)? else { return Ok(()) };
        let options = ResolveOptions {
            memory: Some(self.compute()?.memory()),
            cache_dir: self.options.folders.cache_dir.clone(),
            workers: self.options.workers(),
            ids_only: false,
        };
        hf2q_hub::cancellable(cancelled, || pull(&on_hub, None, &options, report))?;
        self.rescan();
        Ok(())
    }

    /// Deletes a model's files. It is unloaded once its running requests have ended.
    pub fn remove(&self, name: &str) -> Result<()> {
        let offers = self.rescan();
        let model = match offers.matches(name)[..] {
            [] => return Err(offers.unknown(name, None)),
            [only] => only,
            ref several => {
                let ids = several.iter().map(|model| model.entry.id.clone()).collect();
                return Err(Error::AmbiguousName { name: name.to_owned(), ids });
            }
        };
        if let Some(reason) = model.reason_to_keep() {
            return Err(Error::NotRemovable { id: model.entry.id.clone(), reason });
        }
        let cache_dir = self.options.folders.cache_dir.as_deref();
        let removal = Removal::of_entry(cache_dir, &model.entry)?;
        let store = ModelStore::open(cache_dir)?;
        for item in &removal.items {
            store.remove(item)?;
        }
        self.rescan();
        Ok(())
    }

    /// Whether [`Library::remove`] would take it.
    pub fn is_removable(&self, model: &LibraryModel) -> bool {
        self.current_offers().holding(&model.instance).is_some_and(|model| model.reason_to_keep().is_none())
    }

    fn allow_changes(&self) -> Result<()> {
        if self.options.offers_all { Ok(()) } else { Err(Error::FixedModels) }
    }

    /// `None` for a model that is in the library and not from the Hub, so that there is nothing to fetch.
    fn name_on_hub(&self, name: &str) -> Result<Option<ModelName>> {
        let offers = self.rescan();
        let has_owner = name.contains('/');
        let meant = offers.matches(name).into_iter().find(|model| !has_owner || model.entry.id == name);
        match meant {
            Some(model) if model.entry.source != EntrySource::Own || !model.entry.path.exists() => {
                // A local conversion has no name on the Hub, and neither has a config's path.
                let is_on_hub = model.entry.on_hub().is_some() || model.by == OfferedBy::Config;
                Ok(if is_on_hub { Some(ModelName::on_hub(&model.entry.name)?) } else { None })
            }
            Some(_) => Ok(None),
            None => ModelName::on_hub(name).map(Some).map_err(|_| Error::NotOnHub { name: name.to_owned() }),
        }
    }
}
