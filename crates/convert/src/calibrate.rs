//! Collects an importance matrix during a conversion, by running a scratch copy of the model on a text.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use hf2q_engine::{Compute, Settings};
use hf2q_formats::gguf::{Metadata, Writer};
use hf2q_formats::imatrix::{Entry, Imatrix};
use hf2q_formats::{Error as FileError, atomic};

use crate::model::{Input, Model};
use crate::pipeline::{Job, Workers};
use crate::plan::Plan;
use crate::recipe::Recipe;
use crate::{Error, Preset, Progress, Report, Result, Stage, provenance};

/// Hundreds of times the usual corpus.
const MAX_CORPUS_BYTES: u64 = 1 << 30;
const ALIGNMENT: u64 = 32;

pub struct Corpus {
    /// The file's name, without its folder.
    pub name: String,
    text: String,
    chunk: usize,
    pub output: Option<PathBuf>,
}

impl Corpus {
    pub fn read(path: &Path, chunk: usize, output: Option<PathBuf>) -> Result<Corpus> {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_CORPUS_BYTES + 1).read_to_end(&mut bytes));
        let fits = read.map_err(FileError::reading(path))? as u64 <= MAX_CORPUS_BYTES;
        let text = hf2q_formats::text::decode(&bytes).filter(|_| fits);
        let text = text.ok_or_else(|| Error::BadCorpus { path: path.to_owned(), limit: MAX_CORPUS_BYTES })?;
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        // `llama-imatrix` drops the last line's ending too.
        let text = text.strip_suffix('\n').unwrap_or(&text).to_owned();
        Ok(Corpus { name: provenance::file_name(&path.to_string_lossy()), text, chunk, output })
    }

    /// Refuses a text that has fewer chunks, before the weights are fetched or copied.
    pub fn check_length(&self, metadata: &Metadata, chunks: usize) -> Result<()> {
        let (tokenizer, chunk) = (hf2q_text::Tokenizer::from_metadata(metadata)?, self.chunk);
        // No token is this long, so only the start of a long text is needed.
        let start = &self.text[..self.text.floor_char_boundary(chunk.saturating_mul(1024 * chunks))];
        match tokenizer.encode_plain(start)?.len() + tokenizer.bos_to_add().iter().len() {
            tokens if tokens / chunks >= chunk => Ok(()),
            tokens if chunks == 1 => Err(Error::CorpusTooShort { tokens, chunk }),
            tokens => Err(Error::TooShortToTune { tokens, chunk }),
        }
    }

    pub fn chunks(&self, model: &hf2q_engine::Model) -> Result<Vec<Vec<u32>>> {
        hf2q_engine::eval::chunks_of(model, &self.text, self.chunk, usize::MAX).map_err(Error::Running)
    }
}

/// The model as it is, or as `widest`, or else the best form of it that the memory and the disk of `output` hold.
pub fn widest_that_fits<'a>(
    model: &'a Model<'a>,
    compute: &Compute,
    output: &Path,
    widest: Option<Preset>,
) -> Result<Plan<'a>> {
    let memory = compute.memory().max(compute.fallback_memory().unwrap_or(0));
    let room = (memory / 5 * 4).min(atomic::free_space(output).unwrap_or(u64::MAX));
    let mut runner = Plan::new(model, Recipe::plain(Preset::Copy))?;
    for preset in Preset::automatic() {
        let narrower = Plan::new(model, Recipe::plain(preset))?;
        if (runner.bytes() > room || widest == Some(preset)) && narrower.bytes() < runner.bytes() {
            runner = narrower;
        }
    }
    Ok(runner)
}

/// A run of a corpus that has been planned.
pub struct Calibration<'a> {
    corpus: &'a Corpus,
    compute: Compute,
    /// The form of the model that runs.
    runner: Plan<'a>,
    /// Its scratch file goes beside this.
    output: PathBuf,
    workers: Workers,
}

impl<'a> Calibration<'a> {
    /// Takes the unquantized model if the memory and the disk of `output` hold it, or else the best that they do.
    pub fn new(corpus: &'a Corpus, model: &'a Model<'a>, output: &Path, workers: Workers) -> Result<Self> {
        if model.embeds() {
            let remedy = "`--imatrix-corpus` cannot run an embedding model. Give `--imatrix` a file, or use a preset \
                          that needs none";
            return Err(Error::Usage(remedy));
        }
        let settings = Settings { threads: workers.threads, isa: workers.isa, ..Settings::default() };
        let compute = Compute::open(settings).map_err(Error::Calibration)?;
        let runner = widest_that_fits(model, &compute, output, None)?;
        Ok(Calibration { corpus, compute, runner, output: output.to_owned(), workers })
    }

    /// A GGUF source runs as it is.
    fn ready_made(&self) -> Option<&Path> {
        let Input::Gguf(file) = self.runner.model.input else { return None };
        (self.runner.recipe.preset == Preset::Copy).then(|| file.path())
    }

