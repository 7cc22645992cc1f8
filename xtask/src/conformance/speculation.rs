//! Each drafter's stages against its reference's, and its file against llama.cpp's.

use std::iter::zip;
use std::path::{Path, PathBuf};

use hf2q_formats::npy;

use super::context::{each_case, entries, name_of};
use super::tiny::{self, SpeculationCase};
use super::{CheckContext, files, parity, references};
use crate::Result;
use crate::process::Run;

pub const CHECKS: super::Checks = &[("speculation-stages", stages), ("speculation-drafts", drafts)];

const SCRIPT: &str = "checkpoints/tiny_drafters.py";
/// As a share of the stage's largest value.
const STAGE_BAR: f32 = 1e-4;
/// For the drafters whose reference gives only logits.
const LOGIT_BAR: f32 = 1e-3;

/// The script's folder for each case.
fn reference_folders(context: &CheckContext, seed: u32) -> Result<PathBuf> {
    let peers = context.peers;
    let checkpoints = references::checkpoint(context, "qwen3", seed)?.with_file_name("");
    context.result("drafters", &[SCRIPT], &checkpoints, |out| {
        let mut script = peers.python_with_converter(SCRIPT);
        script.args([&peers.folder(), &checkpoints, out]).arg(seed.to_string()).succeeds()
    })
}

fn cases() -> Vec<(&'static String, &'static SpeculationCase)> {
    tiny::CHECKS.values().flat_map(|checks| &checks.speculation).collect()
}

/// Those that this run takes. A variant in `--variants` stands for the cases that are named after it.
fn chosen(context: &CheckContext) -> Vec<(&'static String, &'static SpeculationCase)> {
    let (chosen, others): (Vec<_>, Vec<_>) =
        cases().into_iter().partition(|(name, _)| context.takes(name.split('-').next().unwrap_or(name)));
    if !others.is_empty() {
        context.leave_out(format!("{} cases (--variants)", others.len()));
    }
    chosen
}

/// DSpark has no other published implementation here than llama.cpp's.
fn drafts(context: &CheckContext) -> Result<()> {
    if !context.thorough && context.variants.is_empty() {
        return context.skip("it builds llama-server, which is left to --thorough");
    }
    context.peers.install(&["python", "llama", "load"])?;
    let folders = reference_folders(context, 0)?;
    let mut due = chosen(context);
    due.retain(|(name, _)| name.starts_with("dspark"));
    let check = |(name, case): &(&String, &SpeculationCase)| {
        let checkpoint = references::checkpoint(context, &case.target, 0)?;
        let mut script = context.peers.python("oracles/peer_drafts.py");
        script.arg(context.peers.folder()).arg(&context.binary).arg(context.converted(&checkpoint, "f32")?);
        Ok(script.arg(folders.join(name).join("peer.gguf")).text()?.trim().to_owned())
    };
    each_case(&due, |(name, _)| name.to_string(), check)
}

fn stages(context: &CheckContext) -> Result<()> {
    let cases = cases();
    let due = chosen(context);
    let takes_gpu = context.thorough || !context.variants.is_empty();
    if !takes_gpu {
        context.leave_out("the GPU (--thorough)".to_owned());
    }
    let devices = if takes_gpu { &["cpu", "gpu"][..] } else { &["cpu"] };
    for seed in references::seeds(context) {
        let folders = reference_folders(context, seed)?;
        let is_unlisted =
            |path: &&PathBuf| path.is_dir() && cases.iter().all(|(name, _)| !path.ends_with(name));
        if let Some(folder) = entries(&folders)?.iter().find(is_unlisted) {
            return Err(format!("no checks.toml has [speculation.{}]", name_of(folder)).into());
        }
        let check = |(name, case): &(&String, &SpeculationCase)| {
            let pair = DraftPair::convert(context, folders.join(name), case, seed)?;
            let mut findings = Vec::new();
            for device in devices {
                findings.push(format!(
                    "{} stages within {:.1e} on {device}",
                    case.stages,
                    pair.worst_stage(device)?
                ));
            }
            if case.converted_by_peer {
                let tensors =
                    files::require_same(&pair.drafter_file(seed)?, &pair.reference.join("peer.gguf"))?;
                findings.push(format!("its {tensors} tensors and its keys equal llama.cpp's"));
            }
            Ok(findings.join("; "))
        };
        each_case(&due, |(name, _)| format!("{name}, seed {seed}"), check)?;
    }
    Ok(())
}

