//! Sets `convert --fit --tune`, with no corpus, against the best that `llama-quantize` makes in the same size with
//! an importance matrix, by the KL divergence that `llama-perplexity` finds.

#[path = "../../../../crates/measure/src/plot.rs"]
mod plot;
mod texts;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use clap::ValueEnum;
use texts::Text;

use super::{Contest, usage};
use crate::peers::LARGE_MODEL;
use crate::process::Run;
use crate::{Result, workspace};

/// Measure the divergence of tuned conversions. All of it takes hours on two cores
#[derive(clap::Args)]
pub struct Args {
    /// What to score on [default: all, and `foreign` only with `--foreign`]
    texts: Vec<Text>,

    /// The presets whose sizes hf2q is given
    #[arg(long, value_delimiter = ',', default_value = "iq2_m,iq3_m,iq4_xs")]
    quant: Vec<String>,

    /// More presets for the peer, which has the best of them, or of a line between two
    #[arg(long, value_delimiter = ',', default_value = "iq2_s,iq3_xxs,iq3_s,q3_k_m,q4_k_s")]
    rivals: Vec<String>,

    /// The name of a checkpoint among the peers' models
    #[arg(long, default_value = LARGE_MODEL)]
    model: String,

    /// English prose, such as WikiText. Its first half calibrates the peer, and its second half is scored
    #[arg(long, value_name = "FILE", default_value_os_t = workspace::root().join("../shared/data/wikitext-2-valid.txt"))]
    prose: PathBuf,

    /// Text in another language
    #[arg(long, value_name = "FILE")]
    foreign: Option<PathBuf>,

    /// How many chunks of 512 tokens of prose, and of code, to score. The other texts have a quarter as many
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(8..=200))]
    chunks: u16,

    /// Keep the texts, models and results here, and use those that it has. Empty it when the model or a text changes
    #[arg(long, value_name = "DIR")]
    work: Option<PathBuf>,

    /// Draw the results on the first text in this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,

    #[command(flatten)]
    contest: Contest,
}

struct Bench<'a> {
    args: &'a Args,
    binary: PathBuf,
    work: &'a Path,
}

#[derive(Clone)]
struct Score {
    name: String,
    bytes: u64,
    divergence: f64,
}

/// The least divergence within a size: a preset's own, or that on a line between two, in the logarithm.
fn best_within(presets: &[Score], bytes: u64) -> Option<Score> {
    let smaller = || presets.iter().filter(|preset| preset.bytes <= bytes);
    let between = |low: &Score, high: &Score| {
        let share = (bytes - low.bytes) as f64 / (high.bytes - low.bytes) as f64;
        let divergence = low.divergence * (high.divergence / low.divergence).powf(share);
        Score { name: format!("{} to {}", low.name, high.name), bytes, divergence }
    };
    let larger = presets.iter().filter(|preset| preset.bytes > bytes);
    let lines = larger.flat_map(|high| smaller().map(|low| between(low, high)));
    smaller().cloned().chain(lines).min_by(|a, b| a.divergence.total_cmp(&b.divergence))
}

pub fn run(args: &Args) -> Result<()> {
    args.contest.peers.install(&["llama", "models"])?;
    let scratch = tempfile::tempdir_in(args.contest.peers.folder())?;
    let bench =
        Bench { args, binary: args.contest.binary()?, work: args.work.as_deref().unwrap_or(scratch.path()) };
    std::fs::create_dir_all(bench.work)?;
    let mut texts = args.texts.clone();
    if texts.is_empty() {
        texts.extend(Text::value_variants());
        texts.retain(|text| *text != Text::Foreign || args.foreign.is_some());
    }
    println!("| text | size of | bytes | the peer's best | its mean KL | hf2q's | change |");
    println!("| --- | --- | --- | --- | --- | --- | --- |");
    for &text in &texts {
        let stock = |preset: &String| bench.score(preset, &bench.stock(preset)?, text);
        let presets = args.quant.iter().chain(&args.rivals).map(stock).collect::<Result<Vec<_>>>()?;
        let mut fitted = Vec::new();
        for Score { name, bytes, .. } in &presets[..args.quant.len()] {
            let ours = bench.score(&format!("fit-{name}"), &bench.fitted(name, *bytes)?, text)?;
            if ours.bytes > *bytes {
                return Err(format!("--fit wrote {} bytes, where it may write {bytes}", ours.bytes).into());
            }
            let peer = best_within(&presets, *bytes).ok_or("no preset is within its own size")?;
            let change = 100.0 * (ours.divergence / peer.divergence - 1.0);
            println!(
                "| {text} | {name} | {bytes} | {} | {:.4} | {:.4} | {change:+.0}% |",
                peer.name, peer.divergence, ours.divergence
            );
            fitted.push(Score { name: "--fit --tune".into(), ..ours });
        }
        if let Some(path) = args.plot.as_ref().filter(|_| text == texts[0]) {
            let mut points = Vec::new();
            for (series, scores) in [presets, fitted].into_iter().enumerate() {
                for Score { name: label, bytes, divergence } in scores {
                    points.push(plot::PlotPoint { label, series, bytes, divergence });
                }
            }
            std::fs::write(path, plot::svg(&points))?;
        }
    }
    Ok(())
}

