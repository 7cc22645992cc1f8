//! The files of one or more presets, before and after they are put in place.

use std::path::{Path, PathBuf};

use hf2q_measure::eval::EvalReport;

use super::staged::{ConvertedGguf, StagedGguf};
use crate::Result;
use crate::card::{Card, Comparison, ListedModel, Measured};
use crate::progress::Reporter;

/// The files that were written, or that a dry run would write.
#[derive(Debug)]
pub struct ConvertedSet {
    /// In the order of the presets. Each one's `disk_bytes` and `download_bytes` are those of the whole set.
    pub files: Vec<ConvertedGguf>,
    /// Each file's scores against the source, or none at all.
    pub scores: Vec<EvalReport>,
    pub card: Option<PathBuf>,
}

pub struct StagedSet {
    pub files: Vec<StagedGguf>,
    pub card: Option<Card>,
    pub comparison: Option<Comparison>,
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

pub fn listed(file: &ConvertedGguf) -> ListedModel {
    let companions = file.projector.iter().map(|projector| &projector.path).chain(&file.draft_head);
    ListedModel {
        preset: file.preset,
        parts: file.parts.iter().map(|path| name_of(path)).collect(),
        bytes: file.bytes,
        companions: companions.map(|path| name_of(path)).collect(),
    }
}

/// What tuning has found, on the same text for every file.
fn held_out(files: &[ConvertedGguf]) -> Option<Measured> {
    let reports =
        files.iter().map(|file| Some(file.tuned.as_ref()?.scores.clone())).collect::<Option<_>>()?;
    Some(Measured { reports, base: "the source".into(), text: "the text that tuning held out".into() })
}

impl StagedSet {
    pub fn commit(self, report: Reporter) -> Result<ConvertedSet> {
        let files = self.files.into_iter().map(StagedGguf::commit).collect::<Result<Vec<_>>>()?;
        let Some(card) = self.card else { return Ok(ConvertedSet { files, scores: Vec::new(), card: None }) };
        let paths: Vec<_> = files.iter().map(|file| file.path.as_path()).collect();
        let measured = match self.comparison.map(|comparison| comparison.run(&paths, report)) {
            Some(Ok(measured)) => Some(measured),
            // The files are sound, and may be for a larger machine.
            Some(Err(error)) => {
                tracing::warn!("the card gives no divergence: {error}");
                None
            }
            None => held_out(&files),
        };
        let models: Vec<_> = files.iter().map(listed).collect();
        let card = card.write(&files[0].metadata, &models, measured.as_ref())?;
        let scores = measured.map(|measured| measured.reports).unwrap_or_default();
        Ok(ConvertedSet { files, scores, card: Some(card) })
    }
}
