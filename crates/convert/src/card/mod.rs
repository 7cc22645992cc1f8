//! What goes beside a set of presets: a model card, a plot, checksums and the base model's licence.
//!
//! Invariant: these replace only those of an earlier run whose card nobody has edited, and which lists no other model.

mod divergence;
mod markdown;

use std::path::{Path, PathBuf};

use hf2q_formats::gguf::Metadata;
use hf2q_formats::{Error as FileError, atomic, folders};
use hf2q_hub::checksums;
use hf2q_measure::plot::{self, PlotPoint};

pub use self::divergence::{Comparison, Measured};
pub use self::markdown::ListedModel;
use self::markdown::{CardText, PLOT};
use crate::metadata::general;
use crate::source::{CARD, ModelInput, SourceModel};
use crate::{Error, Result};

/// The names that are written into the folder, but for the licence's.
pub const CARD_FILES: [&str; 3] = [CARD, PLOT, checksums::FILE];
/// Begins a card's last line, which has the version of this format and the hash of all before it.
const SEAL: &str = "<!-- hf2q card 1 ";
const LICENSE_STEMS: [&str; 5] = ["LICENSE", "LICENCE", "COPYING", "NOTICE", "USE_POLICY"];

/// Whether a file of a repository holds its terms.
pub fn is_license_file(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    !name.contains('/') && LICENSE_STEMS.iter().any(|stem| name.starts_with(stem))
}

fn sealed(text: &str) -> String {
    format!("{text}{SEAL}{} -->\n", checksums::of_bytes(text.as_bytes()))
}

fn is_unedited(card: &str) -> bool {
    card.rsplit_once(SEAL).is_some_and(|(text, _)| sealed(text) == card)
}

pub struct Card {
    folder: PathBuf,
    base_license: Option<String>,
    license_files: Vec<(String, Vec<u8>)>,
}

impl Card {
    pub fn new(model: &SourceModel, folder: &Path) -> Result<Card> {
        let mut card = Card { folder: folder.to_owned(), base_license: None, license_files: Vec::new() };
        let (ModelInput::Checkpoint(source, _) | ModelInput::Config(source)) = model.input else {
            return Ok(card);
        };
        card.base_license = general::base_license(source);
        let Some(base) = &source.path else { return Ok(card) };
        let mut names = folders::names(base);
        names.retain(|name| is_license_file(name) && base.join(name).is_file());
        names.sort();
        for name in names {
            let path = base.join(&name);
            card.license_files.push((name, std::fs::read(&path).map_err(FileError::reading(&path))?));
        }
        Ok(card)
    }

    /// Refuses a folder of which something would be lost. `names` are those of the set's GGUF files.
    pub fn check_folder(&self, names: &[&str]) -> Result<()> {
        let in_the_way =
            |name: &str, reason| Err(Error::InTheCardsWay { path: self.folder.join(name), reason });
        let is_there = |name: &str| self.folder.join(name).symlink_metadata().is_ok();
        for (name, bytes) in &self.license_files {
            if is_there(name) && std::fs::read(self.folder.join(name)).ok().as_ref() != Some(bytes) {
                return in_the_way(name, "differs from the base model's");
            }
        }
        let Some(first) = CARD_FILES.into_iter().find(|name| is_there(name)) else { return Ok(()) };
        if !std::fs::read_to_string(self.folder.join(CARD)).is_ok_and(|card| is_unedited(&card)) {
            return in_the_way(first, "is not as hf2q wrote it");
        }
        let earlier = checksums::read(&self.folder)?;
        match earlier.keys().find(|name| is_there(name) && !names.contains(&name.as_str())) {
            Some(name) => in_the_way(name, "is on the earlier card, and would not be on this one"),
            None => Ok(()),
        }
    }

    /// The models are in place. Returns the card's path.
    pub fn write(
        &self,
        keys: &Metadata,
        models: &[ListedModel],
        measured: Option<&Measured>,
    ) -> Result<PathBuf> {
        let names = models.iter().flat_map(|model| model.parts.iter().chain(&model.companions));
        let sums = checksums::listing(&self.folder, &names.map(String::as_str).collect::<Vec<_>>())?;
        let license_files = self.license_files.iter().map(|(name, _)| name.as_str()).collect();
        let text =
            CardText { keys, models, measured, base_license: self.base_license.as_deref(), license_files };
        // The card comes first, since it vouches for the others in a later run.
        let path = self.folder.join(CARD);
        atomic::write(&path, sealed(&(text.render() + "\n")).as_bytes())?;
        atomic::write(&self.folder.join(checksums::FILE), sums.as_bytes())?;
        for (name, bytes) in &self.license_files {
            atomic::write(&self.folder.join(name), bytes)?;
        }
        match measured {
            Some(measured) => atomic::write(&self.folder.join(PLOT), plot_of(models, measured).as_bytes())?,
            // That of an earlier run, if there is one.
            None => _ = std::fs::remove_file(self.folder.join(PLOT)),
        }
        Ok(path)
    }
}

fn plot_of(models: &[ListedModel], measured: &Measured) -> String {
    let points = std::iter::zip(models, &measured.reports).map(|(model, report)| PlotPoint {
        label: model.preset.to_string(),
        series: 0,
        bytes: model.bytes,
        divergence: report.divergence.as_ref().map_or(0.0, |own| own.kl_mean),
    });
    plot::svg(&points.collect::<Vec<_>>())
}
