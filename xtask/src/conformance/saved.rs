//! The tiny checkpoints as other tools save them again, each against that tool's own result.

use std::path::{Path, PathBuf};

use hf2q_formats::gguf::File;

use super::Context;
use super::families::{fingerprint, tiny};
use super::serving::Server;
use super::sources::{Case, same_values, sorted_entries};
use crate::Result;
use crate::process::Run;

pub const CHECKS: super::Checks = &[
    ("saved-transformers", |context| each(context, "transformers", by_transformers)),
    ("saved-fused-qkv", |context| each(context, "fused", with_fused_qkv)),
    ("saved-embedders", |context| each(context, "embedder", by_sentence_transformers)),
    ("saved-mlx-adapters", |context| each(context, "mlx", by_mlx_lm)),
];

const SCRIPT: &str = "checkpoints/saved_again.py";
const MAX_DIFFERENCE: &str = "0.001";
/// One step of bf16, in which the tiny checkpoints are stored.
const BF16_STEP: f32 = 1.0 / 128.0;

/// Every case runs, so that one failure hides no other.
fn each(context: &Context, tool: &str, check: fn(&Context, &Path) -> Result<String>) -> Result<()> {
    let (peers, llama) = (context.peers, tiny(context, "llama", 0)?);
    let folder = peers.result(&format!("saved-{}", fingerprint(&[SCRIPT])?), |out| {
        let mut script = peers.python(SCRIPT);
        script.env("HF_HUB_OFFLINE", "1");
        script.arg(peers.folder()).args(llama.parent()).arg(out).captured().map(drop)
    })?;
    let (cases, mut failures) = (sorted_entries(&folder.join(tool))?, String::new());
    for case in &cases {
        let name = case.file_name().unwrap_or_default().display();
        match check(context, case) {
            Ok(finding) => println!("  {name}: {finding}"),
            Err(error) => failures += &format!("\n    {name}: {error}"),
        }
    }
    if failures.is_empty() && !cases.is_empty() {
        return Ok(());
    }
    Err(format!("of {} cases, these fail:{failures}", cases.len()).into())
}

/// The next case's file takes its place.
fn converted(context: &Context, source: &Path, name: &str) -> Result<PathBuf> {
    let file = context.scratch(&format!("{name}.gguf"));
    let mut convert = context.hf2q();
    convert.arg("convert").arg(source).args(["--quant", "f32", "-o"]).arg(&file).captured()?;
    Ok(file)
}

fn agrees(context: &Context, file: &Path, reference: &Path) -> Result<String> {
    let tokens = std::fs::read_to_string(reference.join("tokens.txt"))?;
    let mut parity = context.hf2q();
    parity.arg("parity").arg(file).args([
        "--json",
        "--device",
        "cpu",
        "--kv-type",
        "f32",
        "--tokens",
        &tokens,
    ]);
    let report = parity.args(["--tolerance", MAX_DIFFERENCE, "--against"]).arg(reference).json()?;
    match report["stages"].as_array().map(Vec::len) {
        Some(stages @ 1..) => Ok(format!("{stages} stages are within {MAX_DIFFERENCE} of transformers")),
        _ => Err("no stage was compared".into()),
    }
}

fn by_transformers(context: &Context, checkpoint: &Path) -> Result<String> {
    agrees(context, &converted(context, checkpoint, "model")?, &checkpoint.join("reference"))
}

fn with_fused_qkv(context: &Context, file: &Path) -> Result<String> {
    let opened = File::open(file)?;
    let count = |name: &str| opened.tensors().iter().filter(|tensor| tensor.name.ends_with(name)).count();
    if count("attn_q.weight") == count("attn_output.weight") {
        return Err("the peer has fused nothing".into());
    }
    let name = file.file_stem().unwrap_or_default().to_string_lossy();
    agrees(context, file, &tiny(context, &name, 0)?.join("reference"))
}

fn by_sentence_transformers(context: &Context, checkpoint: &Path) -> Result<String> {
    let file = converted(context, checkpoint, "model")?;
    let server = Server::start(context.hf2q().arg("serve").arg(file).args(["--ctx", "256"]))?;
    let mut client = context.peers.python("clients/saved_embedder_client.py");
    Ok(client.arg(&server.url).arg(checkpoint.join("vectors.json")).text()?.trim().to_owned())
}

fn by_mlx_lm(context: &Context, case: &Path) -> Result<String> {
    let ours = File::open(converted(context, &case.join("adapters"), "merged")?)?;
    let theirs = File::open(converted(context, &case.join("fused"), "fused")?)?;
    same_values(&ours, &theirs, &Case { oracle: "mlx_lm.fuse".into(), tolerance: BF16_STEP })
}
