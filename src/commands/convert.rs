//! `hf2q convert`.

mod mlx;
mod set;
mod tuning;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use hf2q_convert::{
    Checked, ConvertOptions, ConvertedGguf, DEFAULT_CHUNK, ImatrixSource, KeyEdits, Override, Overwrite,
    TensorError, Unreached, Workers,
};
use hf2q_engine::{Isa, MAX_CONTEXT, MAX_THREADS, Size};
use hf2q_formats::gguf::Assignment;
use hf2q_library::ModelName;
use indicatif::HumanBytes;
use serde_json::json;

use super::info::{ListedTensor, tensor_table};
use crate::config::models;
use crate::failure::{CommandError, CommandResult};
use crate::model_args::count;
use crate::{output, progress};

const RECIPE: &str = "Choosing the types";
const KEYS: &str = "Metadata";
const SOURCE: &str = "Reading the source";
const EXAMPLES: &str = "Examples:
  hf2q convert HuggingFaceTB/SmolLM2-135M-Instruct --quant q4_k_m -o models/
  hf2q convert ./my-fine-tune --quant iq3_xs --imatrix-corpus calibration.txt
  hf2q convert ./my-fine-tune --fit 12GB --tune
  hf2q convert ./my-fine-tune --quant q8_0,q5_k_m,q4_k_m --name My-Model -o release/";

/// Convert a checkpoint to a GGUF file or an MLX folder
///
/// Without --tune or --fit, the tensors are byte for byte those of llama.cpp's converter and llama-quantize.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, group = clap::ArgGroup::new("source").required(true))]
pub struct Args {
    /// A checkpoint or LoRA folder, a Hub name or a GGUF file, with an optional preset (owner/name:q4_k_m)
    #[arg(group = "source")]
    model: Option<String>,

    /// The same as MODEL
    #[arg(long = "model", value_name = "MODEL", group = "source")]
    model_flag: Option<String>,

    /// A Hub name, even if a folder has the same name
    #[arg(long, value_name = "NAME", group = "source")]
    repo: Option<String>,

    /// A GGUF file, or a folder for mlx-lm
    #[arg(long, value_enum, ignore_case = true, default_value = "gguf")]
    format: OutputFormat,

    /// The file to write, or a folder for it [default: NAME-PRESET.gguf, unless a different file has that name]
    #[arg(long, short, value_name = "PATH")]
    output: Option<PathBuf>,

    /// Write a larger model in parts of at most this size, such as 4GB
    #[arg(long, value_name = "SIZE")]
    split_size: Option<Size>,

    /// Fail if the output exists, even one that -o names
    #[arg(long)]
    no_clobber: bool,

    /// Print each tensor's type, the exact size and the disk needed, and neither write nor download weights
    #[arg(long)]
    dry_run: bool,

    /// Threads to encode with [default: every core that the process may use]
    #[arg(long, short, value_name = "N", value_parser = count(1..=MAX_THREADS))]
    threads: Option<usize>,

    /// Caps the instruction set: portable, avx2, avx2-vnni, avx512 or avx512-vnni
    #[arg(long, value_name = "NAME")]
    isa: Option<Isa>,

    /// Print one JSON value
    #[arg(long)]
    json: bool,

    /// A preset of llama-quantize, such as q8_0, q4_k_m or iq3_xs, or an APEX tier, such as apex-quality
    /// [default: q8_0, or as few bits as a quantized source has]. Several, as A,B,C, make a folder with a model card.
    /// For MLX: q2 to q6, q8, f16, bf16 or f32 [default: q4]
    #[arg(long, short, value_name = "PRESET", help_heading = RECIPE)]
    quant: Option<String>,

    /// For MLX, the weights that share a scale: 32, 64 or 128 [default: 64]
    #[arg(long, value_name = "N", help_heading = RECIPE)]
    group_size: Option<usize>,

    /// The type of the matrices whose names match a regular expression; repeat it, and the first match wins
    #[arg(long, value_name = "PATTERN=TYPE", help_heading = RECIPE)]
    tensor_type: Vec<Override>,

    /// An importance matrix, in either of llama.cpp's formats
    #[arg(long, value_name = "FILE", conflicts_with = "imatrix_corpus", help_heading = RECIPE)]
    imatrix: Option<PathBuf>,

    /// Run the model on this text, to collect an importance matrix or for --tune and --fit
    #[arg(long, value_name = "FILE", help_heading = RECIPE)]
    imatrix_corpus: Option<PathBuf>,

    /// Save the collected matrix, in llama.cpp's GGUF format
    #[arg(long, value_name = "FILE", requires = "imatrix_corpus", conflicts_with = "imatrix", help_heading = RECIPE)]
    imatrix_out: Option<PathBuf>,

    /// Tokens in each chunk of the text [default: 512]
    #[arg(long, value_name = "TOKENS", requires = "imatrix_corpus", conflicts_with = "imatrix")]
    #[arg(value_parser = count(4..=MAX_CONTEXT), help_heading = RECIPE)]
    imatrix_n_ctx: Option<usize>,

