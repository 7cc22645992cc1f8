//! The arguments of every command that runs a model.

use std::path::{Path, PathBuf};

use clap::Arg;
use clap::builder::{RangedU64ValueParser, Resettable};
use hf2q_convert::Workers;
use hf2q_engine::{
    Compute, DeviceKind, Isa, KvType, MAX_BLOCK, MAX_CONTEXT, MAX_THREADS, Model, Settings, Size, Speculate,
    Speculation,
};
use hf2q_library::{InputKind, ModelOpener, ModelSettings, Named};

use crate::config::models;
use crate::failure::CommandError;
use crate::library_args::{LibraryArgs, LocatedModel};
use crate::progress;

/// Parses a count, and refuses one outside the range.
pub fn count(range: std::ops::RangeInclusive<usize>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(*range.start() as u64..=*range.end() as u64)
}

/// Lets a command do without MODEL: always, or where the flag `unless` is given.
pub fn optional_model(arg: Arg, unless: Option<&'static str>) -> Arg {
    // Unlike `mut_arg`, a change to every argument keeps the order of the positional ones.
    match unless {
        _ if arg.get_id() != "model" => arg,
        Some(flag) => arg.required_unless_present(flag),
        None => arg.required_unless_present(Resettable::Reset),
    }
}

#[derive(clap::Args)]
#[group(skip)]
pub struct NameArgs {
    /// A GGUF file, a checkpoint folder, a Hub name or address (owner/name:q4_k_m), or a name in the library or the config file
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

    /// auto, cpu, gpu, several adapters as in gpu:0,1, or reference (the scalar interpreter)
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

    /// The ceiling for weights, KV cache and buffers, such as 12GB [default: from the device]
    #[arg(long, value_name = "SIZE", help_heading = RUNNING)]
    memory: Option<Size>,

    /// How the KV cache is stored: f16, q8 or f32 [default: f16, and f32 for an f32 file]
    #[arg(long, value_name = "TYPE", help_heading = RUNNING)]
    kv_type: Option<KvType>,

    /// Who guesses the next tokens: auto, off, mtp, dflash, draft or ngram. The answer is the same with each
    #[arg(long, value_name = "DRAFTER", default_value = "auto", help_heading = RUNNING)]
    speculate: Speculate,

    /// A DFlash or DSpark drafter, an MTP head, a Gemma assistant or a smaller model, to draft for MODEL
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

    #[command(flatten)]
    pub library: LibraryArgs,
}

const MAX_IMAGE_TOKENS: usize = 1 << 16;
const RUNNING: &str = "Running the model";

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
    /// It is for a command that decodes, and can do without text.
    pub fn open(&self) -> Result<Opened, CommandError> {
        self.open_to_decode(InputKind::TokenIds)
    }

    pub fn device(&self) -> Settings {
        Settings {
            device: self.device,
            threads: self.threads,
            isa: self.isa,
            memory: self.memory,
            ..Settings::default()
        }
    }

    pub fn compute_settings(&self) -> Settings {
        Settings { context: self.ctx, kv_type: self.kv_type, ..self.device() }
    }

    pub fn compute(&self) -> Result<Compute, CommandError> {
        Ok(Compute::open(self.compute_settings())?)
    }

    /// Those of a model's settings that these flags give.
    pub fn settings(&self) -> ModelSettings {
        ModelSettings {
            context: self.ctx,
            kv_type: self.kv_type,
            speculation: self.speculation(),
            draft: self.draft.as_deref().map(|draft| models::model_of(draft).to_owned()),
            projector: self.mmproj.clone(),
            is_text_only: self.text_only,
            image_max_tokens: self.image_max_tokens,
            ..ModelSettings::default()
        }
    }

    /// [`ModelArgs::open`], with the projector and the drafter that the flags name.
    pub fn open_for(&self, input: InputKind) -> Result<Opened, CommandError> {
        self.open_on(self.compute()?, input)
    }

    /// [`ModelArgs::open_for`], for a command that decodes. Unless a drafter is named, it takes the model's own.
    pub fn open_to_decode(&self, input: InputKind) -> Result<Opened, CommandError> {
        let Opened { compute, mut model, id } = self.open_for(input)?;
        if self.draft.is_none() {
            let name = self.library.locate(self.name.get())?.model;
            model = self.with_opener(&compute, input, |opener| {
                Ok(opener.add_own_drafter(model, &name, self.speculate))
            })?;
        }
        Ok(Opened { compute, model, id })
    }

    /// [`ModelArgs::open_for`], on a device that is open.
    pub fn open_on(&self, compute: Compute, input: InputKind) -> Result<Opened, CommandError> {
        let Named { id, mut model } =
            self.open_with(self.name.get(), self.mmproj.as_deref(), &compute, input)?;
        if let Some(draft) = &self.draft
            && !matches!(self.speculate, Speculate::Off | Speculate::Ngram)
        {
            let draft = self.library.locate(draft)?.model;
            model = self
                .with_opener(&compute, input, |opener| opener.add_drafter(model, &draft, self.speculate))
                .map_err(|error| self.library.explained(&draft, error))?;
        }
        Ok(Opened { compute, model, id })
    }

    /// Opens a further model, such as the base of a comparison.
    pub fn open_named(
        &self,
        name: &str,
        compute: &Compute,
        input: InputKind,
    ) -> Result<Named<Model>, CommandError> {
        self.open_with(name, None, compute, input)
    }

    fn open_with(
        &self,
        name: &str,
        projector: Option<&Path>,
        compute: &Compute,
        input: InputKind,
    ) -> Result<Named<Model>, CommandError> {
        let LocatedModel { model: name, id } = self.library.locate(name)?;
        let opened = self.with_opener(compute, input, |opener| opener.open(&name, projector));
        let opened = opened.map_err(|error| self.library.explained(&name, error))?;
        Ok(Named { id: id.unwrap_or(opened.id), model: opened.model })
    }

    fn with_opener<T>(
        &self,
        compute: &Compute,
        input: InputKind,
        work: impl FnOnce(&ModelOpener) -> hf2q_library::Result<T>,
    ) -> hf2q_library::Result<T> {
        let input = if self.text_only && input == InputKind::Images { InputKind::Text } else { input };
        let folders = self.library.folders();
        progress::shown(|report| {
            work(&ModelOpener {
                compute,
                input,
                cache_dir: folders.cache_dir.as_deref(),
                workers: Workers { threads: self.threads, isa: self.isa },
                image_max_tokens: self.image_max_tokens,
                report,
            })
        })
    }
}
