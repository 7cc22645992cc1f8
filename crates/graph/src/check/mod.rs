//! Holds a device to the interpreter and to the rules of exactness. Each device's tests run the same table.

mod case;
mod cases;
mod contract;
mod experts;
mod folded;
mod layers;
mod low_rank;
mod mixers;
mod random;

pub use case::Case;
pub use cases::{cases, decoder, operation_cases, sample_cases, weight_cases};
pub use contract::contract;
pub use experts::{expert_cache, mixture, same_with_cache};
pub use layers::{hybrid, sparse};
pub use low_rank::indexed;
pub use random::Random;

use std::iter::zip;
use std::ops::Range;

use crate::{
    Batch, BlockTable, Device, Error, Graph, Interpreter, KvType, Mask, Mutual, Op, PAGE_ROWS, Plan,
    PlanLimits, RecurrentSlots, StateLayout,
};

/// The squared error, as a share of the squared reference. NaN if either side holds one.
pub fn nmse(got: &[f32], want: &[f32]) -> f64 {
    assert_eq!(got.len(), want.len(), "lengths of the two results");
    let error: f64 = zip(got, want).map(|(&got, &want)| (f64::from(got) - f64::from(want)).powi(2)).sum();
    error / want.iter().map(|&want| f64::from(want).powi(2)).sum::<f64>().max(f64::MIN_POSITIVE)
}

/// Runs a case on `device` and on the interpreter, and says where they part.
pub fn against_interpreter(device: &dyn Device, case: &Case) -> Result<(), String> {
    compare(device, case, Mutual::Nowhere)
}

/// The same for rows that see each other, in a layer with a window and in one without.
pub fn mutual_rows_against_interpreter(device: &dyn Device, kv_type: KvType) -> Result<(), String> {
    let tolerance = if kv_type == KvType::F32 { case::F32_SUMS } else { case::HALF_OPERANDS };
    let both = case::case(format!("mutual rows, {kv_type}"), tolerance, |g, _| {
        let x = g.input(64).heads(2);
        let [full, sliding] = [Mask::Causal, Mask::Window(9)].map(|mask| x.attend(g.kv_cache(x, x), mask));
        full.concat(sliding)
    });
    let both = case::over_pages(both, kv_type);
    compare(device, &both, Mutual::InWindows)?;
    compare(device, &both, Mutual::Everywhere)
}

fn compare(device: &dyn Device, case: &Case, mutual: Mutual) -> Result<(), String> {
    let run = |device: &dyn Device| {
        Trial::new(device, &case.graph, case.kv_type)
            .and_then(|trial| Trial { mutual, ..trial }.run(&case.steps))
            .map_err(|error| format!("{} on {device}: {error}", case.name))
    };
    for (sequence, (got, want)) in zip(run(device)?, run(&Interpreter)?).enumerate() {
        let error = nmse(&got, &want);
        if error.is_nan() || error > case.tolerance {
            let name = &case.name;
            let tolerance = case.tolerance;
            return Err(format!(
                "{name} on {device}, sequence {sequence}: NMSE {error:e} is over {tolerance:e}"
            ));
        }
    }
    Ok(())
}

/// Seeded sequences fed to one plan. A row's input depends only on its sequence and index, so two
/// ways of cutting the same rows into steps can be compared.
pub struct Trial {
    plan: Box<dyn Plan>,
    input_width: usize,
    vocabulary: Option<usize>,
    output_width: usize,
    window: Option<usize>,
    mutual: Mutual,
    lengths: [usize; Self::SEQUENCES],
    steps_taken: [u32; Self::SEQUENCES],
}

impl Trial {
    pub const SEQUENCES: usize = 4;
    pub const PAGES_EACH: usize = 10;
    pub const LIMITS: PlanLimits = PlanLimits { rows: 320, outputs: 320, sequences: Self::SEQUENCES };

    pub fn layout(graph: &Graph, kv_type: KvType) -> StateLayout {
        let empty = StateLayout::empty(graph, kv_type);
        let window_pages = Self::SEQUENCES * empty.window().map_or(0, Self::window_pages_each);
        let pages = Self::SEQUENCES * Self::PAGES_EACH;
        let recurrent_slots = 2 * Self::SEQUENCES;
        StateLayout { pages, window_pages, recurrent_slots, ..empty }
    }

    /// As few as a window and a step can need, so that a long sequence uses them again.
    fn window_pages_each(window: usize) -> usize {
        (window + Self::LIMITS.rows).div_ceil(PAGE_ROWS) + 1
    }

