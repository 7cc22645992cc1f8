//! What a check works with, and where it says what it could not run.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::outcome::CheckOutcome;
use crate::peers::Peers;
use crate::process::Run;
use crate::{Result, workspace};

/// Any script may depend on these. They are inside `conformance/`.
const SHARED_SOURCES: [&str; 4] = ["oracles", "../scripts", "requirements.txt", "quantizers.txt"];

pub struct CheckContext<'a> {
    pub peers: &'a Peers,
    pub thorough: bool,
    pub binary: PathBuf,
    /// The only variants to check, or none for all.
    pub variants: &'a [String],
    scratch: TempDir,
    outcome: RefCell<CheckOutcome>,
}

impl<'a> CheckContext<'a> {
    pub fn new(peers: &'a Peers, binary: PathBuf, thorough: bool) -> Result<Self> {
        let scratch = tempfile::tempdir_in(peers.folder())?;
        Ok(Self { peers, thorough, binary, variants: &[], scratch, outcome: CheckOutcome::Passed.into() })
    }

    /// The product, with a model cache of its own and lavapipe as its GPU.
    pub fn hf2q(&self) -> Command {
        let mut hf2q = Command::new(&self.binary);
        hf2q.env("XDG_CACHE_HOME", self.scratch("cache"))
            .env("XDG_CONFIG_HOME", self.scratch("config"))
            .envs(self.peers.lavapipe());
        hf2q
    }

    pub fn takes(&self, variant: &str) -> bool {
        self.variants.is_empty() || self.variants.iter().any(|name| name == variant)
    }

    /// A path that is removed when the check ends.
    pub fn scratch(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// Converts a source into a scratch file of this name. It has a folder of its own, so that it and its
    /// companions take the place of the last ones of that name.
    pub fn convert(&self, source: &Path, preset: &str, name: &str) -> Result<PathBuf> {
        let folder = self.scratch(name);
        if folder.exists() {
            std::fs::remove_dir_all(&folder)?;
        }
        std::fs::create_dir(&folder)?;
        let file = folder.join(name);
        self.hf2q().arg("convert").arg(source).args(["--quant", preset, "-o"]).arg(&file).succeeds()?;
        Ok(file)
    }

    /// Our conversion of a checkpoint, made once in a check.
    pub fn converted(&self, checkpoint: &Path, preset: &str) -> Result<PathBuf> {
        let name = format!("{}-{preset}.gguf", name_of(checkpoint));
        let file = self.scratch(&name).join(&name);
        if file.exists() { Ok(file) } else { self.convert(checkpoint, preset, &name) }
    }

    /// What a script makes, once for all runs. It is made again when its `sources` or its `inputs` change.
    pub fn result(
        &self,
        name: &str,
        sources: &[&str],
        inputs: impl Hash,
        make: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        self.peers.result(&format!("{name}-{}", fingerprint(sources, inputs)?), make)
    }

    /// Other people's data, from a `shared` folder beside the checkout. Without it the check is partly skipped.
    pub fn outside_data(&self, name: &str) -> Option<PathBuf> {
        let path = workspace::root().with_file_name("shared").join(name);
        if !path.exists() {
            self.leave_out(format!("../shared/{name}, which is not there"));
            return None;
        }
        Some(path)
    }

    /// Counts the check as partly skipped.
    pub fn leave_out(&self, part: String) {
        match &mut *self.outcome.borrow_mut() {
            CheckOutcome::PartlySkipped(parts) => parts.push(part),
            outcome => *outcome = CheckOutcome::PartlySkipped(vec![part]),
        }
    }

    /// Counts the check as skipped. The check returns this.
    pub fn skip(&self, reason: &str) -> Result<()> {
        self.outcome.replace(CheckOutcome::Skipped(reason.to_owned()));
        Ok(())
    }

    /// The outcome of a check that has not failed.
    pub fn outcome(self) -> CheckOutcome {
        self.outcome.into_inner()
    }
}

/// `sources` are files or folders inside `conformance/`.
pub fn fingerprint(sources: &[&str], inputs: impl Hash) -> Result<String> {
    let mut hasher = DefaultHasher::new();
    inputs.hash(&mut hasher);
    for source in SHARED_SOURCES.iter().chain(sources) {
        let path = workspace::root().join("conformance").join(source);
        let files = if path.is_dir() { entries(&path)? } else { vec![path] };
        for file in files.iter().filter(|file| !file.is_dir()) {
            std::fs::read(file)?.hash(&mut hasher);
        }
    }
    Ok(format!("{:08x}", hasher.finish() as u32))
}

pub fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// What a folder holds, in order. An empty one is an error, since a check of nothing would pass.
pub fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = folder.read_dir()?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    if paths.is_empty() {
        return Err(format!("{} is empty", folder.display()).into());
    }
    paths.sort();
    Ok(paths)
}

/// The chat templates in a folder. There is at least one.
pub fn templates_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = entries(folder)?;
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "jinja"));
    if paths.is_empty() {
        return Err(format!("{} has no templates", folder.display()).into());
    }
    Ok(paths)
}

/// Checks each case, and prints its finding. Every case runs, so that one failure hides no other.
pub fn each_case<T>(
    cases: &[T],
    name: impl Fn(&T) -> String,
    check: impl Fn(&T) -> Result<String>,
) -> Result<()> {
    if cases.is_empty() {
        return Err("there are no cases".into());
    }
    let mut failed = Vec::new();
    for case in cases {
        let finding = check(case).unwrap_or_else(|error| {
            failed.push(name(case));
            format!("wrong: {error}")
        });
        println!("  {}: {finding}", name(case));
    }
    if !failed.is_empty() {
        return Err(format!("of {} cases, these fail: {}", cases.len(), failed.join("; ")).into());
    }
    Ok(())
}
