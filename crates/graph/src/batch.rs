//! The input of one step: rows of several sequences, prompt and decode mixed.

use std::ops::Range;

use crate::{Error, Graph, Op, PAGE_ROWS, PlanLimits, Rows, StateLayout};

/// Consecutive rows of one sequence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    /// Its rows in the batch.
    pub rows: Range<usize>,
    /// The index in the sequence's state of its first row.
    pub first_index: usize,
    /// The sequence's pages from its start, as a range of [`Batch::pages`].
    pub pages: Range<usize>,
}

impl Segment {
    /// The index in the sequence's state of a row of the batch.
    pub fn index_of(&self, row: usize) -> usize {
        self.first_index + (row - self.rows.start)
    }
}

/// Clearing keeps the memory, so a batch that is used again allocates nothing.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    tokens: Vec<u32>,
    positions: Vec<u32>,
    ready_rows: Vec<u32>,
    ready_values: Vec<f32>,
    outputs: Vec<u32>,
    segments: Vec<Segment>,
    pages: Vec<u32>,
}

impl Batch {
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.positions.clear();
        self.ready_rows.clear();
        self.ready_values.clear();
        self.outputs.clear();
        self.segments.clear();
        self.pages.clear();
    }

    /// Starts the rows of a sequence that holds `first_index` entries. `pages` must also cover the rows to come.
    pub fn begin_sequence(&mut self, first_index: usize, pages: &[u32]) {
        let (row, page) = (self.tokens.len(), self.pages.len());
        self.segments.push(Segment { rows: row..row, first_index, pages: page..page + pages.len() });
        self.pages.extend_from_slice(pages);
    }

    /// Adds a row to the sequence last begun. `position` turns its rope, and need not be its index.
    pub fn push_token(&mut self, token: u32, position: u32, output: bool) {
        self.segments.last_mut().expect("a row follows begin_sequence").rows.end += 1;
        if output {
            self.outputs.push(self.tokens.len() as u32);
        }
        self.tokens.push(token);
        self.positions.push(position);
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

    /// Where a row's entry goes: its page times [`PAGE_ROWS`], plus its place in the page.
    pub fn slot_of(&self, segment: &Segment, index: usize) -> usize {
        self.pages_of(segment)[index / PAGE_ROWS] as usize * PAGE_ROWS + index % PAGE_ROWS
    }

    /// Writes the value of an `Embed` node for one row.
    pub fn embed(&self, row: usize, table: Option<&crate::Weight>, values: &mut [f32]) {
        match (self.ready(row), table) {
            (Some(ready), _) => values.copy_from_slice(ready),
            (None, Some(table)) => table.decode_row(self.tokens[row] as usize, values),
            (None, None) => unreachable!("BatchRules refuses a token where there is no table"),
        }
    }
}

/// What a plan can take. Kernels index without checks of their own, so every step passes these first.
#[derive(Clone, Debug)]
pub struct BatchRules {
    limits: PlanLimits,
    pages: usize,
    input_width: usize,
    vocabulary: Option<usize>,
}

impl BatchRules {
    pub fn new(graph: &Graph, layout: &StateLayout, limits: PlanLimits) -> Result<Self, Error> {
        if !layout.logs.starts_with(graph.logs()) {
            return Err(Error::ForeignState);
        }
        let mut inputs = graph.nodes().iter().filter_map(|node| match &node.op {
            Op::Embed { table } => Some((node.width, table.as_ref().map(crate::Weight::rows))),
            _ => None,
        });
        let (Some((input_width, vocabulary)), None) = (inputs.next(), inputs.next()) else {
            return Err(Error::Unsupported("a graph without exactly one input".to_owned()));
        };
        Ok(Self { limits, pages: layout.pages, input_width, vocabulary })
    }

    pub fn check(&self, batch: &Batch) -> Result<(), Error> {
        let within = |what, found, most| {
            if found <= most { Ok(()) } else { Err(Error::TooMany { what, found, most }) }
        };
        let require = |holds, fault| if holds { Ok(()) } else { Err(Error::BadBatch(fault)) };
        within("rows", batch.tokens.len(), self.limits.rows)?;
        within("output rows", batch.outputs.len(), self.limits.outputs)?;
        within("sequences", batch.segments.len(), self.limits.sequences)?;
        require(!batch.tokens.is_empty(), "it has no rows")?;
        require(batch.pages.iter().all(|&page| (page as usize) < self.pages), "a page is outside the state")?;
        for segment in &batch.segments {
            within("pages in a sequence", segment.pages.len(), self.pages)?;
            require(!segment.rows.is_empty(), "a sequence has no rows")?;
            let end = segment.first_index.saturating_add(segment.rows.len());
            require(end <= segment.pages.len() * PAGE_ROWS, "a sequence's pages do not cover its rows")?;
        }
        let ready = batch.ready_rows.len();
        require(batch.ready_values.len() == ready * self.input_width, "a ready row has the wrong width")?;
        let Some(vocabulary) = self.vocabulary else {
            return require(ready == batch.tokens.len(), "this graph takes only ready rows");
        };
        match batch.tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(&token) => Err(Error::UnknownToken { token, vocabulary }),
            None => Ok(()),
        }
    }
}