    /// The disk that the run takes, and gives back before the output is written.
    pub fn scratch_bytes(&self) -> u64 {
        if self.ready_made().is_some() { 0 } else { self.runner.bytes() }
    }

    /// Runs the text, and saves the result if the corpus names an output. `plan` is the conversion that follows.
    pub fn run(self, metadata: &Metadata, plan: &Plan, report: Report) -> Result<Imatrix> {
        let Corpus { name, text, chunk, output } = self.corpus;
        match self.runner.recipe.preset {
            Preset::Copy => tracing::info!("collecting the importance matrix from {name}"),
            preset => tracing::warn!(
                "collecting the importance matrix on a {preset} model, since no wider one fits"
            ),
        }
        let copy = || Scratch::of(&self.runner, metadata, &self.output, self.workers, report);
        let scratch = self.ready_made().is_none().then(copy).transpose()?;
        let path = scratch.as_ref().map(Scratch::path).or(self.ready_made()).unwrap_or(&self.output);
        let total = text.len() as u64;
        let progress = |done: usize, chunks: usize| {
            report(Progress {
                stage: Stage::Calibrate,
                name,
                done: total * done as u64 / chunks as u64,
                total,
            });
        };
        let mut imatrix = hf2q_engine::Model::open(path)
            .and_then(|model| hf2q_engine::imatrix::collect(&model, &self.compute, text, *chunk, progress))
            .map_err(Error::Calibration)?;
        imatrix.datasets.push(name.clone());
        complete(&mut imatrix, plan);
        if let Some(path) = output {
            path.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(FileError::writing(path))?;
            imatrix.write(path)?;
        }
        Ok(imatrix)
    }
}

/// Gives each entry the shape of its tensor, and adds those that the plan needs and no text can fill.
fn complete(imatrix: &mut Imatrix, plan: &Plan) {
    let mut idle = Vec::new();
    for tensor in &plan.tensors {
        let (name, width) = (&tensor.spec.name, tensor.spec.width());
        match imatrix.entries.get_mut(name) {
            // The graph multiplies groups of one matrix's rows as it does experts.
            Some(Entry { sums, counts }) if tensor.experts() == 1 && counts.len() > 1 => {
                *sums = (0..width).map(|column| sums[column..].iter().step_by(width).sum()).collect();
                *counts = vec![counts.iter().sum()];
            }
            None if !tensor.is_copied() && plan.recipe.needs_importance(&tensor.spec, tensor.ty) => {
                imatrix.entries.insert(name.clone(), Entry::empty(tensor.experts(), width));
                idle.push(name);
            }
            _ => {}
        }
    }
    if let Some(first) = idle.first() {
        let count = idle.len();
        tracing::warn!(
            "{count} of the matrices, such as `{first}`, multiply no text, so their columns count alike"
        );
    }
}

/// A file that is never synced. Where it can be opened without a name it has none, so a kill leaves nothing.
pub struct Scratch {
    file: File,
    path: PathBuf,
    _name: Option<tempfile::TempPath>,
}

impl Scratch {
    /// Writes the model beside `output`.
    pub fn of(
        plan: &Plan,
        metadata: &Metadata,
        output: &Path,
        workers: Workers,
        report: Report,
    ) -> Result<Scratch> {
        let folder = output.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
        let failed = FileError::writing(folder);
        let scratch = Scratch::create(folder).map_err(&failed)?;
        let header = Writer::new(&scratch.file, metadata, &plan.specs()).map_err(&failed)?;
        scratch.file.set_len(header.size()).map_err(&failed)?;
        let sizes = plan.tensors.iter().map(|tensor| tensor.bytes().next_multiple_of(ALIGNMENT));
        let starts = sizes.scan(header.written(), |end, size| Some(std::mem::replace(end, *end + size)));
        let (starts, file) = (starts.collect::<Vec<_>>(), Mutex::new(&scratch.file));
        let job = Job { plan, imatrix: None, metadata: None, workers, report };
        job.run(&|tensor, offset, bytes| {
            let mut file = file.lock().unwrap_or_else(PoisonError::into_inner);
            file.seek(SeekFrom::Start(starts[tensor] + offset as u64)).map_err(&failed)?;
            file.write_all(bytes).map_err(&failed)
        })?;
        Ok(scratch)
    }

    fn create(folder: &Path) -> io::Result<Scratch> {
        std::fs::create_dir_all(folder)?;
        let (file, name) =
            tempfile::Builder::new().prefix(".hf2q-").suffix(".partial").tempfile_in(folder)?.into_parts();
        #[cfg(unix)]
        {
            let path = PathBuf::from(format!("/dev/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file)));
            if path.is_file() {
                return name.close().map(|()| Scratch { file, path, _name: None });
            }
        }
        Ok(Scratch { file, path: name.to_path_buf(), _name: Some(name) })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}
