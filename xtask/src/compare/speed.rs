//! Prints hf2q's speed and memory on one file, as ratios to the peers'.

use std::iter::zip;
use std::path::{Path, PathBuf};

use super::trial::{Figures, IkBench, Lengths, Round, Trial, Work};
use super::{Contest, spread};
use crate::Result;

/// Measure speed and peak memory as ratios to llama.cpp. Run it on a quiet machine
#[derive(clap::Args)]
pub struct Args {
    /// GGUF files [default: SmolLM2-1.7B-Instruct]
    models: Vec<PathBuf>,

    /// The default model's presets
    #[arg(long, value_delimiter = ',', default_value = "q4_k_m", conflicts_with = "models")]
    quant: Vec<String>,

    /// Run both on the GPU, which takes a GPU build of the peer in --llama-bench
    #[arg(long, requires = "llama_bench")]
    gpu: bool,

    /// Cap hf2q's instruction set, which takes a build of the peer with the same cap in --llama-bench
    #[arg(long, value_name = "NAME", requires = "llama_bench")]
    isa: Option<String>,

    /// Threads for both. A list also gives the gain from its first count to its last [default: every core]
    #[arg(long, short, value_delimiter = ',')]
    threads: Vec<usize>,

    /// Tokens of prompt
    #[arg(short, default_value_t = 512)]
    prompt: usize,

    /// Tokens to decode
    #[arg(short = 'n', default_value_t = 128)]
    decode: usize,

    /// Tokens already in the state
    #[arg(short, default_value_t = 0)]
    depth: usize,

    /// Measure only decoding, of this many sequences together, against llama-batched-bench. The depth is at least 32
    #[arg(long, value_name = "N")]
    sequences: Option<usize>,

    /// Measure only the time from start to the first token of a short prompt, against llama-completion
    #[arg(long, conflicts_with = "sequences")]
    first_token: bool,

    /// Timed runs of each test in a round
    #[arg(short, default_value_t = 2)]
    repeats: usize,

    /// The peer's benchmark, with its other programs beside it [default: the one among the peers]
    #[arg(long, value_name = "FILE")]
    llama_bench: Option<PathBuf>,

    #[command(flatten)]
    ik: IkBench,

    #[command(flatten)]
    contest: Contest,
}

const MEASURES: [&str; 5] =
    ["prefill, tokens/s", "decode, tokens/s", "first token, ms", "peak memory, MB", "device memory, MB"];

/// Our figures and a peer's in one round, each in the order of [`MEASURES`].
type Pair = [[Option<f64>; MEASURES.len()]; 2];

type PeerFigures = fn(&Round) -> Figures;

const PEERS: [(&str, PeerFigures); 2] =
    [("llama.cpp", |round| round.llama), ("ik_llama.cpp", |round| round.ik)];

pub fn run(args: &Args) -> Result<()> {
    let binary = args.contest.binary()?;
    let scratch = tempfile::tempdir()?;
    if args.llama_bench.is_none() {
        args.contest.peers.install(&["llama"])?;
    }
    if !args.models.is_empty() {
        return args.models.iter().try_for_each(|model| compare(args, &binary, model));
    }
    args.quant.iter().try_for_each(|preset| {
        let model = args.contest.large_model(&binary, preset, scratch.path())?;
        compare(args, &binary, &model)?;
        Ok(std::fs::remove_file(model)?)
    })
}

fn compare(args: &Args, binary: &Path, model: &Path) -> Result<()> {
    let every_core = [std::thread::available_parallelism()?.get()];
    let counts = if args.threads.is_empty() { &every_core[..] } else { &args.threads };
    let llama_bench =
        args.llama_bench.clone().unwrap_or_else(|| args.contest.peers.llama_path("llama-bench"));
    let mut results = Vec::new();
    for &threads in counts {
        let trial = Trial {
            binary,
            llama_bench: &llama_bench,
            ik_bench: args.ik.ik_bench.as_deref(),
            threads,
            gpu: args.gpu,
            isa: args.isa.as_deref(),
        };
        let rounds = trial.alternate(model, args.work(), args.contest.rounds)?;
        println!("{} on {threads} threads", model.file_name().unwrap_or_default().display());
        for (peer, figures) in PEERS {
            print_table(peer, &pairs(&rounds, figures), 1);
        }
        if let Some([_, share, _]) = spread(rounds.iter().filter_map(|round| round.ours.bandwidth_share)) {
            println!("hf2q decodes at {share:.2} of the memory's bandwidth");
        }
        results.push(rounds);
    }
    if let [first, .., last] = &results[..] {
        println!(
            "each figure on {} threads, as a multiple of that on {}",
            counts[counts.len() - 1],
            counts[0]
        );
        for (peer, figures) in PEERS {
            let gains = zip(pairs(first, figures), pairs(last, figures)).map(|(from, to)| gain(from, to));
            print_table(peer, &gains.collect::<Vec<_>>(), 2);
        }
    }
    Ok(())
}

impl Args {
    fn work(&self) -> Work {
        let Self { prompt, decode, depth, repeats, .. } = *self;
        let lengths = Lengths { prompt, decode, depth, repeats };
        match self.sequences {
            _ if self.first_token => Work::FirstToken,
            Some(count) => Work::Sequences(count, lengths),
            None => Work::Bench(lengths),
        }
    }
}

fn pairs(rounds: &[Round], peer: PeerFigures) -> Vec<Pair> {
    let listed = |of: Figures| [of.prefill, of.decode, of.first_token_ms, of.megabytes, of.device_megabytes];
    rounds.iter().map(|round| [round.ours, peer(round)].map(listed)).collect()
}

fn gain(from: Pair, to: Pair) -> Pair {
    [0, 1].map(|side| std::array::from_fn(|index| Some(to[side][index]? / from[side][index]?)))
}

/// Prints nothing for a peer that took no part.
fn print_table(peer: &str, rounds: &[Pair], decimals: usize) {
    if rounds.iter().flat_map(|[_, theirs]| theirs).all(Option::is_none) {
        return;
    }
    println!("{:<18} {:>10} {peer:>12} {:>7}  range", "", "hf2q", "ratio");
    for (index, name) in MEASURES.iter().enumerate() {
        let pairs = || rounds.iter().filter_map(|[ours, theirs]| ours[index].zip(theirs[index]));
        let ours = spread(pairs().map(|pair| pair.0));
        let theirs = spread(pairs().map(|pair| pair.1));
        let ratios = spread(pairs().map(|(ours, theirs)| ours / theirs));
        if let (Some([_, ours, _]), Some([_, theirs, _]), Some([low, ratio, high])) = (ours, theirs, ratios) {
            println!(
                "{name:<18} {ours:>10.decimals$} {theirs:>12.decimals$} {ratio:>6.2}×  {low:.2} to {high:.2}"
            );
        }
    }
}
