//! The input of one step: rows of several sequences, prompt and decode mixed.

use std::ops::Range;

use crate::{Key, KvCacheShape, Mask, NgramHash, Rows, Weight};

/// Where a sequence's state is.
#[derive(Clone, Copy, Debug)]
pub struct BlockTable<'a> {
    /// From the sequence's start. They must also cover the rows to come.
    pub pages: &'a [u32],
    /// As many, if any KV cache has a window. Those behind every window may hold any page's number.
    pub window_pages: &'a [u32],
    pub slots: RecurrentSlots,
}

/// A step reads each recurrent state in one slot and writes all of it to another, so that it can be run again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RecurrentSlots {
    /// Not read by a step that starts its sequence, which begins with zeros.
    pub from: u32,
    pub to: u32,
}

/// Consecutive rows of one sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Its rows in the batch.
    pub rows: Range<usize>,
    /// The index in the sequence's state of its first row.
    pub first_index: usize,
    /// The sequence's pages from its start, as a range of [`Batch::pages`].
    pub pages: Range<usize>,
    pub window_pages: Range<usize>,
    pub slots: RecurrentSlots,
    pub mutual: Mutual,
    /// The last tokens before its rows, as far as they were given, as a range of the batch's own list.
    pub(crate) earlier_tokens: Range<usize>,
}

/// Where a segment's rows also see its later rows, as those of an image do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mutual {
    #[default]
    Nowhere,
    /// Under a [`Mask::Window`].
    InWindows,
    /// Under [`Mask::Causal`] too.
    Everywhere,
}

impl Segment {
    /// The index in the sequence's state of a row of the batch.
    pub fn index_of(&self, row: usize) -> usize {
        self.first_index + (row - self.rows.start)
    }

    /// The sequence's length after the step.
    pub fn end_index(&self) -> usize {
        self.first_index.saturating_add(self.rows.len())
    }

    /// The entries that a row of the batch sees.
    pub fn seen(&self, row: usize, mask: Mask) -> Range<usize> {
        let seen = mask.seen(self.index_of(row), self.end_index());
        match (self.mutual, mask) {
            (Mutual::InWindows, Mask::Window(_)) | (Mutual::Everywhere, Mask::Window(_) | Mask::Causal) => {
                seen.start..self.end_index()
            }
            _ => seen,
        }
    }

    /// The sequence's pages in a KV cache, as a range of [`Batch::pages`].
    pub fn pages_in(&self, cache: KvCacheShape) -> Range<usize> {
        if cache.window.is_some() { self.window_pages.clone() } else { self.pages.clone() }
    }
}

/// Clearing keeps the memory, so a batch that is used again allocates nothing.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    tokens: Vec<u32>,
    earlier_tokens: Vec<u32>,
    positions: Vec<u32>,
    /// Each row's positions on the second and third axes.
    other_axes: Vec<[u32; 2]>,
    token_types: Vec<u32>,
    pub(crate) ready_rows: Vec<u32>,
    pub(crate) ready_values: Vec<f32>,
    outputs: Vec<u32>,
    segments: Vec<Segment>,
    pages: Vec<u32>,
}

