//! Checks that need only a model's shape: the type of each tensor, and files of random weights.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use hf2q_formats::imatrix::{Imatrix, ImatrixEntry};
use serde_json::{Map, Value};

use super::{CheckContext, PRESETS, bench_on_peer};
use crate::Result;
use crate::conformance::context::entries;
use crate::process::Run;

/// Small models that between them meet every rule: shared key heads, 70B, 8 experts, drafting blocks.
const SHAPES: &str = include_str!("../../../../conformance/checkpoints/small_shapes.json");
/// They shift the counts, overlap, fall back, and name a tensor that is never quantized.
const OVERRIDES: [&str; 4] =
    [r"blk\.[01]\.(attn_v|attn_qkv|ffn_down)=q8_0", "FFN_(?!down)=iq3_s", "norm|inp=q4_0", "embd=f16"];

fn configs() -> Result<Map<String, Value>> {
    let file: BTreeMap<String, Map<String, Value>> = serde_json::from_str(SHAPES)?;
    let complete = |(name, own): (&String, &Value)| {
        let mut config = file["common"].clone();
        config.extend(own.as_object().cloned().unwrap_or_default());
        (name.clone(), config.into())
    };
    Ok(file["shapes"].iter().map(complete).collect())
}

pub fn config(name: &str) -> Result<Value> {
    Ok(configs()?.remove(name).ok_or(format!("there is no shape {name}"))?)
}

fn config_files(context: &CheckContext) -> Result<Vec<PathBuf>> {
    let write = |(name, config): (String, Value)| {
        let path = context.scratch(&format!("{name}.json"));
        std::fs::write(&path, config.to_string())?;
        Ok(path)
    };
    configs()?.into_iter().map(write).collect()
}

fn random_file(context: &CheckContext, config: &Path, flags: &[&str]) -> Result<PathBuf> {
    let file = context.scratch("random.gguf");
    context
        .hf2q()
        .arg("convert")
        .arg(config)
        .arg("--random-weights")
        .args(flags)
        .arg("-o")
        .arg(&file)
        .succeeds()?;
    Ok(file)
}

/// Each preset's types, from a dry run of both tools.
pub fn types(context: &CheckContext) -> Result<()> {
    // The rules ask only whether there is an importance matrix.
    let imatrix = context.scratch("imatrix.gguf");
    Imatrix { entries: [("none".into(), ImatrixEntry::empty(1, 1))].into(), ..Imatrix::default() }
        .write(&imatrix)?;
    let with_imatrix = ["--imatrix", imatrix.to_str().ok_or("the scratch folder's name is not UTF-8")?];
    let with_overrides = OVERRIDES.map(|rule| ["--tensor-type", rule]).concat();
    let quantized = PRESETS.into_iter().filter(|preset| preset.contains(['q', '_']));
    let mut cases: Vec<_> =
        quantized.flat_map(|preset| [(preset, &[][..]), (preset, &with_imatrix)]).collect();
    cases.extend(["q4_k_m", "iq3_xs", "iq2_s"].map(|preset| (preset, &with_overrides[..])));

    for config in config_files(context)? {
        let file = random_file(context, &config, &["--quant", "copy"])?;
        let name = config.file_stem().unwrap_or_default();
        let mut refused = 0;
        for (preset, flags) in &cases {
            let ours = our_types(context, &file, preset, flags);
            let theirs = peer_types(context, &file, preset, flags);
            let (ours, theirs) = match (ours, theirs) {
                (Err(ours), Err(_)) if ours.to_string().contains("do not divide") => {
                    refused += 1;
                    continue;
                }
                (ours, theirs) => (ours?, theirs?),
            };
            if ours != theirs {
                let differing = ours.iter().find(|(tensor, ty)| theirs.get(*tensor) != Some(ty));
                let theirs = differing.and_then(|(tensor, _)| theirs.get(tensor));
                return Err(format!(
                    "{} in {preset} {flags:?}: ours {differing:?}, theirs {theirs:?}",
                    name.display()
                )
                .into());
            }
        }
        println!(
            "  {}: the same types in {} cases; both refuse {refused}",
            name.display(),
            cases.len() - refused
        );
    }
    Ok(())
}

fn our_types(
    context: &CheckContext,
    file: &Path,
    preset: &str,
    flags: &[&str],
) -> Result<BTreeMap<String, String>> {
    let plan = context
        .hf2q()
        .arg("convert")
        .arg(file)
        .args(["--dry-run", "--json", "--quant", preset])
        .args(flags)
        .json()?;
    let named =
        |tensor: &Value| Some((tensor["name"].as_str()?.to_owned(), tensor["type"].as_str()?.to_owned()));
    Ok(plan["tensors"]
        .as_array()
        .and_then(|tensors| tensors.iter().map(named).collect())
        .ok_or("the plan lists no tensors")?)
}

/// Reads lines such as `[ 1/ 9] NAME - [SHAPE], type = bf16, size = 1 MiB -> 0.3 MiB (q4_K)`.
fn peer_types(
    context: &CheckContext,
    file: &Path,
    preset: &str,
    flags: &[&str],
) -> Result<BTreeMap<String, String>> {
    let log = context
        .peers
        .llama("llama-quantize")
        .arg("--dry-run")
        .args(flags)
        .arg(file)
        .arg(preset)
        .captured()?
        .stderr;
    let parse = |line: &str| {
        let name = line.strip_prefix('[')?.split_once("] ")?.1.split(' ').next()?;
        let (old, size) = line.split_once("type = ")?.1.split_once(',')?;
        let new = size.strip_suffix(')').and_then(|size| size.rsplit('(').next());
        Some((name.to_owned(), new.unwrap_or(old).trim().to_lowercase()))
    };
    Ok(String::from_utf8_lossy(&log).lines().filter_map(parse).collect())
}

/// A file made from a config alone has no tokenizer, and both benchmarks must still run it.
pub fn random_weights(context: &CheckContext) -> Result<()> {
    let mut configs = config_files(context)?;
    if !context.thorough {
        context.leave_out("the published configs (--thorough)".to_owned());
    } else if let Some(published) = context.outside_data("families/configs") {
        configs.extend(entries(&published)?);
    }
    for config in configs {
        let text = std::fs::read_to_string(&config)?;
        // The least depth at which every kind of layer is there.
        let layers = if text.contains("sliding_attention") { "6" } else { "4" };
        let file = random_file(context, &config, &["--layers", layers, "--quant", "q4_k_m"])?;
        bench_on_peer(context, &file)?;
        if !text.contains("Bert") {
            let flags = ["-p", "8", "-n", "2", "-r", "1", "-t", "1", "--device", "cpu"];
            context.hf2q().arg("bench").arg(&file).args(flags).succeeds()?;
        }
        std::fs::remove_file(file)?;
        println!(
            "  {}: the benchmarks run {layers} layers",
            config.file_stem().unwrap_or_default().display()
        );
    }
    Ok(())
}
