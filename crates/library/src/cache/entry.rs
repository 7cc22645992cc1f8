//! One checkpoint's folder in the model cache: finding its conversions, and adding one.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hf2q_convert::source::{CARD, CONFIG, Folder, FoundCheckpoint, SourceModel};
use hf2q_convert::{
    Conversion, ConvertOptions, Overwrite, Preset, Reporter, Workers, needs_imatrix, projector_preset,
    provenance, stage_projector,
};
use hf2q_engine::images::beside;
use hf2q_formats::folders::{children, modified};
use hf2q_formats::gguf::{self, Output};
use hf2q_formats::{Error as FileError, atomic};
use hf2q_hub::{Fetch, HubName};
use hf2q_models::towers::PROCESSOR_FILES;
use sha2::{Digest, Sha256};

use super::store::preset_of;
use super::{EDITION, LOCK, SOURCE, USED, lock, versioned};
use crate::{Error, Result};

/// A file with the name of the widest preset that the checkpoint gets unasked, where that is not q8_0.
const WIDEST: &str = "widest";
/// An empty file that says that the checkpoint lacks the tower which its config declares.
const NO_TOWER: &str = "no-tower";

/// One checkpoint's place in the cache.
pub struct CacheEntry {
    path: PathBuf,
    /// How the keys of this checkpoint's earlier states begin.
    lineage: Option<String>,
    /// Where the checkpoint is, unless it is a whole repository at `main`.
    source: Option<String>,
}

/// The commit on the Hub from which a model was converted. For an adapter, it is the adapter's.
pub(crate) fn commit_of(model: &Path) -> Option<String> {
    let file = gguf::File::open(model).ok()?;
    let keys = [provenance::ADAPTER_REVISION, provenance::REVISION];
    keys.iter().find_map(|key| file.metadata().get(key)?.as_str()).map(str::to_owned)
}

impl CacheEntry {
    pub fn of_hub(root: Option<&Path>, name: &HubName) -> Result<CacheEntry> {
        if name.revision.is_none() && name.path.is_empty() {
            return Ok(CacheEntry {
                path: versioned(root)?.join(name.repo.as_folder()),
                lineage: None,
                source: None,
            });
        }
        let source = name.to_string();
        let key = format!("{}--{}", name.repo.as_folder(), hex::encode(&Sha256::digest(&source)[..8]));
        Ok(CacheEntry { path: versioned(root)?.join(key), lineage: None, source: Some(source) })
    }

