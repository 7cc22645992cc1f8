//! Parses one file's header.
//!
//! Invariant: a count is believed only if that many items fit in the bytes that are left, and each
//! tensor that comes out lies inside the file, aligned and apart from the others.

use std::ops::Range;
use std::path::Path;

use super::value::Field;
use super::{MAGIC, Metadata, TensorInfo, TensorType, VERSION, Value, alignment};
use crate::Error;

/// Real headers reach about 15 MB, nearly all of it the tokenizer.
const MAX_HEADER_BYTES: usize = 256 << 20;
/// The most keys, and the most tensors, in one file.
const MAX_ENTRIES: usize = 1 << 20;
const MAX_AXES: u32 = 4;

/// What is wrong, and where.
pub(super) struct Fault {
    offset: usize,
    reason: String,
    /// If the bytes ran out: how many the header has at least.
    wanted: Option<u64>,
}

impl Fault {
    fn in_file(self, path: &Path) -> Error {
        Error::Damaged { path: path.to_owned(), offset: self.offset as u64, reason: self.reason }
    }
}

pub(super) struct Cursor<'a> {
    bytes: &'a [u8],
    offset: usize,
}

impl<'a> Cursor<'a> {
    pub fn fault(&self, reason: String) -> Fault {
        Fault { offset: self.offset, reason, wanted: None }
    }

    pub fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Fault> {
        let bytes = self.bytes[self.offset..].first_chunk();
        let wanted = Some((self.offset + N) as u64);
        let bytes = *bytes.ok_or_else(|| Fault { wanted, ..self.fault("the header breaks off".into()) })?;
        self.offset += N;
        Ok(bytes)
    }

    /// Reads a count of items that take at least `least_bytes` each.
    fn count(&mut self, what: &str, least_bytes: usize) -> Result<usize, Fault> {
        let offset = self.offset;
        let count = u64::read(self)?;
        let left = self.bytes.len() - self.offset;
        if count > (left / least_bytes) as u64 {
            return Err(Fault {
                offset,
                reason: format!("it declares {count} {what}, with {left} bytes left"),
                wanted: Some(count.saturating_mul(least_bytes as u64).saturating_add(self.offset as u64)),
            });
        }
        Ok(count as usize)
    }

    pub fn counted_bytes(&mut self) -> Result<&'a [u8], Fault> {
        let count = self.count("bytes of text", 1)?;
        self.offset += count;
        Ok(&self.bytes[self.offset - count..self.offset])
    }

    pub fn counted<T: Field>(&mut self) -> Result<Vec<T>, Fault> {
        let count = self.count("array items", T::LEAST_BYTES)?;
        (0..count).map(|_| T::read(self)).collect()
    }

    fn entries(&mut self, what: &str) -> Result<usize, Fault> {
        match self.count(what, 1)? {
            count @ 0..=MAX_ENTRIES => Ok(count),
            count => Err(self.fault(format!("it declares {count} {what}, and the limit is {MAX_ENTRIES}"))),
        }
    }
}

pub(super) struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<TensorInfo>,
    /// The bytes before the first tensor.
    pub len: usize,
}

/// Where the entries of a header lie, for copying them unread.
pub(super) struct Spans {
    pub metadata: Metadata,
    /// Each key with its value, in order.
    pub keys: Vec<Range<usize>>,
    /// The table of tensors.
    pub tensors: Range<usize>,
    pub alignment: usize,
}

/// Checks the format and its version, and reads what follows them with `read`.
fn read_with<T>(
    path: &Path,
    bytes: &[u8],
    read: impl FnOnce(&mut Cursor) -> Result<T, Fault>,
) -> Result<T, Error> {
    let wrong = |reason: String| Error::wrong_format(path, "a GGUF file that hf2q can read", reason);
    if !bytes.starts_with(MAGIC) {
        return Err(wrong(
            if bytes.is_empty() { "it is empty" } else { "it does not start with `GGUF`" }.into(),
        ));
    }
    let mut cursor = Cursor { bytes: &bytes[..bytes.len().min(MAX_HEADER_BYTES)], offset: MAGIC.len() };
    match u32::read(&mut cursor).map_err(|fault| fault.in_file(path))? {
        2 | VERSION => read(&mut cursor).map_err(|fault| fault.in_file(path)),
        other if other.swap_bytes() <= VERSION && other != 0 => Err(wrong("it is big-endian".into())),
        other => Err(wrong(format!("its version is {other}, not 2 or 3"))),
    }
}

/// Unlike [`parse`], this takes tensors of types that have yet to be invented.
pub(super) fn spans(path: &Path, bytes: &[u8]) -> Result<Spans, Error> {
    read_with(path, bytes, |cursor| {
        let count = cursor.entries("tensors")?;
        let mut spans = read_keys(cursor)?;
        (0..count).try_for_each(|_| read_entry(cursor).map(drop))?;
        spans.tensors.end = cursor.offset;
        Ok(spans)
    })
}

