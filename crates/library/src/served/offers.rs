//! The models that a server offers at one moment, and which of them a request means.

use std::collections::HashSet;
use std::sync::Arc;

use super::model::{LibraryModel, ModelInstance, OfferedBy, OfferedModel};
use crate::catalog::{Catalog, CatalogEntry, EntrySource};
use crate::lookup::{self, Spellings};
use crate::settings::ModelSettings;
use crate::task::ModelTask;
use crate::{Error, Result};

/// An error lists no more ids than this.
const MOST_LISTED: usize = 12;

/// Those of the command line come first, then those of the config file.
#[derive(Default)]
pub struct Offers {
    pub models: Vec<OfferedModel>,
}

/// Whether a model is in memory, which decides among models that a name fits equally.
pub type IsLoaded<'a> = &'a dyn Fn(&ModelInstance) -> bool;

impl OfferedModel {
    fn spellings(&self) -> Spellings<'_> {
        let own = self.entry.spellings();
        match self.by {
            OfferedBy::CommandLine => Spellings { variant: None, on_hub: None, ..own },
            OfferedBy::Config => Spellings { on_hub: None, ..own },
            OfferedBy::Disk => own,
        }
    }

    /// A model of the config file. One that is not on disk is offered as an error that says so.
    pub fn configured(
        name: &str,
        model: &str,
        settings: &Arc<ModelSettings>,
        catalog: &Catalog,
        earlier: &[OfferedModel],
    ) -> Self {
        let renamed = |entry| CatalogEntry { id: name.to_owned(), base: name.to_owned(), ..entry };
        match catalog.entry_of(model) {
            Ok(entry) => Self::new(renamed(entry), OfferedBy::Config, settings, earlier),
            Err(error) => {
                let instance = ModelInstance::new(model.to_owned(), settings.clone(), None);
                instance.facts.get_or_init(|| Err(error.to_string()));
                let entry = CatalogEntry::new(
                    name.into(),
                    String::new(),
                    model.into(),
                    EntrySource::Own,
                    model.into(),
                );
                Self::fixed(entry, OfferedBy::Config, instance)
            }
        }
    }
}

impl Offers {
    /// Of models with one id, the first is kept.
    pub fn new(mut models: Vec<OfferedModel>) -> Self {
        let mut ids = HashSet::new();
        models.retain(|model| ids.insert(model.entry.id.clone()));
        Self { models }
    }

    pub fn usable(&self) -> impl Iterator<Item = Arc<LibraryModel>> {
        self.models.iter().filter_map(|model| model.checked().ok())
    }

    pub fn holding(&self, instance: &ModelInstance) -> Option<&OfferedModel> {
        self.models.iter().find(|model| model.instance.key == instance.key)
    }

    /// The models that the name fits, whether they can run or not.
    pub fn matches(&self, name: &str) -> Vec<&OfferedModel> {
        let spellings: Vec<_> = self.models.iter().map(OfferedModel::spellings).collect();
        lookup::find(&spellings, name).into_iter().map(|place| &self.models[place]).collect()
    }

    /// The model that the name fits, if any does. With a task, one that can do it.
    pub fn by_name(
        &self,
        name: &str,
        task: Option<ModelTask>,
        is_loaded: IsLoaded,
    ) -> Result<Option<&OfferedModel>> {
        let found = self.matches(name);
        let mut fitting = found.clone();
        fitting.retain(|model| {
            model.checked().is_ok_and(|model| task.is_none_or(|task| task == model.facts.task))
        });
        let Some(&first) = fitting.first() else {
            // The command line's models have their own rules for a name that means none of them.
            let Some(other) = found.iter().find(|model| model.by != OfferedBy::CommandLine) else {
                return Ok(None);
            };
            let other = other.checked()?;
            let wanted = task.unwrap_or(other.facts.task);
            return Err(Error::WrongTask { id: other.id.clone(), found: other.facts.task, wanted });
        };
        let is_one_model = fitting.iter().all(|model| model.entry.base == first.entry.base);
        match task {
            _ if fitting.len() == 1 => Ok(Some(first)),
            Some(ModelTask::Generate) if first.by == OfferedBy::CommandLine => Ok(Some(first)),
            // Another preset's vectors would spoil an index, but its answers will do.
            Some(ModelTask::Generate) | None if is_one_model => {
                Ok(fitting.into_iter().find(|model| is_loaded(&model.instance)).or(Some(first)))
            }
            _ => {
                let ids = fitting.iter().map(|model| model.entry.id.clone()).collect();
                Err(Error::AmbiguousName { name: name.to_owned(), ids })
            }
        }
    }

    /// The model for a request whose name, if it has one, fits none.
    pub fn by_default(
        &self,
        name: Option<&str>,
        task: ModelTask,
        is_loaded: IsLoaded,
    ) -> Result<&OfferedModel> {
        let names_none = name.is_none_or(lookup::is_placeholder);
        let can_do = |model: &&OfferedModel| model.checked().is_ok_and(|model| model.facts.task == task);
        let named: Vec<_> =
            self.models.iter().filter(|model| model.by == OfferedBy::CommandLine).filter(can_do).collect();
        match (task, &named[..]) {
            // Answers and scores are not kept, so any name reaches the only model that makes them.
            (ModelTask::Generate | ModelTask::Rerank, [only]) => return Ok(only),
            (ModelTask::Generate, [first, ..]) | (ModelTask::Embed, [first]) if names_none => {
                return Ok(first);
            }
            _ => {}
        }
        let able: Vec<_> = self.models.iter().filter(can_do).collect();
        let loaded: Vec<_> = able.iter().copied().filter(|model| is_loaded(&model.instance)).collect();
        let has_library =
            self.models.is_empty() || self.models.iter().any(|model| model.by != OfferedBy::CommandLine);
        match (&able[..], &loaded[..]) {
            ([], _) if names_none || !has_library => Err(self.none_can(task, has_library)),
            ([only], _) if names_none => Ok(only),
            (_, [only]) if names_none && task == ModelTask::Generate => Ok(only),
            _ => Err(self.unknown(name.unwrap_or_default(), Some(task))),
        }
    }

    pub fn unknown(&self, name: &str, task: Option<ModelTask>) -> Error {
        let able = self.usable().filter(|model| task.is_none_or(|task| task == model.facts.task));
        let ids: Vec<String> = able.map(|model| model.id.clone()).collect();
        let suggestion =
            lookup::nearest(ids.iter().map(String::as_str), name).map(|id| format!("Did you mean `{id}`? "));
        let choices = match ids.len() {
            0 => "Add one with `hf2q pull OWNER/NAME`".to_owned(),
            1..=MOST_LISTED => format!("Use `{}`", ids.join("` or `")),
            count => format!("`GET /v1/models` lists all {count}"),
        };
        Error::UnknownId { advice: suggestion.unwrap_or_default() + &choices }
    }

    fn none_can(&self, task: ModelTask, has_library: bool) -> Error {
        let ids: Vec<String> = self.usable().take(MOST_LISTED).map(|model| model.id.clone()).collect();
        let others = if ids.is_empty() { String::new() } else { format!(", only `{}`", ids.join("`, `")) };
        let remedy = match task {
            _ if has_library => "Add one with `hf2q pull OWNER/NAME`",
            ModelTask::Generate => "Serve a chat model",
            ModelTask::Embed => "Add one with `--embedding-model MODEL`",
            ModelTask::Rerank => "Add a cross-encoder with `--embedding-model MODEL`",
        };
        Error::NoModelForTask { task, others, remedy }
    }
}
