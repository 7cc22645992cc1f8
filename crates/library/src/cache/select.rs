//! Which of the stored models a name or a rule of pruning means.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use hf2q_convert::Preset;
use hf2q_hub::HubName;

use super::store::{Condition, StoredModel};
use crate::lookup::nearest;
use crate::name::split_tag;
use crate::{Error, Result};

/// The conversions that these names mean, and with `downloads`, the downloads too. Every name must mean one.
pub fn select_named(all: &[StoredModel], names: &[String], downloads: bool) -> Result<Vec<StoredModel>> {
    let names = names.iter().map(|name| in_full(name, all)).collect::<Result<Vec<_>>>()?;
    let is_wanted =
        |name: &str, stored: &StoredModel| means(name, stored) && (downloads || stored.preset.is_some());
    for name in &names {
        let meant: Vec<&StoredModel> = all.iter().filter(|stored| means(name, stored)).collect();
        // In a repository of GGUF files, a tag means one file, and the others would go with it.
        if downloads
            && matches!(HubName::parse(name), Ok((_, Some(_))))
            && let [StoredModel { model, preset: None, .. }] = meant[..]
        {
            return Err(Error::PartOfDownload { repo: model.clone() });
        }
        if meant.is_empty() {
            let cause = Error::NotInCache { name: name.clone() };
            return Err(match nearest(all.iter().map(|stored| stored.model.as_str()), name) {
                Some(id) if id != split_tag(name).0 => {
                    Error::Misspelled { cause: Box::new(cause), id: id.to_owned() }
                }
                _ => cause,
            });
        }
        if !meant.iter().any(|stored| is_wanted(name, stored)) {
            return Err(Error::OnlyDownloaded { name: name.clone() });
        }
    }
    Ok(all.iter().filter(|stored| names.iter().any(|name| is_wanted(name, stored))).cloned().collect())
}

/// The whole name for a short one: a repository's without its owner, or the last part of a folder's.
fn in_full(name: &str, all: &[StoredModel]) -> Result<String> {
    let name = name.strip_suffix(":latest").unwrap_or(name);
    if all.iter().any(|stored| means(name, stored)) {
        return Ok(name.to_owned());
    }
    let (short, tag) = split_tag(name);
    let ends_so =
        |whole: &&String| Path::new(whole).file_name().is_some_and(|last| last.eq_ignore_ascii_case(short));
    let wholes = all.iter().map(|stored| stored.pinned_as.as_ref().unwrap_or(&stored.model));
    let wholes: BTreeSet<&String> = wholes.filter(ends_so).collect();
    match (wholes.first(), tag) {
        _ if wholes.len() > 1 => {
            Err(Error::AmbiguousName { name: name.to_owned(), ids: wholes.into_iter().cloned().collect() })
        }
        (Some(whole), Some(tag)) => Ok(format!("{whole}:{tag}")),
        (Some(whole), None) => Ok((*whole).clone()),
        (None, _) => Ok(name.to_owned()),
    }
}

/// Whether a name, with or without a preset, is that of the stored model.
fn means(name: &str, stored: &StoredModel) -> bool {
    let mut model = name;
    if let Some((untagged, tag)) = name.rsplit_once(':')
        && let Ok(preset) = tag.parse::<Preset>()
    {
        if stored.preset.is_some_and(|own| own != preset) {
            return false;
        }
        model = untagged;
    }
    let is_its_folder = Path::new(model).canonicalize().is_ok_and(|place| place == Path::new(&stored.model));
    let spelling = match HubName::parse(model) {
        Ok((name, None)) => name.to_string(),
        _ => model.to_owned(),
    };
    let mut own_names = [&stored.model].into_iter().chain(&stored.pinned_as);
    is_its_folder || own_names.any(|own| own.eq_ignore_ascii_case(&spelling))
}

/// What pruning removes beside the conversions that are damaged. It never removes a download.
#[derive(Clone, Copy, Debug, Default)]
pub struct PruneRules {
    /// Those that have not run for this long.
    pub older_than: Option<Duration>,
    /// The least recently used, until the rest take no more than this.
    pub max_bytes: Option<u64>,
    /// Those whose checkpoint's folder is gone.
    pub orphans: bool,
}

impl PruneRules {
    /// The most recently used come first.
    pub fn select(self, mut all: Vec<StoredModel>) -> Vec<StoredModel> {
        all.retain(|stored| {
            stored.preset.is_some() && (self.orphans || stored.condition != Condition::Orphaned)
        });
        all.sort_by_key(|stored| Reverse(stored.used));
        let mut newer_bytes = 0;
        all.retain(|stored| {
            let is_old = self.older_than.is_some_and(|limit| stored.age() >= limit);
            if is_old || stored.condition != Condition::Whole {
                return true;
            }
            newer_bytes += stored.bytes;
            self.max_bytes.is_some_and(|most| newer_bytes > most)
        });
        all
    }
}
