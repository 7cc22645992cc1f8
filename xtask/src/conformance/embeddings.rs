//! The encoders: real ones against sentence-transformers, and tiny ones against transformers and llama.cpp.

use std::path::{Path, PathBuf};

use hf2q_formats::gguf::File;

use super::Context;
use super::families::tiny;
use super::serving::Server;
use crate::Result;
use crate::process::{Run, number};

pub const CHECKS: super::Checks =
    &[("embeddings-real", real), ("embeddings-devices", devices), ("embeddings-peer", peer)];

/// The cross-encoder comes first.
const REAL: [&str; 3] =
    ["cross-encoder/ms-marco-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"];
const TINY: [&str; 2] = ["bert", "nomic-bert"];
const PRESETS: [&str; 2] = ["q8_0", "q4_k_m"];
const MAX_DIFFERENCE: f64 = 1e-3;

/// No preset is named, so this also holds the one that an encoder gets by default.
fn real(context: &Context) -> Result<()> {
    let peers = context.peers;
    let folders = REAL.map(|name| peers.checkpoint(name.rsplit('/').next().unwrap_or(name)));
    let expected = peers.result("embeddings.json", |out| {
        peers.python("oracles/peer_embeddings.py").arg(out).args(&folders).captured().map(drop)
    })?;
    let by_name = context.thorough.then(|| REAL.map(PathBuf::from));
    for [first, others @ ..] in [folders].into_iter().chain(by_name) {
        let mut serve = context.hf2q();
        serve.env("HF_HUB_CACHE", context.scratch("hub")).arg("serve").arg(first);
        for other in others {
            serve.arg("--embedding-model").arg(other);
        }
        let server = Server::start(&mut serve)?;
        peers.python("clients/embeddings_client.py").arg(&server.url).arg(&expected).shown()?;
    }
    Ok(())
}

/// `hf2q parity` over the tokens of a tiny checkpoint's reference.
fn parity(context: &Context, checkpoint: &Path, file: &Path) -> Result<std::process::Command> {
    let tokens = std::fs::read_to_string(checkpoint.join("reference/tokens.txt"))?;
    let mut parity = context.hf2q();
    parity.arg("parity").arg(file).args(["--json", "--tokens", &tokens]);
    Ok(parity)
}

fn devices(context: &Context) -> Result<()> {
    for seed in 0..if context.thorough { 3 } else { 1 } {
        for name in TINY {
            let checkpoint = tiny(context, name, seed)?;
            let file = context.converted(&checkpoint, "f32")?;
            for device in ["reference", "cpu", "gpu"] {
                let mut parity = parity(context, &checkpoint, &file)?;
                parity.args(["--device", device, "--tolerance", &MAX_DIFFERENCE.to_string(), "--against"]);
                let report = parity.arg(checkpoint.join("reference")).json()?;
                let mut stages = report["stages"].as_array().into_iter().flatten();
                let last = stages
                    .find(|stage| stage["name"] == "embeddings")
                    .ok_or("no embeddings were compared")?;
                println!("  {name}, seed {seed}, {device}: within {:.1e}", number(last, "/max_difference")?);
            }
            // The next seed's checkpoint has the same name.
            std::fs::remove_file(file)?;
        }
    }
    Ok(())
}

fn peer(context: &Context) -> Result<()> {
    let peers = context.peers;
    let checkpoints = TINY.iter().map(|name| tiny(context, name, 0)).collect::<Result<Vec<_>>>()?;
    let group = checkpoints[0].parent().and_then(Path::file_name).ok_or("a checkpoint is in a folder")?;
    let converted = peers.result(&format!("encoders-of-{}", group.display()), |out| {
        let mut script = peers.python("oracles/peer_families.py");
        script.args([&peers.folder(), out]).arg(PRESETS.join(",")).args(&checkpoints).captured().map(drop)
    })?;
    for (name, checkpoint) in TINY.iter().zip(&checkpoints) {
        for preset in PRESETS {
            let (ours, theirs) =
                (context.converted(checkpoint, preset)?, converted.join(format!("{name}-{preset}.gguf")));
            context.hf2q().arg("diff").args([&ours, &theirs]).captured()?;
            same_keys(name, &File::open(&ours)?, &File::open(&theirs)?)?;

            let dump = context.scratch("dump");
            parity(context, checkpoint, &ours)?.args(["--device", "cpu", "--dump"]).arg(&dump).captured()?;
            let exactly = ["--device", "cpu", "--tolerance", "0", "--against"];
            parity(context, checkpoint, &theirs)?.args(exactly).arg(&dump).captured()?;
            peer_runs(context, &ours)?;
            println!(
                "  {name}, {preset}: the tensors and keys are equal, and each side runs the other's file"
            );
        }
    }
    peer_runs(context, &context.converted(&peers.checkpoint("ms-marco-MiniLM-L6-v2"), "q8_0")?)
}

fn peer_runs(context: &Context, file: &Path) -> Result<()> {
    let mut bench = context.peers.llama("llama-bench");
    bench
        .args(["-embd", "1", "-p", "16", "-n", "0", "-r", "1", "-t", "1", "-m"])
        .arg(file)
        .captured()
        .map(drop)
}

fn same_keys(architecture: &str, ours: &File, theirs: &File) -> Result<()> {
    let is_read = |key: &str| key.starts_with(architecture) || key.starts_with("tokenizer.");
    let differing = theirs
        .metadata()
        .iter()
        .filter(|(key, value)| is_read(key) && ours.metadata().get(key) != Some(value));
    match differing.map(|(key, _)| key).collect::<Vec<_>>()[..] {
        [] => Ok(()),
        ref keys => {
            Err(format!("{architecture}: these keys are not llama.cpp's: {}", keys.join(", ")).into())
        }
    }
}
