//! `--tune` and `--fit`: finds the text, and has [`hf2q_tune`] run a scratch copy of the model on it.
//!
//! Invariant: the chunks that the report scores have guided nothing.

use std::path::Path;
use std::time::Duration;

use hf2q_engine::{Compute, Settings};
use hf2q_formats::gguf::Metadata;
use hf2q_measure::eval;
use hf2q_models::TensorRole;
use hf2q_tune::{RoundedModel, TargetFormats, TokenChunk, Tuner, Workload};

use super::corpus::Corpus;
use super::importance::Unreached;
use super::own_text;
use super::scratch::ScratchModel;
use crate::gguf::{GgufPlan, weight_bytes};
use crate::options::{ConvertOptions, ImatrixSource};
use crate::progress::{Activity, ProgressUpdate, Reporter};
use crate::recipe::{Preset, Recipe};
use crate::source::{ModelInput, SourceModel};
use crate::{Error, Result};

/// The time that tuning takes grows with it. Its gain does too, until there are several rows for each column.
const DEFAULT_TUNE_TOKENS: usize = 24_576;
/// Importances alone need less.
const DEFAULT_FIT_TOKENS: usize = 8192;
/// With a corpus, the model writes one token in this many. Its varied text keeps a narrow corpus from harming other text.
const OWN_SHARE: usize = 8;
/// A smaller share is under two chunks, which would be no more varied than the corpus.
const LEAST_OWN_SHARE: usize = 2 * own_text::CHUNK_TOKENS;
/// The report takes one chunk in this many, and at least one.
const HELD_OUT: usize = 9;
const MOST_HELD_OUT: usize = 4;

/// How a conversion compares with its source, on text that it did not calibrate on.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Tuned {
    pub calibration_tokens: usize,
    #[serde(flatten)]
    pub scores: eval::EvalReport,
    /// The matrices, experts counted apart, that saw some rows but too few for error feedback.
    pub sparse_matrices: usize,
}

/// A tuning that has been asked for, and its text.
pub struct TuneRequest<'a> {
    options: &'a ConvertOptions,
    /// Without one, the model writes its own.
    corpus: Option<Corpus>,
    report: Reporter<'a>,
}

pub struct TuneSession<'a> {
    pub(super) tuner: Tuner,
    /// The same file as the tuner's.
    pub(super) source: hf2q_engine::Model,
    pub(super) calibration: Vec<TokenChunk>,
    held_out: Vec<TokenChunk>,
    name: &'a str,
    bytes: u64,
    report: Reporter<'a>,
    _scratch: Option<ScratchModel>,
}

impl<'a> TuneRequest<'a> {
    /// `None` unless the model has to run.
    pub fn of(options: &'a ConvertOptions, report: Reporter<'a>) -> Result<Option<Self>> {
        if !options.tuning.tune && options.tuning.fit.is_none() {
            return Ok(None);
        }
        let corpus = match &options.imatrix {
            _ if options.random_weights => {
                return Err(Error::Usage("`--tune` and `--fit` need trained weights"));
            }
            None => None,
            Some(ImatrixSource::Corpus { text, chunk, output: None }) => {
                Some(Corpus::read(text, *chunk, None)?)
            }
            Some(_) => {
                return Err(Error::Usage(
                    "`--tune` and `--fit` need more than an importance matrix holds, and neither read nor save \
                     one. Give `--imatrix-corpus` the text",
                ));
            }
        };
        Ok(Some(Self { options, corpus, report }))
    }

    /// What a file records of its text.
    pub fn text_name(&self) -> &str {
        self.corpus.as_ref().map_or("the model's own text", |corpus| &corpus.name)
    }

    /// Refuses what cannot work, before the weights are copied.
    pub fn check(&self, model: &SourceModel, keys: &Metadata) -> Result<()> {
        if model.embeds() || model.is_drafter() {
            return Err(Error::Usage(
                "`--tune` and `--fit` need a model that writes text. Use a preset alone",
            ));
        }
        self.corpus.as_ref().map_or(Ok(()), |corpus| corpus.check_length(keys, 2))
    }

