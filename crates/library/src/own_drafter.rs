//! Finds and fetches the drafter that a model was published with.
//! Invariant: nothing here stops a model. Without its drafter it gives the same answers.

use std::path::PathBuf;

use hf2q_convert::source::{Identity, Location};
use hf2q_convert::{Reporter, report_downloads};
use hf2q_engine::{Model, Speculate};
use hf2q_hub::HubName;
use hf2q_models::drafters::is_drafter;

use crate::name::ModelName;
use crate::published::{FileUse, Wanted};
use crate::{Error, Result};

/// The words in the names of the drafters that `mode` takes, the preferred kind first.
fn kinds(model: &Model, mode: Speculate) -> &'static [&'static str] {
    match mode {
        Speculate::DFlash => &["dspark", "dflash"],
        Speculate::Auto | Speculate::Mtp if model.embeds() || model.has_head() => &[],
        Speculate::Auto => &["mtp", "dspark", "dflash"],
        Speculate::Mtp => &["mtp"],
        _ => &[],
    }
}

/// The file of the drafter in the repository that `model` came from under this `name`. Its type is the best that
/// fits in `memory` beside the model.
pub(crate) fn fetch(
    name: &str,
    model: &Model,
    mode: Speculate,
    memory: Option<u64>,
    report: Reporter,
) -> Option<PathBuf> {
    let Location::Hub(name) = ModelName::parse(name).ok()?.location else { return None };
    // A converted model is not in the Hub's cache. Any other's own commit has the drafter that was made for it.
    let place = Identity::of_folder(model.path());
    let name = HubName { revision: Some(place.revision?), ..name.top() };
    let in_repo = place.name.splitn(3, '/').last().unwrap_or_default();
    let memory = memory.map(|memory| memory.saturating_sub(model.graph().weight_bytes()));
    let wanted = Wanted { name: &name, tag: None, purpose: FileUse::Draft(model, mode), memory };
    let fetch_kind = |kind: &str| -> Result<Option<PathBuf>> {
        let found = wanted.find_drafter_of(in_repo, kind)?.filter(|file| is_drafter(&file.header));
        Ok(found.map(|file| file.fetch(&report_downloads(report))).transpose()?)
    };
    // One that is on disk needs no network, even if a preferred kind is listed and was of no use.
    let kinds = kinds(model, mode);
    let on_disk = || kinds.iter().find_map(|kind| fetch_kind(kind).ok().flatten());
    if let Some(path) = hf2q_hub::without_network(on_disk) {
        return Some(path);
    }
    for kind in kinds {
        match fetch_kind(kind) {
            Ok(None) => {}
            Ok(path) => return path,
            Err(Error::Hub(hf2q_hub::Error::Offline { .. })) => return None,
            Err(error) => {
                tracing::warn!("the {kind} drafter in {} is left out, since {error}", name.repo);
                if matches!(error, Error::Hub(_)) {
                    return None;
                }
            }
        }
    }
    None
}
