//! The table of the work that users bring to a CPU, each job beside the fastest peer.

use std::path::{Path, PathBuf};
use std::process::Command;

use clap::ValueEnum;

use super::cells::{self, Cell};
use super::convert::{self, JobChoice, JobRow};
use super::trial::{Figures, IkBench, Lengths, Round, Trial, Work};
use super::{Contest, images, serve, spread};
use crate::Result;
use crate::peers::LARGE_MODEL;

const TYPES: [&str; 9] = ["q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0", "iq4_xs", "iq3_s", "iq2_xs", "bf16"];
const MIXTURE: &str = "Qwen3-30B-A3B";
/// The preset of the jobs that are not about a type.
const USUAL_PRESET: &str = "q4_k_m";
const DEEP_PROMPT: usize = 128;
/// Decoding that reads memory at this share of its bandwidth need only match the peers.
const BOUND_BY_MEMORY: f64 = 0.85;

/// The least ratios that are wanted of a file.
#[derive(Clone, Copy)]
struct Bars {
    llama_prefill: f64,
    ik_prefill: f64,
    decode: f64,
}

const QUANTIZED: Bars = Bars { llama_prefill: 2.0, ik_prefill: 1.4, decode: 1.5 };
const LEVEL: Bars = Bars { llama_prefill: 1.0, ik_prefill: 1.0, decode: 1.0 };

#[derive(Clone, Copy, ValueEnum)]
enum Job {
    /// Prefill and decode in each type
    Types,
    /// The same, with --depth tokens in the KV cache
    Depth,
    /// Prefill and decode of Qwen3-30B-A3B's shape
    Mixture,
    /// Eight clients of the server at once
    Clients,
    /// all-MiniLM-L6-v2 through /v1/embeddings
    Embeddings,
    /// ms-marco-MiniLM-L6-v2 through /v1/rerank
    Reranking,
    /// A request with an image, for the tower of Gemma 4's E series
    Image,
    /// Rendering and tokenizing a long agent request, and its wait on each chat API once it is cached
    Agent,
    /// From the command's start to its first token
    StartUp,
    /// One layer to each family of presets, to MLX and from each kind of source, on every core
    Conversion,
}

/// Time every job on the CPU beside the fastest peer, and name the worst. Run it on a quiet machine
#[derive(clap::Args)]
pub struct Args {
    /// The jobs to time [default: all]
    only: Vec<Job>,

    /// The presets of the types and depth jobs
    #[arg(long, value_delimiter = ',', default_values = TYPES)]
    quant: Vec<String>,

    /// The layers of the dense shape and of the mixture. SmolLM2-1.7B has 24
    #[arg(long, value_name = "N", default_value_t = 4)]
    layers: usize,

    /// Tokens of prompt
    #[arg(short, default_value_t = 512)]
    prompt: usize,

    /// Tokens to decode
    #[arg(short = 'n', default_value_t = 64)]
    decode: usize,

    /// Tokens already in the state, in the depth job
    #[arg(short, long, default_value_t = 1024)]
    depth: usize,

    /// Timed runs of each prefill and decode in a round
    #[arg(short, default_value_t = 1)]
    repeats: usize,

    /// Sentences to embed. A quarter as many passages are embedded, and reranked
    #[arg(long, value_name = "N", default_value_t = 512)]
    inputs: usize,

    /// Tokens in the agent's request
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    agent_tokens: usize,

    /// Only the conversions with this in their names; repeat it for more
    #[arg(long, value_name = "TEXT")]
    conversion: Vec<String>,

    /// Threads for every engine [default: every core]
    #[arg(long, short)]
    threads: Option<usize>,

    /// The folder with the mixture's config [default: ../shared/families/configs]
    #[arg(long, value_name = "DIR")]
    configs: Option<PathBuf>,

    #[command(flatten)]
    ik: IkBench,

    #[command(flatten)]
    contest: Contest,
}

pub fn run(args: &Args) -> Result<()> {
    let peers = &args.contest.peers;
    peers.install(&["llama", "models"])?;
    let binary = args.contest.binary()?;
    let scratch = tempfile::tempdir()?;
    let trial = Trial {
        binary: &binary,
        llama_bench: &peers.llama_path("llama-bench"),
        ik_bench: args.ik.ik_bench.as_deref(),
        threads: args.threads.unwrap_or(std::thread::available_parallelism()?.get()),
        gpu: false,
        isa: None,
    };
    let table = Table { args, trial, model: scratch.path().join("model.gguf") };
    cells::print_head();
    let mut cells = Vec::new();
    for &job in if args.only.is_empty() { Job::value_variants() } else { &args.only } {
        cells.extend(table.measure(job)?);
    }
    let lowest = cells.iter().min_by(|a, b| a.ratio().total_cmp(&b.ratio())).ok_or("nothing was timed")?;
    println!("lowest ratio: {}, at {:.2}×", lowest.name, lowest.ratio());
    cells::print_worst(&cells)
}

