//! The reference checkpoints of the families' variants, which are made once for each seed.

use std::ops::Range;
use std::path::PathBuf;

use super::CheckContext;
use super::context::each_case;
use super::tiny::{Aspect, VARIANTS, Variant, VariantKind, variant};
use crate::Result;
use crate::process::Run;

const SCRIPT: &str = "checkpoints/tiny_families.py";
const PEER_SCRIPT: &str = "oracles/peer_families.py";
pub const GENERATORS: &str = "checkpoints/families";

/// The variants of a kind that have a reference checkpoint.
pub fn of_kind(kind: VariantKind) -> Vec<&'static Variant> {
    VARIANTS.iter().filter(|variant| variant.kind == kind && variant.has_reference()).collect()
}

/// Those that `--variants` leaves. If it drops any, the check is partly skipped.
pub fn chosen(context: &CheckContext, mut variants: Vec<&'static Variant>) -> Vec<&'static Variant> {
    let count = variants.len();
    variants.retain(|variant| context.takes(variant.name));
    if variants.len() < count {
        context.leave_out(format!("{} variants (--variants)", count - variants.len()));
    }
    variants
}

/// Those that this run checks for an aspect. If others wait for `--thorough` or to be named, the check is partly skipped.
pub fn due(context: &CheckContext, variants: Vec<&'static Variant>, aspect: Aspect) -> Vec<&'static Variant> {
    let mut due = Vec::new();
    let mut waiting = Vec::new();
    for variant in chosen(context, variants) {
        if let Some(reason) = variant.exception(aspect) {
            println!("  {} is exempt. {reason}", variant.name);
        } else if variant.needs_thorough(aspect) && !context.thorough && context.variants.is_empty() {
            waiting.push(variant.name);
        } else {
            due.push(variant);
        }
    }
    if !waiting.is_empty() {
        context.leave_out(format!("{} (--thorough)", waiting.join(", ")));
    }
    due
}

pub fn seeds(context: &CheckContext) -> Range<u32> {
    0..if context.thorough { 3 } else { 1 }
}

/// A variant, as the generators take it.
pub fn argument(variant: &Variant) -> String {
    format!("{}/{}", variant.family, variant.name)
}

/// Importing torch takes longer than making a checkpoint, so each is made with the others of its size.
fn group_of(context: &CheckContext, member: &Variant) -> Vec<&'static Variant> {
    let mut group = [VariantKind::Decoder, VariantKind::Encoder].map(of_kind).concat();
    if context.variants.is_empty() || !context.takes(member.name) {
        group.retain(|variant| variant.is_large() == member.is_large());
    } else {
        group.retain(|variant| context.takes(variant.name));
    }
    group
}

/// A checkpoint's folder. It also holds `prompt.txt`, and transformers' pass over it in `reference`.
pub fn checkpoint(context: &CheckContext, name: &str, seed: u32) -> Result<PathBuf> {
    let group: Vec<String> = group_of(context, variant(name)).into_iter().map(argument).collect();
    let folder = context.result("families", &[SCRIPT, GENERATORS], (&group, seed), |out| {
        let mut script = context.peers.python(SCRIPT);
        script.arg(context.peers.folder()).arg(out).arg(seed.to_string()).args(&group).succeeds()
    })?;
    Ok(folder.join(name))
}

pub struct Reference {
    pub variant: &'static Variant,
    /// Its place among those that are checked.
    pub index: usize,
    pub seed: u32,
    pub checkpoint: PathBuf,
}

impl Reference {
    /// transformers' pass.
    pub fn stages(&self) -> PathBuf {
        self.checkpoint.join("reference")
    }

    /// Our conversion. The next checkpoint's takes its place.
    pub fn converted(&self, context: &CheckContext, preset: &str) -> Result<PathBuf> {
        context.convert(&self.checkpoint, preset, &format!("{preset}.gguf"))
    }

    /// The folder of llama.cpp's conversions. `presets` is `f32`, or a list of quantized ones.
    fn peer_folder(&self, context: &CheckContext, presets: &[&str]) -> Result<PathBuf> {
        let group =
            group_of(context, self.variant).into_iter().filter(|other| other.kind == self.variant.kind);
        let group = group.filter(|other| other.exception(Aspect::Peer).is_none());
        let checkpoints: Vec<_> = group.map(|other| self.checkpoint.with_file_name(other.name)).collect();
        context.result("families-peer", &[], (presets, &checkpoints), |out| {
            let mut script = context.peers.python(PEER_SCRIPT);
            script.arg(context.peers.folder()).arg(out).arg(presets.join(",")).args(&checkpoints).succeeds()
        })
    }

    /// llama.cpp's conversion.
    pub fn peer_file(&self, context: &CheckContext, preset: &str) -> Result<PathBuf> {
        let presets = if QUANTIZED.contains(&preset) { &QUANTIZED[..] } else { &[preset] };
        Ok(self.peer_folder(context, presets)?.join(format!("{}-{preset}.gguf", self.variant.name)))
    }
}

/// The presets in which every variant's bytes are compared with llama.cpp's.
pub const QUANTIZED: [&str; 2] = ["q8_0", "q4_k_m"];

/// Checks each variant with each seed. llama.cpp's files in `presets` are made first, so that the check stops
/// at once if the peer fails.
pub fn each(
    context: &CheckContext,
    variants: &[&'static Variant],
    presets: &[&str],
    check: impl Fn(&Reference) -> Result<String>,
) -> Result<()> {
    let mut references = Vec::new();
    for seed in seeds(context) {
        for (index, &variant) in variants.iter().enumerate() {
            let reference =
                Reference { variant, index, seed, checkpoint: checkpoint(context, variant.name, seed)? };
            for preset in presets {
                reference.peer_file(context, preset)?;
            }
            references.push(reference);
        }
    }
    each_case(&references, |reference| format!("{}, seed {}", reference.variant.name, reference.seed), check)
}
