//! The images of one prompt: where their rows are, and what they do to the positions of the rest.

use std::ops::Range;
use std::sync::Arc;

use hf2q_graph::{Batch, Mutual};
use hf2q_models::towers::ImageTokens;
use hf2q_vision::{CellGrid, Patching, Pixels};

use super::recent::Digest;

/// An image at the size that the tower reads.
pub(crate) struct Picture {
    /// Of all that decides its rows.
    pub(super) digest: Digest,
    pub(super) grid: CellGrid,
    pub(super) pixels: Pixels,
}

impl Picture {
    pub fn is_same(&self, other: &Self) -> bool {
        self.digest == other.digest
    }

    /// What a tower reads, patch after patch.
    pub fn patches(&self, patching: &Patching) -> Vec<f32> {
        let mut values = vec![0.0; self.pixels.rgb().len()];
        for (patch, values) in values.chunks_exact_mut(patching.width()).enumerate() {
            patching.read(&self.pixels, patching.place(self.grid, patch), values);
        }
        values
    }
}

/// A picture's rows for the text model, one after another.
pub(crate) type Encoded = Arc<Vec<f32>>;

#[derive(Clone)]
struct Span {
    rows: Range<usize>,
    picture: Arc<Picture>,
    reading: ImageTokens,
    /// How far the positions are behind the indices, before it and after it.
    lags: [usize; 2],
}

/// The default has no image.
#[derive(Clone, Default)]
pub(crate) struct PromptImages {
    spans: Vec<Span>,
    is_mutual: bool,
    /// The rows of the one image that is being prefilled, and its first index.
    held: Option<(usize, Encoded)>,
}

impl PromptImages {
    /// Each picture comes with its first index, in rising order.
    pub(super) fn new(reading: ImageTokens, pictures: impl Iterator<Item = (usize, Arc<Picture>)>) -> Self {
        let mut lag = 0;
        let span = |(first, picture): (usize, Arc<Picture>)| {
            let CellGrid { rows, columns } = picture.grid;
            let before = lag;
            lag += if reading.is_spatial { rows * columns - rows.max(columns) } else { 0 };
            Span { rows: first..first + reading.count(picture.grid), picture, reading, lags: [before, lag] }
        };
        Self { spans: pictures.map(span).collect(), is_mutual: reading.mutual != Mutual::Nowhere, held: None }
    }

    /// The prompt as the prefix cache knows it, if that is not by its tokens.
    pub fn keys(&self, tokens: &[u32]) -> Option<Vec<u32>> {
        let mut keys = self.spans.first().map(|_| tokens.to_vec())?;
        for Span { rows, picture, .. } in &self.spans {
            hf2q_state::key_by_content(&mut keys[rows.clone()], &picture.digest);
        }
        Some(keys)
    }

    /// The index after the last image.
    pub fn end(&self) -> Option<usize> {
        self.spans.last().map(|span| span.rows.end)
    }

    /// The first image that has rows from `index` on.
    fn next(&self, index: usize) -> Option<&Span> {
        self.spans.get(self.spans.partition_point(|span| span.rows.end <= index))
    }

    fn held_rows(&self, span: &Span) -> Option<&[f32]> {
        self.held.as_ref().filter(|(first, _)| *first == span.rows.start).map(|(_, rows)| &rows[..])
    }

    /// The picture that must be encoded before a sequence of this length can grow.
    pub fn awaited(&self, len: usize) -> Option<&Arc<Picture>> {
        let span = self.next(len).filter(|span| span.rows.start <= len && self.held_rows(span).is_none());
        span.map(|span| &span.picture)
    }

    /// Takes the rows of the [awaited](Self::awaited) picture.
    pub fn hold(&mut self, len: usize, rows: Encoded) {
        self.held = self.next(len).map(|span| (span.rows.start, rows));
    }

    /// Lets go of rows that a sequence of this length is not prefilling.
    pub fn release(&mut self, len: usize) {
        if self.next(len).is_none_or(|span| self.held_rows(span).is_none()) {
            self.held = None;
        }
    }

    /// The rows that the next step of such a sequence must have exactly, since they see each other.
    pub fn indivisible(&self, len: usize) -> Option<usize> {
        let span = self.next(len).filter(|span| self.is_mutual && span.rows.start == len)?;
        self.held_rows(span).map(|_| span.rows.len())
    }

    /// The index that its next step may not pass.
    pub fn horizon(&self, len: usize) -> usize {
        match self.next(len) {
            None => usize::MAX,
            Some(span) if self.held_rows(span).is_none() => span.rows.start.max(len),
            Some(span) if self.is_mutual && len < span.rows.start => span.rows.start,
            Some(span) if self.is_mutual => span.rows.end,
            Some(span) => self.next(span.rows.end).map_or(usize::MAX, |after| after.rows.start),
        }
    }

    /// The rope's position for a token that is outside every image.
    pub fn position(&self, index: usize) -> u32 {
        (index - self.last_begun(index).map_or(0, |span| span.lags[1])) as u32
    }

    fn last_begun(&self, index: usize) -> Option<&Span> {
        self.spans[..self.spans.partition_point(|span| span.rows.start <= index)].last()
    }

    /// Adds the row at `index`, which is before the [horizon](Self::horizon), to the sequence last begun.
    pub fn push(&self, batch: &mut Batch, index: usize, token: u32, output: bool) {
        let span = self.last_begun(index).filter(|span| index < span.rows.end);
        let place = span
            .and_then(|span| Some((span, span.reading.cell(span.picture.grid, index - span.rows.start)?)));
        let Some((span, cell)) = place else {
            return batch.push_token(token, self.position(index), output);
        };
        let rows = self.held_rows(span).expect("a step stops before an image that is not encoded");
        let grid = span.picture.grid;
        let width = rows.len() / grid.cells();
        batch.push_ready(&rows[cell * width..][..width], index as u32, output);
        if span.reading.is_spatial {
            let corner = span.rows.start - span.lags[0];
            batch.set_place(
                [0, cell / grid.columns, cell % grid.columns].map(|offset| (corner + offset) as u32),
            );
        }
        batch.set_mutual(span.reading.mutual);
    }
}
