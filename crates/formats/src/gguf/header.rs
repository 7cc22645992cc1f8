//! Parses one file's header.
//!
//! Invariant: each tensor that comes out lies inside the file, aligned and apart from the others.

use std::ops::Range;
use std::path::Path;

use super::cursor::{HeaderCursor, HeaderFault, HeaderField};
use super::{MAGIC, Metadata, TensorInfo, TensorType, VERSION, Value, alignment};
use crate::Error;

/// Real headers reach about 15 MB, nearly all of it the tokenizer.
const MAX_HEADER_BYTES: usize = 256 << 20;
/// The most keys, and the most tensors, in one file.
const MAX_ENTRIES: usize = 1 << 20;
const MAX_AXES: u32 = 4;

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

/// An entry of the table of tensors, as the file has it.
struct TableEntry {
    name: String,
    shape: Vec<usize>,
    type_id: u32,
    /// From the start of the data.
    start: usize,
}

/// Reads the number of keys, or of tensors.
fn read_entry_count(cursor: &mut HeaderCursor, what: &str) -> Result<usize, HeaderFault> {
    match cursor.count(what, 1)? {
        count @ 0..=MAX_ENTRIES => Ok(count),
        count => Err(cursor.fault(format!("it declares {count} {what}, and the limit is {MAX_ENTRIES}"))),
    }
}

/// Checks the format and its version, and reads what follows them with `read`.
fn read_with<T>(
    path: &Path,
    bytes: &[u8],
    read: impl FnOnce(&mut HeaderCursor) -> Result<T, HeaderFault>,
) -> Result<T, Error> {
    let wrong = |reason: String| Error::wrong_format(path, "a GGUF file that hf2q can read", reason);
    if !bytes.starts_with(MAGIC) {
        return Err(wrong(
            if bytes.is_empty() { "it is empty" } else { "it does not start with `GGUF`" }.into(),
        ));
    }
    let mut cursor = HeaderCursor { bytes: &bytes[..bytes.len().min(MAX_HEADER_BYTES)], offset: MAGIC.len() };
    match u32::read(&mut cursor).map_err(|fault| fault.in_file(path))? {
        2 | VERSION => read(&mut cursor).map_err(|fault| fault.in_file(path)),
        other if other.swap_bytes() <= VERSION && other != 0 => Err(wrong("it is big-endian".into())),
        other => Err(wrong(format!("its version is {other}, not 2 or 3"))),
    }
}

/// Unlike [`parse`], this takes tensors of types that have yet to be invented.
pub(super) fn spans(path: &Path, bytes: &[u8]) -> Result<Spans, Error> {
    read_with(path, bytes, |cursor| {
        let count = read_entry_count(cursor, "tensors")?;
        let mut spans = read_keys(cursor)?;
        for _ in 0..count {
            read_entry(cursor)?;
        }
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
    let fault = read_tables(&mut HeaderCursor { bytes: start, offset: VERSION_END }, 0).err()?;
    fault.wanted.filter(|wanted| *wanted <= size.min(MAX_HEADER_BYTES as u64))
}

/// Parses `bytes`, the start of part number `part`, which has `size` bytes in all.
pub(super) fn parse(path: &Path, bytes: &[u8], size: u64, part: usize) -> Result<Header, Error> {
    let header = read_with(path, bytes, |cursor| read_tables(cursor, part))?;

    let mut placed: Vec<_> = header.tensors.iter().filter(|tensor| tensor.bytes() > 0).collect();
    placed.sort_by_key(|tensor| tensor.range.start);
    if let Some([first, second]) = placed.array_windows().find(|[a, b]| a.range.end > b.range.start) {
        let reason = format!("tensors `{}` and `{}` overlap", first.name, second.name);
        return Err(HeaderFault { offset: second.range.start, reason, wanted: None }.in_file(path));
    }
    if let Some(tensor) = header.tensors.iter().find(|tensor| tensor.range.end as u64 > size) {
        let needed = tensor.range.end as u64;
        return Err(Error::Truncated {
            path: path.to_owned(),
            tensor: tensor.name.clone(),
            found: size,
            needed,
        });
    }
    Ok(header)
}

fn read_keys(cursor: &mut HeaderCursor) -> Result<Spans, HeaderFault> {
    let mut metadata = Metadata::default();
    let mut keys = Vec::new();
    for _ in 0..read_entry_count(cursor, "keys")? {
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

fn read_tables(cursor: &mut HeaderCursor, part: usize) -> Result<Header, HeaderFault> {
    let tensor_count = read_entry_count(cursor, "tensors")?;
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

fn read_name(cursor: &mut HeaderCursor) -> Result<String, HeaderFault> {
    let name = String::read(cursor)?;
    if !is_name(&name) {
        return Err(cursor.fault("a name is too long or holds control characters".into()));
    }
    Ok(name)
}

fn read_entry(cursor: &mut HeaderCursor) -> Result<TableEntry, HeaderFault> {
    let name = read_name(cursor)?;
    let axes = u32::read(cursor)?;
    if axes > MAX_AXES {
        return Err(cursor.fault(format!("tensor `{name}` has {axes} axes")));
    }
    let size = |cursor: &mut HeaderCursor| Ok(usize::try_from(u64::read(cursor)?).unwrap_or(usize::MAX));
    let mut shape = (0..axes).map(|_| size(cursor)).collect::<Result<Vec<_>, HeaderFault>>()?;
    shape.reverse();
    let type_id = u32::read(cursor)?;
    Ok(TableEntry { name, shape, type_id, start: size(cursor)? })
}

/// Reads one entry. Its range counts from the start of the data.
fn read_tensor(cursor: &mut HeaderCursor, part: usize, alignment: usize) -> Result<TensorInfo, HeaderFault> {
    let TableEntry { name, shape, type_id: id, start } = read_entry(cursor)?;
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
