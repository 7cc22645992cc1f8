//! Every kind of source against its own library's values, and against llama.cpp where that reads it.
//!
//! `conformance/checkpoints/sources/make.py` writes each case's `source`, and a plain f32 checkpoint `expected` with
//! the library's values. Both go through the binary, so their files must hold the same tensors.

use std::iter::zip;
use std::path::{Path, PathBuf};

use hf2q_formats::gguf::{File, TensorInfo};

use super::CheckContext;
use super::context::{each_case, entries, name_of};
use crate::Result;
use crate::peers::SMALL_MODEL;
use crate::process::Run;

pub const CHECKS: super::Checks = &[("sources", sources)];

/// Where a case has a tolerance, its sums were made in another order. Few values may show that.
const MAX_INEXACT_SHARE: f64 = 1e-3;

#[derive(serde::Deserialize)]
pub struct ValueOracle {
    #[serde(rename = "oracle")]
    pub name: String,
    /// The error allowed in a value, as a share of its tensor's largest.
    pub tolerance: f32,
}

fn sources(context: &CheckContext) -> Result<()> {
    let peers = context.peers;
    let folder = context.result("sources", &["checkpoints/sources"], (), |out| {
        let mut script = peers.python("checkpoints/sources/make.py");
        script.env("HF_HUB_OFFLINE", "1");
        script.args([&peers.folder(), &peers.checkpoint(SMALL_MODEL), out]).succeeds()
    })?;
    let check = |case: &PathBuf| Ok(library_values(context, case)? + &peer_bytes(context, case)?);
    each_case(&entries(&folder)?, |case| name_of(case), check)
}

fn converted(context: &CheckContext, case: &Path, part: &str, preset: &str) -> Result<File> {
    Ok(File::open(context.convert(&case.join(part), preset, &format!("{part}.gguf"))?)?)
}

/// Each of our tensors with the other file's, unless the two differ in their names, types or shapes.
fn pairs<'a>(ours: &'a File, theirs: &'a File) -> Result<Vec<(&'a TensorInfo, &'a TensorInfo)>> {
    let counts = [ours, theirs].map(|file| file.tensors().len());
    if counts[0] != counts[1] || counts[0] == 0 {
        return Err(format!("we have {} tensors, not {}", counts[0], counts[1]).into());
    }
    let pair = |our: &'a TensorInfo| {
        let their = theirs.tensor(&our.name).filter(|their| (their.ty, &their.shape) == (our.ty, &our.shape));
        Ok((
            our,
            their.ok_or_else(|| format!("{} is not {} {:?} in both", our.name, our.ty.name(), our.shape))?,
        ))
    };
    ours.tensors().iter().map(pair).collect()
}

fn floats(file: &File, tensor: &TensorInfo) -> Vec<f32> {
    file.data(tensor).as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)).collect()
}

fn library_values(context: &CheckContext, folder: &Path) -> Result<String> {
    let oracle: ValueOracle = serde_json::from_slice(&std::fs::read(folder.join("case.json"))?)?;
    let ours = converted(context, folder, "source", "f32")?;
    let theirs = converted(context, folder, "expected", "f32")?;
    same_values(&ours, &theirs, &oracle)
}

/// Both files are in f32.
pub fn same_values(ours: &File, theirs: &File, oracle: &ValueOracle) -> Result<String> {
    let mut count = 0_u32;
    let mut inexact = 0_u32;
    for (our, their) in pairs(ours, theirs)? {
        let wanted = floats(theirs, their);
        let largest = wanted.iter().fold(0.0, |most: f32, value| most.max(value.abs()));
        for (found, wanted) in zip(floats(ours, our), wanted) {
            let error = (found - wanted).abs() / largest;
            if error > oracle.tolerance || error.is_nan() {
                return Err(format!("{} has {found}, where {} has {wanted}", our.name, oracle.name).into());
            }
            count += 1;
            inexact += u32::from(error > 1e-6);
        }
    }
    if f64::from(inexact) > MAX_INEXACT_SHARE * f64::from(count) {
        return Err(
            format!("{inexact} of {count} values are rounded otherwise than by {}", oracle.name).into()
        );
    }
    Ok(match oracle.tolerance {
        0.0 => format!("all {count} values equal those of {}", oracle.name),
        _ => format!("{} of {count} values are within 1e-6 of those of {}", count - inexact, oracle.name),
    })
}

/// Each preset that llama.cpp has made of the case. `copy` is its converter's file, where that keeps the codes.
fn peer_bytes(context: &CheckContext, case: &Path) -> Result<String> {
    let peer_file = |preset: &str| case.join(format!("peer-{preset}.gguf"));
    let presets: Vec<_> =
        ["copy", "q8_0", "q4_k_m"].into_iter().filter(|preset| peer_file(preset).exists()).collect();
    for preset in &presets {
        let ours = converted(context, case, "source", preset)?;
        let theirs = File::open(peer_file(preset))?;
        if let Some((our, _)) = pairs(&ours, &theirs)?.iter().find(|(a, b)| ours.data(a) != theirs.data(b)) {
            return Err(format!("{} differs from llama.cpp's in {preset}", our.name).into());
        }
    }
    Ok(if presets.is_empty() { String::new() } else { format!("; {} equal llama.cpp's", presets.join(", ")) })
}
