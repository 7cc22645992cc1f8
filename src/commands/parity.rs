//! `hf2q parity`.

use std::path::PathBuf;
use std::process::ExitCode;

use hf2q_engine::{Compute, DeviceKind, Probe, STEP_ROWS, Settings, Speculate, Trace};
use hf2q_library::InputKind;
use hf2q_measure::parity::{self, Comparison, Tolerance};
use serde_json::json;

use crate::failure::{CommandError, CommandResult};
use crate::model_args::{ModelArgs, Opened, count};
use crate::{input, output};

/// Dump each layer's output and the logits, or compare them with a reference
///
/// With neither --dump nor --against, the device is compared with the scalar interpreter.
/// With --speculate mtp or dflash, the stages are those of one step of the drafter.
/// Exits with 1 if a stage is outside the tolerance.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hf2q parity model-f32.gguf --prompt 'Hello there' --device gpu")]
pub struct Args {
    /// Token ids, such as 1,2,3
    #[arg(long, value_name = "IDS", value_parser = token_ids, required_unless_present = "prompt", conflicts_with = "prompt")]
    tokens: Option<TokenIds>,

    /// Text to tokenize, with no chat template
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// An image for the next placeholders in the tokens, or with none, to go first; may be given several times
    #[arg(long, value_name = "FILE", conflicts_with = "text_only")]
    image: Vec<PathBuf>,

    /// Write logits.npy (an encoder's embeddings.npy), and one file for each tap, into this folder
    #[arg(long, value_name = "DIR")]
    dump: Option<PathBuf>,

    /// Compare with logits.npy, and any taps, in this folder
    #[arg(long, value_name = "DIR")]
    against: Option<PathBuf>,

    /// The largest difference allowed in a logit [default: 0.002 in f32; otherwise an NMSE of 0.01]
    #[arg(long)]
    tolerance: Option<f64>,

    /// For a drafter: the token after the prompt [default: the model's likeliest]
    #[arg(long, value_name = "ID")]
    token_id: Option<u32>,

    /// For an MTP head: an npy file to use in place of the model's last state
    #[arg(long, value_name = "FILE")]
    hidden_init: Option<PathBuf>,

    /// Tokens a step; 1 runs them as decoding does
    #[arg(long, value_name = "N", default_value_t = STEP_ROWS, value_parser = count(1..=STEP_ROWS))]
    chunk: usize,

    /// Print one JSON value
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Clone)]
struct TokenIds(Vec<u32>);

/// Takes a list as Python or NumPy prints it, too.
fn token_ids(list: &str) -> Result<TokenIds, String> {
    let words = list.split(|c: char| c.is_whitespace() || ",[]".contains(c)).filter(|word| !word.is_empty());
    let id =
        |word: &str| word.parse().map_err(|_| format!("`{word}` is not a token id: write them as 1,2,3"));
    words.map(id).collect::<Result<_, _>>().map(TokenIds)
}

impl Args {
    fn probe(&self) -> Result<Option<Probe>, CommandError> {
        let speculation = self.model.speculation();
        let probe = Probe { speculation, token: self.token_id, state: self.hidden_init.clone() };
        match speculation.mode {
            Speculate::Mtp | Speculate::DFlash => Ok(Some(probe)),
            Speculate::Auto if self.model.has_draft() => Ok(Some(probe)),
            _ if probe.token.is_none() && probe.state.is_none() => Ok(None),
            _ => Err(CommandError::usage(
                "--token-id and --hidden-init are for a drafter: add --speculate mtp or dflash",
            )),
        }
    }
}

pub fn run(args: &Args) -> CommandResult {
    let images = input::image_files(&args.image)?;
    let input = match args.tokens {
        _ if !images.is_empty() => InputKind::Images,
        Some(_) => InputKind::TokenIds,
        None => InputKind::Text,
    };
    let Opened { compute, model, .. } = args.model.open_for(input)?;
    let mut tokens = match (&args.tokens, &args.prompt) {
        (Some(TokenIds(tokens)), _) => tokens.clone(),
        (None, prompt) => model.tokenizer()?.encode_prompt(prompt.as_deref().unwrap_or_default())?,
    };
    if tokens.is_empty() {
        return Err(CommandError::usage("there are no tokens to run: give --tokens or --prompt something"));
    }
    let probe = args.probe()?;
    if probe.is_some() && !images.is_empty() {
        return Err(CommandError::usage("a drafter's stages are traced without images: leave out --image"));
    }
    let mut run = |compute: &Compute, chunk| match &probe {
        None if !images.is_empty() => Trace::run_with_images(&model, compute, &mut tokens, &images, chunk),
        Some(probe) => probe.trace(&model, compute, &tokens, chunk),
        None => Trace::run_in_chunks(&model, compute, &tokens, chunk),
    };
    let trace = run(&compute, args.chunk)?;
    // Read before writing, in case both name the same folder.
    let reference = match (&args.against, &args.dump) {
        (Some(folder), _) => Some(parity::read_counterpart(&trace, folder)?),
        (None, Some(_)) => None,
        (None, None) => {
            let interpreter =
                Compute::open(Settings { device: DeviceKind::Reference, ..compute.settings().clone() })?;
            Some(run(&interpreter, STEP_ROWS)?)
        }
    };
    if let Some(folder) = &args.dump {
        parity::write(&trace, folder)?;
        tracing::info!("wrote {} files to {}", trace.stages.len(), folder.display());
    }
    let tolerance =
        args.tolerance.map_or_else(|| Tolerance::usual(&model, &compute), Tolerance::MaxDifference);
    let stages =
        reference.map(|reference| parity::compare(&trace, &reference, tolerance)).unwrap_or_default();
    let same = stages.iter().all(|stage| stage.within_tolerance);
    if args.json {
        let same = (!stages.is_empty()).then_some(same);
        output::json(&json!({ "tokens": tokens, "tolerance": tolerance, "stages": stages, "same": same }))?;
    } else if !stages.is_empty() {
        print_table(&stages)?;
    }
    Ok(if same { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn print_table(stages: &[Comparison]) -> Result<(), CommandError> {
    let width = stages.iter().map(|stage| stage.name.len()).fold(14, usize::max);
    output::line(format!("{:<width$} {:>14} {:>10}", "stage", "max difference", "NMSE"))?;
    for Comparison { name, max_difference, nmse, within_tolerance } in stages {
        let verdict = if *within_tolerance { "" } else { "  differs" };
        output::line(format!("{name:<width$} {max_difference:>14.3e} {nmse:>10.2e}{verdict}"))?;
    }
    output::line(match stages.iter().find(|stage| !stage.within_tolerance) {
        Some(first) => format!("different, from {}", first.name),
        None => "the same, within the tolerance".to_owned(),
    })
}
