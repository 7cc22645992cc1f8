//! A logical tensor: the values that the model computes with, however the files hold them.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use hf2q_quant::BlockType;

use super::Element;
use super::decoder::{Decoder, StoredSpan};
use super::raw::Raw;
use crate::Error;

/// A family of quantized layouts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum QuantScheme {
    /// Eight-bit floats, with a scale for the tensor, each row or each tile.
    Fp8,
    Mxfp4,
    Nvfp4,
    Gptq,
    Awq,
    /// The integer layouts of compressed-tensors.
    CompressedInt,
    /// MLX's codes, with a scale and a bias for each group.
    MlxAffine,
}

/// How a tensor is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    Plain(Element),
    /// `bits` is the width of one code, without the scales.
    Quantized {
        scheme: QuantScheme,
        bits: u8,
    },
}

impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Storage::Plain(element) => element.fmt(f),
            Storage::Quantized { scheme, bits } => match scheme {
                QuantScheme::Fp8 => f.write_str("FP8"),
                QuantScheme::Mxfp4 => f.write_str("MXFP4"),
                QuantScheme::Nvfp4 => f.write_str("NVFP4"),
                QuantScheme::Gptq => write!(f, "{bits}-bit GPTQ"),
                QuantScheme::Awq => write!(f, "{bits}-bit AWQ"),
                QuantScheme::CompressedInt => write!(f, "{bits}-bit compressed-tensors"),
                QuantScheme::MlxAffine => write!(f, "{bits}-bit MLX"),
            },
        }
    }
}

/// A tensor of a checkpoint. Ranges count its values in row-major order, and any thread may read any range.
#[derive(Clone)]
pub struct Tensor {
    /// Outermost axis first.
    pub shape: Vec<usize>,
    pub storage: Storage,
    /// Which of the checkpoint's `paths` holds it, or holds its codes.
    pub shard: usize,
    /// Its place when the files are read one by one: safetensors by name, PyTorch's as they were saved.
    pub order: usize,
    pub(super) decoder: Arc<dyn Decoder>,
}

impl Tensor {
    pub(super) fn of(raw: Raw, shard: usize, order: usize) -> Tensor {
        Tensor {
            shape: raw.shape.clone(),
            storage: Storage::Plain(raw.element),
            shard,
            order,
            decoder: Arc::new(raw),
        }
    }

    /// Its shard, and the byte at which it starts there. Sorting by this reads the files front to back.
    pub fn position(&self) -> (usize, u64) {
        let spans = self.spans(0..self.values().min(1));
        (self.shard, spans.first().map_or(0, |span| span.raw.extent(span.elements.clone()).start))
    }

    /// How many values it has.
    pub fn values(&self) -> usize {
        self.shape.iter().product()
    }

    /// The stored type, if that is plain f32, f16 or bf16.
    pub fn float_type(&self) -> Option<BlockType> {
        if let Storage::Plain(element) = self.storage { element.block_type() } else { None }
    }

    /// Whether it holds integers, such as a table of experts, and not weights.
    pub fn is_integer(&self) -> bool {
        matches!(self.storage, Storage::Plain(element) if !element.is_float())
    }

    /// Fills `out` with the values from `start` on. Many whole rows at a time are the fastest.
    ///
    /// # Panics
    /// If they reach past the tensor's end.
    pub fn read(&self, start: usize, out: &mut [f32]) -> Result<(), Error> {
        let units = self.units(start..start + out.len());
        let unit = self.decoder.unit();
        if out.is_empty() {
            return Ok(());
        }
        if units.len() * unit == out.len() {
            return self.decoder.decode(units, out);
        }
        let mut whole = vec![0.0; units.len() * unit];
        self.decoder.decode(units, &mut whole)?;
        out.copy_from_slice(&whole[start % unit..][..out.len()]);
        Ok(())
    }

    /// The GGUF type that holds the values without loss, once multiplied by [`Tensor::global_scale`].
    pub fn exact_type(&self) -> Option<BlockType> {
        self.decoder.exact_type()
    }

    /// Fills `out` with whole rows as blocks of the exact type.
    ///
    /// # Panics
    /// If there is no exact type, or `values` and `out` are not the same whole rows.
    pub fn read_blocks(&self, values: Range<usize>, out: &mut [u8]) -> Result<(), Error> {
        let ty = self.exact_type().expect("only a tensor with an exact type has blocks");
        let units = self.units(values.clone());
        assert!(units.len() * self.decoder.unit() == values.len() && out.len() == ty.row_bytes(values.len()));
        self.decoder.blocks(units, out)
    }

    /// The factor that the exact type's blocks leave out. [`Tensor::read`] includes it.
    pub fn global_scale(&self) -> Result<Option<f32>, Error> {
        self.decoder.has_global_scale().then(|| self.decoder.global_scale()).transpose()
    }

    /// The scale with which the source's engine quantizes this matrix's input, if it has a single one.
    pub fn input_scale(&self) -> Result<Option<f32>, Error> {
        self.decoder.input_scale()
    }

    /// Has the disk start on these values' bytes. Those that all rows share are asked for with the first.
    pub fn read_ahead(&self, values: Range<usize>) {
        let is_first = values.start == 0;
        for span in self.spans(values).into_iter().filter(|span| is_first || !span.is_shared) {
            span.raw.file.read_ahead(span.raw.extent(span.elements));
        }
    }

    /// Drops these values' bytes from memory. Bytes that later rows share go when the range reaches the end.
    pub fn release(&self, values: Range<usize>) {
        let is_last = values.end == self.values();
        for span in self.spans(values).into_iter().filter(|span| is_last || !span.is_shared) {
            span.raw.file.release(span.raw.extent(span.elements));
        }
        if is_last {
            self.decoder.forget();
        }
    }

    pub(super) fn spans(&self, values: Range<usize>) -> Vec<StoredSpan<'_>> {
        if values.is_empty() { Vec::new() } else { self.decoder.spans(self.units(values)) }
    }

    fn units(&self, values: Range<usize>) -> Range<usize> {
        assert!(values.end <= self.values(), "values {values:?} are outside a tensor of {:?}", self.shape);
        values.start / self.decoder.unit()..values.end.div_ceil(self.decoder.unit())
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.storage, self.shape)
    }
}
