//! The families that see: pixels and logits against transformers, and projectors against llama.cpp.

use std::iter::zip;
use std::path::{Path, PathBuf};
use std::process::Command;

use hf2q_formats::gguf::File;
use hf2q_formats::npy;

use super::Context;
use super::families::{differing_keys, differing_tensors, fingerprint};
use crate::Result;
use crate::process::{Run, number};

pub const CHECKS: super::Checks = &[
    ("vision-pixels", pixels),
    ("vision-prompts", prompts),
    ("vision-cpu", processor),
    ("vision-gpu", gpu),
    ("vision-files", files),
    ("vision-exchange", exchange),
];

const NAMES: [&str; 5] = ["qwen3-vl", "qwen3-vl-moe", "qwen35-vl", "gemma4-vision", "gemma4-e-vision"];
/// One for each processor and template.
const ONE_OF_EACH: [&str; 2] = ["qwen35-vl", "gemma4-vision"];
const SCRIPTS: [&str; 3] = ["checkpoints/tiny_vision.py", "checkpoints/pictures.py", "checkpoints/towers.py"];
const PEER_SCRIPTS: [&str; 2] = ["oracles/peer_vision.py", "oracles/peer_families.py"];
const PROMPTS: [&str; 2] = ["one", "two"];
const MAX_DIFFERENCE: &str = "1e-3";
/// Of 255.
const MAX_LEVELS: f32 = 2.0;

/// The folder with the checkpoints and the pictures.
fn tiny(context: &Context) -> Result<PathBuf> {
    let peers = context.peers;
    peers.result(&format!("vision-{}", fingerprint(&SCRIPTS)?), |out| {
        let mut script = peers.python(SCRIPTS[0]);
        script.args([&peers.folder(), out]).captured().map(drop)
    })
}

/// The folder with llama.cpp's conversions of them.
fn peer_files(context: &Context) -> Result<PathBuf> {
    let (peers, tiny) = (context.peers, tiny(context)?);
    peers.result(&format!("vision-peer-{}", fingerprint(&[&SCRIPTS[..], &PEER_SCRIPTS].concat())?), |out| {
        let checkpoints = NAMES.map(|name| tiny.join(name));
        peers.python(PEER_SCRIPTS[0]).args([&peers.folder(), out]).args(checkpoints).captured().map(drop)
    })
}

fn projector_of(model: &Path) -> PathBuf {
    model.with_file_name(format!("mmproj-{}", model.file_name().unwrap_or_default().to_string_lossy()))
}

fn parity(context: &Context, model: &Path, device: &str) -> Command {
    let mut parity = context.hf2q();
    // Lavapipe would spend longer optimising each kernel than running it.
    parity.env("GALLIVM_PERF", "nopt").arg("parity").arg(model).args(["--json", "--device", device]);
    parity
}

fn pixels(context: &Context) -> Result<()> {
    let (tiny, dump) = (tiny(context)?, context.scratch("dump"));
    for name in ONE_OF_EACH {
        let (model, mut worst, mut count) = (context.converted(&tiny.join(name), "f16")?, 0.0_f32, 0);
        for picture in tiny.join("pictures").read_dir()? {
            let picture = picture?;
            let file = picture.file_name().to_string_lossy().into_owned();
            let mut run = parity(context, &model, "cpu");
            run.args(["--prompt", "a", "--image"]).arg(picture.path()).arg("--dump").arg(&dump).captured()?;
            let (shape, ours) = npy::read(&dump.join("image_0_patches.npy"))?;
            let (wanted, theirs) = npy::read(&tiny.join(name).join(format!("patches/{file}.npy")))?;
            if shape != wanted {
                return Err(
                    format!("{name}, {file}: patches of {shape:?}, and the processor's {wanted:?}").into()
                );
            }
            // Both families read values from -1 to 1.
            let levels = zip(&ours, theirs).map(|(ours, theirs)| (ours - theirs).abs() * 127.5);
            let found = levels.max_by(f32::total_cmp).unwrap_or(f32::NAN);
            if found.is_nan() || found > MAX_LEVELS {
                return Err(format!("{name}, {file}: {found:.2} levels from the processor").into());
            }
            worst = worst.max(found);
            count += 1;
        }
        println!("  {name}: {count} pictures with equal token counts, within {worst:.2} of 255");
    }
    Ok(())
}

