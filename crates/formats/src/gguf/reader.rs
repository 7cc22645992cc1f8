//! An open GGUF model: one mapped file, or all the parts of a split set.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::names::{part_name, split_name};
use super::remote::{RemoteHeader, StandIn};
use super::{Metadata, SPLIT_COUNT, SPLIT_NO, SPLIT_TENSORS, TensorInfo, Value, header};
use crate::Error;
use crate::mapped::Mapped;

#[derive(Debug)]
pub struct File {
    path: PathBuf,
    parts: Vec<Data>,
    metadata: Metadata,
    tensors: Vec<TensorInfo>,
    by_name: HashMap<String, usize>,
}

/// The tensors' bytes in one part.
#[derive(Debug)]
enum Data {
    Mapped(Mapped),
    Absent(StandIn),
}

fn in_file(tensor: &TensorInfo, range: Range<usize>) -> Range<usize> {
    let place = |offset: usize| tensor.range.start + offset.min(tensor.bytes());
    place(range.start)..place(range.end)
}

impl File {
    /// Maps and checks a file. Given the first part of a split set, it opens the others too.
    pub fn open(path: impl AsRef<Path>) -> Result<File, Error> {
        File::open_with(path.as_ref(), &[])
    }

    /// As [`File::open`], where the parts in `absent` are known by their headers alone. Such a file is checked and
    /// described like any other, but its tensors' values are stand-ins, so it must not be run or converted.
    pub fn open_with(path: &Path, absent: &[RemoteHeader]) -> Result<File, Error> {
        let mut file = File {
            path: path.to_owned(),
            parts: Vec::new(),
            metadata: Metadata::default(),
            tensors: Vec::new(),
            by_name: HashMap::new(),
        };
        file.metadata = file.add_part(path, absent)?;
        let number = |key| file.metadata.get(key).and_then(Value::as_u64);
        if let Some(parts @ 2..) = number(SPLIT_COUNT) {
            if let Some(index @ 1..) = number(SPLIT_NO) {
                return Err(Error::NotFirstPart {
                    path: path.to_owned(),
                    part: index.saturating_add(1),
                    parts,
                });
            }
            file.add_later_parts(parts, number(SPLIT_TENSORS), absent)?;
        }
        Ok(file)
    }

    fn add_later_parts(
        &mut self,
        parts: u64,
        tensor_count: Option<u64>,
        absent: &[RemoteHeader],
    ) -> Result<(), Error> {
        let first = self.path.clone();
        let wrong =
            |path: &Path, reason: String| Error::wrong_format(path, "a usable part of a split model", reason);
        let Some((name, ..)) = first.file_name().and_then(|name| split_name(name.to_str()?)) else {
            let reason =
                format!("its name must end in `-00001-of-{parts:05}.gguf` for the others to be found");
            return Err(wrong(&first, reason));
        };
        for index in 1..parts {
            let path = first.with_file_name(part_name(name, index + 1, parts));
            if !path.exists() && absent.iter().all(|part| part.path != path) {
                return Err(Error::MissingPart { path, listed_in: first });
            }
            if self.add_part(&path, absent)?.get(SPLIT_NO).and_then(Value::as_u64) != Some(index) {
                return Err(wrong(&path, "its header gives it another place in the set".into()));
            }
        }
        match tensor_count {
            Some(count) if count != self.tensors.len() as u64 => Err(wrong(
                &first,
                format!("it counts {count} tensors, and the parts hold {}", self.tensors.len()),
            )),
            _ => Ok(()),
        }
    }

    fn add_part(&mut self, path: &Path, absent: &[RemoteHeader]) -> Result<Metadata, Error> {
        let (header, data) = match absent.iter().find(|part| part.path == path) {
            Some(part) => {
                let header = header::parse(path, &part.bytes, part.size, self.parts.len())?;
                let stand_in = StandIn::new(part, &header.tensors)?;
                (header, Data::Absent(stand_in))
            }
            None => {
                let map = Mapped::open(path)?;
                let header = header::parse(path, &map, map.len() as u64, self.parts.len())?;
                map.release(0..header.len);
                (header, Data::Mapped(map))
            }
        };
        for tensor in header.tensors {
            if self.by_name.insert(tensor.name.clone(), self.tensors.len()).is_some() {
                let offset = tensor.range.start as u64;
                let reason = format!("tensor `{}` appears twice", tensor.name);
                return Err(Error::Damaged { path: path.to_owned(), offset, reason });
            }
            self.tensors.push(tensor);
        }
        self.parts.push(data);
        Ok(header.metadata)
    }

    /// The path that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The size of all the parts together.
    pub fn size(&self) -> u64 {
        let size = |part: &Data| match part {
            Data::Mapped(map) => map.len() as u64,
            Data::Absent(stand_in) => stand_in.size,
        };
        self.parts.iter().map(size).sum()
    }

    /// Whether every part is on disk, so that the tensors' values are the real ones.
    pub fn is_on_disk(&self) -> bool {
        self.parts.iter().all(|part| matches!(part, Data::Mapped(_)))
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// Every tensor, in the files' order.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    pub fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.by_name.get(name).map(|index| &self.tensors[*index])
    }

    /// The bytes of one of this file's tensors.
    pub fn data(&self, tensor: &TensorInfo) -> &[u8] {
        match &self.parts[tensor.part] {
            Data::Mapped(map) => &map[tensor.range.clone()],
            Data::Absent(stand_in) => stand_in.data(tensor),
        }
    }

    /// Drops a range of [`File::data`] from resident memory. It stays readable.
    pub fn release(&self, tensor: &TensorInfo, range: Range<usize>) {
        if let Data::Mapped(map) = &self.parts[tensor.part] {
            map.release(in_file(tensor, range));
        }
    }

    /// Copies a range of [`File::data`] that is wanted once, and so need not stay in the page cache.
    pub fn read_once(
        &self,
        tensor: &TensorInfo,
        range: Range<usize>,
        target: &mut [u8],
    ) -> std::io::Result<()> {
        match &self.parts[tensor.part] {
            Data::Mapped(map) => map.read_once(in_file(tensor, range).start, target),
            Data::Absent(_) => Err(std::io::ErrorKind::NotFound.into()),
        }
    }

    /// Has the disk start on a range of [`File::data`].
    pub fn read_ahead(&self, tensor: &TensorInfo, range: Range<usize>) {
        if let Data::Mapped(map) = &self.parts[tensor.part] {
            map.read_ahead(in_file(tensor, range));
        }
    }

    /// For a file that stays open for long. If another program rewrites it, reading it goes on without a crash, and
    /// [`File::check_unchanged`] fails.
    pub fn open_watched(path: impl AsRef<Path>) -> Result<File, Error> {
        let mut file = Self::open(path)?;
        for part in &mut file.parts {
            if let Data::Mapped(map) = part {
                map.watch()?;
            }
        }
        Ok(file)
    }

    /// Passes if all that has been read so far is the file as it was opened.
    pub fn check_unchanged(&self) -> Result<(), crate::FileChanged> {
        self.parts.iter().try_for_each(|part| match part {
            Data::Mapped(map) => map.check_unchanged(),
            Data::Absent(_) => Ok(()),
        })
    }
}
