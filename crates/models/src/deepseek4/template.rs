//! The chat template, with the wording of efforts that a checkpoint was trained on.

use crate::Error;
use crate::keys::Keys;

const TEMPLATE: &str = include_str!("chat_template.jinja");
const THREE_EFFORTS: &str =
    "{%- set three_efforts = three_efforts if three_efforts is defined else true -%}\n";
/// The publisher's encoder of prompts. It is searched, and never run.
const ENCODER: &str = "encoding/encoding_dsv4.py";

pub fn of(k: &Keys) -> Result<String, Error> {
    let preamble = if has_three_efforts(k)? { THREE_EFFORTS } else { "" };
    Ok(format!("{preamble}{TEMPLATE}"))
}

/// The 0731 release has the same config as the one before. Its encoder tells it apart, or else its name.
fn has_three_efforts(k: &Keys) -> Result<bool, Error> {
    if let Some(path) = k.side_path(ENCODER) {
        let code = std::fs::read(&path).map_err(hf2q_formats::Error::reading(&path))?;
        return Ok(String::from_utf8_lossy(&code).contains("REASONING_EFFORT_PROMPTS"));
    }
    let folder = k.folder().and_then(|folder| std::path::absolute(folder).ok()).unwrap_or_default();
    // In the Hub's cache, the folder is `REPOSITORY/snapshots/COMMIT`.
    let is_snapshot = folder.parent().is_some_and(|parent| parent.ends_with("snapshots"));
    let name = folder.iter().rev().nth(if is_snapshot { 2 } else { 0 }).unwrap_or_default().to_string_lossy();
    let trained_as = k.raw("_name_or_path").as_str().unwrap_or_default();
    let mut words =
        [&*name, trained_as].into_iter().flat_map(|name| name.split(|c: char| !c.is_alphanumeric()));
    Ok(words.any(|word| word == "0731"))
}