/// A target and its drafter, converted.
struct DraftPair<'a> {
    context: &'a CheckContext<'a>,
    reference: PathBuf,
    stages: usize,
    target: PathBuf,
    /// `None` if the drafter is a block of the target's checkpoint.
    drafter: Option<PathBuf>,
}

impl<'a> DraftPair<'a> {
    fn convert(
        context: &'a CheckContext,
        reference: PathBuf,
        case: &SpeculationCase,
        seed: u32,
    ) -> Result<Self> {
        let checkpoint = references::checkpoint(context, &case.target, seed)?;
        let folder = context.scratch(&format!("{}-{seed}", name_of(&reference)));
        std::fs::create_dir(&folder)?;
        let convert = |from: &Path, to: &Path| {
            let mut convert = context.hf2q();
            convert.arg("convert").arg(from).args(["--quant", "f32", "--text-only", "-o"]).arg(to);
            convert
        };
        let target = folder.join("target.gguf");
        convert(&checkpoint, &target).succeeds()?;
        let published = reference.join("drafter");
        let drafter = published.exists().then(|| folder.join("drafter.gguf"));
        if let Some(drafter) = &drafter {
            convert(&published, drafter).arg("--target").arg(&checkpoint).succeeds()?;
        }
        Ok(Self { context, reference, stages: case.stages, target, drafter })
    }

    /// The folder with our stages.
    fn dump(&self, device: &str) -> Result<PathBuf> {
        let settings: serde_json::Value = hf2q_formats::json::read(&self.reference.join("case.json"))?;
        let is_dflash = self.reference.join("stages/drafter_logits.npy").exists();
        let dump = self.target.with_file_name(device);
        let mut command = parity::command(self.context, &self.target, device);
        command.arg("--dump").arg(&dump).args(["--speculate", if is_dflash { "dflash" } else { "mtp" }]);
        command.args(["--tokens", &settings["tokens"].to_string()]);
        command.args(["--token-id", &settings["token_id"].to_string()]);
        if let Some(drafter) = &self.drafter {
            command.arg("--draft").arg(drafter);
        }
        if name_of(&self.reference).ends_with("moe") {
            command.arg("--hidden-init").arg(self.reference.with_file_name("state.npy"));
        }
        command.succeeds()?;
        Ok(dump)
    }

    fn worst_stage(&self, device: &str) -> Result<f32> {
        let files = entries(&self.reference.join("stages"))?;
        if files.len() != self.stages {
            return Err(format!("the reference has {} stages", files.len()).into());
        }
        let has_only_logits = self.stages <= 2;
        let dump = self.dump(device)?;
        let mut worst = 0.0_f32;
        for file in &files {
            let name = name_of(file);
            let (shape, want) = npy::read(file)?;
            let (own_shape, got) = npy::read(&dump.join(&name))?;
            let scale = if has_only_logits { 1.0 } else { largest(want.iter().copied()) };
            let bar = match name.as_str() {
                "drafter_tokens.npy" => 0.0,
                _ if has_only_logits => LOGIT_BAR,
                _ => STAGE_BAR,
            };
            let error = largest(zip(&got, &want).map(|(got, want)| got - want)) / scale;
            if shape != own_shape || error.is_nan() || error > bar {
                return Err(
                    format!("on {device}, {name} is {own_shape:?} for {shape:?}, and {error:e} off").into()
                );
            }
            worst = worst.max(error);
        }
        Ok(worst)
    }

    /// DeepSeek-V4's head is compared in its published types, as llama.cpp converts it.
    fn drafter_file(&self, seed: u32) -> Result<PathBuf> {
        if let Some(drafter) = &self.drafter {
            return Ok(drafter.clone());
        }
        let published = references::checkpoint(self.context, "deepseek4", seed)?;
        let head = self.target.with_file_name("head.gguf");
        let mut convert = self.context.hf2q();
        convert
            .arg("convert")
            .arg(&published)
            .arg("--target")
            .arg(&published)
            .arg("-o")
            .arg(&head)
            .succeeds()?;
        Ok(head)
    }
}

/// A NaN counts as the largest.
fn largest(values: impl Iterator<Item = f32>) -> f32 {
    values.map(f32::abs).max_by(f32::total_cmp).unwrap_or(0.0)
}
