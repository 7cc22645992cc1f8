//! Each drafter's stages against its reference's, and its file against llama.cpp's.

use std::path::{Path, PathBuf};

use hf2q_formats::gguf::File;
use hf2q_formats::npy;

use super::Context;
use super::families::{differing_keys, differing_tensors, fingerprint, tiny};
use crate::process::Run;
use crate::{Result, workspace};

pub const CHECKS: super::Checks = &[("speculation-stages", stages)];

const SCRIPT: &str = "checkpoints/tiny_drafters.py";
/// As a share of the stage's largest value.
const STAGE_BAR: f32 = 1e-4;
/// For the drafters whose reference gives only logits.
const LOGIT_BAR: f32 = 1e-3;

/// A folder of the script's, its target, and the stages that the reference has.
const CASES: [(&str, &str, usize); 7] = [
    ("dflash-qwen3", "qwen3", 7),
    ("dflash-qwen35", "qwen35", 7),
    ("dflash-gemma4-dense", "gemma4-dense", 7),
    ("mtp-qwen35", "qwen35", 13),
    ("mtp-qwen35-moe", "qwen35-moe", 13),
    ("assistant", "gemma4-dense", 2),
    ("deepseek", "deepseek4-exact", 2),
];

fn references(context: &Context, seed: u32) -> Result<PathBuf> {
    let (peers, checkpoint) = (context.peers, tiny(context, "qwen3", seed)?);
    let name = format!("drafters-{}-{seed}", fingerprint(&[SCRIPT, "../scripts/drafter_dump.py"])?);
    peers.result(&name, |out| {
        let mut script = peers.python(SCRIPT);
        let paths = [
            workspace::root().join("conformance"),
            workspace::root().join("scripts"),
            peers.llama_source(),
            peers.llama_source().join("gguf-py"),
        ];
        script.env("PYTHONPATH", std::env::join_paths(paths)?);
        script
            .args([&peers.folder(), &checkpoint.with_file_name(""), out])
            .arg(seed.to_string())
            .captured()
            .map(drop)
    })
}

fn stages(context: &Context) -> Result<()> {
    for seed in 0..if context.thorough { 3 } else { 1 } {
        let references = references(context, seed)?;
        for (name, target, count) in CASES {
            let case = Case::convert(context, references.join(name), &tiny(context, target, seed)?)?;
            let devices = ["cpu"].into_iter().chain(context.thorough.then_some("gpu"));
            for device in devices {
                let worst = case
                    .worst_stage(device, count)
                    .map_err(|error| format!("{name} on {device}: {error}"))?;
                println!("  {name}, seed {seed}, {device}: {count} stages within {worst:.1e}");
            }
            case.compare_files(seed).map_err(|error| format!("{name}: {error}"))?;
        }
    }
    Ok(())
}

struct Case<'a> {
    context: &'a Context<'a>,
    reference: PathBuf,
    target: PathBuf,
    drafter: Option<PathBuf>,
}

impl<'a> Case<'a> {
    fn convert(context: &'a Context, reference: PathBuf, checkpoint: &Path) -> Result<Self> {
        let [target, drafter, head] =
            ["target.gguf", "drafter.gguf", "mtp-target.gguf"].map(|name| context.scratch(name));
        drop(std::fs::remove_file(&head));
        let convert = |from: &Path, to: &Path| {
            let mut convert = context.hf2q();
            convert.arg("convert").arg(from).args(["--quant", "f32", "--text-only", "-o"]).arg(to);
            convert
        };
        convert(checkpoint, &target).captured()?;
        let published = reference.join("drafter");
        if published.exists() {
            convert(&published, &drafter).arg("--target").arg(checkpoint).captured()?;
        }
        Ok(Self { context, target, drafter: published.exists().then_some(drafter), reference })
    }

    fn worst_stage(&self, device: &str, count: usize) -> Result<f32> {
        let settings: serde_json::Value =
            serde_json::from_slice(&std::fs::read(self.reference.join("case.json"))?)?;
        let (dump, name) = (self.context.scratch("dump"), self.reference.to_string_lossy());
        drop(std::fs::remove_dir_all(&dump));
        let mut parity = self.context.hf2q();
        parity.env("GALLIVM_PERF", "nopt").arg("parity").arg(&self.target).arg("--dump").arg(&dump);
        parity.args([
            "--device",
            device,
            "--tokens",
            &settings["tokens"].to_string(),
            "--token-id",
            &settings["token_id"].to_string(),
        ]);
        parity.args([
            "--speculate",
            if self.reference.join("stages/drafter_logits.npy").exists() { "dflash" } else { "mtp" },
        ]);
        if let Some(drafter) = &self.drafter {
            parity.arg("--draft").arg(drafter);
        }
        if name.ends_with("moe") {
            parity.arg("--hidden-init").arg(self.reference.with_file_name("state.npy"));
        }
        parity.captured()?;

        let files = self.reference.join("stages").read_dir()?.collect::<std::io::Result<Vec<_>>>()?;
        if files.len() != count {
            return Err(format!("the reference has {} stages", files.len()).into());
        }
        files.iter().try_fold(0.0_f32, |worst, file| {
            let ((shape, want), (own_shape, got)) =
                (npy::read(&file.path())?, npy::read(&dump.join(file.file_name()))?);
            let largest = |values: &mut dyn Iterator<Item = f32>| {
                values.map(f32::abs).max_by(f32::total_cmp).unwrap_or(0.0)
            };
            let (scale, bar) =
                if count > 2 { (largest(&mut want.iter().copied()), STAGE_BAR) } else { (1.0, LOGIT_BAR) };
            let error = largest(&mut got.iter().zip(&want).map(|(got, want)| got - want)) / scale;
            if shape == own_shape && error <= bar {
                Ok(worst.max(error))
            } else {
                Err(format!("{:?} is {own_shape:?} for {shape:?}, and {error:e} off", file.file_name())
                    .into())
            }
        })
    }

    /// Where llama.cpp has converted the drafter too, the two files are equal.
    fn compare_files(&self, seed: u32) -> Result<()> {
        let theirs = self.reference.join("peer.gguf");
        if !theirs.exists() {
            return Ok(());
        }
        let head = || -> Result<PathBuf> {
            let (published, head) =
                (tiny(self.context, "deepseek4", seed)?, self.context.scratch("head.gguf"));
            let mut convert = self.context.hf2q();
            convert
                .arg("convert")
                .arg(&published)
                .arg("--target")
                .arg(&published)
                .arg("-o")
                .arg(&head)
                .captured()?;
            Ok(head)
        };
        let ours = File::open(self.drafter.clone().map_or_else(head, Ok)?)?;
        let theirs = File::open(theirs)?;
        match &[differing_keys(&ours, &theirs), differing_tensors(&ours, &theirs)].concat()[..] {
            [] => println!("    its {} tensors and its keys equal llama.cpp's", theirs.tensors().len()),
            differing => return Err(differing.join("\n    ").into()),
        }
        Ok(())
    }
}
