//! Alternates `hf2q bench` and `llama-bench` on one file, and prints the ratios.

use std::io::Read;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;
use wait4::Wait4;

use crate::peers::{LARGE_MODEL, Peers};
use crate::process::{Run, number};
use crate::{Result, workspace};

/// Measure speed and peak memory as ratios to llama.cpp. Run it on a quiet machine
#[derive(clap::Args)]
pub struct Args {
    /// A GGUF file [default: SmolLM2-1.7B-Instruct in q4_k_m]
    model: Option<PathBuf>,

    /// Run both on the GPU, which takes a GPU build of the peer in --llama-bench
    #[arg(long, requires = "llama_bench")]
    gpu: bool,

    /// Threads for both [default: every core]
    #[arg(long, short)]
    threads: Option<usize>,

    /// Tokens of prompt
    #[arg(short, default_value_t = 512)]
    prompt: usize,

    /// Tokens to decode
    #[arg(short = 'n', default_value_t = 128)]
    decode: usize,

    /// Tokens already in the state
    #[arg(short, default_value_t = 0)]
    depth: usize,

    /// Timed runs of each test in a round
    #[arg(short, default_value_t = 2)]
    repeats: usize,

    /// How often the two take turns
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,

    /// Measure this binary, and build none
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,

    /// The peer's benchmark [default: the one among the peers]
    #[arg(long, value_name = "FILE")]
    llama_bench: Option<PathBuf>,

    #[command(flatten)]
    peers: Peers,
}

const MEASURES: [&str; 3] = ["prefill, tokens/s", "decode, tokens/s", "peak memory, MB"];

/// One side's round, in the order of [`MEASURES`]. A test that was left out has no figure.
type Figures = [Option<f64>; 3];

pub fn run(args: &Args) -> Result<()> {
    let binary = args.binary.clone().map_or_else(workspace::build_product, Ok)?;
    let scratch = tempfile::tempdir()?;
    let model =
        args.model.clone().unwrap_or_else(|| scratch.path().join(format!("{LARGE_MODEL}-q4_k_m.gguf")));
    if args.model.is_none() {
        args.peers.install(&["models"])?;
        let checkpoint = args.peers.checkpoint(LARGE_MODEL);
        Command::new(&binary)
            .arg("convert")
            .arg(checkpoint)
            .args(["--quant", "q4_k_m", "-o"])
            .arg(&model)
            .captured()?;
    }
    let mut peer = match &args.llama_bench {
        Some(path) => Command::new(path),
        None => args.peers.install(&["llama"]).map(|()| args.peers.llama("llama-bench"))?,
    };
    let threads = args.threads.unwrap_or(std::thread::available_parallelism()?.get());
    let flags =
        [("-t", threads), ("-p", args.prompt), ("-n", args.decode), ("-d", args.depth), ("-r", args.repeats)];
    let flags = flags.map(|(flag, value)| [flag.to_owned(), value.to_string()]).concat();
    let (device, gpu_layers) = if args.gpu { ("gpu", "999") } else { ("cpu", "0") };
    peer.arg("-m").arg(&model).args(&flags).args(["-o", "json", "-ngl", gpu_layers]);
    let mut product = Command::new(&binary);
    product.arg("bench").arg(&model).args(&flags).args(["--json", "--kv-type", "f16", "--device", device]);

    let mut rounds: Vec<[Figures; 2]> = Vec::new();
    for round in 1..=args.rounds {
        eprintln!("round {round} of {}", args.rounds);
        let (ours, our_memory) = measured(&mut product)?;
        let (theirs, their_memory) = measured(&mut peer)?;
        if round == 1 {
            let processor = &theirs[0][if args.gpu { "gpu_info" } else { "cpu_info" }];
            println!(
                "{} on {processor}; hf2q uses {}",
                model.file_name().unwrap_or_default().display(),
                ours["device"]
            );
        }
        rounds.push([
            [number(&ours, "/prefill_tps").ok(), number(&ours, "/decode_tps").ok(), Some(our_memory)],
            [peer_speed(&theirs, "n_prompt"), peer_speed(&theirs, "n_gen"), Some(their_memory)],
        ]);
    }
    print_table(&rounds);
    Ok(())
}

/// The JSON that a command prints, and its peak resident memory in MB.
pub fn measured(command: &mut Command) -> Result<(Value, f64)> {
    let mut log = tempfile::NamedTempFile::new()?;
    let spawned = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log.reopen()?).spawn();
    let mut child = spawned.map_err(|error| format!("{command:?} did not start: {error}"))?;
    let mut printed = Vec::new();
    child.stdout.take().ok_or("standard output was not piped")?.read_to_end(&mut printed)?;
    let ended = child.wait4()?;
    if !ended.status.success() {
        return Err(
            format!("{command:?} failed, {}\n{}", ended.status, std::io::read_to_string(&mut log)?).into()
        );
    }
    Ok((serde_json::from_slice(&printed)?, ended.rusage.maxrss as f64 / 1e6))
}

/// The median speed of the test in which `length` is not 0.
fn peer_speed(tests: &Value, length: &str) -> Option<f64> {
    let test = tests.as_array()?.iter().find(|test| test[length] != 0)?;
    Some(spread(test["samples_ts"].as_array()?.iter().filter_map(Value::as_f64))?[1])
}

/// The lowest, the median and the highest.
pub fn spread(values: impl Iterator<Item = f64>) -> Option<[f64; 3]> {
    let mut sorted: Vec<f64> = values.collect();
    sorted.sort_by(f64::total_cmp);
    let last = sorted.len().checked_sub(1)?;
    Some([sorted[0], (sorted[last / 2] + sorted[last.div_ceil(2)]) / 2.0, sorted[last]])
}

fn print_table(rounds: &[[Figures; 2]]) {
    println!("{:<18} {:>10} {:>10} {:>7}  range", "", "hf2q", "llama.cpp", "ratio");
    for (index, name) in MEASURES.iter().enumerate() {
        let pairs = || rounds.iter().filter_map(|[ours, theirs]| ours[index].zip(theirs[index]));
        let ours = spread(pairs().map(|pair| pair.0));
        let theirs = spread(pairs().map(|pair| pair.1));
        let ratios = spread(pairs().map(|(ours, theirs)| ours / theirs));
        if let (Some([_, ours, _]), Some([_, theirs, _]), Some([low, ratio, high])) = (ours, theirs, ratios) {
            println!("{name:<18} {ours:>10.1} {theirs:>10.1} {ratio:>6.2}×  {low:.2} to {high:.2}");
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::peer_speed;

    #[test]
    fn each_of_the_peers_tests_gives_its_own_median() {
        let tests = json!([
            { "n_prompt": 512, "n_gen": 0, "samples_ts": [90.0, 10.0, 80.0] },
            { "n_prompt": 0, "n_gen": 128, "samples_ts": [20.0, 22.0] },
        ]);
        assert_eq!([peer_speed(&tests, "n_prompt"), peer_speed(&tests, "n_gen")], [Some(80.0), Some(21.0)]);
        assert_eq!(peer_speed(&json!([tests[0]]), "n_gen"), None);
    }
}
