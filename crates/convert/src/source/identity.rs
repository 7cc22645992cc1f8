//! What a checkpoint or an adapter is known as.

use std::path::Path;

#[derive(Clone, Debug)]
pub struct Identity {
    pub name: String,
    /// The commit on the Hub.
    pub revision: Option<String>,
}

impl Identity {
    /// A folder of the Hub's cache, `models--OWNER--NAME/snapshots/COMMIT`, is known by its repository,
    /// and one below that by its path there too.
    pub fn of_folder(path: &Path) -> Identity {
        // `.` has no name of its own.
        let whole = std::path::absolute(path).ok().filter(|whole| whole.file_name().is_some());
        let whole = whole.or_else(|| path.canonicalize().ok()).unwrap_or_default();
        let names: Vec<_> = whole.iter().map(|name| name.to_string_lossy()).collect();
        for start in (0..names.len()).rev() {
            if let [repo, snapshots, commit, folders @ ..] = &names[start..]
                && snapshots == "snapshots"
                && let Some(repo) = repo.strip_prefix("models--")
            {
                let name =
                    folders.iter().fold(repo.replace("--", "/"), |name, folder| format!("{name}/{folder}"));
                return Identity { name, revision: Some(commit.to_string()) };
            }
        }
        let name = whole.file_name().map_or("model".into(), |name| name.to_string_lossy().into());
        Identity { name, revision: None }
    }

    /// The name without its owner, as a file's name can hold it.
    pub(crate) fn short(&self) -> String {
        self.name.split_once('/').map_or(self.name.as_str(), |(_, rest)| rest).replace('/', "-")
    }
}
