//! Writes a GGUF file front to back: the header first, then each tensor's bytes as they come.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::ops::Range;

use super::cursor::HeaderField;
use super::{MAGIC, Metadata, TensorType, VERSION, alignment};

/// A tensor to be written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    pub name: String,
    /// Outermost axis first.
    pub shape: Vec<usize>,
    pub ty: TensorType,
}

pub struct Writer<W> {
    out: W,
    alignment: usize,
    written: usize,
    size: u64,
    /// The bytes that each unfinished tensor still lacks.
    lacking: VecDeque<usize>,
}

pub(super) fn misuse(reason: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, reason.into())
}

impl TensorSpec {
    pub(super) fn bytes(&self) -> io::Result<usize> {
        let TensorSpec { name, shape, ty } = self;
        ty.bytes(shape).ok_or_else(|| misuse(format!("`{name}` cannot be {shape:?} in {ty}")))
    }

    /// Appends the tensor's entry in the header's table.
    pub(super) fn write_entry(&self, offset: u64, header: &mut Vec<u8>) {
        self.name.write(header);
        (self.shape.len() as u32).write(header);
        for axis in self.shape.iter().rev() {
            (*axis as u64).write(header);
        }
        self.ty.id().write(header);
        offset.write(header);
    }
}

/// One file's header, and what follows from it.
#[derive(Debug)]
pub(super) struct EncodedHeader {
    /// Without the padding after it.
    pub header: Vec<u8>,
    pub alignment: usize,
    /// Where each tensor lies in the file.
    pub places: Vec<Range<u64>>,
    pub size: u64,
}

pub(super) fn encode(metadata: &Metadata, tensors: &[TensorSpec]) -> io::Result<EncodedHeader> {
    let alignment = alignment(metadata).ok_or_else(|| misuse("`general.alignment` is not a power of two"))?;
    let mut header = MAGIC.to_vec();
    VERSION.write(&mut header);
    (tensors.len() as u64).write(&mut header);
    (metadata.iter().len() as u64).write(&mut header);
    for (key, value) in metadata.iter() {
        key.to_owned().write(&mut header);
        value.write(&mut header);
    }
    let mut offset = 0;
    let mut places = Vec::new();
    for tensor in tensors {
        let bytes = tensor.bytes()?;
        tensor.write_entry(offset, &mut header);
        places.push(offset..offset + bytes as u64);
        offset += bytes.next_multiple_of(alignment) as u64;
    }
    let start = header.len().next_multiple_of(alignment) as u64;
    let places = places.into_iter().map(|place| start + place.start..start + place.end).collect();
    Ok(EncodedHeader { header, alignment, places, size: start + offset })
}

impl<W: Write> Writer<W> {
    /// Writes the header.
    pub fn new(mut out: W, metadata: &Metadata, tensors: &[TensorSpec]) -> io::Result<Writer<W>> {
        let EncodedHeader { header, alignment, places, size } = encode(metadata, tensors)?;
        let lacking = places.iter().map(|place| (place.end - place.start) as usize);
        let lacking = lacking.filter(|bytes| *bytes > 0).collect();
        out.write_all(&header)?;
        let mut writer = Writer { out, alignment, written: header.len(), size, lacking };
        writer.pad()?;
        Ok(writer)
    }

    /// The size that the finished file will have.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn written(&self) -> u64 {
        self.written as u64
    }

    /// Appends bytes to the first unfinished tensor. They must not run past its end.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let lacking = self.lacking.front_mut().filter(|lacking| **lacking >= bytes.len());
        *lacking.ok_or_else(|| misuse("more bytes than the tensor holds"))? -= bytes.len();
        self.out.write_all(bytes)?;
        self.written += bytes.len();
        if self.lacking.pop_front_if(|lacking| *lacking == 0).is_some() {
            self.pad()?;
        }
        Ok(())
    }

    /// Checks that every tensor is complete, and hands back the output.
    pub fn finish(mut self) -> io::Result<W> {
        if !self.lacking.is_empty() {
            return Err(misuse(format!("{} tensors are incomplete", self.lacking.len())));
        }
        self.out.flush()?;
        Ok(self.out)
    }

    fn pad(&mut self) -> io::Result<()> {
        let padding = self.written.next_multiple_of(self.alignment) - self.written;
        self.written += padding;
        io::copy(&mut io::repeat(0).take(padding as u64), &mut self.out).map(drop)
    }
}
