//! The model cache, which keeps each checkpoint that was converted in order to run it.
//!
//! A checkpoint has one folder, `v1/KEY/`, with `PRESET.gguf` files, any MTP heads beside them, a projector that
//! they share, and a copy of its config, from which a preset can be chosen without the source. A local checkpoint's
//! key ends in a stamp of its files, so that a changed one gets a new folder and the old one is removed.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hf2q_engine::images::beside;
use hf2q_formats::atomic::Existing;
use hf2q_formats::gguf::{Layout, Output};
use hf2q_formats::{Error as FileError, atomic};
use hf2q_models::drafters::head_path;
use hf2q_models::towers::{self, PROCESSOR_FILES};
use sha2::{Digest, Sha256};

use crate::drafter::head_beside;
use crate::folder::{CARD, CONFIG, Folder};
use crate::found::Found;
use crate::hub::Fetch;
use crate::model::{Input, Model};
use crate::pipeline::{Job, Workers};
use crate::plan::Plan;
use crate::projector::{preset_beside, projector_of};
use crate::recipe::Recipe;
use crate::replacing::Replaced;
use crate::{Error, HubName, Preset, Report, Result};

/// The version of the cache's layout.
const VERSION: &str = "v1";
/// The ending of an empty file that says which edition of the converter made its model. Raise the number when a
/// fault in conversion is mended: a model without this mark is converted again if its checkpoint is on disk.
pub const EDITION: &str = "edition-2";
/// A file with the name of the widest preset that the checkpoint gets unasked, where that is not q8_0.
const WIDEST: &str = "widest";
/// An empty file that says that the checkpoint lacks the tower which its config declares.
const NO_TOWER: &str = "no-tower";
/// A file that says where the checkpoint is, unless the folder's name does.
pub const SOURCE: &str = "source";
pub const LOCK: &str = "lock";
/// The ending of an empty file whose time is when its model last ran.
pub const USED: &str = "used";

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Waits until no other process holds `path`, and holds it until the result is dropped.
pub fn lock(path: &Path) -> Result<fs::File> {
    let failed = FileError::writing(path);
    path.parent().map_or(Ok(()), fs::create_dir_all).map_err(&failed)?;
    let file = fs::File::options().create(true).append(true).read(true).open(path).map_err(&failed)?;
    // A file system without locks only risks doing the work twice: results are renamed into place.
    if let Err(fs::TryLockError::WouldBlock) = file.try_lock() {
        tracing::warn!("waiting for another process that holds {}", path.display());
        file.lock().map_err(&failed)?;
    }
    Ok(file)
}

/// One checkpoint's place in the cache.
pub struct Entry {
    path: PathBuf,
    /// How the keys of this checkpoint's earlier states begin.
    lineage: Option<String>,
    /// Where the checkpoint is, unless it is a whole repository at `main`.
    source: Option<String>,
}

impl Entry {
    pub fn of_hub(root: Option<&Path>, name: &HubName) -> Result<Entry> {
        if name.revision.is_none() && name.path.is_empty() {
            return Ok(Entry {
                path: versioned(root)?.join(name.repo.as_folder()),
                lineage: None,
                source: None,
            });
        }
        let source = name.to_string();
        let key = format!("{}--{}", name.repo.as_folder(), hex(&Sha256::digest(&source)[..8]));
        Ok(Entry { path: versioned(root)?.join(key), lineage: None, source: Some(source) })
    }

    pub fn of_folder(root: Option<&Path>, path: &Path, folder: &Folder) -> Result<Entry> {
        let place = path.canonicalize().map_err(FileError::reading(path))?;
        let lineage = format!("local--{}--", hex(&Sha256::digest(place.as_os_str().as_encoded_bytes())[..8]));
        let mut stamp = Sha256::new();
        // Neither a new model card nor new settings for images are a reason to convert the text model again.
        let is_aside =
            |input: &PathBuf| PROCESSOR_FILES.iter().chain([&CARD]).any(|name| input.ends_with(name));
        for input in folder.inputs().into_iter().filter(|input| !is_aside(input)) {
            let found = input.metadata().map_err(FileError::reading(&input))?;
            let changed =
                found.modified().ok().and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
            stamp.update(input.file_name().unwrap_or_default().as_encoded_bytes());
            stamp.update(format!(" {} {}\n", found.len(), changed.unwrap_or_default().as_nanos()));
        }
        let key = format!("{lineage}{}", hex(&stamp.finalize()[..8]));
        Ok(Entry {
            path: versioned(root)?.join(key),
            lineage: Some(lineage),
            source: place.to_str().map(str::to_owned),
        })
    }