    #[command(flatten)]
    tuning: tuning::Args,

    /// The model's name, in its metadata and in the default names of its files [default: the source's]
    #[arg(long, help_heading = KEYS)]
    name: Option<String>,

    /// The licence, as the Hub spells it [default: that on the source's card, or on its base's]
    #[arg(long, value_name = "ID", help_heading = KEYS)]
    license: Option<String>,

    /// Set a key, as gguf-patch does; repeat it for more
    #[arg(long, value_name = "KEY=VALUE", help_heading = KEYS)]
    set: Vec<Assignment>,

    #[command(flatten)]
    card: set::Args,

    /// A branch, tag or commit on the Hub [default: main]
    #[arg(long, help_heading = SOURCE)]
    revision: Option<String>,

    /// Read the Hub's weights by ranges and keep none [default: only if the disk cannot hold them]
    #[arg(long, help_heading = SOURCE)]
    stream: bool,

    /// The checkpoint to merge a LoRA adapter into [default: the one that the adapter names]
    #[arg(long, value_name = "MODEL", help_heading = SOURCE)]
    base: Option<String>,

    /// For a drafter (DFlash, DSpark, a Gemma assistant, DeepSeek's MTP head): the model that it drafts for
    #[arg(long, value_name = "MODEL", help_heading = SOURCE)]
    target: Option<String>,

    /// Convert the language model alone, and write no mmproj-NAME.gguf with its image tower
    #[arg(long, help_heading = SOURCE)]
    text_only: bool,

    /// Fill the model with seeded noise, to measure speed; MODEL may then be a config.json alone
    #[arg(long, help_heading = SOURCE)]
    random_weights: bool,

    /// The number of layers, with --random-weights
    #[arg(long, value_name = "N", requires = "random_weights", value_parser = count(1..=1024), help_heading = SOURCE)]
    layers: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum OutputFormat {
    Gguf,
    Mlx,
}

impl Args {
    fn model(&self) -> hf2q_library::Result<ModelName> {
        match self.model.as_ref().or(self.model_flag.as_ref()) {
            Some(model) => ModelName::parse(models::model_of(model)),
            None => ModelName::on_hub(self.repo.as_deref().unwrap_or_default()),
        }
    }

    /// `--quant`, if it has several.
    fn preset_list(&self) -> Option<&str> {
        self.quant.as_deref().filter(|names| names.contains(','))
    }

