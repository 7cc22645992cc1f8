//! The families that see: pixels and logits against transformers, and projectors against llama.cpp.

use std::iter::zip;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use hf2q_formats::{gguf, npy};
use hf2q_models::towers;

use super::context::{each_case, entries, name_of};
use super::references::{self, GENERATORS};
use super::tiny::{Aspect, Variant, VariantKind};
use super::{CheckContext, files, parity};
use crate::Result;
use crate::process::Run;

pub const CHECKS: super::Checks = &[
    ("vision-pixels", pixels),
    ("vision-prompts", prompts),
    ("vision-cpu", cpu),
    ("vision-gpu", gpu),
    ("vision-files", same_files),
    ("vision-exchange", exchange),
];

const SCRIPT: &str = "checkpoints/tiny_vision.py";
const PEER_SCRIPT: &str = "oracles/peer_vision.py";
const PROMPTS: [&str; 2] = ["one", "two"];
/// Of 255.
const MAX_LEVELS: f32 = 2.0;

fn variants() -> Vec<&'static Variant> {
    references::of_kind(VariantKind::Multimodal)
}

/// Those that `--variants` names, or all if it names none of them.
fn made(context: &CheckContext) -> Vec<&'static Variant> {
    let named: Vec<_> = variants().into_iter().filter(|variant| context.takes(variant.name)).collect();
    if named.is_empty() { variants() } else { named }
}

/// The folder with the checkpoints and the pictures.
fn checkpoints(context: &CheckContext) -> Result<PathBuf> {
    let variants = made(context);
    let mut arguments: Vec<String> = variants.iter().map(|variant| references::argument(variant)).collect();
    arguments.push("--patches".to_owned());
    let takes_all = context.thorough || !context.variants.is_empty();
    let with_own_processor = variants.iter().filter(|variant| {
        variant.exception(Aspect::Processor).is_none()
            && (takes_all || !variant.needs_thorough(Aspect::Processor))
    });
    arguments.extend(with_own_processor.map(|variant| variant.name.to_owned()));
    context.result("vision", &[SCRIPT, GENERATORS, "checkpoints/pictures.py"], &arguments, |out| {
        context.peers.python(SCRIPT).arg(context.peers.folder()).arg(out).args(&arguments).succeeds()
    })
}

/// For a check that only needs a model that sees.
pub fn some_checkpoint(context: &CheckContext) -> Result<PathBuf> {
    Ok(checkpoints(context)?.join(made(context)[0].name))
}

/// The folder with llama.cpp's conversions of them.
fn peer_files(context: &CheckContext) -> Result<PathBuf> {
    let folder = checkpoints(context)?;
    context.result("vision-peer", &[PEER_SCRIPT], &folder, |out| {
        let mut script = context.peers.python(PEER_SCRIPT);
        script.arg(context.peers.folder()).arg(out);
        script.args(made(context).iter().map(|variant| folder.join(variant.name))).succeeds()
    })
}

/// Checks the checkpoint of each variant that is due.
fn each(context: &CheckContext, aspect: Aspect, check: impl Fn(&Path) -> Result<String>) -> Result<()> {
    let folder = checkpoints(context)?;
    let due = references::due(context, variants(), aspect);
    each_case(&due, |variant| variant.name.to_owned(), |variant| check(&folder.join(variant.name)))
}

fn pictures_beside(checkpoint: &Path) -> PathBuf {
    checkpoint.with_file_name("pictures")
}

fn projector_of(model: &Path) -> PathBuf {
    model.with_file_name(format!("mmproj-{}", name_of(model)))
}

fn pixels(context: &CheckContext) -> Result<()> {
    each(context, Aspect::Processor, |checkpoint| {
        let model = context.converted(checkpoint, "f16")?;
        let tower = towers::load(&Arc::new(gguf::File::open(projector_of(&model))?))?;
        let levels_in_one = 255.0 * tower.patching.deviation.into_iter().fold(0.0, f32::max);
        let pictures = entries(&pictures_beside(checkpoint))?;
        let dump = context.scratch("dump");
        let mut worst = 0.0_f32;
        for picture in &pictures {
            let name = name_of(picture);
            let mut command = parity::command(context, &model, "cpu");
            command.args(["--prompt", "a", "--image"]).arg(picture).arg("--dump").arg(&dump).succeeds()?;
            let (shape, ours) = npy::read(&dump.join("image_0_patches.npy"))?;
            let (wanted, theirs) = npy::read(&checkpoint.join(format!("patches/{name}.npy")))?;
            if shape != wanted {
                return Err(format!("{name}: patches of {shape:?}, and the processor's {wanted:?}").into());
            }
            let levels = zip(&ours, theirs).map(|(ours, theirs)| (ours - theirs).abs() * levels_in_one);
            let found = levels.max_by(f32::total_cmp).unwrap_or(f32::NAN);
            if found.is_nan() || found > MAX_LEVELS {
                return Err(format!("{name}: {found:.2} levels from the processor").into());
            }
            worst = worst.max(found);
        }
        Ok(format!("{} pictures with equal token counts, within {worst:.2} of 255", pictures.len()))
    })
}