    /// The checkpoint's config, if it has been converted before.
    pub fn config(&self) -> Option<Folder> {
        Folder::open(&self.path).ok()
    }

    /// The widest preset to choose, if an earlier conversion has recorded one.
    pub fn widest(&self) -> Option<Preset> {
        fs::read_to_string(self.path.join(WIDEST)).ok()?.parse().ok()
    }

    /// The converted file, if it is there and whole. It counts as used.
    pub fn find(&self, preset: Preset) -> Option<PathBuf> {
        let path = Some(self.file(preset)).filter(|path| hf2q_formats::gguf::File::open(path).is_ok())?;
        // A cache that cannot be written, such as a shared volume, still serves.
        drop(
            fs::File::create(path.with_extension(USED)).and_then(|mark| mark.set_modified(SystemTime::now())),
        );
        Some(path)
    }

    /// Whether this edition of the converter made the model.
    pub fn is_current(&self, model: &Path) -> bool {
        model.with_extension(EDITION).exists()
    }

    /// Converts the checkpoint, unless that has been done. `choose` is given the widest preset that suits the
    /// source, and picks one. The projector is made too if it is `wanted`, or if the weights will not be kept.
    pub fn fill(
        &self,
        found: &Found,
        choose: impl Fn(Option<Preset>) -> Result<Preset>,
        wanted: bool,
        workers: Workers,
        report: Report,
    ) -> Result<PathBuf> {
        let Found { folder, snapshot, .. } = found;
        let widest = found.with_weights(Fetch::Headers, report, |weights| {
            Model::open(Input::Checkpoint(folder, weights))?.widest_to_run()
        })?;
        let preset = choose(widest)?;
        let path = self.file(preset);
        let sketch = Model::open(Input::Config(folder))?;
        let sketch = Plan::new(&sketch, Recipe::plain(preset))?;
        sketch.require_imatrix().map_err(|_| Error::NeedsConvert { preset })?;
        let _held = lock(&self.path.join(LOCK))?;
        if self.is_current(&path) && self.find(preset).is_some() {
            return Ok(path);
        }
        // The projector of a model that is converted again is as old as the model.
        let wanted = wanted || path.exists() && self.projector(preset).exists();
        tracing::debug!("converting into the cache: {}", path.display());
        atomic::remove_abandoned(&self.path);
        let fetch =
            snapshot.as_ref().map_or(Ok(Fetch::Download), |hub| hub.how_to_fetch(&path, sketch.bytes()))?;
        let outputs = found.with_weights(fetch, report, |weights| {
            let model = Model::open(Input::Checkpoint(folder, weights))?;
            let plan = Plan::new(&model, Recipe::plain(preset))?;
            plan.warn_if_quantized();
            plan.warn_of_fallbacks();
            let metadata = plan.metadata(model.metadata()?, None);
            let layout = Layout::new(&path, &metadata, &plan.specs(), None)?;
            if let Some(free) = atomic::free_space(&path).filter(|free| *free < layout.size()) {
                return Err(Error::DiskTooSmall {
                    path: path.clone(),
                    needed: layout.size(),
                    free,
                    flag: "--cache-dir",
                });
            }
            let output = Output::create(layout, Existing::Replace)?;
            let job = Job { plan: &plan, imatrix: None, metadata: Some(&metadata), workers, report };
            job.run(&|tensor, offset, bytes| output.write_at(tensor, offset, bytes))?;
            let projector = match (wanted, fetch) {
                (true, _) => self.write_projector(&model, preset, workers, report)?,
                (false, Fetch::Stream) => {
                    self.write_projector(&model, preset, workers, report).unwrap_or(None)
                }
                (false, _) => None,
            };
            let head = head_beside(&model, preset).map(|head| {
                head.write(
                    head.lay_out(&head_path(&path))?,
                    Existing::Replace,
                    &Replaced::default(),
                    workers,
                    report,
                )
            });
            Ok(projector.into_iter().chain(head.transpose()?).chain([output]))
        })?;
        outputs.into_iter().try_for_each(Output::commit)?;
        atomic::write(&path.with_extension(EDITION), &[])?;
        match widest {
            Some(preset) => atomic::write(&self.path.join(WIDEST), preset.name().as_bytes())?,
            None => drop(fs::remove_file(self.path.join(WIDEST))),
        }
        atomic::write(&self.path.join(CONFIG), folder.config.to_string().as_bytes())?;
        if let Some(source) = &self.source {
            atomic::write(&self.path.join(SOURCE), source.as_bytes())?;
        }
        self.remove_earlier_states();
        Ok(path)
    }

