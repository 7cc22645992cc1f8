//! Checks the release binary against the real peers, on real models.

mod arm;
mod calls;
mod context;
mod conversations;
mod conversion;
mod dialects;
mod embeddings;
mod encoders;
mod families;
mod files;
mod gpu;
mod hub;
mod lanes;
mod library;
mod logits;
mod mlx;
mod outcome;
mod parity;
mod perplexity;
mod product;
mod references;
#[path = "../../../crates/text/tests/text/samples.rs"]
mod samples;
mod saved;
mod schemas;
mod server;
mod serving;
mod settings;
mod sources;
mod speculation;
mod text;
#[path = "../../../crates/models/tests/families/tiny.rs"]
mod tiny;
mod vision;
mod vocabularies;
#[path = "../../../crates/text/tests/text/walker.rs"]
mod walker;

use std::num::NonZero;
use std::path::PathBuf;
use std::process::Command;

use self::context::CheckContext;
use crate::peers::Peers;
use crate::{Result, workspace};

/// A check prints what it measured, and fails if that misses its bar.
type Check = fn(&CheckContext) -> Result<()>;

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
    calls::CHECKS,
    conversations::CHECKS,
    schemas::CHECKS,
    serving::CHECKS,
    library::CHECKS,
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

    /// Of the families' tiny checkpoints, make and check only these
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    variants: Vec<String>,

    /// Checks to run at once [default: one for each core, up to 4]
    #[arg(long, short)]
    jobs: Option<NonZero<usize>>,

    /// Run the check of exactly this name, in this process
    #[arg(long, hide = true)]
    alone: Option<String>,

    /// Where that process writes its outcome
    #[arg(long, hide = true, requires = "alone")]
    outcome: Option<PathBuf>,

    #[command(flatten)]
    peers: Peers,
}

impl Args {
    fn binary(&self) -> Result<PathBuf> {
        self.binary.as_ref().map_or_else(workspace::build_product, |path| Ok(path.canonicalize()?))
    }
}

pub fn run(args: &Args) -> Result<()> {
    let all = || GROUPS.iter().copied().flatten();
    if let Some(alone) = &args.alone {
        let (_, check) = all().find(|(name, _)| name == alone).ok_or("no check has that name")?;
        return run_alone(args, *check);
    }
    let names: Vec<&str> = all().map(|(name, _)| *name).collect();
    let is_wanted = |name: &&str| args.only.is_empty() || args.only.iter().any(|part| name.contains(part));
    let wanted: Vec<&str> = names.iter().copied().filter(is_wanted).collect();
    if wanted.is_empty() {
        return Err(format!("no check has such a name; they are: {}", names.join(", ")).into());
    }
    if let Some(name) =
        args.variants.iter().find(|name| tiny::VARIANTS.iter().all(|known| known.name != *name))
    {
        return Err(format!("no family's checks.toml has the variant `{name}`").into());
    }
    args.peers.install(&[])?;
    let xtask = std::env::current_exe()?;
    let binary = args.binary()?;
    let lanes = args.jobs.map_or_else(std::thread::available_parallelism, Ok)?.get().min(MAX_LANES);
    let outcomes = lanes::run(&wanted, lanes, |name, outcome| {
        let mut alone = Command::new(&xtask);
        alone.args(["conformance", "--alone", name, "--outcome"]).arg(outcome);
        alone.arg("--binary").arg(&binary).arg("--peers").arg(args.peers.folder());
        alone.args(args.thorough.then_some("--thorough"));
        alone.args(args.variants.iter().map(|name| format!("--variants={name}")));
        alone
    });
    print!("{}", outcome::summary(&outcomes));
    if outcomes.iter().any(|(_, outcome)| *outcome == outcome::CheckOutcome::Failed) {
        return Err("some checks failed".into());
    }
    Ok(())
}

fn run_alone(args: &Args, check: Check) -> Result<()> {
    let mut context = CheckContext::new(&args.peers, args.binary()?, args.thorough)?;
    context.variants = &args.variants;
    check(&context)?;
    if let Some(path) = &args.outcome {
        std::fs::write(path, serde_json::to_vec(&context.outcome())?)?;
    }
    Ok(())
}
