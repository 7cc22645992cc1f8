//! The directory of the zip archive that `torch.save` writes. Its entries are never compressed.

use std::collections::HashMap;
use std::ops::Range;

use super::PytorchFault;
use crate::checkpoint::Bytes;
use crate::little_endian;

pub const MAGIC: &[u8] = b"PK\x03\x04";
const END: &[u8] = b"PK\x05\x06";
const END_64: &[u8] = b"PK\x06\x06";
const END_64_LOCATOR: &[u8] = b"PK\x06\x07";
const ENTRY: &[u8] = b"PK\x01\x02";
/// The end record with the longest comment, and the locator before it.
const TAIL_BYTES: u64 = 20 + 22 + 65_535;
/// Room for about half a million tensors.
const MAX_DIRECTORY_BYTES: u64 = 64 << 20;
/// Stands for a number that is among the 64-bit fields.
const ELSEWHERE: u64 = u32::MAX as u64;

struct ZipEntry {
    header: u64,
    size: u64,
    is_compressed: bool,
}

pub struct Archive<'a> {
    file: &'a dyn Bytes,
    /// By name, without the folder that holds them all.
    entries: HashMap<String, ZipEntry>,
}

fn damaged() -> PytorchFault {
    PytorchFault::Damaged("its zip directory is damaged".into())
}

/// The little-endian number of `len` bytes at `at`.
fn number(bytes: &[u8], at: usize, len: usize) -> Result<u64, PytorchFault> {
    bytes.get(at..at + len).map(little_endian).ok_or_else(damaged)
}

fn within(file: &dyn Bytes, start: u64, len: u64) -> Result<Range<u64>, PytorchFault> {
    start.checked_add(len).filter(|end| *end <= file.size()).map(|end| start..end).ok_or_else(damaged)
}

impl<'a> Archive<'a> {
    pub fn open(file: &'a dyn Bytes) -> Result<Archive<'a>, PytorchFault> {
        let tail = file.read(file.size().saturating_sub(TAIL_BYTES)..file.size())?;
        let end = tail.windows(22).rposition(|record| record.starts_with(END)).ok_or(PytorchFault::Cut)?;
        let mut size = number(&tail, end + 12, 4)?;
        let mut start = number(&tail, end + 16, 4)?;
        if let Some(locator) = end.checked_sub(20).filter(|at| tail[*at..].starts_with(END_64_LOCATOR)) {
            let record = file.read(within(file, number(&tail, locator + 8, 8)?, 56)?)?;
            let fields = record.strip_prefix(END_64).ok_or_else(damaged)?;
            size = number(fields, 36, 8)?;
            start = number(fields, 44, 8)?;
        }
        if size > MAX_DIRECTORY_BYTES {
            return Err(damaged());
        }
        let directory = file.read(within(file, start, size)?)?;
        let mut entries = HashMap::new();
        let mut rest = &directory[..];
        while !rest.is_empty() {
            let (name, entry) = entry(&mut rest)?;
            entries.insert(name, entry);
        }
        Ok(Archive { file, entries })
    }

    /// Where an entry's bytes lie, if the archive has it.
    pub fn find(&self, name: &str) -> Result<Option<Range<u64>>, PytorchFault> {
        let Some(entry) = self.entries.get(name) else { return Ok(None) };
        if entry.is_compressed {
            return Err(PytorchFault::Unsupported("it was compressed after PyTorch had saved it".into()));
        }
        let place = within(self.file, entry.header, 30)?;
        let header = self.file.read(place.clone())?;
        if !header.starts_with(MAGIC) {
            return Err(damaged());
        }
        let start = place.end + number(&header, 26, 2)? + number(&header, 28, 2)?;
        self.file.release(place);
        within(self.file, start, entry.size).map(Some)
    }
}

fn entry(rest: &mut &[u8]) -> Result<(String, ZipEntry), PytorchFault> {
    let mut take = |len: u64| rest.split_off(..len as usize).ok_or_else(damaged);
    let fixed = take(46).ok().filter(|fixed| fixed.starts_with(ENTRY)).ok_or_else(damaged)?;
    let name = String::from_utf8_lossy(take(number(fixed, 28, 2)?)?);
    let mut extra = take(number(fixed, 30, 2)?)?;
    take(number(fixed, 32, 2)?)?;

    let mut numbers = [number(fixed, 24, 4)?, number(fixed, 20, 4)?, number(fixed, 42, 4)?];
    while extra.len() >= 4 {
        let field = extra.split_off(..4 + number(extra, 2, 2)? as usize).ok_or_else(damaged)?;
        if number(field, 0, 2)? == 1 {
            for (index, wide) in numbers.iter_mut().filter(|number| **number == ELSEWHERE).enumerate() {
                *wide = number(field, 4 + 8 * index, 8)?;
            }
        }
    }
    let [size, _, header] = numbers;
    let name = name.split_once('/').map_or(&*name, |(_, inner)| inner).to_owned();
    Ok((name, ZipEntry { header, size, is_compressed: number(fixed, 10, 2)? != 0 }))
}
