//! Our MLX folders against mlx-lm's, and its folders through our converter and engine.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{Context, families};
use crate::peers::SMALL_MODEL;
use crate::process::{Run, number};
use crate::{Result, workspace};

pub const CHECKS: super::Checks = &[("mlx-small", small_model), ("mlx-tiny", tiny_models)];

const SCRIPT: &str = "oracles/peer_mlx.py";
const MAX_PERPLEXITY_GAP: f64 = 0.005;
const MAX_DIFFERENCE: f64 = 1e-3;
/// MLX is slow on a processor, so this is short.
const TEXT: &str = "The ferry left the north pier at nine, as it had every morning since the bridge was closed. \
                    Most of the passengers were children on their way to school, and the rest were farmers \
                    who took fruit and eggs to the market in the town on the other side of the river.";

/// One for each layout.
const FAMILIES: [&str; 6] = ["llama", "qwen3-moe", "qwen35-moe", "gemma4-moe", "gemma4-e", "minimax-m2"];
const MORE_FAMILIES: [&str; 5] = ["qwen2", "qwen2-moe", "qwen3", "qwen35", "gemma4-dense"];
const USUAL: Form = (4, 64);

/// The bits of a code, and the values in a group.
type Form = (usize, usize);

/// The folder of mlx-lm's conversions, in which each job's is named by its number.
fn peer_folders(context: &Context, jobs: &[Value]) -> Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    (std::fs::read(workspace::root().join("conformance").join(SCRIPT))?, json!(jobs).to_string())
        .hash(&mut hasher);
    context.peers.result(&format!("mlx-{:08x}", hasher.finish() as u32), |out| {
        let mut jobs = jobs.to_vec();
        jobs.iter_mut().enumerate().for_each(|(index, job)| job["out"] = json!(out.join(index.to_string())));
        context.peers.python(SCRIPT).args(["make", &json!(jobs).to_string()]).captured().map(drop)
    })
}

fn measured(context: &Context, jobs: &[Value]) -> Result<Value> {
    context.peers.python(SCRIPT).args(["measure", &json!(jobs).to_string()]).json()
}

fn our_folder(context: &Context, source: &Path, quant: &str) -> Result<PathBuf> {
    let folder =
        context.scratch(&format!("{}-mlx-{quant}", source.file_name().unwrap_or_default().display()));
    let flags = ["--format", "mlx", "--quant", quant, "-o"];
    context.hf2q().arg("convert").arg(source).args(flags).arg(&folder).captured().map(|_| folder)
}

/// Fails unless each of the peer's tensors has its bytes in our folder. Counts them.
fn equal_tensors(result: &Value) -> Result<f64> {
    match (number(result, "/tensors")?, result["differing"].as_array().map(Vec::as_slice)) {
        (count @ 1.0.., Some([])) => Ok(count),
        _ => Err(format!("tensors differ: {:.600}", result.to_string()).into()),
    }
}

fn small_model(context: &Context) -> Result<()> {
    let source = context.peers.checkpoint(SMALL_MODEL);
    let job = json!({ "source": source, "bits": USUAL.0, "group": USUAL.1, "text": TEXT });
    let peer = peer_folders(context, &[job])?.join("0");
    let job = json!({ "folder": our_folder(context, &source, "4bit")?, "peer": peer, "text": TEXT });
    let result = &measured(context, &[job])?[0];
    let theirs: f64 = std::fs::read_to_string(peer.join("perplexity.txt"))?.parse()?;
    let (tensors, ours) = (equal_tensors(result)?, number(result, "/perplexity")?);
    println!(
        "  all {tensors} tensors are equal; perplexity {ours:.4}, and {theirs:.4} from mlx-lm's conversion"
    );
    let is_close = (ours / theirs - 1.0).abs() <= MAX_PERPLEXITY_GAP;
    if is_close { Ok(()) } else { Err("the perplexities are more than 0.5% apart".into()) }
}

/// Each family in the usual form, and then the other forms on a checkpoint with a small vocabulary.
fn cases(context: &Context) -> Vec<(&'static str, Form)> {
    let families = FAMILIES.into_iter().chain(MORE_FAMILIES.into_iter().filter(|_| context.thorough));
    let every = [2, 3, 4, 5, 6, 8].into_iter().flat_map(|bits| [32, 64, 128].map(|group| (bits, group)));
    let sample = [(2, 32), (3, 128), (5, 64), (6, 32), (8, 128)];
    let forms = every.filter(|form| *form != USUAL && (context.thorough || sample.contains(form)));
    families.map(|name| (name, USUAL)).chain(forms.map(|form| ("gemma4-dense", form))).collect()
}

fn tiny_models(context: &Context) -> Result<()> {
    let (cases, mut sources, mut jobs) = (cases(context), Vec::new(), Vec::new());
    for (name, form) in &cases {
        let source = families::tiny(context, name, 0)?;
        let mut job = json!({ "source": source, "bits": form.0, "group": form.1 });
        if *form == USUAL {
            job["reference"] = json!(source.join("reference"));
        }
        sources.push(source);
        jobs.push(job);
    }
    let peers = peer_folders(context, &jobs)?;
    let peer = |index: usize| peers.join(index.to_string());

    let (mut quantized, mut floats) = (Vec::new(), Vec::new());
    for (index, ((_, form), source)) in cases.iter().zip(&sources).enumerate() {
        let folder = our_folder(context, source, &format!("q{}_g{}", form.0, form.1))?;
        quantized.push(json!({ "folder": folder, "peer": peer(index) }));
        if *form == USUAL {
            quantized[index]["reference"] = json!(peer(index).join("reference"));
            floats.push(json!({ "folder": our_folder(context, source, "f32")?, "reference": source.join("reference") }));
        }
    }
    let results = measured(context, &[quantized, floats].concat())?;
    for (index, (name, (bits, group))) in cases.iter().enumerate() {
        let case = format!("{name}, {bits} bits in groups of {group}");
        let tensors = equal_tensors(&results[index]).map_err(|error| format!("{case}: {error}"))?;
        println!("  {case}: mlx-lm loads our folder, and all its {tensors} tensors are equal");
        if (*bits, *group) == USUAL {
            let differences = [
                number(&results[index], "/difference")?,
                number(&results[cases.len() + index], "/difference")?,
                run_their_folder(context, &peer(index))?,
            ];
            let [own, exact, back] = differences;
            println!(
                "    logits: {own:.1e} from its own folder's, {exact:.1e} from transformers' in f32; we run its folder within {back:.1e}"
            );
            if !differences.iter().all(|difference| *difference <= MAX_DIFFERENCE) {
                return Err(format!("{case}: the logits differ by more than {MAX_DIFFERENCE}").into());
            }
        }
    }
    Ok(())
}

/// The largest difference between our logits and mlx-lm's, on a folder that it made.
fn run_their_folder(context: &Context, folder: &Path) -> Result<f64> {
    let (file, reference) = (context.converted(folder, "f32")?, folder.join("reference"));
    let tokens = std::fs::read_to_string(reference.join("tokens.txt"))?;
    let flags = ["--device", "cpu", "--ctx", "256", "--json", "--tokens", &tokens, "--against"];
    let report = context.hf2q().arg("parity").arg(&file).args(flags).arg(&reference).json();
    std::fs::remove_file(file)?;
    number(&report?, "/stages/0/max_difference")
}
