//! The files that `torch.save` writes: a zip archive, or the plain stream of PyTorch before 1.6.

mod pickle;
mod zip;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use indexmap::IndexMap;

use super::raw::{Raw, row_major};
use super::{Bytes, Element, unreadable};
use crate::Error;
use pickle::{Global, ObjectId, Pickle, PickleObject, damaged};

/// A tensor takes about 150 bytes.
const MAX_PICKLE_BYTES: u64 = 64 << 20;
const MAX_NAME_BYTES: usize = 1024;
const MAX_AXES: usize = 8;
const MAX_TENSORS: usize = 200_000;
/// The number that opens the older form, as a pickle holds it.
const STREAM_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

enum PytorchFault {
    Cut,
    Damaged(String),
    Unsupported(String),
    File(Error),
}

impl From<Error> for PytorchFault {
    fn from(error: Error) -> PytorchFault {
        PytorchFault::File(error)
    }
}

/// A tensor as the pickle describes it: a window on a storage, which others may share.
struct StorageWindow<'a> {
    storage: &'a [u8],
    storage_bytes: usize,
    element: Element,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

/// The file's tensors, in the order in which they were saved.
pub(super) fn read(file: &Arc<dyn Bytes>) -> Result<Vec<(String, Raw)>, Error> {
    let start = file.read(0..file.size().min(32))?;
    let tensors = if start.starts_with(zip::MAGIC) {
        read_archive(file)
    } else if start.windows(STREAM_MAGIC.len()).any(|bytes| bytes == STREAM_MAGIC) {
        read_stream(file)
    } else {
        Err(PytorchFault::Damaged("it does not start as one".into()))
    };
    let damaged = |cause: &str| {
        Error::wrong_format(file.path(), "a whole PyTorch file", format!("{cause}. Download it again"))
    };
    tensors.map_err(|fault| match fault {
        PytorchFault::Cut => damaged("it is cut short"),
        PytorchFault::Damaged(cause) => damaged(&cause),
        PytorchFault::Unsupported(cause) => {
            unreadable(file.path(), format!("{cause}. If you trust it, load it and save it as safetensors"))
        }
        PytorchFault::File(error) => error,
    })
}

fn big_endian() -> PytorchFault {
    PytorchFault::Unsupported("it was saved on a big-endian machine".into())
}

fn too_long() -> PytorchFault {
    PytorchFault::Unsupported(format!("its pickle is longer than {} MiB", MAX_PICKLE_BYTES >> 20))
}

fn read_archive(file: &Arc<dyn Bytes>) -> Result<Vec<(String, Raw)>, PytorchFault> {
    let archive = zip::Archive::open(&**file)?;
    let need =
        |name: &str| archive.find(name)?.ok_or_else(|| PytorchFault::Damaged(format!("it lacks {name:?}")));
    if let Some(order) = archive.find("byteorder")?
        && (order.end - order.start != 6 || *file.read(order)? != *b"little")
    {
        return Err(big_endian());
    }
    let place = need("data.pkl")?;
    if place.end - place.start > MAX_PICKLE_BYTES {
        return Err(too_long());
    }
    let bytes = file.read(place)?;
    let mut pickle = Pickle::new(&bytes);
    let root = pickle.load()?;
    place_all(file, windows(&pickle, root)?, |key| need(&format!("data/{}", String::from_utf8_lossy(key))))
}

/// Nothing says where the pickles end, so more of the file is read until they do.
fn read_stream(file: &Arc<dyn Bytes>) -> Result<Vec<(String, Raw)>, PytorchFault> {
    let mut len = MAX_PICKLE_BYTES >> 8;
    loop {
        match read_stream_from(file, &file.read(0..len.min(file.size()))?) {
            Ok(None) if len >= file.size() => return Err(PytorchFault::Cut),
            Ok(None) if len == MAX_PICKLE_BYTES => return Err(too_long()),
            Ok(None) => len *= 4,
            found => return found.map(Option::unwrap_or_default),
        }
    }
}

/// Five pickles, the last a list of storages. Each storage follows, after a count of eight bytes.
fn read_stream_from(file: &Arc<dyn Bytes>, start: &[u8]) -> Result<Option<Vec<(String, Raw)>>, PytorchFault> {
    let mut pickle = Pickle::new(start);
    let loaded = match (0..5).map(|_| pickle.load()).collect::<Result<Vec<_>, _>>() {
        Err(PytorchFault::Cut) => return Ok(None),
        loaded => loaded?,
    };
    let is_big = |[key, value]: &[ObjectId; 2]| {
        matches!(
            (pickle.get(*key), pickle.get(*value)),
            (PickleObject::Text(b"little_endian"), PickleObject::Integer(0))
        )
    };
    if matches!(pickle.get(loaded[2]), PickleObject::Dictionary(system) if system.as_chunks().0.iter().any(is_big))
    {
        return Err(big_endian());
    }
    let windows = windows(&pickle, loaded[3])?;
    let sizes: HashMap<_, _> =
        windows.values().map(|window| (window.storage, window.storage_bytes)).collect();
    let mut places = HashMap::new();
    let mut end = (start.len() - pickle.unread()) as u64;
    for key in pickle.sequence(loaded[4])? {
        let key = name(&pickle, *key)?;
        let size = *sizes.get(key).ok_or_else(not_flat)? as u64;
        end = size.checked_add(end + 8).filter(|end| *end <= file.size()).ok_or(PytorchFault::Cut)?;
        places.insert(key, end - size..end);
    }
    place_all(file, windows, |key| places.get(key).cloned().ok_or_else(damaged)).map(Some)
}

