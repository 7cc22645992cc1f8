//! Stacks of matrices that are stored with their rows and columns exchanged.

use std::ops::Range;
use std::sync::Arc;

use super::decoder::{Decoder, StoredSpan};
use super::{Checkpoint, Tensor};
use crate::Error;

impl Checkpoint {
    /// Transposes each matrix of the stacks that `is_wanted` picks, by their names and their matrices' shapes.
    pub fn transposed(mut self, is_wanted: impl Fn(&str, [usize; 2]) -> bool) -> Checkpoint {
        for (name, tensor) in &mut self.tensors {
            if let [count, columns @ (1..), rows @ (1..)] = tensor.shape[..]
                && is_wanted(name, [columns, rows])
            {
                tensor.decoder = Arc::new(Transposed { stored: tensor.clone(), rows, columns });
                tensor.shape = vec![count, rows, columns];
            }
        }
        self
    }
}

/// `rows` and `columns` are those of a matrix as it is read.
struct Transposed {
    stored: Tensor,
    rows: usize,
    columns: usize,
}

impl Transposed {
    /// For each matrix that these rows touch: where its values start, and which of its rows they are.
    fn matrices(&self, rows: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        (rows.start / self.rows..rows.end.div_ceil(self.rows)).map(move |matrix| {
            let first = matrix * self.rows;
            (first * self.columns, rows.start.saturating_sub(first)..self.rows.min(rows.end - first))
        })
    }
}

impl Decoder for Transposed {
    fn unit(&self) -> usize {
        self.columns
    }

    fn decode(&self, rows: Range<usize>, mut out: &mut [f32]) -> Result<(), Error> {
        for (start, rows) in self.matrices(rows) {
            let (values, mut run);
            (values, out) = out.split_at_mut(rows.len() * self.columns);
            run = vec![0.0; rows.len()];
            for column in 0..self.columns {
                self.stored.read(start + column * self.rows + rows.start, &mut run)?;
                for (to, from) in values[column..].iter_mut().step_by(self.columns).zip(&run) {
                    *to = *from;
                }
            }
        }
        Ok(())
    }

    /// Any row needs the whole of its matrix, which may go with the last.
    fn spans(&self, rows: Range<usize>) -> Vec<StoredSpan<'_>> {
        let spans = self.matrices(rows).flat_map(|(start, rows)| {
            let whole = self.stored.spans(start..start + self.rows * self.columns).into_iter();
            whole.map(move |span| StoredSpan { is_shared: span.is_shared || rows.end < self.rows, ..span })
        });
        spans.collect()
    }

    fn forget(&self) {
        self.stored.decoder.forget();
    }
}
