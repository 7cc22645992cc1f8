//! Where the library is, and which model in it a name means.

use std::path::PathBuf;

use hf2q_library::{LibraryFolders, Named};

use crate::config::models;
use crate::failure::CommandError;

const LIBRARY: &str = "The library";

#[derive(clap::Args)]
#[group(skip)]
pub struct LibraryArgs {
    /// Where converted checkpoints are kept [default: ~/.cache/hf2q]
    #[arg(long, value_name = "DIR", help_heading = LIBRARY)]
    cache_dir: Option<PathBuf>,

    /// A folder of your own GGUF files and checkpoints, which is only read; may be given several times
    #[arg(long, value_name = "DIR", help_heading = LIBRARY)]
    models_dir: Vec<PathBuf>,
}

/// What a name on the command line means.
pub struct LocatedModel {
    /// A path or a Hub name.
    pub model: String,
    /// Where the name is the config file's or the library's.
    pub id: Option<String>,
}

impl LibraryArgs {
    pub fn folders(&self) -> LibraryFolders {
        LibraryFolders { cache_dir: self.cache_dir.clone(), models_dirs: self.models_dir.clone() }
    }

    /// A name in the config file wins, then a path, then a Hub name, and then a short name in the library.
    pub fn locate(&self, name: &str) -> Result<LocatedModel, CommandError> {
        let configured = models::find(name).map(|named| named.name.clone());
        let model = models::model_of(name);
        Ok(match self.folders().expand(model).map_err(CommandError::classified)?.into_iter().next() {
            Some(Named { id, model }) => LocatedModel { model, id: configured.or(Some(id)) },
            None => LocatedModel { model: model.to_owned(), id: configured },
        })
    }

    /// An error in opening `model`, with the name that was probably meant.
    pub fn explained(&self, model: &str, error: hf2q_library::Error) -> CommandError {
        CommandError::classified(self.folders().with_suggestion(model, error))
    }
}
