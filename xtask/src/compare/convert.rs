//! Alternates `hf2q convert` and the peers' tools on one checkpoint, and prints times and peak memory.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use serde_json::{Map, Value, json};

use super::{Contest, spread, usage};
use crate::Result;
use crate::peers::{LARGE_MODEL, Peers};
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
    /// Each family of presets, MLX and each kind of source, on the first layers
    Jobs,
}

/// Which of the table's jobs to time, and on how much of the checkpoint.
#[derive(clap::Args)]
pub struct JobChoice {
    /// How many of the checkpoint's layers the jobs convert
    #[arg(long, default_value_t = 1)]
    pub layers: u32,

    /// Only the jobs with this in their names; repeat it for more
    #[arg(long = "job", value_name = "TEXT")]
    pub names: Vec<String>,

    /// Count the processor's time and not the clock's, for a busy machine
    #[arg(long)]
    pub cpu_time: bool,
}

/// One job of the table.
#[derive(serde::Deserialize)]
pub struct JobRow {
    pub name: String,
    pub peer: String,
    /// Our speed and the peer's in each round, in millions of weights a second.
    pub rounds: Vec<[f64; 2]>,
}

impl JobRow {
    pub fn speed(&self) -> f64 {
        self.median(|[ours, _]| *ours)
    }

    pub fn ratio(&self) -> f64 {
        self.median(|[ours, theirs]| ours / theirs)
    }

    fn median(&self, figure: fn(&[f64; 2]) -> f64) -> f64 {
        spread(self.rounds.iter().map(figure)).map_or(f64::NAN, |[_, median, _]| median)
    }
}

/// Times the chosen jobs, and shows each as it ends. All take a few minutes for each layer and round.
pub fn jobs(
    peers: &Peers,
    binary: &Path,
    checkpoint: &Path,
    choice: &JobChoice,
    rounds: u32,
    mut show: impl FnMut(&JobRow),
) -> Result<Vec<JobRow>> {
    let mut script = peers.python_with_converter("speed/convert_speed.py");
    script.arg(peers.folder()).args([binary, checkpoint]).env("HF_HUB_OFFLINE", "1");
    script.args([format!("--layers={}", choice.layers), format!("--rounds={rounds}")]);
    script.args(choice.names.iter().map(|name| format!("--job={name}")));
    script.args(choice.cpu_time.then_some("--cpu-time"));
    let mut log = tempfile::NamedTempFile::new()?;
    let mut child = script.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log.reopen()?).spawn()?;
    let mut rows = Vec::new();
    for line in BufReader::new(child.stdout.take().ok_or("standard output was not piped")?).lines() {
        let row = serde_json::from_str(&line?)?;
        show(&row);
        rows.push(row);
    }
    if !child.wait()?.success() {
        return Err(format!("{script:?} failed\n{}", std::io::read_to_string(&mut log)?).into());
    }
    Ok(rows)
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
    jobs: JobChoice,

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
    if args.only != [Measure::Jobs] {
        let (_, peak) = bench.convert(&bench.checkpoint, &args.quant, &[])?;
        println!("{} to {} on {} threads: peak memory {peak:.0} MB", args.model, args.quant, bench.threads);
    }
    let is_wanted = |measure| args.only.is_empty() || args.only.contains(&measure);
    is_wanted(Measure::Speed).then(|| bench.speed()).transpose()?;
    is_wanted(Measure::Imatrix).then(|| bench.imatrix()).transpose()?;
    is_wanted(Measure::Jobs).then(|| bench.jobs()).transpose()?;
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

    fn jobs(&self) -> Result<()> {
        let Args { jobs: choice, contest, .. } = self.args;
        println!("{:<36} {:>8} {:>7}  against", "millions of weights a second", "hf2q", "ratio");
        let show = |row: &JobRow| {
            println!("{:<36} {:>8.1} {:>6.2}×  {}", row.name, row.speed(), row.ratio(), row.peer)
        };
        let rows = jobs(&contest.peers, &self.binary, &self.checkpoint, choice, contest.rounds, show)?;
        if rows.is_empty() { Err("no job has such a name".into()) } else { Ok(()) }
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
