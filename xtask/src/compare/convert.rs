//! Alternates `hf2q convert` and llama.cpp's tools on one checkpoint, and prints times and peak memory.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use serde_json::{Map, Value, json};

use super::{Contest, spread, usage};
use crate::Result;
use crate::peers::LARGE_MODEL;
use crate::process::Run;

const WEIGHTS: &str = "model.safetensors";
const LAYER: &str = "model.layers.";
/// How many times as many layers the deep checkpoint has.
const DEEPER: u64 = 10;
/// About four chunks of 512 tokens.
const CORPUS_CHARACTERS: usize = 9000;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Measure {
    /// Against convert_hf_to_gguf.py and llama-quantize
    Speed,
    /// Of a checkpoint with ten times the layers, which takes 10 GB of disk
    Memory,
    /// Against llama-imatrix
    Imatrix,
}

/// Measure conversion's speed and peak memory, and calibration's speed. Run it on a quiet machine
#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: all]
    only: Vec<Measure>,

    /// The name of a Llama checkpoint among the peers' models
    #[arg(long, default_value = LARGE_MODEL)]
    model: String,

    #[arg(long, default_value = "q4_k_m")]
    quant: String,

    #[command(flatten)]
    contest: Contest,
}

struct Bench<'a> {
    args: &'a Args,
    binary: PathBuf,
    checkpoint: PathBuf,
    scratch: &'a Path,
    threads: String,
}

pub fn run(args: &Args) -> Result<()> {
    args.contest.peers.install(&[])?;
    let scratch = tempfile::tempdir_in(args.contest.peers.folder())?;
    let bench = Bench {
        args,
        binary: args.contest.binary()?,
        checkpoint: args.contest.peers.checkpoint(&args.model),
        scratch: scratch.path(),
        threads: std::thread::available_parallelism()?.to_string(),
    };
    let (_, peak) = bench.convert(&bench.checkpoint, &args.quant, &[])?;
    println!("{} to {} on {} threads: peak memory {peak:.0} MB", args.model, args.quant, bench.threads);
    let is_wanted = |measure| args.only.is_empty() || args.only.contains(&measure);
    is_wanted(Measure::Speed).then(|| bench.speed()).transpose()?;
    is_wanted(Measure::Imatrix).then(|| bench.imatrix()).transpose()?;
    is_wanted(Measure::Memory).then(|| bench.memory()).transpose().map(drop)
}

fn seconds(command: &mut Command) -> Result<f64> {
    let start = Instant::now();
    command.captured()?;
    Ok(start.elapsed().as_secs_f64())
}

