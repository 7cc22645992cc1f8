//! Alternates hf2q's and the peers' command lines on one file, and reads their figures.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::spread;
use super::usage::{self, DeviceMemory};
use crate::Result;
use crate::process::number;

/// `llama-batched-bench` always reads a prompt.
const LEAST_BATCHED_DEPTH: usize = 32;

#[derive(Clone, Copy)]
pub struct Lengths {
    pub prompt: usize,
    pub decode: usize,
    pub depth: usize,
    pub repeats: usize,
}

#[derive(Clone, Copy)]
pub enum Work {
    Bench(Lengths),
    /// Decoding alone, of so many sequences together.
    Sequences(usize, Lengths),
    /// From the start to the first token of a short prompt.
    FirstToken,
}

/// One engine's turn. A test that was left out has no figure.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Figures {
    pub prefill: Option<f64>,
    pub decode: Option<f64>,
    pub bandwidth_share: Option<f64>,
    pub first_token_ms: Option<f64>,
    pub megabytes: Option<f64>,
    pub device_megabytes: Option<f64>,
}

pub struct Round {
    pub ours: Figures,
    pub llama: Figures,
    /// Empty unless ik_llama.cpp took part.
    pub ik: Figures,
}

/// The flag that brings in the second peer.
#[derive(clap::Args)]
pub struct IkBench {
    /// ik_llama.cpp's llama-bench, as a second peer. It runs with -rtr 1, and cannot time prefill at depth
    #[arg(long, value_name = "FILE")]
    pub ik_bench: Option<PathBuf>,
}

pub struct Trial<'a> {
    pub binary: &'a Path,
    /// llama.cpp's other programs are beside it.
    pub llama_bench: &'a Path,
    pub ik_bench: Option<&'a Path>,
    pub threads: usize,
    pub gpu: bool,
    pub isa: Option<&'a str>,
}

type Reader = fn(&str) -> Result<Figures>;

impl Trial<'_> {
    pub fn alternate(&self, model: &Path, work: Work, rounds: u32) -> Result<Vec<Round>> {
        let (read_ours, read_llama): (Reader, Reader) = match work {
            Work::Bench(_) => (our_figures, peer_figures),
            Work::Sequences(..) => (our_figures, batched_figures),
            Work::FirstToken => (|_| Ok(Figures::default()), |_| Ok(Figures::default())),
        };
        let round = |_| {
            let ours = self.turn(self.ours(model, work), work, read_ours)?;
            let llama = self.turn(self.llama(model, work), work, read_llama)?;
            let ik = match self.ik(model, work) {
                Some(command) => self.turn(command, work, peer_figures)?,
                None => Figures::default(),
            };
            Ok(Round { ours, llama, ik })
        };
        (0..rounds).map(round).collect()
    }

    fn turn(&self, mut command: Command, work: Work, read: Reader) -> Result<Figures> {
        let watch = self.gpu.then(DeviceMemory::watch).flatten();
        let usage = usage::measure(&mut command)?;
        Ok(Figures {
            first_token_ms: matches!(work, Work::FirstToken).then_some(1e3 * usage.first_output_seconds),
            megabytes: Some(usage.megabytes),
            device_megabytes: watch.and_then(DeviceMemory::peak_megabytes),
            ..read(&usage.printed)?
        })
    }

    fn ours(&self, model: &Path, work: Work) -> Command {
        let (subcommand, flags) = match work {
            Work::Bench(lengths) => ("bench", format!("{} --json", lengths.flags())),
            Work::Sequences(count, lengths) => {
                let lengths = Lengths { prompt: 0, depth: lengths.depth.max(LEAST_BATCHED_DEPTH), ..lengths };
                ("bench", format!("{} --sequences {count} --json", lengths.flags()))
            }
            Work::FirstToken => {
                ("generate", "--raw --prompt Hello --max-tokens 1 --temperature 0 --ctx 4096".to_owned())
            }
        };
        let mut ours = Command::new(self.binary);
        ours.arg(subcommand).arg(model).args(flags.split(' '));
        ours.args(["--threads", &self.threads.to_string(), "--kv-type", "f16"]);
        ours.args(["--device", if self.gpu { "gpu" } else { "cpu" }]);
        ours.args(self.isa.iter().flat_map(|isa| ["--isa", isa]));
        ours
    }

    fn llama(&self, model: &Path, work: Work) -> Command {
        match work {
            Work::Bench(lengths) => {
                self.peer(self.llama_bench, model, &format!("{} -o json", lengths.flags()))
            }
            Work::Sequences(count, Lengths { decode, depth, repeats, .. }) => {
                let depth = depth.max(LEAST_BATCHED_DEPTH);
                let context = count * (depth + decode);
                let runs = vec![count.to_string(); repeats].join(",");
                let flags =
                    format!("-npp {depth} -ntg {decode} -npl {runs} -c {context} --output-format jsonl");
                self.peer(&self.llama_bench.with_file_name("llama-batched-bench"), model, &flags)
            }
            Work::FirstToken => {
                let flags = "-no-cnv --no-display-prompt --no-warmup -p Hello -n 1 --temp 0 -c 4096";
                self.peer(&self.llama_bench.with_file_name("llama-completion"), model, flags)
            }
        }
    }

    /// Its `llama-bench` has no `-d`, but `-gp` times the decoding that follows a prompt.
    fn ik(&self, model: &Path, work: Work) -> Option<Command> {
        let Work::Bench(Lengths { prompt, decode, depth, repeats }) = work else { return None };
        let tests = match (depth, decode) {
            (0, _) => format!("-p {prompt} -n {decode}"),
            (_, 0) => return None,
            _ => format!("-p 0 -n 0 -gp {depth},{decode}"),
        };
        Some(self.peer(self.ik_bench?, model, &format!("{tests} -r {repeats} -rtr 1 -o json")))
    }

    fn peer(&self, program: &Path, model: &Path, flags: &str) -> Command {
        let mut peer = Command::new(program);
        peer.arg("-m").arg(model).args(flags.split(' '));
        peer.args(["-t", &self.threads.to_string(), "-ngl", if self.gpu { "999" } else { "0" }]);
        peer
    }
}

