//! Comparisons with llama.cpp, in which the two sides take turns on one file.

pub mod all;
mod cells;
pub mod convert;
pub mod gpu;
pub mod images;
pub mod mixture;
pub mod pool;
pub mod quality;
pub mod serve;
pub mod speed;
mod trial;
mod usage;

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::peers::{LARGE_MODEL, Peers};
use crate::process::Run;
use crate::{Result, workspace};

/// The flags that every comparison takes.
#[derive(clap::Args)]
pub struct Contest {
    /// How often the two sides take turns
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    pub rounds: u32,

    /// Measure this binary, and build none
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,

    #[command(flatten)]
    pub peers: Peers,
}

impl Contest {
    pub fn binary(&self) -> Result<PathBuf> {
        self.binary.clone().map_or_else(workspace::build_product, Ok)
    }

    /// Converts the large checkpoint into `folder`.
    pub fn large_model(&self, binary: &Path, preset: &str, folder: &Path) -> Result<PathBuf> {
        self.peers.install(&["models"])?;
        let model = folder.join(format!("{LARGE_MODEL}-{preset}.gguf"));
        let mut convert = Command::new(binary);
        convert.arg("convert").arg(self.peers.checkpoint(LARGE_MODEL));
        convert.args(["--quant", preset, "-o"]).arg(&model).captured()?;
        Ok(model)
    }
}

/// Writes a model with the shape of a config or checkpoint, and random weights.
fn random_model(
    binary: &Path,
    shape: &Path,
    preset: &str,
    layers: Option<usize>,
    model: &Path,
) -> Result<()> {
    let mut convert = Command::new(binary);
    convert.arg("convert").arg(shape).args(["--random-weights", "--text-only", "--quant", preset]);
    convert.args(layers.map(|layers| format!("--layers={layers}"))).arg("-o").arg(model).succeeds()
}

/// The folder with each published shape's config.
fn shared_configs() -> PathBuf {
    workspace::root().with_file_name("shared").join("families/configs")
}

/// The lowest, the median and the highest.
pub fn spread(values: impl Iterator<Item = f64>) -> Option<[f64; 3]> {
    let mut sorted: Vec<f64> = values.collect();
    sorted.sort_by(f64::total_cmp);
    let last = sorted.len().checked_sub(1)?;
    Some([sorted[0], (sorted[last / 2] + sorted[last.div_ceil(2)]) / 2.0, sorted[last]])
}
