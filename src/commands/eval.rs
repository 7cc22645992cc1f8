//! `hf2q eval`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use hf2q_engine::{Compute, Model, Size};
use hf2q_library::{InputKind, Named};
use hf2q_measure::{eval, plot};
use indicatif::ProgressBar;
use serde::Serialize;

use crate::failure::{CommandError, CommandResult};
use crate::model_args::{ModelArgs, count};
use crate::{input, output};

/// Measure perplexity on a text, and divergence from a base model
///
/// As in llama-perplexity, the text is cut into chunks of --ctx tokens (512 by default), and the
/// second half of each chunk is scored.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hf2q eval model-q4_k_m.gguf --text wiki.txt --base model-f16.gguf --chunks 20
  hf2q eval models/*.gguf --text wiki.txt --base model-f16.gguf --plot quality.svg")]
pub struct Args {
    /// The text to score
    #[arg(long, value_name = "FILE")]
    text: PathBuf,

    /// A wider form of the same model, to measure KL divergence and top-1 agreement against
    #[arg(long, value_name = "MODEL")]
    base: Option<String>,

    /// How the base stores its KV cache [default: as --kv-type]
    #[arg(long, value_name = "TYPE", requires = "base")]
    base_kv_type: Option<hf2q_engine::KvType>,

    /// Where the base runs: auto, cpu, gpu or reference [default: as --device]
    #[arg(long, value_name = "DEVICE", requires = "base")]
    base_device: Option<hf2q_engine::DeviceKind>,

    /// Score only the first N chunks
    #[arg(long, value_name = "N", value_parser = count(1..=u32::MAX as usize))]
    chunks: Option<usize>,

    /// Draw each model's size against its divergence, in this SVG file
    #[arg(long, value_name = "FILE", requires = "base")]
    plot: Option<PathBuf>,

    /// Print one JSON value
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    model: ModelArgs,

    /// Further models, to compare in a table
    #[arg(value_name = "MODELS")]
    others: Vec<String>,
}

#[derive(Serialize)]
struct ScoredModel {
    model: String,
    /// Of the weights that it computes with.
    bytes: u64,
    #[serde(flatten)]
    report: eval::EvalReport,
}

fn table(rows: &[ScoredModel]) -> String {
    let names = rows.iter().map(|row| row.model.chars().count()).fold(5, usize::max);
    let mut text = format!("{:<names$} {:>10} {:>11}", "model", "weights", "perplexity");
    if rows[0].report.divergence.is_some() {
        text += &format!(" {:>10} {:>10} {:>8}", "KL mean", "KL 99%", "top-1");
    }
    for ScoredModel { model, bytes, report } in rows {
        text += &format!("\n{model:<names$} {:>10} {:>11.4}", Size(*bytes).to_string(), report.perplexity);
        if let Some(own) = &report.divergence {
            text +=
                &format!(" {:>10.6} {:>10.6} {:>7.2}%", own.kl_mean, own.kl_p99, 100.0 * own.top1_agreement);
        }
    }
    let eval::EvalReport { scored_tokens, chunks, divergence, .. } = &rows[0].report;
    let base = divergence
        .as_ref()
        .map(|own| format!(", on which the base's perplexity is {:.4}", own.base_perplexity));
    text + &format!("\n\nscored {scored_tokens} tokens in {chunks} chunks{}", base.unwrap_or_default())
}

pub fn run(args: &Args) -> CommandResult {
    if let Some(path) = &args.plot
        && !path.extension().is_some_and(|end| end.eq_ignore_ascii_case("svg"))
    {
        return Err(CommandError::usage("`--plot` needs a file whose name ends in .svg"));
    }
    let text = input::text_file(&args.text)?;
    let compute = args.model.compute()?;
    let base =
        args.base.as_ref().map(|base| args.model.open_named(base, &compute, InputKind::Text)).transpose()?;
    let base = base.as_ref().map(|base| &base.model);
    let (models, is_complete) = open_all(args, &compute, base)?;
    let mut base_compute = args.base_device.map_or(Ok(compute.clone()), |device| compute.moved_to(device))?;
    if let Some(kv_type) = args.base_kv_type {
        base_compute = base_compute.storing(kv_type);
    }
    let base = base.map(|model| (model, &base_compute));

    let bar = ProgressBar::no_length();
    let reports = eval::compare(
        &models.iter().map(|named| &named.model).collect::<Vec<_>>(),
        base,
        &compute,
        &text,
        args.chunks.unwrap_or(usize::MAX),
        |done, total| {
            bar.set_length(total as u64);
            bar.set_position(done as u64);
        },
    );
    bar.finish_and_clear();
    let row = |(Named { id, model }, report): (Named<Model>, _)| ScoredModel {
        model: id,
        bytes: model.graph().weight_bytes(),
        report,
    };
    let rows: Vec<ScoredModel> = models.into_iter().zip(reports?).map(row).collect();

    match &rows[..] {
        [alone] if args.others.is_empty() && args.json => output::json(&alone.report)?,
        [alone] if args.others.is_empty() => show(&alone.report)?,
        rows if args.json => output::json(&rows)?,
        rows => output::line(table(rows))?,
    }
    if let Some(path) = &args.plot {
        let point = |ScoredModel { model, bytes, report }: ScoredModel| {
            Some(plot::PlotPoint { label: model, series: 0, bytes, divergence: report.divergence?.kl_mean })
        };
        let points: Vec<_> = rows.into_iter().filter_map(point).collect();
        hf2q_formats::atomic::write(path, plot::svg(&points).as_bytes())?;
    }
    Ok(if is_complete { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Each model with its row's name, and whether none has failed. Among several, a file that cannot be scored is
/// named and left out. One that only goes with a model, as a pattern like `*.gguf` brings, is no failure.
fn open_all(
    args: &Args,
    compute: &Compute,
    base: Option<&Model>,
) -> Result<(Vec<Named<Model>>, bool), CommandError> {
    let first = args.model.name().unwrap_or_default();
    if args.others.is_empty() {
        return Ok((vec![args.model.open_named(first, compute, InputKind::Text)?], true));
    }
    let mut opened = Vec::new();
    let mut is_complete = true;
    for name in [first].into_iter().chain(args.others.iter().map(String::as_str)) {
        match open_comparable(args, name, compute, base) {
            Ok(model) => opened.push((name, model)),
            Err(failure) => match hf2q_library::not_a_model(Path::new(name)) {
                Some(kind) => tracing::warn!("left out: {kind}"),
                None => {
                    tracing::warn!("{name} is left out: {}", failure.message());
                    is_complete = false;
                }
            },
        }
    }
    if opened.is_empty() {
        return Err(CommandError::new("none of these is a model that can be scored"));
    }
    let ids: Vec<String> = opened.iter().map(|(_, model)| model.id.clone()).collect();
    let mut models = Vec::new();
    for (name, mut model) in opened {
        if ids.iter().filter(|id| **id == model.id).count() > 1 {
            model.id = name.to_owned();
        }
        models.push(model);
    }
    Ok((models, is_complete))
}

fn open_comparable(
    args: &Args,
    name: &str,
    compute: &Compute,
    base: Option<&Model>,
) -> Result<Named<Model>, CommandError> {
    let Named { id, model } = args.model.open_named(name, compute, InputKind::Text)?;
    if model.embeds() {
        return Err(CommandError::new("it embeds, and predicts no tokens"));
    }
    if base.is_some_and(|base| base.vocab_size() != model.vocab_size()) {
        return Err(hf2q_measure::Error::DifferentVocabularies.into());
    }
    Ok(Named { id, model })
}

fn show(report: &eval::EvalReport) -> Result<(), CommandError> {
    output::line(format!("scored           {} tokens in {} chunks", report.scored_tokens, report.chunks))?;
    output::line(format!("perplexity       {:.4}", report.perplexity))?;
    if let Some(divergence) = &report.divergence {
        output::line(format!("base perplexity  {:.4}", divergence.base_perplexity))?;
        output::line(format!(
            "KL divergence    {:.6} mean, {:.6} at the 99th percentile",
            divergence.kl_mean, divergence.kl_p99
        ))?;
        output::line(format!("top-1 agreement  {:.2}%", 100.0 * divergence.top1_agreement))?;
    }
    Ok(())
}