/// How long the header is at least, if it goes on past `start` in a file of `size` bytes.
pub(super) fn wanted_bytes(start: &[u8], size: u64) -> Option<u64> {
    const VERSION_END: usize = 8;
    if !start.starts_with(MAGIC) || start.len() < VERSION_END {
        return None;
    }
    let fault = read_tables(&mut Cursor { bytes: start, offset: VERSION_END }, 0).err()?;
    fault.wanted.filter(|wanted| *wanted <= size.min(MAX_HEADER_BYTES as u64))
}

/// Parses `bytes`, the start of part number `part`, which has `size` bytes in all.
pub(super) fn parse(path: &Path, bytes: &[u8], size: u64, part: usize) -> Result<Header, Error> {
    let header = read_with(path, bytes, |cursor| read_tables(cursor, part))?;

    let mut placed: Vec<_> = header.tensors.iter().filter(|tensor| tensor.bytes() > 0).collect();
    placed.sort_by_key(|tensor| tensor.range.start);
    if let Some([first, second]) = placed.array_windows().find(|[a, b]| a.range.end > b.range.start) {
        let reason = format!("tensors `{}` and `{}` overlap", first.name, second.name);
        return Err(Fault { offset: second.range.start, reason, wanted: None }.in_file(path));
    }
    if let Some(tensor) = header.tensors.iter().find(|tensor| tensor.range.end as u64 > size) {
        let (found, needed) = (size, tensor.range.end as u64);
        return Err(Error::Truncated { path: path.to_owned(), tensor: tensor.name.clone(), found, needed });
    }
    Ok(header)
}

fn read_keys(cursor: &mut Cursor) -> Result<Spans, Fault> {
    let (mut metadata, mut keys) = (Metadata::default(), Vec::new());
    for _ in 0..cursor.entries("keys")? {
        let start = cursor.offset;
        let key = read_name(cursor)?;
        if metadata.get(&key).is_some() {
            return Err(cursor.fault(format!("key `{key}` appears twice")));
        }
        metadata.set(key, Value::read(cursor)?);
        keys.push(start..cursor.offset);
    }
    let alignment = alignment(&metadata)
        .ok_or_else(|| cursor.fault("`general.alignment` is not a power of two".into()))?;
    Ok(Spans { metadata, keys, tensors: cursor.offset..cursor.offset, alignment })
}

fn read_tables(cursor: &mut Cursor, part: usize) -> Result<Header, Fault> {
    let tensor_count = cursor.entries("tensors")?;
    let Spans { metadata, alignment, .. } = read_keys(cursor)?;
    let mut tensors =
        (0..tensor_count).map(|_| read_tensor(cursor, part, alignment)).collect::<Result<Vec<_>, _>>()?;
    let len = cursor.offset.next_multiple_of(alignment);
    for TensorInfo { range, .. } in &mut tensors {
        *range = range.start + len..range.end + len;
    }
    Ok(Header { metadata, tensors, len })
}

/// Whether it can be a key or a tensor's name. These reach terminals, in listings and in errors.
pub(super) fn is_name(name: &str) -> bool {
    const MAX_NAME_BYTES: usize = 65_535;
    name.len() <= MAX_NAME_BYTES && !name.contains(char::is_control)
}

fn read_name(cursor: &mut Cursor) -> Result<String, Fault> {
    let name = String::read(cursor)?;
    if !is_name(&name) {
        return Err(cursor.fault("a name is too long or holds control characters".into()));
    }
    Ok(name)
}

/// A tensor's name, shape, type number and offset.
fn read_entry(cursor: &mut Cursor) -> Result<(String, Vec<usize>, u32, usize), Fault> {
    let name = read_name(cursor)?;
    let axes = u32::read(cursor)?;
    if axes > MAX_AXES {
        return Err(cursor.fault(format!("tensor `{name}` has {axes} axes")));
    }
    let size = |cursor: &mut Cursor| Ok(usize::try_from(u64::read(cursor)?).unwrap_or(usize::MAX));
    let mut shape = (0..axes).map(|_| size(cursor)).collect::<Result<Vec<_>, Fault>>()?;
    shape.reverse();
    Ok((name, shape, u32::read(cursor)?, size(cursor)?))
}

/// Reads one entry. Its range counts from the start of the data.
fn read_tensor(cursor: &mut Cursor, part: usize, alignment: usize) -> Result<TensorInfo, Fault> {
    let (name, shape, id, start) = read_entry(cursor)?;
    let fault = |problem: String| cursor.fault(format!("tensor `{name}` {problem}"));
    let ty =
        TensorType::from_id(id).ok_or_else(|| fault(format!("has type {id}, which hf2q does not know")))?;
    let bytes = ty.bytes(&shape).ok_or_else(|| fault(format!("cannot have shape {shape:?} in {ty}")))?;
    let end = start
        .checked_add(bytes)
        .filter(|end| isize::try_from(*end).is_ok() && start.is_multiple_of(alignment));
    let end = end.ok_or_else(|| fault(format!("cannot have {bytes} bytes at offset {start}")))?;
    Ok(TensorInfo { name, shape, ty, part, range: start..end })
}