impl Bench<'_> {
    /// A file of the work folder, which is made if it is not there.
    fn kept(&self, name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let path = self.work.join(name);
        let unfinished = self.work.join(format!("unfinished-{name}"));
        if !path.exists() {
            make(&unfinished)?;
            std::fs::rename(&unfinished, &path)?;
        }
        Ok(path)
    }

    fn convert(&self, out: &Path) -> Command {
        let mut convert = Command::new(&self.binary);
        convert.arg("convert").arg(self.args.contest.peers.checkpoint(&self.args.model)).arg("-o").arg(out);
        convert
    }

    fn source(&self) -> Result<PathBuf> {
        self.kept("source.gguf", |out| self.convert(out).args(["--quant", "bf16"]).captured().map(drop))
    }

    fn llama(&self, program: &str, model: &Path) -> Command {
        let mut command = self.args.contest.peers.llama(program);
        command.arg("-m").arg(model).args(["-c", "512", "-b", "512"]);
        command
    }

    /// hf2q writes `llama-quantize`'s tensors from the peer's matrix, several times as fast.
    fn stock(&self, preset: &str) -> Result<PathBuf> {
        let imatrix = self.kept("imatrix.gguf", |out| {
            let mut collect = self.llama("llama-imatrix", &self.source()?);
            collect.arg("--no-ppl").arg("-f").arg(self.calibration()?).arg("-o").arg(out).captured().map(drop)
        })?;
        self.kept(&format!("{preset}.gguf"), |out| {
            self.convert(out).args(["--quant", preset, "--imatrix"]).arg(imatrix).captured().map(drop)
        })
    }

    fn fitted(&self, preset: &str, bytes: u64) -> Result<PathBuf> {
        self.kept(&format!("fit-{preset}.gguf"), |out| {
            let mut convert = self.convert(out);
            convert.args(["--fit", &bytes.to_string(), "--tune"]);
            // The first size's measurements serve the others.
            let recipe = self.work.join("recipe.json");
            if recipe.exists() {
                convert.arg("--recipe").arg(&recipe);
            }
            let start = Instant::now();
            let peak = usage::measure(&mut convert)?.megabytes;
            eprintln!("--fit {bytes} --tune took {:.0} s and {peak:.0} MB", start.elapsed().as_secs_f64());
            Ok(std::fs::rename(out.with_extension("recipe.json"), recipe)?)
        })
    }

    fn score(&self, name: &str, model: &Path, text: Text) -> Result<Score> {
        let base = self.kept(&format!("{text}.kld"), |out| {
            let mut base = self.llama("llama-perplexity", &self.source()?);
            base.arg("-f").arg(self.text(text)?).args(["--chunks", &self.chunks(text).to_string()]);
            base.arg("--kl-divergence-base").arg(out).captured().map(drop)
        })?;
        let found = self.kept(&format!("{name}.{text}.kl"), |out| {
            let mut score = self.llama("llama-perplexity", model);
            score.args(["--kl-divergence", "--kl-divergence-base"]).arg(base);
            Ok(std::fs::write(out, score.number_logged_after("Mean    KLD:")?.to_string())?)
        })?;
        let divergence = std::fs::read_to_string(found)?.parse()?;
        Ok(Score { name: name.into(), bytes: model.metadata()?.len(), divergence })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_peer_has_a_line_between_two_presets_where_that_beats_a_preset() {
        let presets = [("a", 100, 0.4), ("b", 200, 0.3), ("c", 300, 0.1)]
            .map(|(name, bytes, divergence)| Score { name: name.into(), bytes, divergence });
        let best = |bytes| best_within(&presets, bytes).map(|best| (best.name, best.divergence));
        assert_eq!(best(99), None);
        assert_eq!(best(100), Some(("a".into(), 0.4)));
        assert_eq!(best(200), Some(("a to c".into(), 0.2)));
        assert_eq!(best(400), Some(("c".into(), 0.1)));
    }
}
