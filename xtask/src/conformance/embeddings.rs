//! The encoders: real ones against sentence-transformers, and tiny ones against transformers and llama.cpp.

use std::path::{Path, PathBuf};

use super::context::{each_case, name_of};
use super::references::{self, GENERATORS, QUANTIZED};
use super::server::ServerProcess;
use super::tiny::{Aspect, VariantKind};
use super::{CheckContext, files, parity};
use crate::Result;
use crate::process::Run;

pub const CHECKS: super::Checks = &[
    ("embeddings-real", real),
    ("embeddings-devices", devices),
    ("embeddings-peer", peer),
    ("embeddings-rerankers", rerankers),
    ("embeddings-multilingual", multilingual),
    ("embeddings-mpnet", mpnet),
];

/// The cross-encoder comes first.
const REAL: [&str; 3] =
    ["cross-encoder/ms-marco-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"];

const MULTILINGUAL: [&str; 3] =
    [REAL[0], "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "FacebookAI/xlm-roberta-base"];
const MPNET: [&str; 2] = [REAL[0], "sentence-transformers/all-mpnet-base-v2"];
const CLIENT: &str = "clients/embeddings_client.py";

fn real(context: &CheckContext) -> Result<()> {
    real_models(context, REAL, context.thorough)
}

fn multilingual(context: &CheckContext) -> Result<()> {
    if !context.thorough {
        return context.skip("its models take 1.6 GB (--thorough)");
    }
    context.peers.install(&["multilingual"])?;
    real_models(context, MULTILINGUAL, false)
}

fn mpnet(context: &CheckContext) -> Result<()> {
    if !context.thorough {
        return context.skip("its model takes 0.4 GB (--thorough)");
    }
    context.peers.install(&["mpnet"])?;
    real_models(context, MPNET, false)
}

/// No preset is named, so this also holds the one that an encoder gets by default.
fn real_models<const N: usize>(context: &CheckContext, names: [&str; N], also_by_name: bool) -> Result<()> {
    let peers = context.peers;
    let folders = names.map(|name| peers.checkpoint(name.rsplit('/').next().unwrap_or(name)));
    let expected = context.result("embeddings", &[], &names[..], |out| {
        peers.python("oracles/peer_embeddings.py").arg(out).args(&folders).succeeds()
    })?;
    let by_name = also_by_name.then(|| names.map(PathBuf::from));
    for models in [folders].into_iter().chain(by_name) {
        let mut serve = context.hf2q();
        serve.env("HF_HUB_CACHE", context.scratch("hub")).arg("serve").arg(&models[0]);
        for other in &models[1..] {
            serve.arg("--embedding-model").arg(other);
        }
        let server = ServerProcess::start(&mut serve)?;
        peers.python(CLIENT).arg(&server.url).arg(&expected).shown()?;
    }
    Ok(())
}

/// Tiny rerankers' scores, from our conversions and from llama.cpp's.
fn rerankers(context: &CheckContext) -> Result<()> {
    const SCRIPT: &str = "checkpoints/tiny_rerankers.py";
    let peers = context.peers;
    let folder = context.result("rerankers", &[SCRIPT, GENERATORS], (), |out| {
        peers.python_with_converter(SCRIPT).arg(peers.folder()).arg(out).succeeds()
    })?;
    let ours = |name: &str| context.converted(&folder.join(name), "f32");
    let mut cases = Vec::new();
    for name in ["xlm-roberta", "modern-bert-cls", "modern-bert", "qwen3"] {
        let own = ours(name)?;
        let theirs = folder.join(format!("{name}.gguf"));
        if theirs.exists() {
            println!(
                "  {name}: {} tensors and the keys equal llama.cpp's",
                files::require_same(&own, &theirs)?
            );
            cases.push((theirs, name));
        }
        cases.push((own, name));
    }
    let check = |(file, name): &(PathBuf, &str)| {
        let server = ServerProcess::start(context.hf2q().arg("serve").arg(file).args(["--ctx", "1536"]))?;
        peers.python(CLIENT).arg(&server.url).arg(folder.join(name).join("expected.json")).shown()?;
        Ok("it ranks as the reference does".to_owned())
    };
    each_case(&cases, |(file, _)| name_of(file), check)
}

fn devices(context: &CheckContext) -> Result<()> {
    let variants = references::due(context, references::of_kind(VariantKind::Encoder), Aspect::Reference);
    let on_gpu = references::due(context, variants.clone(), Aspect::Gpu);
    references::each(context, &variants, &[], |reference| {
        let takes_gpu = on_gpu.iter().any(|variant| variant.name == reference.variant.name);
        let file = reference.converted(context, "f32")?;
        let mut findings = Vec::new();
        for device in ["reference", "cpu"].into_iter().chain(takes_gpu.then_some("gpu")) {
            let mut command = parity::command(context, &file, device);
            let difference = parity::difference(&mut command, &reference.stages(), parity::MAX_DIFFERENCE)?;
            findings.push(format!("{device} within {difference:.1e}"));
        }
        Ok(findings.join(", "))
    })
}

fn peer(context: &CheckContext) -> Result<()> {
    let variants = references::due(context, references::of_kind(VariantKind::Encoder), Aspect::Peer);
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
