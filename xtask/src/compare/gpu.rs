//! The table of the work that users bring to a GPU, beside llama.cpp at its best settings for each row.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::cells::{self, Cell};
use super::trial::our_figures;
use super::{Contest, spread};
use crate::Result;
use crate::process::{Run, number};

/// Measure long prompts, deep contexts, block types and serving on a GPU, and name the worst cell
#[derive(clap::Args)]
pub struct Args {
    /// Only the rows whose names contain one of these, such as Llama, iq4_xs, "depth 0" or serving
    only: Vec<String>,

    /// A GPU build's llama-bench, with llama-server beside the first. With several builds, such as one with
    /// GGML_CUDA_FORCE_CUBLAS, each cell takes the fastest
    #[arg(long, value_name = "FILE", required = true)]
    llama_bench: Vec<PathBuf>,

    /// The folder with each shape's config, as NAME.json [default: ../shared/families/configs]
    #[arg(long, value_name = "DIR")]
    configs: Option<PathBuf>,

    /// Keep the converted models here, and use those that are there. All of them take 150 GB
    #[arg(long, value_name = "DIR")]
    models: Option<PathBuf>,

    #[command(flatten)]
    contest: Contest,
}

const DENSE: &str = "Llama-3.1-8B";
const MIXTURE: &str = "Qwen3.5-35B-A3B";
const SHAPES: [&str; 4] = [DENSE, "Qwen3.5-27B", MIXTURE, "Gemma-4-26B-A4B"];
/// Each depth, with the prompt that is read there.
const DEPTHS: [(usize, usize); 3] = [(0, 8192), (32_768, 2048), (100_000, 2048)];
const PRESETS: [&str; 8] = ["q8_0", "q6_k", "q5_k_m", "q4_0", "iq4_xs", "iq3_s", "iq2_xs", "bf16"];
const PRESET_PROMPT: usize = 512;
const MICRO_BATCHES: [usize; 2] = [2048, 4096];
const DECODED: usize = 64;
const REPEATS: usize = 2;
/// The least ratio that is wanted of each prefill and each decode, and of their geometric means over the shapes.
const BARS: [f64; 2] = [1.0, 1.2];
const MEAN_BARS: [f64; 2] = [1.3, 1.5];
const TESTS: [&str; 2] = ["prefill", "decode"];

/// One file at one depth, which gives a cell for each of [`TESTS`].
struct Row {
    shape: &'static str,
    preset: &'static str,
    depth: usize,
    prompt: usize,
}

impl Row {
    fn name(&self) -> String {
        format!("{} {}, depth {}", self.shape, self.preset, self.depth)
    }
}

/// The rows of each file.
fn table() -> Vec<Vec<Row>> {
    let at_depths =
        |shape| DEPTHS.map(|(depth, prompt)| Row { shape, preset: "q4_k_m", depth, prompt }).into();
    let in_preset = |shape, preset| vec![Row { shape, preset, depth: 0, prompt: PRESET_PROMPT }];
    let mut files: Vec<Vec<Row>> = SHAPES.map(at_depths).into();
    files.extend(PRESETS.map(|preset| in_preset(DENSE, preset)));
    files.push(in_preset(MIXTURE, "mxfp4_moe"));
    files
}

/// A way to run the peer.
#[derive(Clone, Copy)]
struct Setting<'a> {
    program: &'a Path,
    micro_batch: usize,
}

pub fn run(args: &Args) -> Result<()> {
    let binary = args.contest.binary()?;
    let scratch = tempfile::tempdir()?;
    let folder = args.models.as_deref().unwrap_or(scratch.path());
    cells::print_head();
    let mut cells = Vec::new();
    let mut of_shapes = [Vec::new(), Vec::new()];
    for mut rows in table() {
        rows.retain(|row| args.wants(&row.name()));
        let Some(first) = rows.first() else { continue };
        let model = args.convert(&binary, first, folder)?;
        let mut settings = args.settings(first);
        for row in &rows {
            let measured = args.measure(&binary, &model, row, &mut settings)?;
            if row.preset == "q4_k_m" {
                for (ratios, cell) in of_shapes.iter_mut().zip(&measured) {
                    ratios.push(cell.ratio());
                }
            }
            cells.extend(measured);
        }
        if args.models.is_none() {
            std::fs::remove_file(model)?;
        }
    }
    if args.wants("serving") {
        cells.extend(args.serving(&binary, folder)?);
    }

    for ((test, ratios), bar) in TESTS.iter().zip(&of_shapes).zip(MEAN_BARS) {
        if let Some(mean) = geometric_mean(ratios) {
            println!("geometric mean of {} {test}s in q4_k_m: {mean:.2}×, for a bar of {bar}", ratios.len());
        }
    }
    cells::print_worst(&cells)
}