    fn options(&self) -> hf2q_library::Result<ConvertOptions> {
        let corpus = self.imatrix_corpus.clone().map(|text| ImatrixSource::Corpus {
            text,
            chunk: self.imatrix_n_ctx.unwrap_or(DEFAULT_CHUNK),
            output: self.imatrix_out.clone(),
        });
        let preset = match &self.quant {
            Some(name) if self.format == OutputFormat::Gguf && self.preset_list().is_none() => {
                Some(name.parse()?)
            }
            _ => None,
        };
        Ok(ConvertOptions {
            preset,
            tensor_types: self.tensor_type.clone(),
            imatrix: self.imatrix.clone().map(ImatrixSource::File).or(corpus),
            tuning: self.tuning.options()?,
            edits: KeyEdits { name: self.name.clone(), license: self.license.clone(), set: self.set.clone() },
            output: self.output.clone(),
            split_size: self.split_size.map(|size| size.0),
            revision: self.revision.clone(),
            base: self.base.as_deref().map(ModelName::parse).transpose()?.map(|base| base.location),
            // The library finds it by its name.
            target: None,
            stream: self.stream,
            text_only: self.text_only,
            random_weights: self.random_weights,
            layers: self.layers,
            dry_run: self.dry_run,
            overwrite: if self.no_clobber { Overwrite::Never } else { Overwrite::IfMeant },
            workers: Workers { threads: self.threads, isa: self.isa },
        })
    }
}

pub fn run(args: &Args) -> CommandResult {
    let mut options = args.options().map_err(CommandError::classified)?;
    let target = args.target.as_deref().map(ModelName::parse).transpose()?;
    let model = args.model().map_err(CommandError::classified)?;
    let set = args.card.options(args.preset_list().filter(|_| args.format == OutputFormat::Gguf))?;
    progress::tidy_on_interrupt();
    if args.format == OutputFormat::Mlx {
        if args.preset_list().is_some() {
            return Err(CommandError::usage("`--format mlx` takes one preset. Run a command for each"));
        }
        let recipe = mlx::recipe(&model, args.quant.as_deref(), args.group_size)?;
        options.target = target.map(|target| hf2q_convert::source::ModelSource::At(target.location));
        return mlx::run(&model, recipe, &options, args.json);
    }
    if args.group_size.is_some() {
        return Err(CommandError::usage("`--group-size` applies only to `--format mlx`"));
    }
    if let Some(set) = set {
        let made = progress::shown(|report| {
            hf2q_library::convert_set(&model, target.as_ref(), &options, &set, report)
        });
        let made = made.map_err(CommandError::classified)?;
        for file in &made.files {
            log_result(args, file);
        }
        set::print(&made, args.json, args.dry_run)?;
        return Ok(ExitCode::SUCCESS);
    }
    let made = progress::shown(|report| hf2q_library::convert(&model, target.as_ref(), &options, report));
    let made = made.map_err(CommandError::classified)?;
    log_result(args, &made);
    print_result(args, &made)?;
    Ok(ExitCode::SUCCESS)
}

fn log_result(args: &Args, made: &ConvertedGguf) {
    warn_of_unreached(&made.unreached);
    if let Some(checked) = &made.checked {
        log_self_check(checked);
        let types = if args.tuning.is_mix() { "a measured mix" } else { made.preset.name() };
        tracing::info!("wrote {} tensors in {}, {}", made.tensors.len(), types, HumanBytes(made.bytes));
        if let Some(head) = &made.draft_head {
            tracing::info!("wrote the MTP head to {}", head.display());
        }
        if let Some(projector) = &made.projector {
            tracing::info!(
                "wrote the image tower to {}, {}",
                projector.path.display(),
                HumanBytes(projector.bytes)
            );
        }
    }
    if let Some(path) = &made.recipe {
        tracing::info!("saved the recipe to {}", path.display());
    }
    if let Some(tuned) = &made.tuned {
        tuning::show(tuned);
    }
}

fn json_of(made: &ConvertedGguf, is_written: bool) -> serde_json::Value {
    let tensors: Vec<_> = made.tensors.iter().map(ListedTensor::from).collect();
    let parts: Vec<_> = made.parts.iter().map(|part| part.to_string_lossy()).collect();
    let projector =
        made.projector.as_ref().map(|file| json!({"path": file.path.to_string_lossy(), "bytes": file.bytes}));
    json!({
        "path": parts[0], "written": is_written, "preset": made.preset.name(), "bytes": made.bytes,
        "parts": parts, "download_bytes": made.download_bytes, "disk_bytes": made.disk_bytes,
        "unreached_experts": made.unreached, "projector": projector,
        "draft_head": made.draft_head.as_ref().map(|head| head.to_string_lossy()), "tensors": tensors,
        "tuned": made.tuned, "recipe": made.recipe.as_ref().map(|path| path.to_string_lossy()),
    })
}

fn print_result(args: &Args, made: &ConvertedGguf) -> Result<(), CommandError> {
    if args.json {
        output::json(&json_of(made, !args.dry_run))?;
    } else if args.dry_run {
        output::text(tensor_table(&Vec::from_iter(made.tensors.iter().map(ListedTensor::from))))?;
        output::text(forecast(
            &made.path,
            made.parts.len(),
            [made.bytes, made.download_bytes, made.disk_bytes],
        ))?;
        if let Some(projector) = &made.projector {
            output::line(format!("of which {} bytes for {}", projector.bytes, projector.path.display()))?;
        }
    } else {
        output::line(made.path.display())?;
    }
    Ok(())
}

fn forecast(path: &Path, parts: usize, [bytes, download_bytes, disk_bytes]: [u64; 3]) -> String {
    let size = |bytes: u64| format!("{bytes} bytes ({})", HumanBytes(bytes));
    let parts = if parts > 1 { format!(" in {parts} parts") } else { String::new() };
    let mut text = format!("\nwould write {}: {}{parts}\n", path.display(), size(bytes));
    if download_bytes > 0 {
        text += &format!("would download {}\n", size(download_bytes));
    }
    text + &format!("disk needed: {}\n", size(disk_bytes))
}

fn log_self_check(checked: &Checked) {
    let mut findings = match &checked.worst {
        Some(TensorError { tensor, form, error }) => {
            format!("error at most {:.2}% ({tensor}, {form})", 100.0 * error)
        }
        None => "exact".to_owned(),
    };
    if checked.tokenizer {
        findings += ", tokenizer round-trips";
    }
    if checked.template {
        findings += ", template renders";
    }
    tracing::info!("self-check passed: all tensors claimed and finite, {findings}");
}

/// A layer's stacks of experts share a router, so each layer gets one line.
fn warn_of_unreached(unreached: &[Unreached]) {
    let layer = |stack: &Unreached| stack.tensor.split('.').take(2).collect::<Vec<_>>().join(".");
    for stacks in unreached.chunk_by(|a, b| layer(a) == layer(b) && a.experts == b.experts) {
        let Unreached { experts, of, .. } = &stacks[0];
        let shown = &experts[..experts.len().min(16)];
        let more = if shown.len() < experts.len() { " and more" } else { "" };
        tracing::warn!(
            "the text never reached {} of {of} experts in {}: {shown:?}{more}",
            experts.len(),
            layer(&stacks[0])
        );
    }
    if !unreached.is_empty() {
        tracing::warn!(
            "those experts are quantized with equal importances. A longer, more varied text reaches more"
        );
    }
}
