//! How a GGUF tensor is put together from a checkpoint's tensors.
//!
//! A tensor is seen as rows, with all its outer axes flattened. A vector is a column: each element is a row.

use std::ops::Range;

/// Stands for the number of an expert in the name of a source tensor.
pub(crate) const EXPERT: &str = "{}";

/// An order of rows or of columns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transform {
    Keep,
    /// Interleaves the two halves of each head of this size, so that the rope turns neighbours.
    PairHalves(usize),
    /// Heads of `size` that lie in `groups` of `members` are dealt out: the first of each group, then the second.
    Deal {
        groups: usize,
        members: usize,
        size: usize,
    },
    /// Takes one row and leaves the next, which is another tensor's.
    EveryOther,
}

impl Transform {
    /// The checkpoint's row that becomes this one.
    pub fn source_row(self, row: usize) -> usize {
        if self == Transform::EveryOther {
            return 2 * row;
        }
        let (groups, members, size) = self.as_deal();
        let start = row - row % self.period();
        let head = row % self.period() / size;
        start + (head % groups * members + head / groups) * size + row % size
    }

    /// Rows move only within runs of this many.
    pub fn period(self) -> usize {
        let (groups, members, size) = self.as_deal();
        groups * members * size
    }

    /// How many rows from this one on stay neighbours, at least.
    pub(crate) fn run_from(self, row: usize) -> usize {
        let (.., size) = self.as_deal();
        if self == Transform::Keep { usize::MAX } else { size - row % size }
    }

    /// Whether neighbouring rows part.
    pub(crate) fn scatters(self) -> bool {
        self.run_from(0) == 1
    }

    fn as_deal(self) -> (usize, usize, usize) {
        match self {
            Transform::Keep | Transform::EveryOther => (1, 1, 1),
            Transform::PairHalves(head) => (2, head / 2, 1),
            Transform::Deal { groups, members, size } => (groups, members, size),
        }
    }
}

/// What is done to each value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Map {
    Keep,
    /// For a gain that the checkpoint stores as its distance from 1.
    PlusOne,
    /// For a rate of decay that the checkpoint stores as a logarithm.
    NegatedExp,
}

impl Map {
    pub(crate) fn apply(self, values: &mut [f32]) {
        match self {
            Map::Keep => {}
            Map::PlusOne => values.iter_mut().for_each(|x| *x += 1.0),
            // Rounding from f64 gives the same bits with every system's `exp`.
            Map::NegatedExp => values.iter_mut().for_each(|x| *x = -f64::from(*x).exp() as f32),
        }
    }
}

/// Some rows of one source tensor.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct SourcePart {
    /// It may hold [`EXPERT`].
    pub tensor: String,
    pub shape: Vec<usize>,
    pub rows: Range<usize>,
    pub order: Transform,
    /// How many rows further on the next expert's part lies, if the tensor holds them all.
    pub stride: usize,
}

impl SourcePart {
    pub fn whole(tensor: String, shape: &[usize]) -> SourcePart {
        let rows = 0..shape.iter().product::<usize>() / width_of(shape);
        SourcePart { tensor, shape: shape.to_vec(), rows, order: Transform::Keep, stride: 0 }
    }

    pub fn tensor_of(&self, expert: usize) -> String {
        self.tensor.replace(EXPERT, &expert.to_string())
    }
}

pub(crate) fn width_of(shape: &[usize]) -> usize {
    if let [_, .., columns] = shape { *columns } else { 1 }
}

/// The parts one after another, once for each expert.
#[derive(Clone, Debug, PartialEq)]
pub struct Assembly {
    pub(crate) parts: Vec<SourcePart>,
    /// The parts are equally wide and lie side by side instead.
    pub(crate) abreast: bool,
    pub(crate) experts: usize,
    /// Each value counts as a row, as in a vector, so that a part's order moves single values.
    pub(crate) is_flat: bool,
    pub(crate) columns: Transform,
    pub(crate) map: Map,
}

/// Neighbouring rows of a GGUF tensor that come from one part.
pub(crate) struct SourceSpan<'a> {
    pub tensor: String,
    pub part: &'a SourcePart,
    /// The source row at which the part starts.
    pub start: usize,
    /// Counted from the start of the part, before its order is applied.
    pub rows: Range<usize>,
}

impl Assembly {
    pub(crate) fn of(parts: Vec<SourcePart>) -> Assembly {
        Assembly {
            parts,
            abreast: false,
            experts: 1,
            is_flat: false,
            columns: Transform::Keep,
            map: Map::Keep,
        }
    }

    /// The name and the shape of each source tensor, once.
    pub(crate) fn tensors(&self) -> impl Iterator<Item = (String, &[usize])> {
        self.parts.chunk_by(|a, b| a.tensor == b.tensor).flat_map(|same| {
            let part = &same[0];
            let count = if part.tensor.contains(EXPERT) { self.experts } else { 1 };
            (0..count).map(move |expert| (part.tensor_of(expert), &part.shape[..]))
        })
    }

    /// The values of an assembled row of this width that come from one part.
    pub(crate) fn part_width(&self, width: usize) -> usize {
        if self.abreast { width / self.parts.len() } else { width }
    }

    /// These rows of a tensor of this width, and that width, as the parts count them.
    pub(crate) fn counted(&self, rows: Range<usize>, width: usize) -> (Range<usize>, usize) {
        if self.is_flat { (rows.start * width..rows.end * width, 1) } else { (rows, width) }
    }

    /// Cuts a range of the assembled rows at the ends of the parts.
    pub(crate) fn spans(&self, rows: Range<usize>) -> Vec<SourceSpan<'_>> {
        if self.abreast {
            let span = |part| SourceSpan {
                tensor: SourcePart::tensor_of(part, 0),
                part,
                start: 0,
                rows: rows.clone(),
            };
            return self.parts.iter().map(span).collect();
        }
        let each: usize = self.parts.iter().map(|part| part.rows.len()).sum();
        let mut spans = Vec::new();
        for expert in rows.start / each..rows.end.div_ceil(each) {
            let mut first = expert * each;
            for part in &self.parts {
                let within = |row: usize| row.saturating_sub(first).min(part.rows.len());
                let rows = within(rows.start)..within(rows.end);
                if !rows.is_empty() {
                    let start = part.rows.start + expert * part.stride;
                    spans.push(SourceSpan { tensor: part.tensor_of(expert), part, start, rows });
                }
                first += part.rows.len();
            }
        }
        spans
    }
}

impl SourceSpan<'_> {
    /// The source's rows, in the order that they are wanted.
    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        let mut row = self.rows.start;
        std::iter::from_fn(move || {
            let count = self.part.order.run_from(row).min(self.rows.end - row);
            let source = self.start + self.part.order.source_row(row);
            row += count;
            (count > 0).then_some(source..source + count)
        })
    }

    /// A range of the source's rows that holds all the runs.
    pub fn extent(&self) -> Range<usize> {
        if self.part.order == Transform::EveryOther {
            return self.start + 2 * self.rows.start..self.start + 2 * self.rows.end - 1;
        }
        let period = self.part.order.period();
        self.start + self.rows.start / period * period..self.start + self.rows.end.next_multiple_of(period)
    }
}

/// Where conversion gets a tensor's values.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    /// `name` is the first source tensor's, for messages.
    Checkpoint {
        name: String,
        assembly: Assembly,
    },
    Computed(Vec<f32>),
}

impl Origin {
    /// The order of the first part's rows.
    pub fn transform(&self) -> Transform {
        if let Origin::Checkpoint { assembly, .. } = self { assembly.parts[0].order } else { Transform::Keep }
    }
}