impl Args {
    fn wants(&self, name: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|part| name.contains(part))
    }

    fn configs(&self) -> PathBuf {
        self.configs.clone().unwrap_or_else(super::shared_configs)
    }

    fn convert(&self, binary: &Path, Row { shape, preset, .. }: &Row, folder: &Path) -> Result<PathBuf> {
        let model = folder.join(format!("{shape}-{preset}.gguf"));
        if !model.exists() {
            super::random_model(binary, &self.configs().join(format!("{shape}.json")), preset, None, &model)?;
        }
        Ok(model)
    }

    /// Each build, with the micro-batches that differ on this row's prompt.
    fn settings(&self, row: &Row) -> Vec<(&Path, Vec<usize>)> {
        let mut sizes = MICRO_BATCHES.map(|size| size.min(row.prompt)).to_vec();
        sizes.dedup();
        self.llama_bench.iter().map(|program| (program.as_path(), sizes.clone())).collect()
    }

    /// The first round tries all of the peer's `settings`, and leaves only the one with the fastest prefill.
    fn measure(
        &self,
        binary: &Path,
        model: &Path,
        row: &Row,
        settings: &mut Vec<(&Path, Vec<usize>)>,
    ) -> Result<[Cell; 2]> {
        let flags = format!("-p {} -n {DECODED} -d {} -r {REPEATS}", row.prompt, row.depth);
        let bars = if row.preset == "bf16" { [BARS[0]; 2] } else { BARS };
        let mut cells = [0, 1].map(|test| Cell {
            name: format!("{}, {}", row.name(), TESTS[test]),
            rounds: Vec::new(),
            bar: bars[test],
        });
        let mut note = String::new();
        for _ in 0..self.contest.rounds {
            let mut ours = Command::new(binary);
            ours.arg("bench").arg(model).args(flags.split(' '));
            let ours = our_figures(&ours.args(["--kv-type", "f16", "--device", "gpu", "--json"]).text()?)?;
            let ours = [ours.prefill, ours.decode];

            let mut samples = Vec::new();
            for (program, micro_batches) in settings.iter() {
                samples.extend(peer_samples(program, micro_batches, model, &flags)?);
            }
            let [prefill, decode] = [0, 1].map(|test| fastest(&samples, test));
            let (prefill, decode) = prefill.zip(decode).ok_or("llama-bench left a test out")?;
            let Setting { program, micro_batch } = prefill.setting;
            *settings = vec![(program, vec![micro_batch])];
            note = format!("{} -ub {micro_batch}", program.display());
            for ((cell, ours), theirs) in cells.iter_mut().zip(ours).zip([prefill, decode]) {
                cell.rounds.push([ours.ok_or("hf2q bench left a test out")?, theirs.speed]);
            }
        }
        cells[0].print(&note);
        cells[1].print("");
        Ok(cells)
    }

    fn serving(&self, binary: &Path, folder: &Path) -> Result<Vec<Cell>> {
        let mut script = cells::script("speed.gpu_serving_speed");
        script.arg(binary).arg(self.llama_bench[0].with_file_name("llama-server")).arg(self.configs());
        cells::of_script(script.arg(folder).arg(self.contest.rounds.to_string()))
    }
}

/// The peer's median speed in one of [`TESTS`].
struct Sample<'a> {
    setting: Setting<'a>,
    test: usize,
    speed: f64,
}

fn peer_samples<'a>(
    program: &'a Path,
    micro_batches: &[usize],
    model: &Path,
    flags: &str,
) -> Result<Vec<Sample<'a>>> {
    let sizes: Vec<String> = micro_batches.iter().map(usize::to_string).collect();
    let mut peer = Command::new(program);
    peer.arg("-m").arg(model).args(flags.split(' ')).args(["-ub", &sizes.join(",")]);
    peer.args(["-b", "4096", "-fa", "1", "-ngl", "999", "-o", "json"]);
    samples_of(program, &peer.json()?)
}

fn samples_of<'a>(program: &'a Path, printed: &Value) -> Result<Vec<Sample<'a>>> {
    let sample = |test: &Value| {
        if test["gpu_info"] == "" {
            return Err(format!("{} finds no GPU: give a GPU build's", program.display()).into());
        }
        let speeds: Vec<f64> = serde_json::from_value(test["samples_ts"].clone())?;
        Ok(Sample {
            setting: Setting { program, micro_batch: number(test, "/n_ubatch")? as usize },
            test: usize::from(test["n_prompt"] == 0),
            speed: spread(speeds.into_iter()).ok_or("a test has no samples")?[1],
        })
    };
    printed.as_array().ok_or("llama-bench printed no list")?.iter().map(sample).collect()
}

fn fastest<'s, 'a>(samples: &'s [Sample<'a>], test: usize) -> Option<&'s Sample<'a>> {
    samples.iter().filter(|sample| sample.test == test).max_by(|a, b| a.speed.total_cmp(&b.speed))
}

fn geometric_mean(ratios: &[f64]) -> Option<f64> {
    let logs: f64 = ratios.iter().map(|ratio| ratio.ln()).sum();
    (!ratios.is_empty()).then(|| (logs / ratios.len() as f64).exp())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_test_takes_the_peers_fastest_setting() {
        let printed = json!([
            { "n_prompt": 8192, "n_ubatch": 2048, "samples_ts": [90.0, 110.0] },
            { "n_prompt": 0, "n_ubatch": 2048, "samples_ts": [21.0] },
            { "n_prompt": 8192, "n_ubatch": 4096, "samples_ts": [105.0, 105.0] },
            { "n_prompt": 0, "n_ubatch": 4096, "samples_ts": [20.0] },
        ]);
        let samples = samples_of(Path::new("llama-bench"), &printed).unwrap();
        let best =
            [0, 1].map(|test| fastest(&samples, test).map(|best| (best.setting.micro_batch, best.speed)));
        assert_eq!(best, [Some((4096, 105.0)), Some((2048, 21.0))]);
        let on_a_cpu = json!([{ "n_prompt": 0, "n_ubatch": 2048, "samples_ts": [2.0], "gpu_info": "" }]);
        assert!(samples_of(Path::new("llama-bench"), &on_a_cpu).is_err());
    }

    #[test]
    fn the_worst_cell_is_the_furthest_below_its_own_bar() {
        let cell = |name: &str, ratio, bar| Cell { name: name.to_owned(), rounds: vec![[ratio, 1.0]], bar };
        let cells = [cell("lowest", 0.95, 1.0), cell("worst", 1.05, 1.2), cell("best", 2.0, 1.0)];
        assert_eq!(cells::worst(&cells).unwrap().name, "worst");
        assert_eq!([geometric_mean(&[]), geometric_mean(&[0.5, 2.0])], [None, Some(1.0)]);
    }
}
