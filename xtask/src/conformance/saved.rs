//! The tiny checkpoints as other tools save them again, each against that tool's own result.

use std::path::Path;

use hf2q_formats::gguf::File;

use super::context::{each_case, entries, name_of};
use super::server::ServerProcess;
use super::sources::{ValueOracle, same_values};
use super::tiny::{Aspect, VariantKind};
use super::{CheckContext, parity, references};
use crate::Result;
use crate::process::Run;

pub const CHECKS: super::Checks = &[
    ("saved-transformers", |context| each(context, "transformers", by_transformers)),
    ("saved-fused-qkv", |context| each(context, "fused", with_fused_qkv)),
    ("saved-embedders", |context| each(context, "embedder", by_sentence_transformers)),
    ("saved-mlx-adapters", |context| each(context, "mlx", by_mlx_lm)),
];

const SCRIPT: &str = "checkpoints/saved_again.py";
/// One step of bf16, in which the tiny checkpoints are stored.
const BF16_STEP: f32 = 1.0 / 128.0;

fn each(context: &CheckContext, tool: &str, check: fn(&CheckContext, &Path) -> Result<String>) -> Result<()> {
    let mut variants = [VariantKind::Decoder, VariantKind::Encoder].map(references::of_kind).concat();
    variants.retain(|variant| !variant.is_large() && variant.exception(Aspect::Saved).is_none());
    let names: Vec<_> = references::chosen(context, variants).iter().map(|variant| variant.name).collect();
    let first = names.first().ok_or("there are no cases")?;
    let checkpoints = references::checkpoint(context, first, 0)?.with_file_name("");
    let folder = context.result("saved", &[SCRIPT], (&checkpoints, &names), |out| {
        let mut script = context.peers.python(SCRIPT);
        script.env("HF_HUB_OFFLINE", "1");
        script.args([&context.peers.folder(), &checkpoints, out]).args(&names).succeeds()
    })?;
    each_case(&entries(&folder.join(tool))?, |case| name_of(case), |case| check(context, case))
}

fn agrees(context: &CheckContext, file: &Path, reference: &Path) -> Result<String> {
    let mut command = parity::command(context, file, "cpu");
    let difference =
        parity::difference(command.args(["--kv-type", "f32"]), reference, parity::MAX_DIFFERENCE)?;
    Ok(format!("within {difference:.1e} of transformers, and every tap agrees"))
}

fn by_transformers(context: &CheckContext, checkpoint: &Path) -> Result<String> {
    agrees(context, &context.convert(checkpoint, "f32", "model.gguf")?, &checkpoint.join("reference"))
}

fn with_fused_qkv(context: &CheckContext, file: &Path) -> Result<String> {
    let opened = File::open(file)?;
    let count = |name: &str| opened.tensors().iter().filter(|tensor| tensor.name.ends_with(name)).count();
    if count("attn_q.weight") == count("attn_output.weight") {
        return Err("the peer has fused nothing".into());
    }
    let name = file.file_stem().unwrap_or_default().to_string_lossy();
    agrees(context, file, &references::checkpoint(context, &name, 0)?.join("reference"))
}

fn by_sentence_transformers(context: &CheckContext, checkpoint: &Path) -> Result<String> {
    let file = context.convert(checkpoint, "f32", "model.gguf")?;
    let server = ServerProcess::start(context.hf2q().arg("serve").arg(file).args(["--ctx", "256"]))?;
    let mut client = context.peers.python("clients/saved_embedder_client.py");
    Ok(client.arg(&server.url).arg(checkpoint.join("vectors.json")).text()?.trim().to_owned())
}

fn by_mlx_lm(context: &CheckContext, case: &Path) -> Result<String> {
    let ours = File::open(context.convert(&case.join("adapters"), "f32", "merged.gguf")?)?;
    let theirs = File::open(context.convert(&case.join("fused"), "f32", "fused.gguf")?)?;
    same_values(&ours, &theirs, &ValueOracle { name: "mlx_lm.fuse".into(), tolerance: BF16_STEP })
}
