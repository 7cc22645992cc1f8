//! The tiny checkpoints, which are made once for each seed.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::conformance::Context;
use crate::process::Run;
use crate::{Result, workspace};

const DECODERS: [&str; 13] = [
    "llama",
    "qwen2",
    "qwen2-moe",
    "qwen3",
    "qwen3-moe",
    "qwen35",
    "qwen35-moe",
    "gemma4-dense",
    "gemma4-moe",
    "gemma4-e",
    "minimax-m2",
    "deepseek4",
    "deepseek4-exact",
];
const ENCODERS: [&str; 2] = ["bert", "nomic-bert"];
/// These have a published vocabulary, which makes them several times as large.
const LARGE: [&str; 2] = ["llama-vocab", "qwen3-vocab"];
const SCRIPT: &str = "checkpoints/tiny_families.py";

/// The decoders that this run checks.
fn decoders(context: &Context) -> Vec<&'static str> {
    DECODERS.into_iter().chain(LARGE.into_iter().filter(|_| context.thorough)).collect()
}

fn seeds(context: &Context) -> std::ops::Range<u32> {
    0..if context.thorough { 3 } else { 1 }
}

/// Importing torch takes longer than making a checkpoint, so they are made in groups.
pub fn group_of(name: &str) -> (&'static str, &'static [&'static str]) {
    if LARGE.contains(&name) { ("large", &LARGE) } else { ("small", &DECODERS) }
}

/// A checkpoint's folder. It also holds `prompt.txt`, and transformers' pass over it in `reference`.
pub fn tiny(context: &Context, name: &str, seed: u32) -> Result<PathBuf> {
    let (group, names) = group_of(name);
    let peers = context.peers;
    let folder = peers.result(&format!("families-{}-{group}-{seed}", fingerprint(&[])?), |out| {
        let mut script = peers.python(SCRIPT);
        script.args([&peers.folder(), out]);
        let encoders = ENCODERS.iter().filter(|_| names == DECODERS);
        script.arg(seed.to_string()).args(names).args(encoders).captured().map(drop)
    })?;
    Ok(folder.join(name))
}

/// Changes with the scripts that make the checkpoints and with `more` scripts, so that old results are not used.
pub fn fingerprint(more: &[&str]) -> Result<String> {
    let folder = workspace::root().join("conformance");
    let mut scripts = folder
        .join("checkpoints/families")
        .read_dir()?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>>>()?;
    scripts.retain(|path| path.is_file());
    scripts.sort();
    scripts.extend([SCRIPT, "../scripts/reference_dump.py"].iter().chain(more).map(|name| folder.join(name)));
    let mut hasher = DefaultHasher::new();
    for script in scripts {
        std::fs::read(script)?.hash(&mut hasher);
    }
    Ok(format!("{:08x}", hasher.finish() as u32))
}

/// Checks each decoder with each seed, and prints what `check` says of it. It goes on after a failure, unless
/// the peers fail to make what it needs: that is for `prepare`.
pub fn each_decoder(
    context: &Context,
    prepare: impl Fn(&Case) -> Result<()>,
    check: impl Fn(&Case) -> Result<String>,
) -> Result<()> {
    let mut failed = Vec::new();
    for seed in seeds(context) {
        for (index, name) in decoders(context).into_iter().enumerate() {
            let (folder, scratch) = (tiny(context, name, seed)?, context.scratch(name));
            std::fs::create_dir_all(&scratch)?;
            let case = Case { context, name, index, seed, folder, scratch };
            prepare(&case)?;
            let said = check(&case).unwrap_or_else(|error| {
                failed.push(name);
                format!("FAILED: {error}")
            });
            println!("  {name}, seed {seed}: {said}");
            std::fs::remove_dir_all(&case.scratch)?;
        }
    }
    if failed.is_empty() { Ok(()) } else { Err(format!("these failed: {}", failed.join(", ")).into()) }
}

pub struct Case<'a> {
    pub context: &'a Context<'a>,
    pub name: &'static str,
    /// Its place among the decoders.
    pub index: usize,
    pub seed: u32,
    pub folder: PathBuf,
    pub scratch: PathBuf,
}

impl Case<'_> {
    /// Our conversion, which is removed with the case.
    pub fn converted(&self, preset: &str) -> Result<PathBuf> {
        let file = self.scratch.join(format!("{preset}.gguf"));
        self.context
            .hf2q()
            .arg("convert")
            .arg(&self.folder)
            .args(["--quant", preset, "-o"])
            .arg(&file)
            .captured()?;
        Ok(file)
    }

    pub fn reference(&self) -> PathBuf {
        self.folder.join("reference")
    }

    /// `hf2q parity` over the reference's tokens.
    pub fn parity(&self, file: &Path, device: &str) -> Result<Command> {
        let tokens = std::fs::read_to_string(self.reference().join("tokens.txt"))?;
        let mut parity = self.context.hf2q();
        // Lavapipe would spend longer optimising each kernel than running it.
        parity.env("GALLIVM_PERF", "nopt");
        parity.arg("parity").arg(file).args(["--json", "--device", device, "--tokens", &tokens]);
        Ok(parity)
    }
}
