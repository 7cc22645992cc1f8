//! Alternates hf2q and llama.cpp's benchmarks on one file, and prints the ratios.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::usage::{self, DeviceMemory};
use super::{Contest, spread};
use crate::Result;
use crate::process::number;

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
    contest: Contest,
}

const MEASURES: [&str; 5] =
    ["prefill, tokens/s", "decode, tokens/s", "first token, ms", "peak memory, MB", "device memory, MB"];

/// One side's round, in the order of [`MEASURES`]. A test that was left out has no figure.
type Figures = [Option<f64>; MEASURES.len()];

/// Our figures and the peer's.
type Round = [Figures; 2];

/// `llama-batched-bench` always reads a prompt.
const LEAST_BATCHED_DEPTH: usize = 32;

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
    let mut results = Vec::new();
    for &threads in counts {
        let rounds = alternate(args, args.commands(binary, model, threads))?;
        println!("{} on {threads} threads", model.file_name().unwrap_or_default().display());
        print_table(&rounds, 1);
        results.push(rounds);
    }
    if let [first, .., last] = &results[..] {
        let gain = |from: &Figures, to: &Figures| {
            std::array::from_fn(|index| to[index].zip(from[index]).map(|(to, from)| to / from))
        };
        let gains = first.iter().zip(last).map(|(from, to)| [0, 1].map(|side| gain(&from[side], &to[side])));
        println!(
            "each figure on {} threads, as a multiple of that on {}",
            counts[counts.len() - 1],
            counts[0]
        );
        print_table(&gains.collect::<Vec<_>>(), 2);
    }
    Ok(())
}

impl Args {
    /// Ours and the peer's.
    fn commands(&self, binary: &Path, model: &Path, threads: usize) -> [Command; 2] {
        let Self { prompt, decode, depth, repeats, .. } = *self;
        let (command, flags, peer, peer_flags) = match self.sequences {
            _ if self.first_token => (
                "generate",
                "--raw --prompt Hello --max-tokens 1 --temperature 0 --ctx 4096".to_owned(),
                "llama-completion",
                "-no-cnv --no-display-prompt --no-warmup -p Hello -n 1 --temp 0 -c 4096".to_owned(),
            ),
            Some(sequences) => {
                let depth = depth.max(LEAST_BATCHED_DEPTH);
                let context = sequences * (depth + decode);
                let runs = vec![sequences.to_string(); repeats].join(",");
                (
                    "bench",
                    format!("-p 0 -n {decode} -d {depth} -r {repeats} --sequences {sequences} --json"),
                    "llama-batched-bench",
                    format!("-npp {depth} -ntg {decode} -npl {runs} -c {context} --output-format jsonl"),
                )
            }
            None => {
                let flags = format!("-p {prompt} -n {decode} -d {depth} -r {repeats}");
                ("bench", format!("{flags} --json"), "llama-bench", format!("{flags} -o json"))
            }
        };
        let mut theirs = match &self.llama_bench {
            Some(path) if peer == "llama-bench" => Command::new(path),
            Some(path) => Command::new(path.with_file_name(peer)),
            None => self.contest.peers.llama(peer),
        };
        let (device, gpu_layers) = if self.gpu { ("gpu", "999") } else { ("cpu", "0") };
        let mut ours = Command::new(binary);
        let threads = threads.to_string();
        ours.arg(command).arg(model).args(flags.split(' '));
        ours.args(["--threads", &threads, "--kv-type", "f16", "--device", device]);
        ours.args(self.isa.iter().flat_map(|isa| ["--isa", isa]));
        theirs.arg("-m").arg(model).args(peer_flags.split(' ')).args(["-t", &threads, "-ngl", gpu_layers]);
        [ours, theirs]
    }
}

/// Reads the speeds of prefill and decoding from what a benchmark printed.
type Reader = fn(&str) -> Result<[Option<f64>; 2]>;