    pub fn of_folder(root: Option<&Path>, path: &Path, folder: &Folder) -> Result<CacheEntry> {
        let place = path.canonicalize().map_err(FileError::reading(path))?;
        let lineage =
            format!("local--{}--", hex::encode(&Sha256::digest(place.as_os_str().as_encoded_bytes())[..8]));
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
        let key = format!("{lineage}{}", hex::encode(&stamp.finalize()[..8]));
        Ok(CacheEntry {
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
        let path = self.file(preset);
        gguf::File::open(&path).ok()?;
        // A cache that cannot be written, such as a shared volume, still serves.
        if let Ok(mark) = fs::File::create(path.with_extension(USED)) {
            _ = mark.set_modified(SystemTime::now());
        }
        Some(path)
    }

    /// Whether this edition of the converter made the model.
    pub fn is_current(&self, model: &Path) -> bool {
        model.with_extension(EDITION).exists()
    }

    /// The presets that it has been converted to.
    pub fn presets(&self) -> Vec<Preset> {
        children(&self.path).iter().filter_map(|path| preset_of(path)).collect()
    }

    /// The converted file, if this edition made it, and from this commit where one is given.
    pub fn find_current(&self, preset: Preset, commit: Option<&str>) -> Option<PathBuf> {
        let path = self.find(preset).filter(|path| self.is_current(path))?;
        (commit.is_none() || commit_of(&path).as_deref() == commit).then_some(path)
    }

    /// Converts the checkpoint, unless that has been done, and from `commit` where one is given. `choose` is given the
    /// widest preset that suits the source, and picks one. The projector is made too if it is wanted, or if the weights
    /// will not be kept.
    pub fn fill(
        &self,
        found: &FoundCheckpoint,
        commit: Option<&str>,
        choose: impl Fn(Option<Preset>) -> Result<Preset>,
        wants_projector: bool,
        workers: Workers,
        report: Reporter,
    ) -> Result<PathBuf> {
        let widest = found.with_model(Fetch::Headers, report, |model| model.widest_to_run())?;
        let preset = choose(widest)?;
        if needs_imatrix(&SourceModel::of_config(&found.folder)?, preset)? {
            return Err(Error::NeedsConvert { preset });
        }
        let path = self.file(preset);
        let _held = lock(&self.path.join(LOCK))?;
        if self.find_current(preset, commit).is_some() {
            return Ok(path);
        }
        // The projector of a model that is converted again is as old as the model.
        let wants_projector = wants_projector || path.exists() && self.projector(preset).exists();
        tracing::debug!("converting into the cache: {}", path.display());
        atomic::remove_abandoned(&self.path);
        if commit.is_some() {
            // The new commit may have the tower.
            _ = fs::remove_file(self.path.join(NO_TOWER));
        }
        self.convert(found, preset, wants_projector, workers, report).map_err(|mut error| {
            if let hf2q_convert::Error::DiskTooSmall { flag, .. } = &mut error {
                *flag = "--cache-dir";
            }
            error
        })?;
        self.record(&path, &found.folder, widest)?;
        self.remove_earlier_states();
        Ok(path)
    }

    fn convert(
        &self,
        found: &FoundCheckpoint,
        preset: Preset,
        wants_projector: bool,
        workers: Workers,
        report: Reporter,
    ) -> hf2q_convert::Result<()> {
        let options = ConvertOptions {
            preset: Some(preset),
            output: Some(self.file(preset)),
            overwrite: Overwrite::Always,
            // The presets share one projector, which is added below.
            text_only: true,
            workers,
            ..ConvertOptions::default()
        };
        let mut conversion = Conversion::new(&options, report)?;
        let fetch = conversion.how_to_fetch(found)?;
        let staged = found.with_model(fetch, report, |model| {
            let mut staged = conversion.stage(model)?;
            let write_projector = || self.write_projector(&found.folder, model, preset, workers, report);
            let projector = match fetch {
                _ if wants_projector => write_projector()?,
                Fetch::Stream => write_projector().unwrap_or(None),
                _ => None,
            };
            if let Some(projector) = projector {
                staged.add_companion(projector);
            }
            Ok(staged)
        })?;
        staged.commit()?;
        Ok(())
    }

    /// Writes the small files by which a new conversion is found again without its checkpoint.
    fn record(&self, model: &Path, folder: &Folder, widest: Option<Preset>) -> Result<()> {
        atomic::write(&model.with_extension(EDITION), &[])?;
        match widest {
            Some(preset) => atomic::write(&self.path.join(WIDEST), preset.name().as_bytes())?,
            None => _ = fs::remove_file(self.path.join(WIDEST)),
        }
        atomic::write(&self.path.join(CONFIG), folder.config.to_string().as_bytes())?;
        if let Some(source) = &self.source {
            atomic::write(&self.path.join(SOURCE), source.as_bytes())?;
        }
        Ok(())
    }

    pub fn holds(&self, model: &Path) -> bool {
        model.parent() == Some(&self.path)
    }

    /// Whether the checkpoint has a tower, as far as is known.
    pub fn has_tower(&self) -> bool {
        self.config().is_some_and(|folder| folder.declares_tower()) && !self.path.join(NO_TOWER).exists()
    }

    /// The projector for the model of a preset, if it is whole, and not older than these `settings`.
    pub fn find_projector(&self, preset: Preset, settings: &[PathBuf]) -> Option<PathBuf> {
        let path = self.projector(preset);
        let is_fresh = settings.iter().all(|file| modified(file) <= modified(&path));
        (is_fresh && gguf::File::open(&path).is_ok()).then_some(path)
    }

    /// Makes the projector for a model that was converted without it. The weights must be on disk.
    pub fn add_projector(
        &self,
        found: &FoundCheckpoint,
        preset: Preset,
        workers: Workers,
        report: Reporter,
    ) -> Result<()> {
        let _held = lock(&self.path.join(LOCK))?;
        let output = found.with_model(Fetch::Download, report, |model| {
            self.write_projector(&found.folder, model, preset, workers, report)
        })?;
        if let Some(output) = output {
            output.commit()?;
        }
        Ok(())
    }

    /// A tower that cannot be converted does not stop the model.
    fn write_projector(
        &self,
        folder: &Folder,
        model: &SourceModel,
        preset: Preset,
        workers: Workers,
        report: Reporter,
    ) -> hf2q_convert::Result<Option<Output>> {
        if !folder.declares_tower() {
            return Ok(None);
        }
        match stage_projector(model, preset, &self.projector(preset), workers, report) {
            Ok(None) => {
                atomic::write(&self.path.join(NO_TOWER), &[])?;
                Ok(None)
            }
            Err(hf2q_convert::Error::Tower(cause)) => {
                tracing::warn!(
                    "{} will read only text, since its image tower cannot be converted: {cause}",
                    model.name
                );
                Ok(None)
            }
            staged => staged,
        }
    }

    fn projector(&self, preset: Preset) -> PathBuf {
        beside(&self.file(projector_preset(preset)))
    }

    fn file(&self, preset: Preset) -> PathBuf {
        self.path.join(format!("{preset}.gguf"))
    }

    fn remove_earlier_states(&self) {
        let Some(lineage) = &self.lineage else { return };
        let Some(root) = self.path.parent() else { return };
        for other in children(root) {
            if other.file_name().unwrap_or_default().to_string_lossy().starts_with(lineage)
                && other != self.path
            {
                // Windows refuses while another process runs the old file. It only costs space.
                _ = fs::remove_dir_all(other);
            }
        }
    }
}