struct Table<'a> {
    args: &'a Args,
    trial: Trial<'a>,
    /// Each job writes its model here, over the last one's.
    model: PathBuf,
}

impl Table<'_> {
    fn measure(&self, job: Job) -> Result<Vec<Cell>> {
        let Args { prompt, decode, depth, repeats, .. } = *self.args;
        let lengths = Lengths { prompt, decode, depth: 0, repeats };
        let Contest { peers, rounds, .. } = &self.args.contest;
        let Trial { binary, threads, .. } = self.trial;
        match job {
            Job::Types => self.types(lengths),
            Job::Depth => self.types(Lengths { prompt: prompt.min(DEEP_PROMPT), depth, ..lengths }),
            Job::Mixture => {
                let configs = self.args.configs.clone().unwrap_or_else(super::shared_configs);
                self.write(&configs.join(format!("{MIXTURE}.json")), USUAL_PRESET)?;
                self.bench(&format!("{MIXTURE} {USUAL_PRESET}"), lengths, LEVEL)
            }
            Job::Clients => {
                self.write_dense(USUAL_PRESET)?;
                cells::of_script(
                    serve::script(peers, binary, &self.model, *rounds, threads)?.arg("throughput"),
                )
            }
            Job::Embeddings => cells::of_script(self.script("encoder", self.args.inputs)?.arg("embeddings")),
            Job::Reranking => cells::of_script(self.script("encoder", self.args.inputs)?.arg("reranking")),
            Job::Image => cells::of_script(images::script(peers, binary, *rounds, threads)?.arg("gemma4-e")),
            Job::Agent => cells::of_script(&mut self.script("prompt", self.args.agent_tokens)?),
            Job::StartUp => self.start_up(),
            Job::Conversion => self.conversion(),
        }
    }

    fn script(&self, name: &str, size: usize) -> Result<Command> {
        let Contest { peers, rounds, .. } = &self.args.contest;
        peers.install(&["python"])?;
        let mut script = peers.python(format!("speed/{name}_speed.py"));
        script.arg(self.trial.binary).arg(peers.folder());
        script.args([rounds.to_string(), self.trial.threads.to_string(), size.to_string()]);
        Ok(script)
    }

    fn conversion(&self) -> Result<Vec<Cell>> {
        let Contest { peers, rounds, .. } = &self.args.contest;
        peers.install(&["python"])?;
        let choice = JobChoice { layers: 1, names: self.args.conversion.clone(), cpu_time: false };
        let show = |row: &JobRow| conversion_cell(row).print("millions of weights a second");
        let rows =
            convert::jobs(peers, self.trial.binary, &peers.checkpoint(LARGE_MODEL), &choice, *rounds, show)?;
        Ok(rows.iter().map(conversion_cell).collect())
    }

    fn write(&self, shape: &Path, preset: &str) -> Result<()> {
        super::random_model(self.trial.binary, shape, preset, Some(self.args.layers), &self.model)?;
        // Or else the writing to disk would go on into the first turn.
        Ok(std::fs::File::open(&self.model)?.sync_all()?)
    }

    fn write_dense(&self, preset: &str) -> Result<()> {
        self.write(&self.args.contest.peers.checkpoint(LARGE_MODEL), preset)
    }

    fn types(&self, lengths: Lengths) -> Result<Vec<Cell>> {
        let mut cells = Vec::new();
        for preset in &self.args.quant {
            self.write_dense(preset)?;
            let is_float = ["f32", "f16", "bf16"].contains(&preset.as_str());
            cells.extend(match lengths.depth {
                0 => self.bench(preset, lengths, if is_float { LEVEL } else { QUANTIZED })?,
                depth => self.bench(&format!("{preset} at depth {depth}"), lengths, LEVEL)?,
            });
        }
        Ok(cells)
    }

    fn bench(&self, name: &str, lengths: Lengths, bars: Bars) -> Result<Vec<Cell>> {
        let rounds = self.trial.alternate(&self.model, Work::Bench(lengths), self.args.contest.rounds)?;
        let rows = speed_rows(name, &rounds, bars);
        for (cell, note) in &rows {
            cell.print(note);
        }
        Ok(rows.into_iter().map(|(cell, _)| cell).collect())
    }

    fn start_up(&self) -> Result<Vec<Cell>> {
        self.write_dense(USUAL_PRESET)?;
        let rounds = self.trial.alternate(&self.model, Work::FirstToken, self.args.contest.rounds)?;
        let rate = |figures: Figures| Some(1e3 / figures.first_token_ms?);
        let name = "starts a second, to the first token, against llama.cpp".to_owned();
        let cell = cell(name, &rounds, 1.0, |round| Some([rate(round.ours)?, rate(round.llama)?]));
        let cell = cell.ok_or("no start was timed")?;
        cell.print("");
        Ok(vec![cell])
    }
}