    /// The disk that is taken beside an output of this size.
    pub fn work_bytes(&self, model: &SourceModel, output: u64) -> Result<u64> {
        let copy =
            if matches!(model.input, ModelInput::Gguf(_)) { 0 } else { weight_bytes(model, Preset::Copy)? };
        let writer = weight_bytes(model, Preset::Q8_0)?;
        let specs = model.specs();
        let layers = specs.iter().filter_map(|spec| spec.layer).max().map_or(0, |last| last + 1);
        let width =
            specs.iter().find(|spec| spec.role == TensorRole::Embedding).map_or(0, |spec| spec.width());
        // The rows before each layer, and two sets of gradients. Rounded tensors take the rows' place.
        let rows = (self.most_tokens() * (layers + 2) * width * size_of::<f32>()) as u64;
        // The copy is gone before the output is written.
        Ok((copy + writer.max(output).max(rows + output / 4)).max(2 * output) - output)
    }

    fn most_tokens(&self) -> usize {
        let tuning = &self.options.tuning;
        tuning.tokens.unwrap_or(if tuning.tune { DEFAULT_TUNE_TOKENS } else { DEFAULT_FIT_TOKENS })
    }

    pub fn begin(
        &self,
        model: &'a SourceModel<'a>,
        keys: &Metadata,
        output: &Path,
    ) -> Result<TuneSession<'a>> {
        let ConvertOptions { workers, tuning, .. } = self.options;
        let report = self.report;
        let copy = GgufPlan::new(model, Recipe::plain(Preset::Copy))?;
        let (scratch, path) = match model.input {
            ModelInput::Gguf(file) => (None, file.path().to_owned()),
            _ => {
                // The pass checks this too, but only after the tuning.
                hf2q_text::self_check(keys)?;
                let scratch = ScratchModel::write(&copy, keys, output, *workers, report)?;
                let path = scratch.path().to_owned();
                (Some(scratch), path)
            }
        };
        let mut folder = output.components().as_path().as_os_str().to_owned();
        folder.push(".work");
        let options = hf2q_tune::TunerOptions {
            feedback: tuning.tune,
            threads: workers.count(),
            isa: workers.isa,
            folder: folder.into(),
        };
        let settings = Settings {
            device: tuning.device,
            threads: workers.threads,
            isa: workers.isa,
            ..Settings::default()
        };
        let compute = Compute::open(settings).map_err(Error::Running)?;
        let tuner = Tuner::open(&path, &compute, options)?;
        let source = hf2q_engine::Model::open(&path).map_err(Error::Running)?;
        let most = self.most_tokens();
        let corpus = self.corpus.as_ref().map(|corpus| corpus.chunks(&source)).transpose()?;
        let calibration_tokens = corpus.as_deref().map_or(most, token_count).min(most);
        let workload = Workload {
            written_tokens: calibration_tokens / if corpus.is_some() { OWN_SHARE } else { 1 },
            calibration_tokens,
            measures: tuning.fit.is_some() && tuning.recipe.is_none(),
        };
        tracing::info!(
            "this takes {} on {}. If it is stopped, the same command goes on from its last finished layer",
            roughly(tuner.estimate(workload)?),
            tuner.device()
        );
        let own_text = |tokens: usize| {
            let write = || own_text::write(model, keys, output, tokens, &compute, report);
            tuner.store().or_make(&format!("text of {tokens} tokens"), write)
        };
        let (calibration, held_out) = match corpus {
            Some(corpus) => mix(corpus, most, own_text),
            None => divide(own_text(most)?, most),
        };
        Ok(TuneSession {
            tuner,
            source,
            calibration,
            held_out,
            name: &model.name,
            bytes: copy.bytes(),
            report,
            _scratch: scratch,
        })
    }
}

fn roughly(time: Duration) -> String {
    match time.as_secs() / 60 {
        0..2 => "under two minutes".into(),
        minutes @ 2..120 => format!("roughly {minutes} minutes"),
        minutes => format!("roughly {} hours", (minutes + 30) / 60),
    }
}

/// [`divide`]s a corpus, with a share of the model's own text in the calibration.
fn mix(
    corpus: Vec<TokenChunk>,
    most_tokens: usize,
    own_text: impl FnOnce(usize) -> Result<Vec<TokenChunk>>,
) -> (Vec<TokenChunk>, Vec<TokenChunk>) {
    let share = token_count(&corpus).min(most_tokens) / OWN_SHARE;
    let own = if share < LEAST_OWN_SHARE { Ok(Vec::new()) } else { own_text(share) };
    // Writing takes the whole model in memory, which tuning itself does not.
    let own = own.unwrap_or_else(|error| {
        tracing::warn!(
            "calibrating on the corpus alone, since the model could not add its own text: {error}"
        );
        Vec::new()
    });
    let (calibration, held_out) = divide(corpus, most_tokens.saturating_sub(token_count(&own)));
    ([calibration, own].concat(), held_out)
}

