//! Every setting that the peers read for our models is obeyed, refused, or listed as harmless: here, or
//! in the family's `checks.toml`.
//!
//! The settings come from the peers' source. Each is given odd values in a tiny model, and counts as ignored if
//! the model is still accepted and described as before.

mod config;
mod gguf;

use std::collections::{BTreeMap, BTreeSet};

use crate::Result;

pub const CHECKS: super::Checks = &[
    ("settings-gguf", gguf::check),
    ("settings-config", config::check),
    ("settings-published", config::published),
];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    Obeyed,
    Refused,
    Ignored,
}

/// A reason, and the settings that it holds for.
type Harmless = &'static [(&'static str, &'static [&'static str])];

#[derive(Default)]
struct SettingCounts {
    obeyed: usize,
    refused: usize,
    harmless: usize,
    ignored: BTreeSet<String>,
}

impl SettingCounts {
    fn add(&mut self, model: &str, setting: &str, fate: Fate, harmless: &BTreeSet<&str>) {
        match fate {
            Fate::Obeyed => self.obeyed += 1,
            Fate::Refused => self.refused += 1,
            Fate::Ignored if harmless.contains(setting) => self.harmless += 1,
            Fate::Ignored => {
                self.ignored.insert(format!("{model}:{setting}"));
            }
        }
    }

    fn verdict(self) -> Result<()> {
        let SettingCounts { obeyed, refused, harmless, ignored } = self;
        println!("  counted for each model, {obeyed} are obeyed, {refused} refused and {harmless} harmless");
        if !ignored.is_empty() {
            return Err(format!("these are ignored: {}", Vec::from_iter(ignored).join(" ")).into());
        }
        if obeyed == 0 || refused == 0 {
            return Err("no settings were found: the peer's source has changed its form".into());
        }
        Ok(())
    }
}

/// The settings that are harmless in every family, with a family's own.
fn harmless(common: Harmless, own: &BTreeMap<String, Vec<String>>) -> BTreeSet<&str> {
    let common = common.iter().flat_map(|(_, settings)| settings.iter().copied());
    common.chain(own.values().flatten().map(String::as_str)).collect()
}

/// The name that follows each `marker`.
fn names_after<'t>(text: &'t str, marker: &'t str) -> impl Iterator<Item = &'t str> {
    let is_outside = |c: char| !c.is_ascii_alphanumeric() && !"_.%".contains(c);
    text.split(marker).skip(1).filter_map(move |rest| rest.split(is_outside).next())
}
