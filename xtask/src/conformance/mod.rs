//! Checks the release binary against the real peers, on real models.

mod arm;
mod conversations;
mod conversion;
mod dialects;
mod embeddings;
mod encoders;
mod families;
mod gpu;
mod hub;
mod lanes;
mod logits;
mod mlx;
mod perplexity;
mod product;
mod saved;
mod schemas;
mod serving;
mod settings;
mod sources;
mod speculation;
mod text;
mod vision;
mod vocabularies;

use std::num::NonZero;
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

/// A check can take several gigabytes.
const MAX_LANES: usize = 4;

const GROUPS: &[Checks] = &[
    arm::CHECKS,
    conversion::CHECKS,
    encoders::CHECKS,
    sources::CHECKS,
    hub::CHECKS,
    settings::CHECKS,
    saved::CHECKS,
    mlx::CHECKS,
    logits::CHECKS,
    gpu::CHECKS,
    families::CHECKS,
    vision::CHECKS,
    speculation::CHECKS,
    embeddings::CHECKS,
    perplexity::CHECKS,
    text::CHECKS,
    vocabularies::CHECKS,
    dialects::CHECKS,
    conversations::CHECKS,
    schemas::CHECKS,
    serving::CHECKS,
    product::CHECKS,
];

/// Check the product against llama.cpp, transformers, tokenizers, the SDKs and the agents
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

    /// Checks to run at once [default: one for each core, up to 4]
    #[arg(long, short)]
    jobs: Option<NonZero<usize>>,

    /// Run the check of exactly this name, in this process
    #[arg(long, hide = true)]
    alone: Option<String>,

    #[command(flatten)]
    peers: Peers,
}

impl Args {
    fn binary(&self) -> Result<PathBuf> {
        self.binary.as_ref().map_or_else(workspace::build_product, |path| Ok(path.canonicalize()?))
    }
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
        hf2q.env("XDG_CACHE_HOME", self.scratch("cache"))
            .env("XDG_CONFIG_HOME", self.scratch("config"))
            .envs(self.peers.lavapipe());
        hf2q
    }

    /// A path that is removed when the check ends.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// Our conversion of a checkpoint, made once in a check.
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
    if let Some(alone) = &args.alone {
        let (name, check) = all().find(|(name, _)| name == alone).ok_or("no check has that name")?;
        return run_alone(args, name, *check);
    }
    let is_wanted = |name: &&str| args.only.is_empty() || args.only.iter().any(|part| name.contains(part));
    let names = || all().map(|(name, _)| *name);
    let wanted: Vec<&str> = names().filter(is_wanted).collect();
    if wanted.is_empty() {
        return Err(format!(
            "no check has such a name; they are: {}",
            names().collect::<Vec<_>>().join(", ")
        )
        .into());
    }
    args.peers.install(&[])?;
    let (xtask, binary) = (std::env::current_exe()?, args.binary()?);
    let lanes = args.jobs.map_or_else(std::thread::available_parallelism, Ok)?.get().min(MAX_LANES);
    let failed = lanes::run(&wanted, lanes, |name| {
        let mut alone = Command::new(&xtask);
        alone.args(["conformance", "--alone", name, "--binary"]).arg(&binary);
        alone.arg("--peers").arg(args.peers.folder()).args(args.thorough.then_some("--thorough"));
        alone
    });
    println!("conformance: {} passed, {} failed", wanted.len() - failed.len(), failed.len());
    if failed.is_empty() { Ok(()) } else { Err(format!("these checks failed: {}", failed.join(", ")).into()) }
}

fn run_alone(args: &Args, name: &str, check: Check) -> Result<()> {
    let (binary, scratch) = (args.binary()?, tempfile::tempdir_in(args.peers.folder())?);
    println!("{name}");
    let start = Instant::now();
    check(&Context { peers: &args.peers, thorough: args.thorough, binary, scratch })?;
    println!("  ok, in {:.0?}", start.elapsed());
    Ok(())
}
