//! The arguments of every command that runs a model, and the way from them to an open one.

use std::path::{Path, PathBuf};

use clap::builder::RangedU64ValueParser;
use hf2q_convert::{Report, ResolveOptions, Resolved, Workers};
use hf2q_engine::images::{Projector, ProjectorError};
use hf2q_engine::{
    Compute, DeviceKind, Isa, KvType, MAX_BLOCK, MAX_CONTEXT, MAX_THREADS, Model, Settings, Size, Speculate,
    Speculation,
};

use crate::commands::convert;
use crate::failure::Failure;
use crate::progress;

/// Parses a count, and refuses one outside the range.
pub fn count(range: std::ops::RangeInclusive<usize>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(*range.start() as u64..=*range.end() as u64)
}

#[derive(clap::Args)]
#[group(skip)]
pub struct NameArgs {
    /// A GGUF file, a checkpoint folder, or a Hub name or address (owner/name:q4_k_m, owner/name/file.gguf)
    #[arg(required_unless_present = "model_flag")]
    model: Option<String>,

    /// The same as MODEL
    #[arg(long = "model", value_name = "MODEL", conflicts_with = "model")]
    model_flag: Option<String>,
}

impl NameArgs {
    pub fn get(&self) -> &str {
        self.model.as_ref().or(self.model_flag.as_ref()).expect("clap requires one of the two")
    }
}

#[derive(clap::Args)]
#[group(skip)]
pub struct ModelArgs {
    #[command(flatten)]
    name: NameArgs,

    /// auto, cpu, gpu, or reference (the scalar interpreter)
    #[arg(long, default_value = "auto", help_heading = RUNNING)]
    device: DeviceKind,

    /// CPU threads [default: every core that the process may use]
    #[arg(long, short, value_name = "N", value_parser = count(1..=MAX_THREADS), help_heading = RUNNING)]
    threads: Option<usize>,

    /// Caps the instruction set: portable, avx2, avx2-vnni, avx512, avx512-vnni, amx, neon, neon-dotprod or neon-i8mm
    #[arg(long, value_name = "NAME", help_heading = RUNNING)]
    isa: Option<Isa>,

    /// The most tokens in a sequence [default: the trained length, cut to fit memory]
    #[arg(long, value_name = "TOKENS", value_parser = count(1..=MAX_CONTEXT), help_heading = RUNNING)]
    ctx: Option<usize>,

    /// The ceiling for weights, state and buffers, such as 12GB [default: from the device]
    #[arg(long, value_name = "SIZE", help_heading = RUNNING)]
    memory: Option<Size>,

    /// How keys and values are stored: f16, q8 or f32 [default: f16, and f32 for an f32 file]
    #[arg(long, value_name = "TYPE", help_heading = RUNNING)]
    kv_type: Option<KvType>,

    /// Who guesses the next tokens: auto, off, mtp, dflash, draft or ngram. The answer is the same with each
    #[arg(long, value_name = "DRAFTER", default_value = "auto", help_heading = RUNNING)]
    speculate: Speculate,

    /// A DFlash drafter, an MTP head, a Gemma assistant or a smaller model, to draft for MODEL
    #[arg(long, value_name = "MODEL", help_heading = RUNNING)]
    draft: Option<String>,

    /// The rows of a step with drafts, the last token's included [default: the fastest, as measured]
    #[arg(long, value_name = "N", value_parser = count(2..=MAX_BLOCK), help_heading = RUNNING)]
    block_size: Option<usize>,

    /// The projector, here or on the Hub, through which MODEL sees images [default: mmproj-NAME.gguf beside NAME.gguf]
    #[arg(long, value_name = "FILE", help_heading = RUNNING)]
    mmproj: Option<PathBuf>,

    /// Use no projector, so that it takes no memory and images are refused
    #[arg(long, conflicts_with_all = ["mmproj", "image_max_tokens"], help_heading = RUNNING)]
    text_only: bool,

    /// Scale each image to at most this many tokens [default: as the model's processor does]
    #[arg(long, value_name = "TOKENS", value_parser = count(1..=MAX_IMAGE_TOKENS), help_heading = RUNNING)]
    image_max_tokens: Option<usize>,

    /// Where converted checkpoints are kept [default: ~/.cache/hf2q]
    #[arg(long, value_name = "DIR", help_heading = RUNNING)]
    cache_dir: Option<PathBuf>,
}

const MAX_IMAGE_TOKENS: usize = 1 << 16;
const RUNNING: &str = "Running the model";

/// The most that a command will give a model.
#[derive(Clone, Copy, PartialEq)]
enum Inputs {
    Ids,
    Text,
    Images,
}

pub struct Opened {
    pub compute: Compute,
    pub model: Model,
    /// The Hub name, or the file's stem.
    pub id: String,
}

impl ModelArgs {
    pub fn speculation(&self) -> Speculation {
        Speculation { mode: self.speculate, block: self.block_size }
    }

    /// MODEL, for a command that can do without one.
    pub fn name(&self) -> Option<&str> {
        self.name.model.as_deref().or(self.name.model_flag.as_deref())
    }

