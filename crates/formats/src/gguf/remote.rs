//! The header of a file that is not on disk, and what stands in for its tensors.
//!
//! With these, the code that loads a model can judge one before it is downloaded.

use std::ops::Range;
use std::path::PathBuf;

use hf2q_quant::BlockType;
use memmap2::{MmapMut, MmapOptions};

use super::{TensorInfo, header};
use crate::Error;

const FIRST_READ_BYTES: u64 = 64 << 10;
/// Each read makes what has been read this many times as long.
const GROWTH: u64 = 4;
/// Up to this many f32 values may be factors, which must not be zero.
const MAX_FACTORS: usize = 1 << 16;

/// The start of a GGUF file, up to the end of its header or somewhat past it.
#[derive(Debug)]
pub struct RemoteHeader {
    pub(super) path: PathBuf,
    pub(super) bytes: Vec<u8>,
    pub(super) size: u64,
}

impl RemoteHeader {
    /// Reads ranges of a file of `size` bytes, which belongs at `path`, until its header is whole or plainly wrong.
    pub fn fetch<E>(
        path: PathBuf,
        size: u64,
        mut read: impl FnMut(Range<u64>) -> Result<Vec<u8>, E>,
    ) -> Result<RemoteHeader, E> {
        let mut bytes = read(0..size.min(FIRST_READ_BYTES))?;
        while let Some(wanted) = header::wanted_bytes(&bytes, size) {
            let held = bytes.len() as u64;
            let end = wanted.max(held * GROWTH).min(size);
            bytes.extend(read(held..end)?);
        }
        Ok(RemoteHeader { path, bytes, size })
    }
}

/// Values that change nothing: a small f32 tensor reads as ones, and any other as zeros.
#[derive(Debug)]
pub(super) struct StandIn {
    /// The size of the real file.
    pub size: u64,
    ones: Vec<u8>,
    /// It is never written, so it takes no memory.
    zeros: MmapMut,
}

impl StandIn {
    pub fn new(file: &RemoteHeader, tensors: &[TensorInfo]) -> Result<StandIn, Error> {
        let largest = tensors.iter().map(TensorInfo::bytes).max().unwrap_or(0);
        let zeros = MmapOptions::new().len(largest).no_reserve_swap().map_anon();
        let zeros = zeros.map_err(Error::reading(&file.path))?;
        Ok(StandIn { size: file.size, ones: 1_f32.to_le_bytes().repeat(MAX_FACTORS), zeros })
    }

    pub fn data(&self, tensor: &TensorInfo) -> &[u8] {
        if tensor.ty == BlockType::F32.into() && tensor.elements() <= MAX_FACTORS {
            &self.ones[..tensor.bytes()]
        } else {
            &self.zeros[..tensor.bytes()]
        }
    }
}
