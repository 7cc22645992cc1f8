//! How a block's drafts come to depend on each other. One step gives the logits of all its rows, and then each row
//! is scored again by the draft before it.

use std::iter::zip;

use hf2q_graph::{Graph, Tap, Weight};

/// In the graph of a block with a [`Linking`]: what that reads of each output row.
pub const LINK_STATE: Tap = Tap::Named("drafter_link_state");

#[derive(Debug)]
pub enum Linking {
    Selector(Selector),
    Markov(Markov),
}

/// DFlash 2's. A row's likeliest tokens gain `Σ predecessor ⊙ state ⊙ successor`, and the others are out.
#[derive(Debug)]
pub struct Selector {
    pub(crate) candidates: usize,
    pub(crate) predecessors: Weight,
    pub(crate) successors: Weight,
}

/// DSpark's. Every logit gains a bias that depends on the token before alone.
#[derive(Debug)]
pub struct Markov {
    pub(crate) bias: Graph,
    pub(crate) predecessors: Weight,
    /// The factors of a row's state and then of its predecessor, and their bias.
    pub(crate) confidence: Option<(Vec<f32>, f32)>,
}

fn row_of(table: &Weight, token: u32) -> Vec<f32> {
    let mut row = vec![0.0; table.columns()];
    table.decode_row(token as usize, &mut row);
    row
}

/// The tokens with the `count` highest logits, with those.
fn likeliest(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    let mut best = Vec::<(u32, f32)>::with_capacity(count + 1);
    let mut least = f32::NEG_INFINITY;
    for (token, &logit) in zip(0.., logits) {
        if logit > least {
            best.insert(best.partition_point(|&(_, other)| other >= logit), (token, logit));
            best.truncate(count);
            least = best.get(count - 1).map_or(least, |&(_, logit)| logit);
        }
    }
    best
}

impl Linking {
    /// A Markov head's graph, from tokens to their biases. It uses no state.
    pub fn graph(&self) -> Option<&Graph> {
        if let Self::Markov(markov) = self { Some(&markov.bias) } else { None }
    }
}

impl Selector {
    /// Tokens that a request has `favoured` are candidates too, since its bias may yet lift them.
    pub fn rescore(&self, before: u32, state: &[f32], favoured: &[u32], logits: &mut [f32]) {
        let mut candidates = likeliest(logits, self.candidates);
        candidates.extend(favoured.iter().filter_map(|&token| Some((token, *logits.get(token as usize)?))));
        let query: Vec<f32> = zip(row_of(&self.predecessors, before), state).map(|(a, b)| a * b).collect();
        logits.fill(f32::NEG_INFINITY);
        for (token, logit) in candidates {
            let gain: f32 = zip(row_of(&self.successors, token), &query).map(|(a, b)| a * b).sum();
            logits[token as usize] = logit + gain;
        }
    }
}

impl Markov {
    /// The chance that a row's draft is accepted, if the drafter was trained to tell.
    pub fn confidence(&self, before: u32, state: &[f32]) -> Option<f32> {
        let (factors, bias) = self.confidence.as_ref()?;
        let features = state.iter().copied().chain(row_of(&self.predecessors, before));
        let logit: f32 = zip(features, factors).map(|(a, b)| a * b).sum();
        Some(hf2q_graph::Activation::Sigmoid.apply(logit + bias))
    }
}

#[cfg(test)]
mod tests {
    use hf2q_graph::check::Random;

    use super::*;

    #[test]
    fn the_likeliest_tokens_are_the_first_of_a_stable_sort() {
        let mut random = Random::new(1);
        for _ in 0..200 {
            let logits: Vec<f32> = (0..1 + random.below(60)).map(|_| random.below(20) as f32).collect();
            let count = 1 + random.below(12);
            let mut sorted: Vec<(u32, f32)> = zip(0.., logits.clone()).collect();
            sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
            sorted.truncate(count);
            assert_eq!(likeliest(&logits, count), sorted, "{count} of {logits:?}");
        }
    }
}
