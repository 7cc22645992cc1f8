//! What turns stored tensors into a logical tensor's values.

use std::ops::Range;

use hf2q_quant::BlockType;

use super::raw::Raw;
use crate::Error;

/// Some elements of a stored tensor that decoding reads.
pub(super) struct StoredSpan<'a> {
    pub raw: &'a Raw,
    pub elements: Range<usize>,
    /// Whether other rows need them too.
    pub is_shared: bool,
}

impl<'a> StoredSpan<'a> {
    pub fn of(raw: &'a Raw, elements: Range<usize>) -> Self {
        StoredSpan { raw, elements, is_shared: raw.strides.is_some() }
    }
}

/// Ranges count units, and lie within the tensor.
pub(super) trait Decoder: Send + Sync {
    /// The values that can only be decoded together: one, or a row.
    fn unit(&self) -> usize;

    fn decode(&self, units: Range<usize>, out: &mut [f32]) -> Result<(), Error>;

    fn spans(&self, units: Range<usize>) -> Vec<StoredSpan<'_>>;

    /// Drops what was kept from one read to the next.
    fn forget(&self) {}

    /// The stored tensor whose elements are the values, if there is one.
    fn stored(&self) -> Option<&Raw> {
        None
    }

    fn exact_type(&self) -> Option<BlockType> {
        self.stored()?.element.block_type()
    }

    /// Called only if there is an exact type.
    fn blocks(&self, units: Range<usize>, out: &mut [u8]) -> Result<(), Error> {
        out.copy_from_slice(&self.stored().expect("the exact type is a stored one").bytes(units)?);
        Ok(())
    }

    /// Whether there is an exact type, and its blocks leave out a factor.
    fn has_global_scale(&self) -> bool {
        false
    }

    fn global_scale(&self) -> Result<f32, Error> {
        Ok(1.0)
    }

    fn input_scale(&self) -> Result<Option<f32>, Error> {
        Ok(None)
    }
}

impl Decoder for Raw {
    fn unit(&self) -> usize {
        1
    }

    fn decode(&self, elements: Range<usize>, out: &mut [f32]) -> Result<(), Error> {
        self.read(elements, out)
    }

    fn spans(&self, elements: Range<usize>) -> Vec<StoredSpan<'_>> {
        vec![StoredSpan::of(self, elements)]
    }

    fn stored(&self) -> Option<&Raw> {
        Some(self)
    }
}
