//! Our files against llama.cpp's, and each engine on the other's files.

use std::iter::zip;
use std::path::{Path, PathBuf};

use hf2q_formats::gguf::{File, TensorInfo, same_shape};

use super::devices::difference;
use super::tiny::{Case, each_decoder, fingerprint, group_of, tiny};
use crate::Result;
use crate::conformance::Context;
use crate::process::{Run, number};

const SCRIPT: &str = "oracles/peer_families.py";
const QUANTIZED: [&str; 2] = ["q8_0", "q4_k_m"];
/// llama.cpp reads its GELU from a table of f16, which moves Gemma's logits by 7e-3.
const MAX_PERPLEXITY_GAP: f64 = 1e-3;

pub fn same_bytes(context: &Context) -> Result<()> {
    each_decoder(context, |case| peer_file(case, "q8_0").map(drop), compare_files)
}

pub fn exchange(context: &Context) -> Result<()> {
    let presets = if context.thorough { &["q4_k_m", "f32"][..] } else { &["q4_k_m"] };
    let prepare = |case: &Case| presets.iter().try_for_each(|preset| peer_file(case, preset).map(drop));
    each_decoder(context, prepare, exchange_files)
}

fn compare_files(case: &Case) -> Result<String> {
    let mut said = Vec::new();
    for preset in QUANTIZED {
        let (ours, theirs) = (File::open(case.converted(preset)?)?, File::open(peer_file(case, preset)?)?);
        let (keys, tensors) = (differing_keys(&ours, &theirs), differing_tensors(&ours, &theirs));
        if let differing @ [_, ..] = &[keys, tensors].concat()[..] {
            let first = differing[..differing.len().min(8)].join("\n    ");
            return Err(format!("{} differences in {preset}:\n    {first}", differing.len()).into());
        }
        said.push(format!("{} {preset} tensors", theirs.tensors().len()));
    }
    Ok(format!("{} and the keys are equal", said.join(", ")))
}

fn exchange_files(case: &Case) -> Result<String> {
    let context = case.context;
    let text = case.scratch.join("text.txt");
    std::fs::write(&text, std::fs::read_to_string(case.folder.join("prompt.txt"))?.repeat(8))?;
    let (ours, theirs) = (case.converted("q4_k_m")?, peer_file(case, "q4_k_m")?);

    // Rounding moves these logits too far for any reference, so each engine is held to itself.
    let dump = case.scratch.join("dump");
    case.parity(&ours, "cpu")?.arg("--dump").arg(&dump).captured()?;
    case.parity(&theirs, "cpu")?.args(["--tolerance", "0", "--against"]).arg(&dump).captured()?;
    let [on_ours, on_theirs] = [&ours, &theirs].map(|file| peer_perplexity(case, file, &text, 32));
    let (on_ours, on_theirs) = (on_ours?, on_theirs?);
    if on_ours != on_theirs {
        return Err(format!("llama.cpp's perplexity is {on_ours} on our file, {on_theirs} on its own").into());
    }

    let (wide, length) = (case.converted("f32")?, 160);
    let mut eval = context.hf2q();
    eval.arg("eval").arg(&wide).args([
        "--device",
        "cpu",
        "--json",
        "--chunks",
        "1",
        "--ctx",
        &length.to_string(),
    ]);
    let perplexity = number(&eval.arg("--text").arg(&text).json()?, "/perplexity")?;
    let gap = (peer_perplexity(case, &wide, &text, length)? / perplexity - 1.0).abs();
    if gap.is_nan() || gap > MAX_PERPLEXITY_GAP {
        return Err(format!("on our f32 file, llama.cpp's perplexity is {gap:.1e} from ours").into());
    }
    let said =
        format!("q4_k_m runs alike from both files; llama.cpp's f32 perplexity is within {gap:.0e} of ours");
    if !context.thorough {
        return Ok(said);
    }
    // Only the interpreter multiplies in f32 by the quantized tensors that DeepSeek-V4's file keeps.
    let difference = difference(case, &peer_file(case, "f32")?, "reference", 512)?;
    Ok(format!("{said}; its f32 file is within {difference:.1e} of transformers"))
}