impl Lengths {
    fn flags(self) -> String {
        let Self { prompt, decode, depth, repeats } = self;
        format!("-p {prompt} -n {decode} -d {depth} -r {repeats}")
    }
}

pub fn our_figures(printed: &str) -> Result<Figures> {
    let report: Value = serde_json::from_str(printed)?;
    let [prefill, decode, bandwidth_share] =
        ["/prefill_tps", "/decode_tps", "/bandwidth_share"].map(|field| number(&report, field).ok());
    eprintln!("  hf2q on {}: {:.1?}", report["device"], Vec::from_iter([prefill, decode].iter().flatten()));
    Ok(Figures { prefill, decode, bandwidth_share, ..Figures::default() })
}

/// The median speed of each of `llama-bench`'s tests.
fn peer_figures(printed: &str) -> Result<Figures> {
    let tests: Vec<Value> = serde_json::from_str(printed)?;
    let [prefill, decode] = [false, true].map(|decodes| {
        let test = tests.iter().find(|test| (test["n_gen"] != 0) == decodes)?;
        Some(spread(test["samples_ts"].as_array()?.iter().filter_map(Value::as_f64))?[1])
    });
    let first = tests.first().ok_or("llama-bench ran no test")?;
    let processor = &first[if first["n_gpu_layers"] == 0 { "cpu_info" } else { "gpu_info" }];
    eprintln!("  llama-bench on {processor}: {:.1?}", Vec::from_iter([prefill, decode].iter().flatten()));
    Ok(Figures { prefill, decode, ..Figures::default() })
}

/// `llama-batched-bench` prints a line for each run.
fn batched_figures(printed: &str) -> Result<Figures> {
    let speeds =
        printed.lines().filter_map(|line| number(&serde_json::from_str(line).ok()?, "/speed_tg").ok());
    let [_, median, _] = spread(speeds).ok_or("llama-batched-bench ran no test")?;
    Ok(Figures { decode: Some(median), ..Figures::default() })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Figures, batched_figures, peer_figures};

    #[test]
    fn each_of_the_peers_tests_gives_its_own_median() {
        let speeds = |Figures { prefill, decode, .. }| [prefill, decode];
        let prefill = json!({ "n_prompt": 512, "n_gen": 0, "samples_ts": [90.0, 10.0, 80.0] });
        let decode = json!({ "n_prompt": 0, "n_gen": 128, "samples_ts": [20.0, 22.0] });
        let after_a_prompt = json!({ "n_prompt": 1024, "n_gen": 32, "samples_ts": [15.0] });
        let cases = [
            (json!([prefill, decode]), [Some(80.0), Some(21.0)]),
            (json!([prefill]), [Some(80.0), None]),
            (json!([after_a_prompt]), [None, Some(15.0)]),
        ];
        for (tests, want) in cases {
            assert_eq!(speeds(peer_figures(&tests.to_string()).unwrap()), want);
        }
        let batched = batched_figures("{\"speed_tg\": 30.0}\n{\"speed_tg\": 40.0}\n\n").unwrap();
        assert_eq!(speeds(batched), [None, Some(35.0)]);
        assert!(batched_figures("\n").is_err());
    }
}
