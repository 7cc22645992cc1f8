//! Checks the release binary against the real peers, on real models.

mod conversion;
mod embeddings;
mod encoders;
mod families;
mod gpu;
mod logits;
mod mlx;
mod perplexity;
mod serving;
mod sources;
mod text;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use tempfile::TempDir;

use crate::peers::Peers;
use crate::process::Run;
use crate::{Result, workspace};

/// A check prints what it measured, and fails if that misses its bar.
type Check = fn(&Context) -> Result<()>;

type Checks = &'static [(&'static str, Check)];

const GROUPS: &[Checks] = &[
    conversion::CHECKS,
    encoders::CHECKS,
    sources::CHECKS,
    mlx::CHECKS,
    logits::CHECKS,
    gpu::CHECKS,
    families::CHECKS,
    embeddings::CHECKS,
    perplexity::CHECKS,
    text::CHECKS,
    serving::CHECKS,
];

/// Check the product against llama.cpp, transformers, tokenizers and the OpenAI SDK
#[derive(clap::Args)]
pub struct Args {
    /// Run only the checks whose names contain one of these
    only: Vec<String>,

    /// Check this binary, and build none
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,

    /// Run every case, where the default is a sample that suits CI
    #[arg(long)]
    thorough: bool,

    #[command(flatten)]
    peers: Peers,
}

pub struct Context<'a> {
    pub peers: &'a Peers,
    pub thorough: bool,
    binary: PathBuf,
    scratch: TempDir,
}

impl Context<'_> {
    /// The product, with a model cache of its own and lavapipe as its GPU.
    pub fn hf2q(&self) -> Command {
        let mut hf2q = Command::new(&self.binary);
        hf2q.env("XDG_CACHE_HOME", self.scratch("cache")).envs(self.peers.lavapipe());
        hf2q
    }

    /// A path that is removed when the run ends.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// Our conversion of a checkpoint, made once in a run. A check may remove a large one.
    pub fn converted(&self, checkpoint: &Path, preset: &str) -> Result<PathBuf> {
        let name = checkpoint.file_name().ok_or("a checkpoint's folder has a name")?.to_string_lossy();
        let path = self.scratch(&format!("{name}-{preset}.gguf"));
        if !path.exists() {
            self.hf2q()
                .arg("convert")
                .arg(checkpoint)
                .args(["--quant", preset, "-o"])
                .arg(&path)
                .captured()?;
        }
        Ok(path)
    }

    /// Other people's data, from a `shared` folder beside the checkout. If it is absent, this says so.
    pub fn outside_data(&self, name: &str) -> Option<PathBuf> {
        let path = workspace::root().with_file_name("shared").join(name);
        if !path.exists() {
            println!("  left out: {name} is not in ../shared");
        }
        path.exists().then_some(path)
    }
}

pub fn run(args: &Args) -> Result<()> {
    let all = || GROUPS.iter().copied().flatten();
    let is_wanted = |name: &str| args.only.is_empty() || args.only.iter().any(|part| name.contains(part));
    let checks: Vec<_> = all().filter(|(name, _)| is_wanted(name)).collect();
    if checks.is_empty() {
        let names: Vec<&str> = all().map(|(name, _)| *name).collect();
        return Err(format!("no check has such a name; they are: {}", names.join(", ")).into());
    }
    args.peers.install(&[])?;
    let binary =
        args.binary.as_ref().map_or_else(workspace::build_product, |path| Ok(path.canonicalize()?))?;
    let context = Context {
        peers: &args.peers,
        thorough: args.thorough,
        binary,
        scratch: tempfile::tempdir_in(args.peers.folder())?,
    };

    let mut failed = Vec::new();
    for (name, check) in &checks {
        println!("{name}");
        let start = Instant::now();
        match check(&context) {
            Ok(()) => println!("  ok, in {:.0?}", start.elapsed()),
            Err(error) => {
                println!("  FAILED: {error}");
                failed.push(*name);
            }
        }
    }
    println!("conformance: {} passed, {} failed", checks.len() - failed.len(), failed.len());
    if failed.is_empty() { Ok(()) } else { Err(format!("these checks failed: {}", failed.join(", ")).into()) }
}
