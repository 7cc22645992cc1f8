//! A folder's `SHA256SUMS`, in the form that `sha256sum` reads.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use hf2q_formats::Error as FileError;
use sha2::{Digest, Sha256};

use crate::workers::each_at_once;
use crate::{Error, Result};

pub const FILE: &str = "SHA256SUMS";

pub fn of_bytes(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

fn of_file(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    let mut hash = Sha256::new();
    let mut piece = vec![0; 256 << 10];
    loop {
        match file.read(&mut piece) {
            Ok(0) => return Ok(hex::encode(hash.finalize())),
            Ok(count) => hash.update(&piece[..count]),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
}

pub(crate) fn of_files(folder: &Path, names: &[&str]) -> Result<Vec<String>> {
    each_at_once(names, |name| {
        let path = folder.join(name);
        Ok(of_file(&path).map_err(FileError::reading(&path))?)
    })
}

/// The text of [`FILE`] for these files of the folder.
pub fn listing(folder: &Path, names: &[&str]) -> Result<String> {
    let sums = of_files(folder, names)?;
    Ok(std::iter::zip(sums, names).map(|(sum, name)| format!("{sum}  {name}\n")).collect())
}

/// The hash of each name. There are none if the folder has no such file.
pub fn read(folder: &Path) -> Result<BTreeMap<String, String>> {
    let path = folder.join(FILE);
    if !path.exists() {
        return Ok(BTreeMap::new());
    }
    let text = std::fs::read_to_string(&path).map_err(FileError::reading(&path))?;
    let entry = |line: &str| {
        let (sum, name) =
            line.split_once(' ').filter(|(sum, _)| crate::name::is_hex(&sum.to_lowercase(), 64))?;
        let name = name.strip_prefix([' ', '*'])?;
        Some((name.trim_start_matches("./").to_owned(), sum.to_lowercase()))
    };
    let entries: Option<_> = text.lines().filter(|line| !line.is_empty()).map(entry).collect();
    entries.ok_or(Error::BadChecksums { path })
}
