//! No family in `FAMILIES` goes unchecked.

use std::collections::HashSet;
use std::fs::read_to_string;

use hf2q_models::FAMILIES;

use crate::tiny::{CHECKS, VARIANTS, Variant, VariantKind, generator};

/// Each architecture in the list, with its variants. A draft block's own file has its model's architecture.
fn architectures() -> Vec<(&'static str, Vec<&'static Variant>)> {
    let mut architectures = Vec::new();
    for family in FAMILIES {
        for class in family.classes {
            let is_of_class = |variant: &&Variant| {
                let is_drafter = variant.kind == VariantKind::Drafter;
                variant.architecture == class.architecture && is_drafter == family.is_drafter
            };
            architectures.push((class.architecture, VARIANTS.iter().filter(is_of_class).collect()));
        }
    }
    architectures
}

#[test]
fn every_architecture_has_a_tiny_config() {
    for (architecture, variants) in architectures() {
        assert!(!variants.is_empty(), "`{architecture}` needs a variant in its family's checks.toml");
    }
}

#[test]
fn every_architecture_of_a_model_has_a_reference_checkpoint() {
    let is_always_checked = |variant: &&Variant| variant.has_reference() && !variant.is_large();
    for (architecture, variants) in architectures() {
        let is_drafter = variants.iter().any(|variant| variant.kind == VariantKind::Drafter);
        assert!(is_drafter || variants.iter().any(is_always_checked), "`{architecture}` has no reference");
    }
    for variant in VARIANTS.iter().filter(|variant| variant.has_reference()) {
        let path = generator(variant.family);
        let script = read_to_string(&path).unwrap_or_default();
        let table = script.split_once("\nCHECKPOINTS").map_or("", |(_, table)| table);
        let key = format!("\"{}\":", variant.name);
        assert!(table.contains(&key), "{} needs {key} in its CHECKPOINTS", path.display());
    }
}

#[test]
fn every_drafter_has_a_case_of_speculation() {
    for family in FAMILIES.iter().filter(|family| family.drafts()) {
        assert!(!CHECKS[family.folder].speculation.is_empty(), "{} has no [speculation]", family.folder);
    }
}

#[test]
fn every_family_of_decoders_has_a_published_shape() {
    for variant in VARIANTS.iter().filter(|variant| variant.kind == VariantKind::Decoder) {
        assert!(!CHECKS[variant.family].published.is_empty(), "{} has no [published]", variant.family);
    }
}

#[test]
fn no_two_families_use_one_name_for_a_variant() {
    let mut seen = HashSet::new();
    for variant in VARIANTS.iter() {
        assert!(seen.insert(variant.name), "{}", variant.name);
    }
}
