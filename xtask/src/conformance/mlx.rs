//! Our MLX folders against mlx-lm's, and its folders through our converter and engine.

use std::path::{Path, PathBuf};

use hf2q_models::FAMILIES;
use serde_json::{Value, json};

use super::context::name_of;
use super::tiny::{Aspect, Variant, VariantKind};
use super::{CheckContext, parity, references};
use crate::Result;
use crate::peers::SMALL_MODEL;
use crate::process::{Run, number};

pub const CHECKS: super::Checks = &[("mlx-small", small_model), ("mlx-tiny", tiny_models)];

const SCRIPT: &str = "oracles/peer_mlx.py";
const MAX_PERPLEXITY_GAP: f64 = 0.005;
/// MLX is slow on a processor, so this is short.
const TEXT: &str = "The ferry left the north pier at nine, as it had every morning since the bridge was closed. \
                    Most of the passengers were children on their way to school, and the rest were farmers \
                    who took fruit and eggs to the market in the town on the other side of the river.";

/// The bits of a code, and the values in a group.
#[derive(Clone, Copy, PartialEq)]
struct MlxForm {
    bits: usize,
    group: usize,
}

const USUAL: MlxForm = MlxForm { bits: 4, group: 64 };
/// It has a small vocabulary, so the other forms are tried on it.
const SMALLEST: &str = "gemma4";

/// The folder of mlx-lm's conversions, in which each job's is named by its number.
fn peer_folders(context: &CheckContext, jobs: &[Value]) -> Result<PathBuf> {
    context.result("mlx", &[], json!(jobs).to_string(), |out| {
        let mut jobs = jobs.to_vec();
        for (index, job) in jobs.iter_mut().enumerate() {
            job["out"] = json!(out.join(index.to_string()));
        }
        context.peers.python(SCRIPT).args(["make", &json!(jobs).to_string()]).succeeds()
    })
}

fn measured(context: &CheckContext, jobs: &[Value]) -> Result<Value> {
    context.peers.python(SCRIPT).args(["measure", &json!(jobs).to_string()]).json()
}

fn our_folder(context: &CheckContext, source: &Path, quant: &str) -> Result<PathBuf> {
    let folder = context.scratch(&format!("{}-mlx-{quant}", name_of(source)));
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

fn small_model(context: &CheckContext) -> Result<()> {
    let source = context.peers.checkpoint(SMALL_MODEL);
    let job = json!({ "source": source, "bits": USUAL.bits, "group": USUAL.group, "text": TEXT });
    let peer = peer_folders(context, &[job])?.join("0");
    let job = json!({ "folder": our_folder(context, &source, "4bit")?, "peer": peer, "text": TEXT });
    let result = &measured(context, &[job])?[0];
    let theirs: f64 = std::fs::read_to_string(peer.join("perplexity.txt"))?.parse()?;
    let tensors = equal_tensors(result)?;
    let ours = number(result, "/perplexity")?;
    println!(
        "  all {tensors} tensors are equal; perplexity {ours:.4}, and {theirs:.4} from mlx-lm's conversion"
    );
    let is_close = (ours / theirs - 1.0).abs() <= MAX_PERPLEXITY_GAP;
    if is_close { Ok(()) } else { Err("the perplexities are more than 0.5% apart".into()) }
}

/// Each variant in the usual form, and then the other forms.
fn cases(context: &CheckContext) -> Vec<(&'static str, MlxForm)> {
    let has_mlx = |variant: &Variant| {
        FAMILIES.iter().any(|family| family.folder == variant.family && family.mlx.is_some())
    };
    let mut variants = references::of_kind(VariantKind::Decoder);
    variants.retain(|variant| has_mlx(variant) && !variant.is_large());
    let due = references::due(context, variants, Aspect::Mlx);
    let mut cases: Vec<_> = due.iter().map(|variant| (variant.name, USUAL)).collect();

    let sample = [(2, 32), (3, 128), (5, 64), (6, 32), (8, 128)];
    for bits in [2, 3, 4, 5, 6, 8] {
        for group in [32, 64, 128] {
            let form = MlxForm { bits, group };
            if form != USUAL
                && context.takes(SMALLEST)
                && (context.thorough || sample.contains(&(bits, group)))
            {
                cases.push((SMALLEST, form));
            }
        }
    }
    cases
}

fn tiny_models(context: &CheckContext) -> Result<()> {
    let cases = cases(context);
    let mut sources = Vec::new();
    let mut jobs = Vec::new();
    for (name, form) in &cases {
        let source = references::checkpoint(context, name, 0)?;
        let mut job = json!({ "source": source, "bits": form.bits, "group": form.group });
        if *form == USUAL {
            job["reference"] = json!(source.join("reference"));
        }
        sources.push(source);
        jobs.push(job);
    }
    let peers = peer_folders(context, &jobs)?;
    let peer = |index: usize| peers.join(index.to_string());

    let mut quantized = Vec::new();
    let mut floats = Vec::new();
    for (index, (_, form)) in cases.iter().enumerate() {
        let source = &sources[index];
        let folder = our_folder(context, source, &format!("q{}_g{}", form.bits, form.group))?;
        quantized.push(json!({ "folder": folder, "peer": peer(index) }));
        if *form == USUAL {
            quantized[index]["reference"] = json!(peer(index).join("reference"));
            let folder = our_folder(context, source, "f32")?;
            floats.push(json!({ "folder": folder, "reference": source.join("reference") }));
        }
    }
    let results = measured(context, &[quantized, floats].concat())?;
    for (index, (name, form)) in cases.iter().enumerate() {
        let case = format!("{name}, {} bits in groups of {}", form.bits, form.group);
        let tensors = equal_tensors(&results[index]).map_err(|error| format!("{case}: {error}"))?;
        println!("  {case}: mlx-lm loads our folder, and all its {tensors} tensors are equal");
        if *form != USUAL {
            continue;
        }
        let own = number(&results[index], "/difference")?;
        let exact = number(&results[cases.len() + index], "/difference")?;
        let back = run_their_folder(context, &peer(index))?;
        println!(
            "    logits: {own:.1e} from its own folder's, {exact:.1e} from transformers' in f32; \
             we run its folder within {back:.1e}"
        );
        if own.max(exact) > parity::MAX_DIFFERENCE {
            return Err(format!("{case}: the logits differ by more than {}", parity::MAX_DIFFERENCE).into());
        }
    }
    Ok(())
}

/// The largest difference between our logits and mlx-lm's, on a folder that it made.
fn run_their_folder(context: &CheckContext, folder: &Path) -> Result<f64> {
    let file = context.convert(folder, "f32", "theirs.gguf")?;
    let mut command = parity::command(context, &file, "cpu");
    parity::difference(command.args(["--ctx", "256"]), &folder.join("reference"), parity::MAX_DIFFERENCE)
}