fn token_count(chunks: &[TokenChunk]) -> usize {
    chunks.iter().map(Vec::len).sum()
}

/// Takes both from all over the text. There must be two chunks.
fn divide(mut chunks: Vec<TokenChunk>, most_tokens: usize) -> (Vec<TokenChunk>, Vec<TokenChunk>) {
    let take = |chunks: &mut Vec<TokenChunk>, count: usize| {
        let total = chunks.len();
        let mut taken = Vec::new();
        for nth in (0..count).rev() {
            taken.push(chunks.remove((2 * nth + 1) * total / (2 * count)));
        }
        taken.reverse();
        taken
    };
    let length = token_count(&chunks).div_ceil(chunks.len());
    let wanted = (most_tokens / length).max(1);
    let count = (chunks.len().min(wanted) + 1).div_ceil(HELD_OUT).min(MOST_HELD_OUT);
    let held_out = take(&mut chunks, count);
    let count = wanted.min(chunks.len());
    (take(&mut chunks, count), held_out)
}

impl TuneSession<'_> {
    pub(super) fn progress(&self, activity: Activity) -> impl Fn(usize, usize) + Sync {
        let TuneSession { report, name, bytes: total, .. } = *self;
        move |done, layers| {
            report(ProgressUpdate { activity, name, done: total * done as u64 / layers as u64, total })
        }
    }

    /// The tensors' bytes stay on the disk until [`TuneResult::tidy`].
    pub fn round(&self, sets: &[TargetFormats]) -> Result<Vec<TuneResult>> {
        let scored = |rounded: RoundedModel| {
            let tuned = Tuned {
                calibration_tokens: token_count(&self.calibration),
                scores: self.tuner.score(&rounded, &self.held_out, &self.progress(Activity::Score))?,
                sparse_matrices: rounded.sparse.iter().map(|sparse| sparse.few).sum(),
            };
            Ok(TuneResult { rounded, tuned, store: self.tuner.store().clone() })
        };
        self.tuner
            .round(sets, &self.calibration, &self.progress(Activity::Tune))?
            .into_iter()
            .map(scored)
            .collect()
    }
}

pub struct TuneResult {
    pub rounded: RoundedModel,
    pub tuned: Tuned,
    store: hf2q_tune::WorkStore,
}

impl TuneResult {
    pub fn unreached(&self) -> Vec<Unreached> {
        let stacks =
            self.rounded.sparse.iter().filter(|sparse| sparse.of > 1 && !sparse.unreached.is_empty());
        stacks
            .map(|each| Unreached {
                tensor: each.tensor.clone(),
                experts: each.unreached.clone(),
                of: each.of,
            })
            .collect()
    }

    /// For when the output is in place.
    pub fn tidy(self) {
        self.store.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_corpus_gets_a_share_of_own_text_within_the_limit() {
        let mixed = |chunks, own_text: fn(usize) -> Result<Vec<TokenChunk>>| {
            let (calibration, held_out) = mix(vec![vec![0; 512]; chunks], 16_384, own_text);
            assert!(held_out.iter().all(|chunk| chunk[0] == 0), "the report is on the corpus");
            [0, 1].map(|kind| calibration.concat().iter().filter(|&&token| token == kind).count())
        };
        let writes = |tokens| Ok(vec![vec![1; tokens]]);
        assert_eq!(mixed(100, writes), [14_336, 2048]);
        assert_eq!(mixed(12, writes), [5120, 768]);
        assert_eq!(mixed(11, writes), [4608, 0]);
        assert_eq!(mixed(100, |_| Err(Error::OwnText("no memory".into()))), [16_384, 0]);
    }

    #[test]
    fn the_report_shares_no_chunk_with_the_calibration() {
        for (chunks, most, sizes) in
            [(2, 1000, (1, 1)), (2, 1, (1, 1)), (17, 1000, (15, 2)), (500, 240, (24, 3))]
        {
            let (calibration, held_out) = divide((0..chunks).map(|nth| vec![nth; 10]).collect(), most);
            assert_eq!((calibration.len(), held_out.len()), sizes);
            assert!(held_out.iter().all(|chunk| !calibration.contains(chunk)));
            assert!(
                calibration.iter().chain(&held_out).any(|chunk| chunk[0] >= chunks / 10 * 9),
                "the end is used"
            );
        }
    }
}
