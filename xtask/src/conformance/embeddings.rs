//! The encoders: real ones against sentence-transformers, and tiny ones against transformers and llama.cpp.

use std::path::{Path, PathBuf};

use super::references::{self, QUANTIZED};
use super::server::ServerProcess;
use super::tiny::{Aspect, VariantKind};
use super::{CheckContext, files, parity};
use crate::Result;
use crate::process::Run;

pub const CHECKS: super::Checks =
    &[("embeddings-real", real), ("embeddings-devices", devices), ("embeddings-peer", peer)];

/// The cross-encoder comes first.
const REAL: [&str; 3] =
    ["cross-encoder/ms-marco-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"];

/// No preset is named, so this also holds the one that an encoder gets by default.
fn real(context: &CheckContext) -> Result<()> {
    let peers = context.peers;
    let folders = REAL.map(|name| peers.checkpoint(name.rsplit('/').next().unwrap_or(name)));
    let expected = context.result("embeddings", &[], REAL, |out| {
        peers.python("oracles/peer_embeddings.py").arg(out).args(&folders).succeeds()
    })?;
    let by_name = context.thorough.then(|| REAL.map(PathBuf::from));
    for [first, others @ ..] in [folders].into_iter().chain(by_name) {
        let mut serve = context.hf2q();
        serve.env("HF_HUB_CACHE", context.scratch("hub")).arg("serve").arg(first);
        for other in others {
            serve.arg("--embedding-model").arg(other);
        }
        let server = ServerProcess::start(&mut serve)?;
        peers.python("clients/embeddings_client.py").arg(&server.url).arg(&expected).shown()?;
    }
    Ok(())
}

fn devices(context: &CheckContext) -> Result<()> {
    let variants = references::due(context, references::of_kind(VariantKind::Encoder), Aspect::Reference);
    references::each(context, &variants, &[], |reference| {
        let file = reference.converted(context, "f32")?;
        let mut findings = Vec::new();
        for device in ["reference", "cpu", "gpu"] {
            let mut command = parity::command(context, &file, device);
            let difference = parity::difference(&mut command, &reference.stages(), parity::MAX_DIFFERENCE)?;
            findings.push(format!("{device} within {difference:.1e}"));
        }
        Ok(findings.join(", "))
    })
}

fn peer(context: &CheckContext) -> Result<()> {
    let variants = references::due(context, references::of_kind(VariantKind::Encoder), Aspect::Reference);
    references::each(context, &variants, &QUANTIZED, |reference| {
        for preset in QUANTIZED {
            let ours = reference.converted(context, preset)?;
            let theirs = reference.peer_file(context, preset)?;
            files::require_same(&ours, &theirs)?;
            context.hf2q().arg("diff").args([&ours, &theirs]).succeeds()?;
            parity::require_same_bits(context, [&ours, &theirs], &reference.stages())?;
            peer_runs(context, &ours)?;
        }
        Ok(format!("in {QUANTIZED:?} the tensors and keys are equal, and each side runs the other's file"))
    })?;
    peer_runs(context, &context.converted(&context.peers.checkpoint("ms-marco-MiniLM-L6-v2"), "q8_0")?)
}

fn peer_runs(context: &CheckContext, file: &Path) -> Result<()> {
    let mut bench = context.peers.llama("llama-bench");
    bench.args(["-embd", "1", "-p", "16", "-n", "0", "-r", "1", "-t", "1", "-m"]).arg(file).succeeds()
}