fn alternate(args: &Args, [mut ours, mut theirs]: [Command; 2]) -> Result<Vec<Round>> {
    let turn = |command: &mut Command, read: Reader| -> Result<Figures> {
        let watch = args.gpu.then(DeviceMemory::watch).flatten();
        let usage = usage::measure(command)?;
        let [prefill, decode] = if args.first_token { [None; 2] } else { read(&usage.printed)? };
        let first_token = args.first_token.then_some(1e3 * usage.first_output_seconds);
        Ok([
            prefill,
            decode,
            first_token,
            Some(usage.megabytes),
            watch.and_then(DeviceMemory::peak_megabytes),
        ])
    };
    let read_peer = if args.sequences.is_some() { batched_speeds } else { peer_speeds };
    let round = |_| Ok([turn(&mut ours, our_speeds)?, turn(&mut theirs, read_peer)?]);
    (0..args.contest.rounds).map(round).collect()
}

pub(super) fn our_speeds(printed: &str) -> Result<[Option<f64>; 2]> {
    let report: Value = serde_json::from_str(printed)?;
    let speeds = ["/prefill_tps", "/decode_tps"].map(|field| number(&report, field).ok());
    eprintln!("  hf2q on {}: {:.1?}", report["device"], Vec::from_iter(speeds.iter().flatten()));
    Ok(speeds)
}

/// The median speed of each of `llama-bench`'s tests.
fn peer_speeds(printed: &str) -> Result<[Option<f64>; 2]> {
    let tests: Vec<Value> = serde_json::from_str(printed)?;
    let speeds = ["n_prompt", "n_gen"].map(|length| {
        let test = tests.iter().find(|test| test[length] != 0)?;
        Some(spread(test["samples_ts"].as_array()?.iter().filter_map(Value::as_f64))?[1])
    });
    let first = tests.first().ok_or("llama-bench ran no test")?;
    let processor = &first[if first["n_gpu_layers"] == 0 { "cpu_info" } else { "gpu_info" }];
    eprintln!("  llama.cpp on {processor}: {:.1?}", Vec::from_iter(speeds.iter().flatten()));
    Ok(speeds)
}

/// `llama-batched-bench` prints a line for each run.
fn batched_speeds(printed: &str) -> Result<[Option<f64>; 2]> {
    let speeds =
        printed.lines().filter_map(|line| number(&serde_json::from_str(line).ok()?, "/speed_tg").ok());
    Ok([None, Some(spread(speeds).ok_or("llama-batched-bench ran no test")?[1])])
}

fn print_table(rounds: &[Round], decimals: usize) {
    println!("{:<18} {:>10} {:>10} {:>7}  range", "", "hf2q", "llama.cpp", "ratio");
    for (index, name) in MEASURES.iter().enumerate() {
        let pairs = || rounds.iter().filter_map(|[ours, theirs]| ours[index].zip(theirs[index]));
        let ours = spread(pairs().map(|pair| pair.0));
        let theirs = spread(pairs().map(|pair| pair.1));
        let ratios = spread(pairs().map(|(ours, theirs)| ours / theirs));
        if let (Some([_, ours, _]), Some([_, theirs, _]), Some([low, ratio, high])) = (ours, theirs, ratios) {
            println!(
                "{name:<18} {ours:>10.decimals$} {theirs:>10.decimals$} {ratio:>6.2}×  {low:.2} to {high:.2}"
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{batched_speeds, peer_speeds};

    #[test]
    fn each_of_the_peers_tests_gives_its_own_median() {
        let tests = json!([
            { "n_prompt": 512, "n_gen": 0, "samples_ts": [90.0, 10.0, 80.0] },
            { "n_prompt": 0, "n_gen": 128, "samples_ts": [20.0, 22.0] },
        ]);
        assert_eq!(peer_speeds(&tests.to_string()).unwrap(), [Some(80.0), Some(21.0)]);
        assert_eq!(peer_speeds(&json!([tests[0]]).to_string()).unwrap(), [Some(80.0), None]);
        assert_eq!(
            batched_speeds("{\"speed_tg\": 30.0}\n{\"speed_tg\": 40.0}\n\n").unwrap(),
            [None, Some(35.0)]
        );
        assert!(batched_speeds("\n").is_err());
    }
}