fn prompts(context: &CheckContext) -> Result<()> {
    each(context, Aspect::Processor, |checkpoint| {
        let mut script = context.peers.python("clients/image_prompts.py");
        script.arg(&context.binary).arg(context.converted(checkpoint, "f16")?);
        script.args([checkpoint.join("chat.json"), pictures_beside(checkpoint)]);
        Ok(script.text()?.trim().to_owned())
    })
}

/// The largest difference in a logit.
fn difference(command: &mut Command, checkpoint: &Path, prompt: &str) -> Result<f64> {
    let reference = checkpoint.join(prompt);
    for picture in std::fs::read_to_string(reference.join("images.txt"))?.lines() {
        command.arg("--image").arg(pictures_beside(checkpoint).join(picture));
    }
    parity::difference(command, &reference, parity::MAX_DIFFERENCE)
}

fn logits(context: &CheckContext, checkpoint: &Path, device: &str, chunks: &[&str]) -> Result<String> {
    let model = context.converted(checkpoint, "f32")?;
    let mut worst = 0.0_f64;
    for prompt in PROMPTS {
        for chunk in chunks {
            let mut command = parity::command(context, &model, device);
            worst = worst.max(difference(command.args(["--chunk", chunk]), checkpoint, prompt)?);
        }
    }
    Ok(format!("{device} within {worst:.1e} with one image and with two, in chunks of {chunks:?}"))
}

fn cpu(context: &CheckContext) -> Result<()> {
    each(context, Aspect::Reference, |checkpoint| {
        let finding = logits(context, checkpoint, "cpu", &["512", "13", "1"])?;
        if !context.thorough {
            return Ok(finding);
        }
        Ok(format!("{finding}; {}", logits(context, checkpoint, "reference", &["512"])?))
    })
}

/// Lavapipe is slow, two minutes for each checkpoint, so most wait for `--thorough`.
fn gpu(context: &CheckContext) -> Result<()> {
    let chunks = if context.thorough { &["512", "13"][..] } else { &["512"] };
    each(context, Aspect::Gpu, |checkpoint| logits(context, checkpoint, "gpu", chunks))
}

fn same_files(context: &CheckContext) -> Result<()> {
    let theirs = peer_files(context)?;
    each(context, Aspect::Reference, |checkpoint| {
        let wide = context.converted(checkpoint, "f32")?;
        let half = context.converted(checkpoint, "f16")?;
        let mut tensors = 0;
        for ours in [&projector_of(&wide), &projector_of(&half), &wide] {
            tensors += files::require_same(ours, &theirs.join(name_of(ours)))?;
        }
        let mut command = parity::command(context, &theirs.join(name_of(&wide)), "cpu");
        let difference = difference(&mut command, checkpoint, PROMPTS[0])?;
        Ok(format!(
            "{tensors} tensors and the keys are equal; on llama.cpp's files we are within {difference:.1e}"
        ))
    })
}

fn exchange(context: &CheckContext) -> Result<()> {
    if !context.thorough && context.variants.is_empty() {
        return context.skip("it builds llama-server, which is left to --thorough");
    }
    let theirs = peer_files(context)?;
    context.peers.install(&["python", "llama", "load"])?;
    each(context, Aspect::Reference, |checkpoint| {
        let ours = context.converted(checkpoint, "f32")?;
        let mut script = context.peers.python("clients/image_exchange.py");
        script.arg(context.peers.folder()).arg(pictures_beside(checkpoint).join("grey.png"));
        script.arg(&ours).arg(theirs.join(name_of(&ours)));
        Ok(script.text()?.trim().to_owned())
    })
}
