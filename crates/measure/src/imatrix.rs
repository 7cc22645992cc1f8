//! Collects an importance matrix as `llama-imatrix` does: the text is cut into chunks, each starts from
//! an empty state, and every matrix of a block sums the squares of what it multiplies, expert by expert.

use std::iter::zip;

use hf2q_engine::{Compute, Feed, Model, Runner, STEP_ROWS, Workload};
use hf2q_formats::imatrix::{Imatrix, ImatrixEntry};
use hf2q_graph::{MatmulInput, Tap};

use crate::Error;
use crate::eval::chunks_of;

/// How the names of a block's weights begin.
const BLOCK: &str = "blk.";

/// Runs `text` in chunks of `length` tokens. `progress` is told the chunks done and their total.
pub fn collect(
    model: &Model,
    compute: &Compute,
    text: &str,
    length: usize,
    mut progress: impl FnMut(usize, usize),
) -> Result<Imatrix, Error> {
    let chunks = chunks_of(model, text, length, usize::MAX)?;
    let (graph, inputs) = model.graph().with_matmul_inputs(|weight| weight.name().starts_with(BLOCK));
    let mut tallies: Vec<InputSums> = Vec::new();
    for input in &inputs {
        match tallies.iter_mut().find(|tally| (tally.input, tally.route) == (input.input, input.route)) {
            Some(tally) => tally.weights.push(input.weight.name().to_owned()),
            None => tallies.push(InputSums::new(input)),
        }
    }
    let taps = graph.taps().iter().map(|(tap, _)| *tap).collect();
    let workload = Workload { length: Some(length), taps, ..Workload::generation(1) };
    let mut runner = Runner::new(&model.with_graph(graph), compute, &workload)?;

    for (done, chunk) in chunks.iter().enumerate() {
        progress(done, chunks.len());
        let mut sequence = runner.pool().sequence();
        for tokens in chunk.chunks(STEP_ROWS) {
            // No row's logits are wanted, so the output head does not run.
            runner.step(&mut [Feed { sequence: &mut sequence, tokens, outputs: 0 }])?;
            for tally in &mut tallies {
                let route = tally.route.map(|route| runner.tap(route).map(<[f32]>::to_vec)).transpose()?;
                tally.add(runner.tap(tally.input)?, route.as_deref(), tokens.len());
            }
        }
    }
    progress(chunks.len(), chunks.len());

    if tallies.iter().any(|tally| !tally.entry.sums.iter().all(|sum| sum.is_finite())) {
        return Err(Error::NotFinite);
    }
    let named = |tally: InputSums| tally.weights.into_iter().map(move |name| (name, tally.entry.clone()));
    let entries = tallies.into_iter().flat_map(named).collect();
    Ok(Imatrix { entries, datasets: Vec::new(), chunks: chunks.len() as u32, chunk_size: length as u32 })
}

/// The sums of one input, which all the weights that multiply it share.
struct InputSums {
    input: Tap,
    route: Option<Tap>,
    weights: Vec<String>,
    entry: ImatrixEntry,
}

impl InputSums {
    fn new(MatmulInput { weight, input, experts, route }: &MatmulInput) -> InputSums {
        let entry = ImatrixEntry::empty(*experts, weight.columns());
        InputSums { input: *input, route: *route, weights: vec![weight.name().to_owned()], entry }
    }

    fn add(&mut self, inputs: &[f32], route: Option<&[f32]>, rows: usize) {
        let ImatrixEntry { sums, counts } = &mut self.entry;
        let columns = sums.len() / counts.len();
        let mut add = |expert: usize, input: &[f32]| {
            counts[expert] += 1;
            for (sum, x) in zip(&mut sums[expert * columns..][..columns], input) {
                *sum += x * x;
            }
        };
        let Some(route) = route else {
            for input in inputs.chunks_exact(columns) {
                add(0, input);
            }
            return;
        };
        let chosen = route.len() / rows / 2;
        for (row, route) in zip(inputs.chunks_exact(inputs.len() / rows), route.chunks_exact(2 * chosen)) {
            // A row is one input for all of its experts, or one for each.
            for (expert, input) in zip(&route[..chosen], row.chunks_exact(columns).cycle()) {
                add(*expert as usize, input);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expert_sums_only_the_rows_routed_to_it_without_their_shares() {
        let route = [0.0, 2.0, 0.9, 0.1, 2.0, 3.0, 0.5, 0.5];
        let cases = [
            ("one input a row", &[2.0, 3.0][..], [4.0, 0.0, 13.0, 9.0]),
            ("one input an expert", &[1.0, 2.0, 3.0, 4.0], [1.0, 0.0, 13.0, 16.0]),
        ];
        for (why, inputs, sums) in cases {
            let entry = ImatrixEntry::empty(4, 1);
            let mut tally = InputSums { input: Tap::Embedding, route: None, weights: Vec::new(), entry };
            tally.add(inputs, Some(&route), 2);
            assert_eq!(tally.entry, ImatrixEntry { sums: sums.into(), counts: vec![1, 0, 2, 1] }, "{why}");
        }
    }
}
