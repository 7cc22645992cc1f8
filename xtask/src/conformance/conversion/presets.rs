//! Converts a checkpoint in many ways, and compares each file with the peer's.
//!
//! Both sides are read by llama.cpp's own GGUF reader, so a fault in ours cannot hide one in our writer.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::CheckContext;
use crate::Result;
use crate::conformance::context::{fingerprint, name_of};
use crate::process::Run;

const PEER_SCRIPT: &str = "oracles/peer_conversion.py";
/// Files are compared, and removed, whenever this many bytes of them have been made.
const BATCH_BYTES: u64 = 1 << 30;
/// Cases take these in turn. An odd number, so that each meets cases with and without an importance matrix.
const WORKERS: [&[&str]; 3] =
    [&[], &["--threads", "3", "--isa", "avx2"], &["--threads", "1", "--isa", "portable"]];

/// Our words for the two reasons that the peer has to refuse a case.
const REFUSALS: [&str; 2] = ["needs an importance matrix", "do not divide"];

/// A case is a preset, alone or with `+gguf` or `+dat` for the peer's importance matrix in that format.
pub struct PresetCases {
    pub checkpoint: PathBuf,
    /// Where the peer's listings and importance matrices are kept.
    pub results: PathBuf,
    names: Vec<String>,
}

/// Makes what is not yet kept, in one run of Python.
pub fn make_peers_side(context: &CheckContext, all: &[&PresetCases]) -> Result<()> {
    let mut script = context.peers.python(PEER_SCRIPT);
    script.arg("convert");
    for PresetCases { checkpoint, results, names } in all {
        script.arg("--job").args([checkpoint, results]).arg(names.join(","));
    }
    script.succeeds()
}

impl PresetCases {
    pub fn new(context: &CheckContext, checkpoint: &Path, names: Vec<String>) -> Result<PresetCases> {
        let folder = format!("results/{}-cases-{}", name_of(checkpoint), fingerprint(&[], checkpoint)?);
        Ok(PresetCases {
            checkpoint: checkpoint.to_owned(),
            results: context.peers.folder().join(folder),
            names,
        })
    }

    /// Fails unless each case is equal or refused by both. `also` is given each case and our file.
    pub fn compare(&self, context: &CheckContext, also: &dyn Fn(&str, &Path) -> Result<()>) -> Result<()> {
        // A small checkpoint is worth converting with every choice of workers.
        let is_small = !self.checkpoint.starts_with(context.peers.checkpoint(""));
        let tries = if is_small { WORKERS.len() } else { 1 };
        let mut batch = Vec::new();
        let mut bytes = 0;
        let mut refused = Vec::new();
        for (index, case) in self.names.iter().enumerate() {
            let theirs: Value =
                serde_json::from_slice(&std::fs::read(self.results.join(format!("{case}.json")))?)?;
            let file = context.scratch(&format!("{case}.gguf"));
            let made = self.convert(context, case, index, &file);
            if theirs["refused"].is_string() {
                let Err(error) = made else { return Err(format!("{case}: only the peer refuses it").into()) };
                if !REFUSALS.iter().any(|why| error.to_string().contains(why)) {
                    return Err(error);
                }
                refused.push(case.as_str());
                continue;
            }
            made?;
            for other in 1..tries {
                let again = context.scratch("again.gguf");
                self.convert(context, case, index + other, &again)?;
                if std::fs::read(&again)? != std::fs::read(&file)? {
                    return Err(
                        format!("{case}: the bytes depend on the threads or the instruction set").into()
                    );
                }
            }
            also(case, &file).map_err(|error| format!("{case}: {error}"))?;
            bytes += file.metadata()?.len();
            batch.push((file, theirs));
            if bytes > BATCH_BYTES {
                compare_batch(context, std::mem::take(&mut batch))?;
                bytes = 0;
            }
        }
        compare_batch(context, batch)?;
        let name = self.checkpoint.file_name().unwrap_or_default();
        let equal = self.names.len() - refused.len();
        println!(
            "  {}: {equal} cases are equal in every tensor and key; both refuse {refused:?}",
            name.display()
        );
        Ok(())
    }

    fn convert(&self, context: &CheckContext, case: &str, workers: usize, file: &Path) -> Result<()> {
        let (preset, format) =
            case.split_once('+').map_or((case, None), |(preset, format)| (preset, Some(format)));
        let mut convert = context.hf2q();
        convert.arg("convert").arg(&self.checkpoint).args(["--quant", preset, "-o"]).arg(file);
        if let Some(format) = format {
            convert.arg("--imatrix").arg(self.results.join(format!("imatrix.{format}")));
        }
        convert.args(WORKERS[workers % WORKERS.len()]).succeeds()
    }
}

fn compare_batch(context: &CheckContext, batch: Vec<(PathBuf, Value)>) -> Result<()> {
    if batch.is_empty() {
        return Ok(());
    }
    let ours =
        context.peers.python(PEER_SCRIPT).arg("list").args(batch.iter().map(|(file, _)| file)).json()?;
    let mut faults = Vec::new();
    for (index, (file, theirs)) in batch.iter().enumerate() {
        let differing = differences(&ours[index], theirs)?;
        if !differing.is_empty() {
            let case = file.file_stem().unwrap_or_default();
            let shown = &differing[..differing.len().min(6)];
            faults.push(format!("{} differences in {}:{}", differing.len(), case.display(), shown.concat()));
        }
        std::fs::remove_file(file)?;
    }
    if faults.is_empty() { Ok(()) } else { Err(faults.join("\n  ").into()) }
}

/// The tensors of either side, and the keys of the peer's, that are not the same in both.
fn differences(ours: &Value, theirs: &Value) -> Result<Vec<String>> {
    let names = |listing: &Value, part: &str| -> Result<BTreeSet<String>> {
        let entries = listing[part].as_object().filter(|entries| !entries.is_empty());
        Ok(entries.ok_or(format!("a listing has no {part}"))?.keys().cloned().collect())
    };
    let tensors = &names(ours, "tensors")? | &names(theirs, "tensors")?;
    let mut keys = names(theirs, "metadata")?;
    // The reader presents the header's count as a key, and we have more of them.
    keys.remove("GGUF.kv_count");
    let entries =
        tensors.iter().map(|name| ("tensors", name)).chain(keys.iter().map(|key| ("metadata", key)));
    let differing = entries.filter(|(part, name)| ours[part][name] != theirs[part][name]);
    Ok(differing
        .map(|(part, name)| format!("\n    {name}: ours {}, theirs {}", ours[part][name], theirs[part][name]))
        .collect())
}