impl Batch {
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.earlier_tokens.clear();
        self.positions.clear();
        self.other_axes.clear();
        self.token_types.clear();
        self.ready_rows.clear();
        self.ready_values.clear();
        self.outputs.clear();
        self.segments.clear();
        self.pages.clear();
    }

    /// Starts the rows of a sequence that holds `first_index` rows.
    pub fn begin_with_block_table(&mut self, first_index: usize, block_table: BlockTable) {
        let [pages, window_pages] = [block_table.pages, block_table.window_pages].map(|list| {
            self.pages.extend_from_slice(list);
            self.pages.len() - list.len()..self.pages.len()
        });
        let rows = self.tokens.len()..self.tokens.len();
        self.segments.push(Segment {
            rows,
            first_index,
            pages,
            window_pages,
            slots: block_table.slots,
            mutual: Mutual::Nowhere,
            earlier_tokens: 0..0,
        });
    }

    /// [`Batch::begin_with_block_table`], for a graph with neither windows nor recurrent states.
    pub fn begin_sequence(&mut self, first_index: usize, pages: &[u32]) {
        self.begin_with_block_table(
            first_index,
            BlockTable { pages, window_pages: &[], slots: RecurrentSlots::default() },
        );
    }

    /// Adds a row to the sequence last begun. `position` turns its rope, and need not be its index.
    pub fn push_token(&mut self, token: u32, position: u32, output: bool) {
        self.segments.last_mut().expect("a row follows begin_sequence").rows.end += 1;
        if output {
            self.outputs.push(self.tokens.len() as u32);
        }
        self.tokens.push(token);
        self.positions.push(position);
        self.other_axes.push([position; 2]);
        self.token_types.push(0);
    }

    /// Gives the last row a token type other than 0.
    pub fn set_token_type(&mut self, token_type: u32) {
        *self.token_types.last_mut().expect("there is a row") = token_type;
    }

    /// Gives the last row a position of its own on each of [`Rope::axes`](crate::Rope::axes).
    pub fn set_place(&mut self, [first, second, third]: [u32; 3]) {
        *self.positions.last_mut().expect("there is a row") = first;
        *self.other_axes.last_mut().expect("there is a row") = [second, third];
    }

    /// Gives the last row, which came ready, a token for the graph's lookups.
    pub fn set_token(&mut self, token: u32) {
        *self.tokens.last_mut().expect("there is a row") = token;
    }

    /// Gives the sequence last begun the tokens that it already holds, which a graph with n-grams needs.
    pub fn set_earlier_tokens(&mut self, tokens: &[u32]) {
        let first = self.earlier_tokens.len();
        self.earlier_tokens.extend_from_slice(&tokens[tokens.len().saturating_sub(NgramHash::MAX_TOKENS)..]);
        self.segments.last_mut().expect("a sequence has begun").earlier_tokens =
            first..self.earlier_tokens.len();
    }

    /// Says where the rows of the sequence last begun see each other.
    pub fn set_mutual(&mut self, mutual: Mutual) {
        self.segments.last_mut().expect("a sequence has begun").mutual = mutual;
    }

    /// Adds a row that is already embedded. Its token is 0.
    pub fn push_ready(&mut self, embedding: &[f32], position: u32, output: bool) {
        self.ready_rows.push(self.tokens.len() as u32);
        self.ready_values.extend_from_slice(embedding);
        self.push_token(0, position, output);
    }

    pub fn row_count(&self, rows: Rows) -> usize {
        match rows {
            Rows::All => self.tokens.len(),
            Rows::Output => self.outputs.len(),
        }
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn positions(&self) -> &[u32] {
        &self.positions
    }

    /// A row's position on each axis.
    pub fn place(&self, row: usize) -> [u32; 3] {
        let [second, third] = self.other_axes[row];
        [self.positions[row], second, third]
    }

    pub fn token_types(&self) -> &[u32] {
        &self.token_types
    }

    /// The embedding of `row`, if it came ready.
    pub fn ready(&self, row: usize) -> Option<&[f32]> {
        let nth = self.ready_rows.binary_search(&(row as u32)).ok()?;
        let width = self.ready_values.len() / self.ready_rows.len();
        Some(&self.ready_values[nth * width..][..width])
    }

    /// The rows whose output is wanted, in rising order.
    pub fn outputs(&self) -> &[u32] {
        &self.outputs
    }

    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// Every segment's page numbers, one list after another.
    pub fn pages(&self) -> &[u32] {
        &self.pages
    }

    pub fn pages_of(&self, segment: &Segment) -> &[u32] {
        &self.pages[segment.pages.clone()]
    }

    pub fn pages_in(&self, segment: &Segment, cache: KvCacheShape) -> &[u32] {
        &self.pages[segment.pages_in(cache)]
    }

    /// The segment that holds a row.
    pub fn segment_of(&self, row: usize) -> &Segment {
        &self.segments[self.segments.partition_point(|segment| segment.rows.end <= row)]
    }

    /// Writes the value of a `Lookup` node for one row.
    pub fn look_up(&self, row: usize, table: &Weight, key: Key, values: &mut [f32]) {
        let found = match key {
            Key::Token => self.tokens[row] as usize,
            Key::Position => self.positions[row] as usize,
            Key::TokenType => self.token_types[row] as usize,
            Key::Phase => self.segment_of(row).index_of(row) % table.rows(),
        };
        table.look_up_row(found, values);
    }

    /// Writes the value of an `Ngrams` node for one row.
    pub fn look_up_ngrams(&self, row: usize, table: &Weight, hash: &NgramHash, values: &mut [f32]) {
        let segment = self.segment_of(row);
        let before_step = &self.earlier_tokens[segment.earlier_tokens.clone()];
        let earlier = before_step.iter().chain(&self.tokens[segment.rows.start..row]);
        hash.look_up(table, self.tokens[row], earlier.rev().copied(), values);
    }

    /// Writes the value of an `Embed` node for one row.
    pub fn embed(&self, row: usize, table: Option<&Weight>, values: &mut [f32]) {
        match (self.ready(row), table) {
            (Some(ready), _) => values.copy_from_slice(ready),
            (None, Some(table)) => {
                let (own, further) = values.split_at_mut(table.columns());
                table.look_up_row(self.tokens[row] as usize, own);
                further.fill(0.0);
            }
            (None, None) => unreachable!("BatchRules refuses a token where there is no table"),
        }
    }
}