fn conversion_cell(JobRow { name, peer, rounds }: &JobRow) -> Cell {
    let bar = match name.strip_prefix("convert bf16 to ") {
        Some(USUAL_PRESET) => 15.0,
        Some(_) if peer == "llama.cpp" => 5.0,
        _ => 1.0,
    };
    Cell { name: format!("{name}, against {peer}"), rounds: rounds.clone(), bar }
}

/// `None` if the test was left out.
fn cell(name: String, rounds: &[Round], bar: f64, pair: impl Fn(&Round) -> Option<[f64; 2]>) -> Option<Cell> {
    Some(Cell { name, rounds: rounds.iter().map(pair).collect::<Option<_>>()?, bar })
}

/// Prefill against each peer, and decode against the faster one, each with a note.
fn speed_rows(name: &str, rounds: &[Round], bars: Bars) -> Vec<(Cell, String)> {
    let median = |figure: fn(&Round) -> Option<f64>| spread(rounds.iter().filter_map(figure)).map(|of| of[1]);
    let llama = cell(format!("{name}, prefill, against llama.cpp"), rounds, bars.llama_prefill, |round| {
        Some([round.ours.prefill?, round.llama.prefill?])
    });
    let ik = cell(format!("{name}, prefill, against ik_llama.cpp"), rounds, bars.ik_prefill, |round| {
        Some([round.ours.prefill?, round.ik.prefill?])
    });
    let mut rows: Vec<_> = [llama, ik].into_iter().flatten().map(|cell| (cell, String::new())).collect();

    let is_ik_faster = median(|round| round.ik.decode) > median(|round| round.llama.decode);
    let peer = if is_ik_faster { "ik_llama.cpp" } else { "llama.cpp" };
    let share = median(|round| round.ours.bandwidth_share);
    let bar = if share >= Some(BOUND_BY_MEMORY) { 1.0 } else { bars.decode };
    let decode = cell(format!("{name}, decode, against {peer}"), rounds, bar, |round| {
        Some([round.ours.decode?, if is_ik_faster { round.ik.decode? } else { round.llama.decode? }])
    });
    let note = share.map(|share| format!("{share:.2} of the bandwidth")).unwrap_or_default();
    rows.extend(decode.map(|cell| (cell, note)));
    rows
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decode_meets_the_faster_peer_and_its_bar_falls_at_the_bandwidth() {
        let speeds = |prefill, decode| Figures { prefill, decode: Some(decode), ..Figures::default() };
        let rows = |share, ik| {
            let ours = Figures { bandwidth_share: Some(share), ..speeds(Some(300.0), 30.0) };
            let rows = speed_rows("q", &[Round { ours, llama: speeds(Some(100.0), 20.0), ik }], QUANTIZED);
            Vec::from_iter(
                rows.iter().map(|(cell, _)| format!("{} {} {}", cell.name, cell.ratio(), cell.bar)),
            )
        };
        let llama = "q, prefill, against llama.cpp 3 2";
        assert_eq!(rows(0.5, Figures::default()), [llama, "q, decode, against llama.cpp 1.5 1.5"]);
        assert_eq!(rows(0.85, speeds(None, 15.0)), [llama, "q, decode, against llama.cpp 1.5 1"]);
        assert_eq!(
            rows(0.5, speeds(Some(200.0), 24.0)),
            [llama, "q, prefill, against ik_llama.cpp 1.5 1.4", "q, decode, against ik_llama.cpp 1.25 1.5"]
        );
    }
}
