//! The file of one unit, in version 1. Numbers are little-endian.
//!
//! | bytes | holds |
//! | --- | --- |
//! | 8 | `hf2qkv`, and the version in 16 bits |
//! | 16, 16 | the fingerprint, and the key of the tokens before this page |
//! | 4, 4, 4 | the part, the pages before this one, and the number of tokens |
//! | 256 | the tokens, and then zeros |
//! | any | the unit, as its device arranges it |
//! | 16 | the XXH3-128 of all the above |

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hf2q_graph::{PAGE_ROWS, UnitKind};
use twox_hash::XxHash3_128;

use crate::tree::{Edge, PrefixKey};

const MAGIC: &[u8; 8] = b"hf2qkv\x01\x00";
const LABEL_BYTES: usize = 52 + 4 * PAGE_ROWS;
const CHECKSUM_BYTES: usize = 16;
const ENDINGS: [&str; 3] = ["page", "window", "fold"];
const UNFINISHED: &str = "unfinished";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name {
    pub kind: UnitKind,
    pub parent: PrefixKey,
    pub key: PrefixKey,
}

impl Name {
    pub fn of(kind: UnitKind, edge: &Edge) -> Self {
        Self { kind, parent: edge.parent, key: edge.key }
    }

    pub fn parse(path: &Path) -> Option<Self> {
        let (keys, ending) = path.file_name()?.to_str()?.split_once('.')?;
        let (parent, key) = keys.split_once('-')?;
        let kind = UnitKind::ALL[ENDINGS.iter().position(|known| *known == ending)?];
        Some(Self {
            kind,
            parent: PrefixKey::from_str_radix(parent, 16).ok()?,
            key: PrefixKey::from_str_radix(key, 16).ok()?,
        })
    }

    pub fn path(self, folder: &Path) -> PathBuf {
        folder.join(format!("{:032x}-{:032x}.{}", self.parent, self.key, ENDINGS[self.kind as usize]))
    }
}

/// Whether a file is one that this tier makes, and so may remove.
pub fn is_ours(path: &Path) -> bool {
    Name::parse(path).is_some() || path.extension().is_some_and(|ending| ending == UNFINISHED)
}

pub fn size(unit: &[u8]) -> u64 {
    (LABEL_BYTES + unit.len() + CHECKSUM_BYTES) as u64
}

fn label(fingerprint: u128, kind: UnitKind, edge: &Edge) -> Vec<u8> {
    let mut label = [&MAGIC[..], &fingerprint.to_le_bytes(), &edge.parent.to_le_bytes()].concat();
    let counts = [kind as u32, edge.depth as u32, edge.tokens.len() as u32];
    label.extend(counts.iter().chain(&edge.tokens).flat_map(|word| word.to_le_bytes()));
    label.resize(LABEL_BYTES, 0);
    label
}

fn checksum(label: &[u8], unit: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let mut hasher = XxHash3_128::new();
    hasher.write(label);
    hasher.write(unit);
    hasher.finish_128().to_le_bytes()
}

/// What a file says that it holds, if that agrees with its name.
pub fn read_label(path: &Path, fingerprint: u128) -> Option<(UnitKind, Edge)> {
    let name = Name::parse(path)?;
    let mut found = [0; LABEL_BYTES];
    File::open(path).ok()?.read_exact(&mut found).ok()?;
    let words: Vec<u32> = found[44..].as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
    let edge = Edge::new(name.parent, words[0] as usize, words[2..].get(..words[1] as usize)?);
    (edge.key == name.key && label(fingerprint, name.kind, &edge) == found).then_some((name.kind, edge))
}

pub fn read(path: &Path, fingerprint: u128, kind: UnitKind, edge: &Edge) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    let mut found = [0; LABEL_BYTES];
    let mut unit = Vec::new();
    file.read_exact(&mut found)?;
    file.read_to_end(&mut unit)?;
    let stated = unit.split_off(unit.len().saturating_sub(CHECKSUM_BYTES));
    if label(fingerprint, kind, edge) == found && stated == checksum(&found, &unit) {
        Ok(unit)
    } else {
        Err(io::Error::other("it is damaged"))
    }
}

/// Nothing is synced, since the checksum finds what a power cut leaves.
pub fn write(
    path: &Path,
    fingerprint: u128,
    kind: UnitKind,
    edge: &Edge,
    unit: &[u8],
    used: SystemTime,
) -> io::Result<()> {
    let unfinished = path.with_extension(format!("{}.{UNFINISHED}", std::process::id()));
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let mut file = options.write(true).create(true).truncate(true).open(&unfinished)?;
    let label = label(fingerprint, kind, edge);
    ([&label, unit, &checksum(&label, unit)].into_iter().try_for_each(|bytes| file.write_all(bytes)))
        .and_then(|()| file.set_modified(used))
        .and_then(|()| fs::rename(&unfinished, path))
        .inspect_err(|_| drop(fs::remove_file(&unfinished)))
}
