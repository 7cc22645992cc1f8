//! What a plan can take. Kernels index without checks of their own, so every step passes these first.

use crate::{
    Batch, Error, Graph, Key, Op, PAGE_ROWS, PlanLimits, RecurrentSlots, Segment, StateLayout, Weight,
};

#[derive(Clone, Debug)]
pub struct BatchRules {
    limits: PlanLimits,
    pages: usize,
    /// `None` if the graph has no use for them, as for the recurrent slots.
    window_pages: Option<usize>,
    recurrent_slots: Option<usize>,
    input_width: usize,
    takes_tokens: bool,
    /// How many tokens before a row its n-grams reach.
    ngram_reach: usize,
    /// The rows of the shortest table for each of these.
    vocabulary: usize,
    positions: usize,
    token_types: usize,
}

fn within(what: &'static str, found: usize, most: usize) -> Result<(), Error> {
    if found <= most { Ok(()) } else { Err(Error::TooMany { what, found, most }) }
}

fn require(holds: bool, fault: &'static str) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::BadBatch(fault)) }
}

fn first_outside(numbers: &[u32], end: usize) -> Option<u32> {
    numbers.iter().copied().find(|&number| number as usize >= end)
}

impl BatchRules {
    pub fn new(graph: &Graph, layout: &StateLayout, limits: PlanLimits) -> Result<Self, Error> {
        if !layout.kv_caches.starts_with(graph.kv_caches())
            || !layout.recurrent_states.starts_with(graph.recurrent_states())
        {
            return Err(Error::ForeignState);
        }
        let inputs: Vec<_> =
            graph.nodes().iter().filter(|node| matches!(node.op, Op::Embed { .. })).collect();
        let &[input] = &inputs[..] else {
            return Err(Error::Unsupported("a graph without exactly one input".to_owned()));
        };
        let shortest = |wanted| {
            let tables = graph.nodes().iter().filter_map(|node| match &node.op {
                Op::Lookup { table, key } if *key == wanted => Some(table),
                Op::Embed { table } if wanted == Key::Token => table.as_ref(),
                _ => None,
            });
            tables.map(Weight::rows).min().unwrap_or(usize::MAX)
        };
        let reaches = graph.nodes().iter().filter_map(|node| match &node.op {
            Op::Ngrams { hash, .. } => Some(hash.multipliers.len() - 1),
            _ => None,
        });
        let has_windows = graph.kv_caches().iter().any(|cache| cache.window.is_some());
        Ok(Self {
            limits,
            pages: layout.pages,
            window_pages: has_windows.then_some(layout.window_pages),
            recurrent_slots: (!graph.recurrent_states().is_empty()).then_some(layout.recurrent_slots),
            input_width: input.width,
            takes_tokens: input.op.weight().is_some(),
            ngram_reach: reaches.max().unwrap_or(0),
            vocabulary: shortest(Key::Token),
            positions: shortest(Key::Position),
            token_types: shortest(Key::TokenType),
        })
    }

    pub fn check(&self, batch: &Batch) -> Result<(), Error> {
        let rows = batch.tokens().len();
        let ready = batch.ready_rows.len();
        within("rows", rows, self.limits.rows)?;
        within("output rows", batch.outputs().len(), self.limits.outputs)?;
        within("sequences", batch.segments().len(), self.limits.sequences)?;
        require(rows > 0, "it has no rows")?;
        for segment in batch.segments() {
            self.check_segment(batch, segment)?;
        }
        require(batch.ready_values.len() == ready * self.input_width, "a ready row has the wrong width")?;
        require(self.takes_tokens || ready == rows, "this graph takes only ready rows")?;
        let position = first_outside(batch.positions(), self.positions);
        require(position.is_none(), "a position is past the model's table of positions")?;
        let token_type = first_outside(batch.token_types(), self.token_types);
        require(token_type.is_none(), "a token's type is not one of the model's")?;
        match first_outside(batch.tokens(), self.vocabulary) {
            Some(token) => Err(Error::UnknownToken { token, vocabulary: self.vocabulary }),
            None => Ok(()),
        }
    }

    fn check_segment(&self, batch: &Batch, segment: &Segment) -> Result<(), Error> {
        const OUTSIDE: &str = "a page is outside the state";
        require(first_outside(batch.pages_of(segment), self.pages).is_none(), OUTSIDE)?;
        within("pages in a sequence", segment.pages.len(), self.pages)?;
        within("window pages in a sequence", segment.window_pages.len(), segment.pages.len())?;
        require(!segment.rows.is_empty(), "a sequence has no rows")?;
        let needed = self.ngram_reach.min(segment.first_index);
        require(segment.earlier_tokens.len() >= needed, "a sequence lacks the tokens before its rows")?;
        let covered = |pages: usize| {
            require(segment.end_index() <= pages * PAGE_ROWS, "a sequence's pages do not cover its rows")
        };
        covered(segment.pages.len())?;
        if let Some(pages) = self.window_pages {
            covered(segment.window_pages.len())?;
            require(first_outside(&batch.pages()[segment.window_pages.clone()], pages).is_none(), OUTSIDE)?;
        }
        if let Some(slots) = self.recurrent_slots {
            let RecurrentSlots { from, to } = segment.slots;
            require(
                first_outside(&[from, to], slots).is_none(),
                "a recurrent state's slot is outside the state",
            )?;
            let uses = |other: &Segment| {
                usize::from(other.slots.to == to)
                    + usize::from(other.first_index > 0 && other.slots.from == to)
            };
            require(
                batch.segments().iter().map(uses).sum::<usize>() == 1,
                "a recurrent state's slot is written while in use",
            )?;
        }
        Ok(())
    }
}