fn not_flat() -> PytorchFault {
    PytorchFault::Unsupported("it holds something other than a dictionary of tensors".into())
}

fn name<'a>(pickle: &Pickle<'a>, id: ObjectId) -> Result<&'a [u8], PytorchFault> {
    match pickle.get(id) {
        PickleObject::Text(text) if text.len() <= MAX_NAME_BYTES => Ok(text),
        _ => Err(damaged()),
    }
}

fn windows<'a>(
    pickle: &Pickle<'a>,
    root: ObjectId,
) -> Result<IndexMap<&'a [u8], StorageWindow<'a>>, PytorchFault> {
    let PickleObject::Dictionary(entries) = pickle.get(root) else { return Err(not_flat()) };
    if entries.len() > 2 * MAX_TENSORS {
        return Err(PytorchFault::Unsupported(format!("it has more than {MAX_TENSORS} tensors")));
    }
    let mut windows = IndexMap::new();
    for [key, value] in entries.as_chunks().0 {
        if let PickleObject::Tensor(arguments) = pickle.get(*value) {
            windows.insert(name(pickle, *key)?, window(pickle, pickle.sequence(*arguments)?)?);
        }
    }
    if windows.is_empty() { Err(not_flat()) } else { Ok(windows) }
}

fn window<'a>(pickle: &Pickle<'a>, arguments: &[ObjectId]) -> Result<StorageWindow<'a>, PytorchFault> {
    let count = |id: &ObjectId| match pickle.get(*id) {
        PickleObject::Integer(count) => usize::try_from(*count).map_err(|_| damaged()),
        _ => Err(damaged()),
    };
    let counts = |id: &ObjectId| match pickle.sequence(*id)? {
        items if items.len() <= MAX_AXES => items.iter().map(count).collect(),
        _ => Err(damaged()),
    };
    let element = |id: &ObjectId| match pickle.get(*id) {
        PickleObject::Global(Global::Element(element)) => Some(*element),
        _ => None,
    };
    let [storage, offset, shape, strides, ..] = arguments else { return Err(damaged()) };
    let PickleObject::Persistent(storage) = pickle.get(*storage) else { return Err(damaged()) };
    let [_, class, key, _device, len, view @ ..] = pickle.sequence(*storage)? else { return Err(damaged()) };
    if view.first().is_some_and(|view| !matches!(pickle.get(*view), PickleObject::Other)) {
        return Err(PytorchFault::Unsupported("it has views of storages, as before PyTorch 0.4".into()));
    }
    let stored = element(class).ok_or_else(damaged)?;
    Ok(StorageWindow {
        storage: name(pickle, *key)?,
        storage_bytes: count(len)?.checked_mul(stored.bytes()).ok_or_else(damaged)?,
        element: arguments.get(6).and_then(element).unwrap_or(stored),
        offset: count(offset)?,
        shape: counts(shape)?,
        strides: counts(strides)?,
    })
}

fn place_all(
    file: &Arc<dyn Bytes>,
    windows: IndexMap<&[u8], StorageWindow>,
    find: impl Fn(&[u8]) -> Result<Range<u64>, PytorchFault>,
) -> Result<Vec<(String, Raw)>, PytorchFault> {
    let placed = windows.into_iter().map(|(name, window)| {
        let name = String::from_utf8_lossy(name).into_owned();
        match place(file, &window, find(window.storage)?) {
            Some(raw) => Ok((name, raw)),
            None => Err(PytorchFault::Damaged(format!("{name:?} reaches outside its storage"))),
        }
    });
    placed.collect()
}

/// A tensor may not have more elements than its storage, so that a small file cannot pose as a huge one.
fn place(file: &Arc<dyn Bytes>, window: &StorageWindow, storage: Range<u64>) -> Option<Raw> {
    let StorageWindow { element, offset, shape, strides, .. } = window;
    let room = (storage.end - storage.start) as usize / element.bytes();
    let bound = shape.iter().try_fold(1_usize, |count, len| count.checked_mul(*len.max(&1)))?;
    let axes = || std::iter::zip(shape, strides).filter(|(len, _)| **len > 1);
    let last =
        axes().try_fold(*offset, |last, (len, stride)| last.checked_add((len - 1).checked_mul(*stride)?))?;
    let is_empty = shape.contains(&0);
    if shape.len() != strides.len() || !is_empty && (bound > room || last >= room) {
        return None;
    }
    // The stride of an axis of one element means nothing.
    let usual = row_major(shape);
    let strides: Vec<_> =
        (0..shape.len()).map(|axis| if shape[axis] > 1 { strides[axis] } else { usual[axis] }).collect();
    let start = storage.start + if is_empty { 0 } else { (offset * element.bytes()) as u64 };
    let strides = (strides != usual && !is_empty).then_some(strides);
    Some(Raw { file: file.clone(), start, element: *element, shape: shape.clone(), strides })
}