    pub fn new(device: &dyn Device, graph: &Graph, kv_type: KvType) -> Result<Self, Error> {
        let plan = device.plan(graph, &device.state(&Self::layout(graph, kv_type))?, Self::LIMITS)?;
        Ok(Self::with_plan(graph, plan))
    }

    /// For a plan made with [`Trial::LIMITS`], on a state of [`Trial::layout`].
    pub fn with_plan(graph: &Graph, plan: Box<dyn Plan>) -> Self {
        let input = graph.nodes().iter().find(|node| matches!(node.op, Op::Embed { .. }));
        let input = input.expect("a planned graph has an input");
        Self {
            plan,
            input_width: input.width,
            vocabulary: input.op.weight().map(crate::Weight::rows),
            output_width: graph.node(graph.output()).width,
            window: StateLayout::empty(graph, KvType::F32).window(),
            mutual: Mutual::Nowhere,
            lengths: [0; Self::SEQUENCES],
            steps_taken: [0; Self::SEQUENCES],
        }
    }

    pub fn plan(&mut self) -> &mut dyn Plan {
        self.plan.as_mut()
    }

    /// Each step lists how many rows each sequence adds. Returns each sequence's output for all its rows.
    pub fn run(&mut self, steps: &[Vec<usize>]) -> Result<Vec<Vec<f32>>, Error> {
        let mut outputs = vec![Vec::new(); Self::SEQUENCES];
        for step in steps {
            let batch = self.next_batch(step, |_| true);
            let mut rest = self.plan.run(&batch)?;
            for (output, rows) in zip(&mut outputs, step) {
                let (own, others) = rest.split_at(rows * self.output_width);
                output.extend_from_slice(own);
                rest = others;
            }
        }
        Ok(outputs)
    }

    /// The batch that adds `step[s]` rows to sequence `s`. `output` is asked about each row's index.
    pub fn next_batch(&mut self, step: &[usize], output: impl Fn(usize) -> bool) -> Batch {
        let mut batch = Batch::default();
        for (sequence, &rows) in step.iter().enumerate().filter(|(_, rows)| **rows > 0) {
            let first = self.lengths[sequence];
            self.lengths[sequence] += rows;
            self.push_rows(&mut batch, sequence, first..first + rows, &output);
            self.steps_taken[sequence] += 1;
        }
        batch
    }

    fn push_rows(
        &self,
        batch: &mut Batch,
        sequence: usize,
        indices: Range<usize>,
        output: impl Fn(usize) -> bool,
    ) {
        // Pages run backwards and interleave, and positions are not indices, so that neither can be assumed.
        let page = |nth| ((Self::PAGES_EACH - 1 - nth) * Self::SEQUENCES + sequence) as u32;
        let pages: Vec<u32> = (0..indices.end.div_ceil(PAGE_ROWS)).map(page).collect();
        let window_page = |nth: usize, window| {
            if (nth + 1) * PAGE_ROWS + window <= indices.start + 1 {
                0
            } else {
                (nth % Self::window_pages_each(window) * Self::SEQUENCES + sequence) as u32
            }
        };
        let window_pages: Vec<u32> = match self.window {
            Some(window) => (0..pages.len()).map(|nth| window_page(nth, window)).collect(),
            None => Vec::new(),
        };
        let [from, to] = [0, 1].map(|next| 2 * sequence as u32 + (self.steps_taken[sequence] + next) % 2);
        let block_table =
            BlockTable { pages: &pages, window_pages: &window_pages, slots: RecurrentSlots { from, to } };
        batch.begin_with_block_table(indices.start, block_table);
        batch.set_mutual(self.mutual);
        let random_at = |index: usize| Random::new((sequence << 32 | index) as u64);
        let token_at = |index: usize| match self.vocabulary {
            Some(tokens) if index % 7 != 3 => Some(random_at(index).below(tokens) as u32),
            _ => None,
        };
        let earlier: Vec<u32> = (0..indices.start).map(|index| token_at(index).unwrap_or(0)).collect();
        batch.set_earlier_tokens(&earlier);
        for index in indices {
            let position = (index + index / 5 + 30_000 * sequence) as u32;
            match token_at(index) {
                Some(token) => batch.push_token(token, position, output(index)),
                None => {
                    batch.push_ready(&random_at(index).values(self.input_width, 1.0), position, output(index))
                }
            }
            batch.set_place([position, position + index as u32 % 4, position + index as u32 % 9]);
            batch.set_token_type(index as u32 % 3 / 2);
        }
    }
}