impl Bench<'_> {
    /// Seconds, and peak resident MB.
    fn convert(&self, checkpoint: &Path, preset: &str, flags: &[&Path]) -> Result<(f64, f64)> {
        let output = self.scratch.join("ours.gguf");
        let mut convert = Command::new(&self.binary);
        convert
            .arg("convert")
            .arg(checkpoint)
            .args(["--json", "--quant", preset, "-o"])
            .arg(&output)
            .args(flags);
        let start = Instant::now();
        let peak = usage::measure(&mut convert)?.megabytes;
        let seconds = start.elapsed().as_secs_f64();
        std::fs::remove_file(output)?;
        Ok((seconds, peak))
    }

    fn peer_converter(&self, wide: &Path) -> Command {
        let mut converter = self
            .args
            .contest
            .peers
            .python(self.args.contest.peers.llama_source().join("convert_hf_to_gguf.py"));
        converter.arg(&self.checkpoint).arg("--outfile").arg(wide);
        converter
    }

    fn speed(&self) -> Result<()> {
        let [wide, narrow] = ["wide.gguf", "narrow.gguf"].map(|name| self.scratch.join(name));
        let mut quantizer = self.args.contest.peers.llama("llama-quantize");
        quantizer.args([&wide, &narrow]).args([&self.args.quant, &self.threads]);
        self.alternate("conversion", || {
            // The peer's long turn may have pushed the weights out of the page cache. Ours leaves them in.
            std::io::copy(&mut std::fs::File::open(self.checkpoint.join(WEIGHTS))?, &mut std::io::sink())?;
            let (ours, _) = self.convert(&self.checkpoint, &self.args.quant, &[])?;
            let theirs = seconds(&mut self.peer_converter(&wide))? + seconds(&mut quantizer)?;
            // Or else their writing to disk would go on into our next turn.
            [&wide, &narrow].into_iter().try_for_each(std::fs::remove_file)?;
            Ok([ours, theirs])
        })
    }

    /// Our time is that of a whole conversion to q8_0. The peer's is that of `llama-imatrix` alone.
    fn imatrix(&self) -> Result<()> {
        let [wide, corpus, matrix] =
            ["wide.gguf", "corpus.txt", "imatrix.gguf"].map(|name| self.scratch.join(name));
        let text = std::fs::read_to_string(self.args.contest.peers.llama_source().join("docs/build.md"))?;
        std::fs::write(&corpus, text.chars().take(CORPUS_CHARACTERS).collect::<String>())?;
        self.peer_converter(&wide).captured()?;
        std::fs::File::open(&wide)?.sync_all()?;
        let mut peer = self.args.contest.peers.llama("llama-imatrix");
        peer.args(["--no-ppl", "-t", &self.threads, "-m"])
            .arg(&wide)
            .arg("-f")
            .arg(&corpus)
            .arg("-o")
            .arg(&matrix);
        let flags = [Path::new("--imatrix-corpus"), &corpus, Path::new("--imatrix-out"), &matrix];
        self.alternate("importance matrix", || {
            Ok([self.convert(&self.checkpoint, "q8_0", &flags)?.0, seconds(&mut peer)?])
        })?;
        Ok(std::fs::remove_file(wide)?)
    }

    fn memory(&self) -> Result<()> {
        let deep = self.scratch.join("deep");
        deepen(&self.checkpoint, &deep)?;
        let (seconds, peak) = self.convert(&deep, &self.args.quant, &[])?;
        println!("with {DEEPER} times the layers, all zeros: peak memory {peak:.0} MB, in {seconds:.0} s");
        Ok(())
    }

    /// `round` gives our seconds and the peer's.
    fn alternate(&self, name: &str, mut round: impl FnMut() -> Result<[f64; 2]>) -> Result<()> {
        let rounds = (0..self.args.contest.rounds).map(|_| round()).collect::<Result<Vec<_>>>()?;
        let of = |figure: fn(&[f64; 2]) -> f64| spread(rounds.iter().map(figure)).ok_or("there was no round");
        let [_, ours, _] = of(|pair| pair[0])?;
        let [_, theirs, _] = of(|pair| pair[1])?;
        let [low, ratio, high] = of(|[ours, theirs]| theirs / ours)?;
        println!(
            "{name}: hf2q {ours:.2} s, llama.cpp {theirs:.2} s, {ratio:.2}× as fast ({low:.2} to {high:.2})"
        );
        Ok(())
    }
}

/// A copy of an unsharded checkpoint with its layers repeated. The weights are a hole, which takes no disk.
fn deepen(checkpoint: &Path, deep: &Path) -> Result<()> {
    std::fs::create_dir(deep)?;
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        std::fs::copy(checkpoint.join(name), deep.join(name))?;
    }
    let mut config: Value = serde_json::from_slice(&std::fs::read(checkpoint.join("config.json"))?)?;
    let layers = config["num_hidden_layers"].as_u64().ok_or("the config counts no layers")?;
    config["num_hidden_layers"] = (layers * DEEPER).into();
    std::fs::write(deep.join("config.json"), config.to_string())?;

    let mut weights = std::fs::File::open(checkpoint.join(WEIGHTS))?;
    let mut length = [0; 8];
    weights.read_exact(&mut length)?;
    let tensors: Map<String, Value> = serde_json::from_reader(weights.take(u64::from_le_bytes(length)))?;
    let mut header = Map::new();
    let mut end = 0;
    for (copy, (name, tensor)) in (0..DEEPER).flat_map(|copy| tensors.iter().map(move |entry| (copy, entry)))
    {
        let name = match name.strip_prefix(LAYER).and_then(|rest| rest.split_once('.')) {
            Some((layer, rest)) => format!("{LAYER}{}.{rest}", layer.parse::<u64>()? + copy * layers),
            None if copy == 0 && name != "__metadata__" => name.clone(),
            None => continue,
        };
        let [from, to]: [u64; 2] = serde_json::from_value(tensor["data_offsets"].clone())?;
        let offsets = [end, end + to - from];
        header.insert(
            name,
            json!({ "dtype": tensor["dtype"], "shape": tensor["shape"], "data_offsets": offsets }),
        );
        end = offsets[1];
    }
    let header = serde_json::to_vec(&header)?;
    let mut file = std::fs::File::create(deep.join(WEIGHTS))?;
    file.write_all(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;
    Ok(file.set_len((length.len() + header.len()) as u64 + end)?)
}