/// The peer's file. It converts a whole group of checkpoints at once.
fn peer_file(case: &Case, preset: &str) -> Result<PathBuf> {
    let (context, peers) = (case.context, case.context.peers);
    let presets = if QUANTIZED.contains(&preset) { QUANTIZED.join(",") } else { preset.to_owned() };
    let (group, names) = group_of(case.name);
    let result = format!("families-{}-{presets}-{group}-{}", fingerprint(&[SCRIPT])?, case.seed);
    let folder = peers.result(&result, |out| {
        let checkpoints =
            names.iter().map(|name| tiny(context, name, case.seed)).collect::<Result<Vec<_>>>()?;
        peers.python(SCRIPT).args([&peers.folder(), out]).arg(&presets).args(checkpoints).captured().map(drop)
    })?;
    Ok(folder.join(format!("{}-{preset}.gguf", case.name)))
}

fn peer_perplexity(case: &Case, file: &Path, text: &Path, length: usize) -> Result<f64> {
    let mut peer = case.context.peers.llama("llama-perplexity");
    peer.args([
        "--chunks",
        "1",
        "--no-escape",
        "--no-warmup",
        "-t",
        "1",
        "-fa",
        "off",
        "-ctk",
        "f32",
        "-ctv",
        "f32",
    ]);
    let length = length.to_string();
    peer.args(["-c", &length, "-b", &length, "-m"]).arg(file).arg("-f").arg(text);
    peer.number_logged_after("Final estimate: PPL = ")
}

/// The peer's keys that decide what a model computes, where ours are not the same.
pub fn differing_keys(ours: &File, theirs: &File) -> Vec<String> {
    let architecture = theirs.metadata().get("general.architecture").and_then(|name| name.as_str());
    let own = format!("{}.", architecture.unwrap_or_default());
    let starts = [&own, "tokenizer.", "general.architecture", "general.file_type", "general.sampling."];
    // For DeepSeek-V4, each converter supplies a template of its own.
    let is_supplied = |key: &str| key == "tokenizer.chat_template" && architecture == Some("deepseek4");
    let compared =
        theirs.metadata().iter().filter(|(key, _)| starts.iter().any(|start| key.starts_with(start)));
    compared
        .filter(|(key, value)| !is_supplied(key) && ours.metadata().get(key) != Some(value))
        .map(|(key, value)| {
            let own =
                ours.metadata().get(key).map_or("nothing".into(), |own| format!("{} {own}", own.type_name()));
            format!("{key}: ours {own:.80}, theirs {} {:.80}", value.type_name(), value.to_string())
        })
        .collect()
}

pub fn differing_tensors(ours: &File, theirs: &File) -> Vec<String> {
    let is_same = |a: &TensorInfo, b: &TensorInfo| {
        let (a_bytes, b_bytes) = (ours.data(a), theirs.data(b));
        // Two implementations of `exp` may differ in the last bit.
        let is_close = a.name.ends_with(".ssm_a") && within_a_bit(a_bytes, b_bytes);
        a.ty == b.ty && same_shape(&a.shape, &b.shape) && (a_bytes == b_bytes || is_close)
    };
    let extra = ours.tensors().iter().filter(|tensor| theirs.tensor(&tensor.name).is_none());
    let differing = theirs.tensors().iter().filter_map(|b| match ours.tensor(&b.name) {
        Some(a) if is_same(a, b) => None,
        Some(a) => Some(format!("{}: ours {} {:?}, theirs {} {:?}", a.name, a.ty, a.shape, b.ty, b.shape)),
        None => Some(format!("{}: only theirs", b.name)),
    });
    differing.chain(extra.map(|tensor| format!("{}: only ours", tensor.name))).collect()
}

fn within_a_bit(a: &[u8], b: &[u8]) -> bool {
    zip(a.as_chunks().0, b.as_chunks().0)
        .all(|(a, b)| u32::from_le_bytes(*a).abs_diff(u32::from_le_bytes(*b)) <= 1)
}