fn prompts(context: &Context) -> Result<()> {
    let tiny = tiny(context)?;
    for name in ONE_OF_EACH {
        let mut script = context.peers.python("clients/image_prompts.py");
        script.arg(&context.binary).arg(context.converted(&tiny.join(name), "f16")?);
        script.args([tiny.join(name).join("chat.json"), tiny.join("pictures")]);
        println!("  {name}: {}", script.text()?.trim());
    }
    Ok(())
}

/// The largest difference in a logit. Fails unless each of the reference's stages was compared, and agrees.
fn difference(mut parity: Command, tiny: &Path, name: &str, prompt: &str) -> Result<f64> {
    let reference = tiny.join(name).join(prompt);
    for picture in std::fs::read_to_string(reference.join("images.txt"))?.lines() {
        parity.arg("--image").arg(tiny.join("pictures").join(picture));
    }
    parity.args([
        "--tokens",
        &std::fs::read_to_string(reference.join("tokens.txt"))?,
        "--tolerance",
        MAX_DIFFERENCE,
    ]);
    let report = parity.arg("--against").arg(&reference).json()?;
    // Beside the stages, the reference has its tokens and its images.
    let (stages, dumped) =
        (report["stages"].as_array().ok_or("no stages")?, reference.read_dir()?.count() - 2);
    match stages.iter().find(|stage| stage["name"] == "logits") {
        Some(logits) if stages.len() == dumped => number(logits, "/max_difference"),
        _ => Err(format!("{name}: {} of {dumped} stages were compared", stages.len()).into()),
    }
}

fn logits(context: &Context, device: &str, names: &[&str], chunks: &[&str]) -> Result<()> {
    let tiny = tiny(context)?;
    for name in names {
        let (model, mut worst) = (context.converted(&tiny.join(name), "f32")?, [0.0_f64; 2]);
        for (prompt, worst) in zip(PROMPTS, &mut worst) {
            for chunk in chunks {
                let mut run = parity(context, &model, device);
                run.args(["--chunk", chunk]);
                *worst = worst.max(difference(run, &tiny, name, prompt)?);
            }
        }
        let [one, two] = worst;
        println!(
            "  {name}: {device} within {one:.1e} with one image and {two:.1e} with two, in chunks of {chunks:?}"
        );
    }
    Ok(())
}

fn processor(context: &Context) -> Result<()> {
    logits(context, "cpu", &NAMES, &["512", "13", "1"])?;
    if context.thorough { logits(context, "reference", &NAMES, &["512"]) } else { Ok(()) }
}

/// Lavapipe is slow, two minutes for each, so by default it takes the one with deep-stack features.
fn gpu(context: &Context) -> Result<()> {
    match context.thorough {
        true => logits(context, "gpu", &NAMES, &["512", "13"]),
        false => logits(context, "gpu", &["qwen3-vl"], &["512"]),
    }
}

fn files(context: &Context) -> Result<()> {
    let (tiny, theirs) = (tiny(context)?, peer_files(context)?);
    for name in NAMES {
        let [wide, half] = ["f32", "f16"].map(|preset| context.converted(&tiny.join(name), preset));
        let (wide, half) = (wide?, half?);
        let mut tensors = 0;
        for ours in [projector_of(&wide), projector_of(&half), wide] {
            let (theirs, ours) =
                (File::open(theirs.join(ours.file_name().unwrap_or_default()))?, File::open(ours)?);
            if let differing @ [_, ..] =
                &[differing_keys(&ours, &theirs), differing_tensors(&ours, &theirs)].concat()[..]
            {
                return Err(format!("{}: {}", ours.path().display(), differing.join("\n    ")).into());
            }
            tensors += ours.tensors().len();
        }
        let run = parity(context, &theirs.join(format!("{name}-f32.gguf")), "cpu");
        let difference = difference(run, &tiny, name, PROMPTS[0])?;
        println!(
            "  {name}: {tensors} tensors and the keys are equal; on llama.cpp's files we are within {difference:.1e}"
        );
    }
    Ok(())
}

fn exchange(context: &Context) -> Result<()> {
    if !context.thorough {
        println!("  left to --thorough, since it builds llama-server");
        return Ok(());
    }
    let (peers, tiny, theirs) = (context.peers, tiny(context)?, peer_files(context)?);
    peers.install(&["python", "llama", "load"])?;
    for name in NAMES {
        let ours = context.converted(&tiny.join(name), "f32")?;
        let mut script = peers.python("clients/image_exchange.py");
        script.args([
            peers.folder(),
            tiny.join("pictures/grey.png"),
            ours,
            theirs.join(format!("{name}-f32.gguf")),
        ]);
        println!("  {name}: {}", script.text()?.trim());
    }
    Ok(())
}