    pub fn holds(&self, model: &Path) -> bool {
        model.parent() == Some(&self.path)
    }

    /// Whether the checkpoint has a tower, as far as is known.
    pub fn has_tower(&self) -> bool {
        self.config().is_some_and(|folder| towers::is_declared(&folder.config))
            && !self.path.join(NO_TOWER).exists()
    }

    /// The projector for the model of a preset, if it is whole, and not older than these `settings`.
    pub fn find_projector(&self, preset: Preset, settings: &[PathBuf]) -> Option<PathBuf> {
        let path = self.projector(preset);
        let changed = |path: &PathBuf| path.metadata().and_then(|found| found.modified()).ok();
        let is_fresh = settings.iter().all(|file| changed(file) <= changed(&path));
        (is_fresh && hf2q_formats::gguf::File::open(&path).is_ok()).then_some(path)
    }

    /// Makes the projector for a model that was converted without it. The weights must be on disk.
    pub fn add_projector(
        &self,
        found: &Found,
        preset: Preset,
        workers: Workers,
        report: Report,
    ) -> Result<()> {
        let _held = lock(&self.path.join(LOCK))?;
        let output = found.with_weights(Fetch::Download, report, |weights| {
            self.write_projector(
                &Model::open(Input::Checkpoint(&found.folder, weights))?,
                preset,
                workers,
                report,
            )
        })?;
        Ok(output.map_or(Ok(()), Output::commit)?)
    }

    fn write_projector(
        &self,
        model: &Model,
        preset: Preset,
        workers: Workers,
        report: Report,
    ) -> Result<Option<Output>> {
        if matches!(model.input, Input::Checkpoint(folder, _) if !towers::is_declared(&folder.config)) {
            return Ok(None);
        }
        let projector = match projector_of(model, preset) {
            Ok(Some(projector)) => projector,
            Ok(None) => return Ok(atomic::write(&self.path.join(NO_TOWER), &[]).map(|()| None)?),
            Err(Error::Tower(cause)) => {
                tracing::warn!(
                    "{} will read only text, since its image tower cannot be converted: {cause}",
                    model.name
                );
                return Ok(None);
            }
            Err(error) => return Err(error),
        };
        projector
            .write(
                projector.lay_out(&self.projector(preset))?,
                Existing::Replace,
                &Replaced::default(),
                workers,
                report,
            )
            .map(Some)
    }

    fn projector(&self, preset: Preset) -> PathBuf {
        beside(&self.file(preset_beside(preset)))
    }

    fn file(&self, preset: Preset) -> PathBuf {
        self.path.join(format!("{preset}.gguf"))
    }

    fn remove_earlier_states(&self) {
        let (Some(lineage), Some(root)) = (&self.lineage, self.path.parent()) else { return };
        for other in root.read_dir().into_iter().flatten().flatten() {
            if other.file_name().to_string_lossy().starts_with(lineage) && other.path() != self.path {
                // Windows refuses while another process runs the old file. It only costs space.
                let _ = fs::remove_dir_all(other.path());
            }
        }
    }
}

pub fn versioned(root: Option<&Path>) -> Result<PathBuf> {
    let root = root.map(Path::to_owned).or_else(|| Some(hf2q_formats::xdg::cache_home()?.join("hf2q")));
    Ok(root.ok_or(Error::NoHome { what: "converted models", remedy: "Pass `--cache-dir`" })?.join(VERSION))
}
