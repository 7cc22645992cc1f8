//! The names of a model's files. A split set is `NAME-00001-of-0000N.gguf` and so on.

use std::path::{Path, PathBuf};

/// Splits `NAME-00002-of-00003.gguf` into `NAME`, the part's number and the number of parts.
pub fn split_name(file_name: &str) -> Option<(&str, u64, u64)> {
    let (rest, parts) = file_name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (name, part) = rest.rsplit_once('-')?;
    let number = |digits: &str| if digits.len() == 5 { digits.parse().ok() } else { None };
    Some((name, number(part)?, number(parts)?))
}

/// The reverse of [`split_name`]. Parts count from 1.
pub fn part_name(name: &str, part: u64, parts: u64) -> String {
    format!("{name}-{part:05}-of-{parts:05}.gguf")
}

/// A GGUF file's name, less its ending and its part number.
pub fn model_stem(path: &Path) -> String {
    match path.file_name().and_then(|name| split_name(name.to_str()?)) {
        Some((stem, ..)) => stem.to_owned(),
        None => path.file_stem().unwrap_or_default().to_string_lossy().into(),
    }
}

/// The files of the split set that starts with this one, or this one alone.
pub fn part_paths(first: &Path) -> Vec<PathBuf> {
    match first.file_name().and_then(|name| split_name(name.to_str()?)) {
        Some((stem, _, parts @ 1..)) => {
            (1..=parts).map(|part| first.with_file_name(part_name(stem, part, parts))).collect()
        }
        _ => vec![first.to_owned()],
    }
}
