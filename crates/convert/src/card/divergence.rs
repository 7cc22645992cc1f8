//! Measures each file of a set against the source, as `hf2q eval --base` does.

use std::path::{Path, PathBuf};

use hf2q_engine::{Compute, Model, Settings};
use hf2q_formats::gguf::{Metadata, Value};
use hf2q_measure::eval::{self, DEFAULT_CHUNK, EvalReport};

use crate::calibrate::{ScratchModel, widest_that_fits};
use crate::gguf::GgufPlan;
use crate::options::{EvalText, Workers};
use crate::progress::{Activity, ProgressUpdate, Reporter};
use crate::recipe::Preset;
use crate::source::{ModelInput, SourceModel};
use crate::{Error, Result};

/// Prose, code and arithmetic, of more than one chunk in any vocabulary.
const SAMPLE: &str = include_str!("sample.txt");

/// A measurement that has been planned.
pub struct Comparison {
    compute: Compute,
    text: Option<EvalText>,
    chunk: usize,
    /// The form of the source that runs.
    base_preset: Preset,
    /// A GGUF source, which runs as it is.
    source_file: Option<PathBuf>,
    /// Otherwise, the conversion leaves a copy here.
    pub scratch: Option<ScratchModel>,
}

/// Each file's scores, and in words what they were measured against and on.
pub struct Measured {
    pub reports: Vec<EvalReport>,
    pub base: String,
    pub text: String,
}

impl Comparison {
    /// Also gives the plan of the copy that it needs, if it needs one.
    pub fn new<'m>(
        model: &'m SourceModel<'m>,
        keys: &Metadata,
        text: Option<&EvalText>,
        output: &Path,
        workers: Workers,
    ) -> Result<(Comparison, Option<GgufPlan<'m>>)> {
        let trained = keys.setting("context_length").and_then(Value::as_u64);
        let chunk = trained.map_or(DEFAULT_CHUNK, |length| DEFAULT_CHUNK.min(length as usize));
        if let Some(EvalText { text, .. }) = text {
            // No token is this long, so only the start of a long text is needed.
            let start = &text[..text.floor_char_boundary(1024 * chunk)];
            let tokens = hf2q_text::Tokenizer::from_metadata(keys)?.encode_plain(start)?.len();
            if tokens < chunk {
                return Err(Error::EvalTextTooShort { tokens, chunk });
            }
        }
        let settings = Settings {
            threads: workers.threads,
            isa: workers.isa,
            context: Some(chunk),
            ..Settings::default()
        };
        let compute = Compute::open(settings).map_err(|error| Error::Scoring(error.into()))?;
        let base = widest_that_fits(model, &compute, output, None)?;
        let base_preset = base.recipe.preset;
        let source_file = match model.input {
            ModelInput::Gguf(file) if base_preset == Preset::Copy => Some(file.path().to_owned()),
            _ => None,
        };
        let copy = source_file.is_none().then_some(base);
        Ok((
            Comparison { compute, text: text.cloned(), chunk, base_preset, source_file, scratch: None },
            copy,
        ))
    }

    pub fn run(self, files: &[&Path], report: Reporter) -> Result<Measured> {
        let open = |path: &Path| Model::open(path).map_err(|error| Error::Scoring(error.into()));
        let copy = self.scratch.as_ref().map(ScratchModel::path);
        let base = open(self.source_file.as_deref().or(copy).expect("the conversion has left a copy"))?;
        let models = files.iter().map(|path| open(path)).collect::<Result<Vec<_>>>()?;
        let (name, text, chunks) = match &self.text {
            Some(EvalText { name, text }) => (format!("`{name}`"), text.as_str(), usize::MAX),
            None => ("hf2q's built-in sample of prose and code".into(), SAMPLE, 1),
        };
        let total = base.graph().weight_bytes();
        let progress = |done: usize, chunks: usize| {
            let done = total * done as u64 / chunks as u64;
            report(ProgressUpdate { activity: Activity::Score, name: "the files", done, total });
        };
        let base = Some((&base, &self.compute));
        let reports = eval::compare(&Vec::from_iter(&models), base, &self.compute, text, chunks, progress);
        let base = match self.base_preset {
            Preset::Copy => "the source".into(),
            preset => format!("the source in {preset}, since no wider form fitted the machine"),
        };
        let text = format!("{name}, in chunks of {}", self.chunk);
        Ok(Measured { reports: reports.map_err(Error::Scoring)?, base, text })
    }
}
