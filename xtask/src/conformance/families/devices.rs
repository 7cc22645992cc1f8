//! Each device's f32 pass against transformers', stage by stage, however the prompt is cut.

use std::path::Path;

use crate::Result;
use crate::conformance::references::{self, Reference};
use crate::conformance::tiny::{Aspect, VariantKind};
use crate::conformance::{CheckContext, parity};

/// The whole prompt, chunks that fit no page, window or block, and token by token.
const CHUNKS: [usize; 3] = [512, 13, 1];

pub fn cpu(context: &CheckContext) -> Result<()> {
    let variants = references::due(context, references::of_kind(VariantKind::Decoder), Aspect::Reference);
    references::each(context, &variants, &[], |reference| {
        let file = reference.converted(context, "f32")?;
        let interpreter = agrees(context, reference, &file, "reference", sample(context, reference.index))?;
        Ok(format!("{interpreter}; {}", agrees(context, reference, &file, "cpu", &CHUNKS)?))
    })
}

pub fn gpu(context: &CheckContext) -> Result<()> {
    let variants = references::due(context, references::of_kind(VariantKind::Decoder), Aspect::Gpu);
    references::each(context, &variants, &[], |reference| {
        let file = reference.converted(context, "f32")?;
        agrees(context, reference, &file, "gpu", sample(context, reference.index))
    })
}

/// A slow device takes one way of cutting the prompt for each checkpoint, in turn.
fn sample(context: &CheckContext, index: usize) -> &'static [usize] {
    if context.thorough { &CHUNKS } else { &CHUNKS[index % CHUNKS.len()..][..1] }
}

pub fn agrees(
    context: &CheckContext,
    reference: &Reference,
    file: &Path,
    device: &str,
    chunks: &[usize],
) -> Result<String> {
    let mut worst = 0.0_f64;
    for chunk in chunks {
        let mut command = parity::command(context, file, device);
        command.args(["--kv-type", "f32", "--chunk", &chunk.to_string()]);
        let difference = parity::difference(&mut command, &reference.stages(), parity::MAX_DIFFERENCE);
        worst = worst.max(difference.map_err(|error| format!("on {device}, in chunks of {chunk}: {error}"))?);
    }
    Ok(format!("{device} within {worst:.1e} in chunks of {chunks:?}"))
}
