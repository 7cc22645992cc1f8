//! Brings a model into the library, or up to date with the Hub.
//! Invariant: until a pull has succeeded, the model that was there still runs.

use std::fs;
use std::path::Path;

use hf2q_convert::source::{Location, at_revision};
use hf2q_convert::{Reporter, report_downloads};
use hf2q_engine::{Model, Speculate};
use hf2q_formats::atomic;
use hf2q_formats::folders::{children, create_parent};
use hf2q_hub::{Hub, HubName, Snapshot};

use crate::cache::{CacheEntry, RepoRecords};
use crate::name::ModelName;
use crate::published::{FileUse, GgufListing, Wanted};
use crate::resolve::{ResolveOptions, convert_commit, resolve_with_projector};
use crate::{Error, Result, own_drafter};

const MAIN: &str = "main";
/// An empty file in a repository's folder in the Hub's cache. It says that a pull made the folder.
const PULLED: &str = "hf2q-pulled-v1";

#[derive(Debug)]
pub struct Pulled {
    pub id: String,
    /// A local model has none.
    pub commit: Option<String>,
    /// The revision that its name means in place of `main`.
    pub pinned: Option<String>,
    /// False if it was up to date.
    pub has_changed: bool,
}

/// `revision` pins the repository: its name means that revision from now on, until `main` is pulled.
pub fn pull(
    model: &ModelName,
    revision: Option<&str>,
    options: &ResolveOptions,
    report: Reporter,
) -> Result<Pulled> {
    let name = match &model.location {
        Location::Hub(name) => name,
        Location::Folder(path) if revision.is_none() => {
            let tag = model.tag.as_ref().map(|tag| format!(":{tag}")).unwrap_or_default();
            let (resolved, _) = resolve_with_projector(&format!("{}{tag}", path.display()), options, report)?;
            return Ok(Pulled { id: resolved.id, commit: None, pinned: None, has_changed: true });
        }
        Location::Folder(_) => {
            return Err(Error::Usage("`--revision` applies to a Hub name, not to a local path"));
        }
        Location::File(_) => {
            return Err(Error::Usage(
                "a GGUF file needs no pull: run it, or pass its folder to `--models-dir`",
            ));
        }
    };
    let records = RepoRecords::of(options.cache_dir.as_deref(), &name.repo)?;
    let earlier = records.with_pin(name);
    let mut wanted = if revision.is_some() { at_revision(name, revision)? } else { earlier.clone() };
    wanted.revision.take_if(|revision| revision == MAIN);

    let hub = Hub::from_env()?;
    let snapshot = Snapshot::current(&hub, &wanted.top())?;
    let commit = snapshot.commit().to_owned();
    let folder = hub.cache().join(name.repo.as_folder());
    let is_new = !folder.exists();
    // The mark comes first, so that a pull which is killed and run again still counts as the folder's maker.
    if is_new {
        create_parent(&folder.join(PULLED))?;
        atomic::write(&folder.join(PULLED), &[])?;
    }
    let update = RepoUpdate { hub: &hub, name: &wanted, earlier: &earlier, snapshot, options, report };
    let outcome = update.run(model.tag.as_deref());
    if is_new && children(&folder).len() == 1 {
        _ = fs::remove_file(folder.join(PULLED)).and_then(|()| fs::remove_dir(&folder));
    }
    let has_changed = outcome? || wanted != earlier;
    if revision.is_some() {
        records.pin(wanted.revision.as_deref())?;
    }
    records.mark_removed(false)?;
    Ok(Pulled {
        id: name.repo.to_string(),
        commit: Some(commit),
        pinned: records.pinned_revision(),
        has_changed,
    })
}

/// Whether a pull made this repository's folder in the Hub's cache, and no other program.
pub(crate) fn is_pulled(folder: &Path) -> bool {
    folder.join(PULLED).exists()
}

struct RepoUpdate<'a> {
    hub: &'a Hub,
    name: &'a HubName,
    /// What the name has meant so far.
    earlier: &'a HubName,
    /// Of the whole repository.
    snapshot: Snapshot,
    options: &'a ResolveOptions,
    report: Reporter<'a>,
}

impl RepoUpdate<'_> {
    /// Updates every form of the model that is on disk, and adds the one that is asked for. True if any was new.
    fn run(&self, tag: Option<&str>) -> Result<bool> {
        let local = Snapshot::local(self.hub, &self.earlier.top());
        let mut files = local.as_ref().map(|local| self.still_listed(local)).unwrap_or_default();
        let presets = CacheEntry::of_hub(self.options.cache_dir.as_deref(), self.earlier)?.presets();
        let mut tags: Vec<_> = presets.iter().map(|preset| Some(preset.name().to_owned())).collect();
        let has_file = self.name.path.is_empty() && !GgufListing::new(&files).models().is_empty();
        if tag.is_some() || (tags.is_empty() && !has_file) {
            let purpose = FileUse::Run { needs_tokenizer: true };
            let wanted = Wanted { name: self.name, tag, purpose, memory: self.options.memory };
            match wanted.choose_or_checkpoint(self.snapshot.within(""))? {
                Some(file) => files.extend(file.parts),
                None => tags.push(tag.map(str::to_owned)),
            }
        }

        let mut has_changed = false;
        for tag in tags {
            has_changed |=
                convert_commit(self.name, tag, self.snapshot.commit(), self.options, self.report)?.is_some();
        }
        if !files.is_empty() {
            has_changed |= !self.snapshot.has_on_disk(&files);
            self.fetch_files(&files)?;
        }
        Ok(has_changed)
    }

    /// The GGUF files on disk that the new commit has too. Those that have not changed are not fetched again.
    fn still_listed(&self, local: &Snapshot) -> Vec<String> {
        let mut names = local.gguf_names();
        names.retain(|name| local.has_on_disk(std::slice::from_ref(name)) && self.snapshot.lists(name));
        names
    }

    fn fetch_files(&self, files: &[String]) -> Result<()> {
        self.snapshot.fetch_gguf(files, &report_downloads(self.report))?;
        for model in GgufListing::new(files).models() {
            let file = HubName {
                path: model.name().to_owned(),
                revision: Some(self.snapshot.commit().to_owned()),
                ..self.name.clone()
            };
            let name = format!("hf.co/{file}");
            let (resolved, _) = resolve_with_projector(&name, self.options, self.report)?;
            if let Ok(model) = Model::open(&resolved.path) {
                own_drafter::fetch(&name, &model, Speculate::Auto, self.options.memory, self.report);
            }
        }
        Ok(())
    }
}
