//! A tensor as a file stores it, before any scale is applied.
//!
//! Invariant: every element of a [`Raw`] lies inside its file.

use std::borrow::Cow;
use std::iter::zip;
use std::ops::Range;
use std::sync::Arc;

use super::{Bytes, Element};
use crate::Error;

#[derive(Clone)]
pub(super) struct Raw {
    pub file: Arc<dyn Bytes>,
    /// The byte at which the first element lies.
    pub start: u64,
    pub element: Element,
    pub shape: Vec<usize>,
    /// Each axis's step in elements, unless they lie in row-major order.
    pub strides: Option<Vec<usize>>,
}

/// The steps of a tensor in row-major order.
pub(super) fn row_major(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect()
}

impl Raw {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// The length of the last axis.
    pub fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The length of the axis before it.
    pub fn height(&self) -> usize {
        if let [.., height, _] = self.shape[..] { height } else { 1 }
    }

    /// The same matrix, with its two axes exchanged.
    pub fn transposed(&self) -> Raw {
        let mut strides = self.strides.clone().unwrap_or_else(|| row_major(&self.shape));
        strides.reverse();
        Raw { shape: self.shape.iter().rev().copied().collect(), strides: Some(strides), ..self.clone() }
    }

    /// One matrix of a stack that lies in row-major order.
    pub fn matrix(&self, index: usize) -> Raw {
        let shape = vec![self.height(), self.width()];
        Raw { start: self.at(index * self.height() * self.width()), shape, ..self.clone() }
    }

    /// The same elements under another shape. Only row-major order allows that.
    pub fn reshaped(&self, shape: Vec<usize>) -> Option<Raw> {
        let fits =
            shape == self.shape || self.strides.is_none() && shape.iter().product::<usize>() == self.len();
        fits.then(|| Raw { shape, ..self.clone() })
    }

    /// The bytes of the file among which these elements lie.
    pub fn extent(&self, elements: Range<usize>) -> Range<u64> {
        match &self.strides {
            Some(strides) if !elements.is_empty() => {
                let last: usize = zip(&self.shape, strides).map(|(len, stride)| (len - 1) * stride).sum();
                self.start..self.at(last + 1)
            }
            _ => self.at(elements.start)..self.at(elements.end),
        }
    }

    /// Some elements, in row-major order.
    pub fn bytes(&self, elements: Range<usize>) -> Result<Cow<'_, [u8]>, Error> {
        match &self.strides {
            Some(strides) if !elements.is_empty() => self.gather(strides, elements).map(Cow::Owned),
            _ => self.file.read(self.extent(elements)),
        }
    }

    pub fn read(&self, elements: Range<usize>, out: &mut [f32]) -> Result<(), Error> {
        self.element.decode(&self.bytes(elements)?, out);
        Ok(())
    }

    pub fn values(&self) -> Result<Vec<f32>, Error> {
        let mut values = vec![0.0; self.len()];
        self.read(0..self.len(), &mut values)?;
        Ok(values)
    }

    fn at(&self, offset: usize) -> u64 {
        self.start + offset as u64 * self.element.bytes() as u64
    }

    fn gather(&self, strides: &[usize], elements: Range<usize>) -> Result<Vec<u8>, Error> {
        let size = self.element.bytes();
        let width = self.width();
        let step = (strides.last().unwrap_or(&1) * size) as u64;
        let mut out = vec![0; elements.len() * size];
        if matches!(strides, [1, _])
            && elements.start.is_multiple_of(width)
            && elements.end.is_multiple_of(width)
        {
            // Each column's part of these rows is one run in the file.
            let mut columns = vec![0; out.len()];
            let rows = elements.len() / width;
            self.file.read_strided(self.at(elements.start / width), step, rows * size, &mut columns)?;
            match size {
                1 => transpose::<1>(&columns, rows, &mut out),
                2 => transpose::<2>(&columns, rows, &mut out),
                4 => transpose::<4>(&columns, rows, &mut out),
                _ => transpose::<8>(&columns, rows, &mut out),
            }
            return Ok(out);
        }
        let mut first = elements.start;
        while first < elements.end {
            let count = usize::min(width - first % width, elements.end - first);
            let axes = zip(&self.shape, strides).rev();
            let (_, offset) = axes
                .fold((first, 0), |(rest, offset), (len, stride)| (rest / len, offset + rest % len * stride));
            let run = &mut out[(first - elements.start) * size..][..count * size];
            let len = if step == size as u64 { run.len() } else { size };
            self.file.read_strided(self.at(offset), step, len, run)?;
            first += count;
        }
        Ok(out)
    }
}

/// Turns `columns`, each of `rows` elements, into rows. A band of columns stays in the cache meanwhile.
fn transpose<const SIZE: usize>(columns: &[u8], rows: usize, out: &mut [u8]) {
    const BAND: usize = 64;
    let columns = columns.as_chunks::<SIZE>().0;
    let out = out.as_chunks_mut::<SIZE>().0;
    let width = out.len() / rows;
    for (index, band) in columns.chunks(BAND * rows).enumerate() {
        for (row, out) in out.chunks_exact_mut(width).enumerate() {
            zip(&mut out[index * BAND..], band.chunks_exact(rows))
                .for_each(|(out, column)| *out = column[row]);
        }
    }
}
