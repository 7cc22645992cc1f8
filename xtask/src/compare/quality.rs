//! Sets `convert --tune` and `--fit` against `llama-quantize` with an importance matrix from the same text, by
//! the KL divergence that `llama-perplexity` finds on other text.

#[path = "../../../crates/measure/src/plot.rs"]
mod plot;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use super::{Contest, usage};
use crate::peers::LARGE_MODEL;
use crate::process::Run;
use crate::{Result, workspace};

const QUESTIONS: [&str; 6] = [
    "How do I keep a sourdough starter alive while I travel?",
    "What is the difference between a mutex and a semaphore? Give an example.",
    "Plan a birthday party for a six-year-old on a small budget.",
    "Why is the sky red at sunset?",
    "Help me prepare for an interview as a nurse.",
    "Is it better to rent or to buy a flat? Weigh both.",
];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Side {
    /// `--tune` on prose and code, scored on prose and code
    Tune,
    /// `--fit --tune` at the preset's size, on the same texts
    Fit,
    /// `--tune` on prose alone, scored on code and chat
    Narrow,
}

/// Measure the divergence of tuned conversions. All of it takes an hour or more on two cores
#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: all]
    only: Vec<Side>,

    #[arg(long, value_delimiter = ',', default_value = "q4_k_m,q3_k_m,q2_k")]
    quant: Vec<String>,

    /// The name of a checkpoint among the peers' models
    #[arg(long, default_value = LARGE_MODEL)]
    model: String,

    /// English prose, such as WikiText. Its first half calibrates, and its second half is scored
    #[arg(long, value_name = "FILE", default_value_os_t = workspace::root().join("../shared/data/wikitext-2-valid.txt"))]
    prose: PathBuf,

    /// About how many chunks of 512 tokens to calibrate on
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = clap::value_parser!(u16).range(4..=200))]
    calibration_chunks: u16,

    /// How many chunks of each text to score
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=200))]
    chunks: u16,

    /// Keep the texts and results here, and use those that it has. Empty it when a flag above changes
    #[arg(long, value_name = "DIR")]
    work: Option<PathBuf>,

    /// Draw the results on prose in this SVG file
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

/// A file's size, and its mean divergence on each of two texts.
type Scores = (u64, [f64; 2]);

/// `count` pieces from all over a text.
fn excerpts(text: &[char], count: usize, length: usize) -> Vec<String> {
    let start = |nth: usize| (2 * nth + 1) * text.len().saturating_sub(length) / (2 * count);
    (0..count).map(|nth| text[start(nth)..].iter().take(length).collect()).collect()
}

fn in_turns(lists: &[Vec<String>]) -> String {
    let turns = (0..lists[0].len()).flat_map(|nth| lists.iter().map(move |list| &list[nth][..]));
    turns.collect::<Vec<_>>().join("\n")
}