    pub fn has_draft(&self) -> bool {
        self.draft.is_some()
    }

    /// Opens the device and the model, which is first downloaded and converted if it needs to be.
    /// It is for a command that can do without text.
    pub fn open(&self) -> Result<Opened, Failure> {
        self.open_first(Inputs::Ids)
    }

    /// [`ModelArgs::open`] for text, with the model's projector if it has one and `images` may come.
    pub fn open_for(&self, images: bool) -> Result<Opened, Failure> {
        self.open_first(if images { Inputs::Images } else { Inputs::Text })
    }

    pub fn compute(&self) -> Result<Compute, Failure> {
        Ok(Compute::open(Settings {
            device: self.device,
            threads: self.threads,
            isa: self.isa,
            context: self.ctx,
            memory: self.memory,
            kv_type: self.kv_type,
        })?)
    }

    fn open_first(&self, inputs: Inputs) -> Result<Opened, Failure> {
        let compute = self.compute()?;
        let (mut model, id) = self.open_with(self.name.get(), &compute, inputs, self.mmproj.as_deref())?;
        if let Some(draft) = &self.draft
            && !matches!(self.speculate, Speculate::Off | Speculate::Ngram)
        {
            let path = self.resolve(&compute, inputs, |options, report| {
                hf2q_convert::resolve_draft(draft, &model, self.speculate, options, report)
            })?;
            model = model.with_draft(&path).map_err(|error| explained(&path, error))?;
        }
        Ok(Opened { compute, model, id })
    }

    /// Opens any MODEL, such as the base of a comparison, and gives its id.
    pub fn open_named(&self, name: &str, compute: &Compute) -> Result<(Model, String), Failure> {
        self.open_with(name, compute, Inputs::Text, None)
    }

    /// [`ModelArgs::open_named`], with the model's own projector if it has one.
    pub fn open_seeing(&self, name: &str, compute: &Compute) -> Result<(Model, String), Failure> {
        self.open_with(name, compute, Inputs::Images, None)
    }

    /// A projector that is `named` is checked even if no image will come.
    fn open_with(
        &self,
        name: &str,
        compute: &Compute,
        inputs: Inputs,
        named: Option<&Path>,
    ) -> Result<(Model, String), Failure> {
        let searches = inputs == Inputs::Images && !self.text_only && named.is_none();
        let (Resolved { path, id }, resolved) =
            self.resolve(compute, inputs, |options, report| match searches {
                true => hf2q_convert::resolve_with_projector(name, options, report),
                false => hf2q_convert::resolve(name, options, report).map(|found| (found, None)),
            })?;
        let model = Model::open(&path).map_err(|error| explained(&path, error))?;
        let projector = match named {
            Some(named) => {
                let path = progress::shown(|report| {
                    hf2q_convert::resolve_projector(named, model.metadata(), report)
                })?;
                Some(Projector::open(&path, &model)?)
            }
            None if searches => {
                own_projector(resolved.or_else(|| Projector::find(&path, &model)), &model, &id)?
            }
            None => None,
        };
        let Some(mut projector) = projector.filter(|_| inputs == Inputs::Images) else {
            return Ok((model, id));
        };
        if let Some(tokens) = self.image_max_tokens {
            projector = projector.with_tokens(tokens);
            if projector.most_tokens() < tokens {
                tracing::warn!(
                    "{id} takes at most {} tokens of an image, not {tokens}",
                    projector.most_tokens()
                );
            }
        }
        Ok((model.with_projector(projector), id))
    }

    /// Runs `find` for the device's memory, and if nothing fits there, for the memory that it falls back on.
    fn resolve<T>(
        &self,
        compute: &Compute,
        inputs: Inputs,
        find: impl Fn(&ResolveOptions, Report) -> hf2q_convert::Result<T>,
    ) -> Result<T, Failure> {
        let resolve = |memory| {
            let options = ResolveOptions {
                memory: Some(memory),
                cache_dir: self.cache_dir.clone(),
                workers: Workers { threads: self.threads, isa: self.isa },
                ids_only: inputs == Inputs::Ids,
            };
            progress::shown(|report| find(&options, report))
        };
        let found = match (resolve(compute.memory()), compute.fallback_memory()) {
            (Err(hf2q_convert::Error::TooLarge { .. }), Some(memory)) => resolve(memory),
            (found, _) => found,
        };
        found.map_err(convert::failure)
    }
}

/// A file that is no model at all is called what it is.
fn explained(path: &Path, error: hf2q_engine::Error) -> Failure {
    hf2q_convert::not_a_model(path).map_or_else(|| Failure::new(error), Failure::new)
}

/// Nobody asked for a projector that hf2q has found by itself, so one that it cannot read does not stop the model.
fn own_projector(path: Option<PathBuf>, model: &Model, id: &str) -> Result<Option<Projector>, Failure> {
    match path.map(|path| Projector::open(&path, model)).transpose() {
        Err(error @ ProjectorError::Unreadable { .. }) => {
            tracing::warn!("{id} will read only text: {error}");
            Ok(None)
        }
        opened => Ok(opened?),
    }
}
