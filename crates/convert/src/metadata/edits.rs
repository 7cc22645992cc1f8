//! The keys that the user gives: `--name`, `--license` and `--set`.

use hf2q_formats::gguf::Metadata;

use crate::Result;
use crate::options::KeyEdits;

pub const LICENSE: &str = "general.license";
pub const LICENSE_NAME: &str = "general.license.name";
pub const LICENSE_LINK: &str = "general.license.link";

pub fn apply(edits: &KeyEdits, metadata: &mut Metadata) -> Result<()> {
    if let Some(name) = &edits.name {
        metadata.set("general.name", name.as_str());
    }
    if let Some(license) = &edits.license
        && metadata.get(LICENSE).and_then(|old| old.as_str()) != Some(license)
    {
        // They describe the old one.
        metadata.remove(LICENSE_NAME);
        metadata.remove(LICENSE_LINK);
        metadata.set(LICENSE, license.as_str());
    }
    for assignment in &edits.set {
        metadata.set(assignment.key.as_str(), assignment.value(metadata)?);
    }
    Ok(())
}