pub fn run(args: &Args) -> Result<()> {
    args.contest.peers.install(&["llama", "models"])?;
    let scratch = tempfile::tempdir_in(args.contest.peers.folder())?;
    let bench =
        Bench { args, binary: args.contest.binary()?, work: args.work.as_deref().unwrap_or(scratch.path()) };
    std::fs::create_dir_all(bench.work)?;
    let mut points = Vec::new();
    let is_wanted = |side| args.only.is_empty() || args.only.contains(&side);
    println!("| calibration | size of | made by | bytes | mean KL | against llama-quantize |");
    println!("| --- | --- | --- | --- | --- | --- |");
    let trials = [
        ("mixed", ["prose", "code"], &[Side::Tune, Side::Fit][..]),
        ("narrow", ["code", "chat"], &[Side::Narrow]),
    ];
    for (corpus, texts, sides) in trials {
        let sides: Vec<Side> = sides.iter().copied().filter(|side| is_wanted(*side)).collect();
        if sides.is_empty() {
            continue;
        }
        for preset in &args.quant {
            let peer = bench
                .scores(&format!("{corpus}-{preset}-peer"), texts, |out| bench.peer(corpus, preset, out))?;
            let mut show = |series: usize, maker: &str, (bytes, found): Scores| {
                let kl = [0, 1].map(|nth| format!("{} {:.4}", texts[nth], found[nth])).join(", ");
                let change =
                    [0, 1].map(|nth| format!("{:+.0}%", 100.0 * (found[nth] / peer.1[nth] - 1.0))).join(", ");
                println!("| {corpus} | {preset} | {maker} | {bytes} | {kl} | {change} |");
                let point = plot::PlotPoint {
                    label: format!("{preset}, {maker}"),
                    series,
                    bytes,
                    divergence: found[0],
                };
                if texts[0] == "prose" {
                    points.push(point);
                }
            };
            show(0, "llama-quantize", peer);
            for &side in &sides {
                let size = peer.0.to_string();
                let (name, maker, flags) = match side {
                    Side::Fit => ("fit", "--fit --tune", ["--fit", &size]),
                    _ => ("tune", "--tune", ["--quant", preset]),
                };
                let ours = bench.scores(&format!("{corpus}-{preset}-{name}"), texts, |out| {
                    bench.ours(corpus, flags, out)
                })?;
                show(1 + usize::from(side == Side::Fit), maker, ours);
                if side == Side::Fit && ours.0 > peer.0 {
                    return Err(format!("--fit wrote {} bytes, where it may write {size}", ours.0).into());
                }
            }
        }
    }
    if let Some(path) = &args.plot
        && !points.is_empty()
    {
        std::fs::write(path, plot::svg(&points))?;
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

    fn convert(&self) -> Command {
        let mut convert = Command::new(&self.binary);
        convert.arg("convert").arg(self.args.contest.peers.checkpoint(&self.args.model));
        convert
    }

    fn plain(&self, name: &str, preset: &str) -> Result<PathBuf> {
        self.kept(name, |out| self.convert().args(["--quant", preset, "-o"]).arg(out).captured().map(drop))
    }

    fn source(&self) -> Result<PathBuf> {
        self.plain("source.gguf", "bf16")
    }

    /// Some of llama.cpp's own source, as a text of code.
    fn code(&self, folder: &str, ending: &str) -> Result<Vec<char>> {
        let entries = self.args.contest.peers.llama_source().join(folder).read_dir()?;
        let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        paths.retain(|path| path.extension().is_some_and(|own| own == ending));
        paths.sort();
        Ok(paths.iter().map(std::fs::read_to_string).collect::<std::io::Result<String>>()?.chars().collect())
    }

    /// The model's answers, each after its question. In q4_k_m it writes the same kind of text, three times as fast.
    fn chat(&self) -> Result<String> {
        let mut text = String::new();
        let writer = self.plain("writer.gguf", "q4_k_m")?;
        for (seed, question) in QUESTIONS.iter().cycle().enumerate() {
            // No chunk of English has this many bytes.
            if text.len() > 3000 * usize::from(self.args.chunks.max(2)) {
                break;
            }
            let mut generate = Command::new(&self.binary);
            generate.arg("generate").arg(&writer).args(["--prompt", question, "--max-tokens", "300"]);
            text += &format!(
                "User: {question}\nAssistant: {}\n",
                generate.args(["--seed", &seed.to_string()]).text()?
            );
        }
        Ok(text)
    }

    fn text(&self, name: &str) -> Result<PathBuf> {
        self.kept(&format!("{name}.txt"), |out| {
            let prose = std::fs::read_to_string(&self.args.prose);
            let prose = prose.map_err(|error| {
                format!("{}: {error}. Name a text with --prose", self.args.prose.display())
            })?;
            let prose: Vec<char> = prose.chars().collect();
            let (first, second) = prose.split_at(prose.len() / 2);
            let seen = usize::from(self.args.calibration_chunks);
            let scored = usize::from(self.args.chunks.max(2));
            let code = |folder, ending, count, length| {
                self.code(folder, ending).map(|text| excerpts(&text, count, length))
            };
            let text = match name {
                "mixed" => in_turns(&[
                    excerpts(first, seen / 2, 2100),
                    code("src", "cpp", seen / 2, 850)?,
                    code("conversion", "py", seen / 2, 850)?,
                ]),
                "narrow" => in_turns(&[excerpts(first, seen, 2100)]),
                "prose" => in_turns(&[excerpts(second, 2 * scored, 1300)]),
                "code" => in_turns(&[
                    code("common", "cpp", scored, 1100)?,
                    code("gguf-py/gguf", "py", scored, 1100)?,
                ]),
                _ => self.chat()?,
            };
            Ok(std::fs::write(out, text)?)
        })
    }

    fn llama(&self, program: &str, model: &Path) -> Command {
        let mut command = self.args.contest.peers.llama(program);
        command.arg("-m").arg(model).args(["-c", "512", "-b", "512"]);
        command
    }

    fn peer(&self, corpus: &str, preset: &str, out: &Path) -> Result<()> {
        let source = self.source()?;
        let text = self.text(corpus)?;
        let imatrix = self.kept(&format!("{corpus}.imatrix.gguf"), |out| {
            self.llama("llama-imatrix", &source)
                .arg("--no-ppl")
                .arg("-f")
                .arg(text)
                .arg("-o")
                .arg(out)
                .captured()
                .map(drop)
        })?;
        let mut quantize = self.args.contest.peers.llama("llama-quantize");
        quantize.arg("--imatrix").args([&imatrix, &source, out]).arg(preset).captured().map(drop)
    }

    fn ours(&self, corpus: &str, flags: [&str; 2], out: &Path) -> Result<()> {
        let mut convert = self.convert();
        let recipe = self.work.join(format!("{corpus}.recipe.json"));
        convert.args(flags).args(["--tune", "--imatrix-corpus"]).arg(self.text(corpus)?).arg("-o").arg(out);
        // The first size's measurements serve the others.
        let fits = flags[0] == "--fit";
        if fits && recipe.exists() {
            convert.arg("--recipe").arg(&recipe);
        }
        let start = Instant::now();
        let peak = usage::measure(&mut convert)?.megabytes;
        eprintln!("{} --tune took {:.0} s and {peak:.0} MB", flags.join(" "), start.elapsed().as_secs_f64());
        Ok(fits.then(|| std::fs::rename(out.with_extension("recipe.json"), recipe)).transpose().map(drop)?)
    }

    /// The model that `make` writes is removed once it is scored.
    fn scores(&self, name: &str, texts: [&str; 2], make: impl FnOnce(&Path) -> Result<()>) -> Result<Scores> {
        let found = self.kept(&format!("{name}.json"), |out| {
            let model = self.kept(&format!("{name}.gguf"), make)?;
            let divergences = [self.divergence(&model, texts[0])?, self.divergence(&model, texts[1])?];
            std::fs::write(out, serde_json::to_vec(&(model.metadata()?.len(), divergences))?)?;
            Ok(std::fs::remove_file(model)?)
        })?;
        Ok(serde_json::from_slice(&std::fs::read(found)?)?)
    }

    fn divergence(&self, model: &Path, text: &str) -> Result<f64> {
        let base = self.kept(&format!("{text}.kld"), |out| {
            let mut base = self.llama("llama-perplexity", &self.source()?);
            base.arg("-f").arg(self.text(text)?).args(["--chunks", &self.args.chunks.to_string()]);
            base.arg("--kl-divergence-base").arg(out).captured().map(drop)
        })?;
        let mut score = self.llama("llama-perplexity", model);
        score.args(["--kl-divergence", "--kl-divergence-base"]).arg(base).number_logged_after("Mean    KLD:")
    }
}
