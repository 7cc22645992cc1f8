//! A tensor as a file stores it, before any scale is applied.
//!
//! Invariant: every element of a [`Raw`] lies inside its file.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use super::tensor::{Decoder, Span};
use super::{Bytes, Element};
use crate::Error;

#[derive(Clone)]
pub(super) struct Raw {
    pub file: Arc<dyn Bytes>,
    /// The byte at which the first element lies.
    pub start: u64,
    pub element: Element,
    pub shape: Vec<usize>,
}

impl Raw {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The bytes of the file that hold these elements.
    pub fn extent(&self, elements: Range<usize>) -> Range<u64> {
        let at = |element: usize| self.start + (element * self.element.bytes()) as u64;
        at(elements.start)..at(elements.end)
    }

    /// Some elements, in row-major order.
    pub fn bytes(&self, elements: Range<usize>) -> Result<Cow<'_, [u8]>, Error> {
        self.file.read(self.extent(elements))
    }
}

impl Decoder for Raw {
    fn unit(&self) -> usize {
        1
    }

    fn decode(&self, elements: Range<usize>, out: &mut [f32]) -> Result<(), Error> {
        self.element.decode(&self.bytes(elements)?, out);
        Ok(())
    }

    fn spans(&self, elements: Range<usize>) -> Vec<Span<'_>> {
        vec![Span { raw: self, elements, is_shared: false }]
    }

    fn stored(&self) -> Option<&Raw> {
        Some(self)
    }
}
