//! Scores the rows of a block again, each by the draft before it, for DFlash 2 and DSpark.

use std::iter::zip;
use std::sync::Arc;

use hf2q_graph::{Batch, Plan, PlanLimits};
use hf2q_models::drafters::{LINK_STATE, Linking};

use crate::{Error, Runner};

/// An output row of the block's step, whose predecessor is now known.
pub(super) struct Link<'a> {
    pub row: usize,
    pub before: u32,
    /// The tokens whose logits its request raises.
    pub favoured: &'a [u32],
}

pub(super) struct Links {
    linking: Arc<Linking>,
    /// That of a Markov head.
    plan: Option<Box<dyn Plan>>,
    batch: Batch,
    /// The step's output rows, and its two values for each.
    rows: usize,
    logits: Vec<f32>,
    states: Vec<f32>,
}

impl Links {
    pub fn new(linking: &Arc<Linking>, runner: &Runner, limits: PlanLimits) -> Result<Self, Error> {
        let plan = linking.graph().map(|graph| runner.plan_beside(graph, limits)).transpose()?;
        let batch = Batch::default();
        Ok(Self { linking: linking.clone(), plan, batch, rows: 0, logits: Vec::new(), states: Vec::new() })
    }

    /// Runs the step of some blocks, and keeps its results.
    pub fn run_blocks(&mut self, plan: &mut dyn Plan, batch: &Batch) -> Result<(), Error> {
        self.rows = batch.outputs().len();
        plan.run(batch)?.clone_into(&mut self.logits);
        plan.tap(LINK_STATE)?.clone_into(&mut self.states);
        Ok(())
    }

    pub fn logits(&self, row: usize) -> &[f32] {
        &self.logits[self.span(&self.logits, row)]
    }

    /// The chance that the link's draft is accepted, if the drafter can tell.
    pub fn confidence(&self, link: &Link) -> Option<f32> {
        let Linking::Markov(markov) = &*self.linking else { return None };
        markov.confidence(link.before, &self.states[self.span(&self.states, link.row)])
    }

    /// Changes these rows' logits, once.
    pub fn rescore(&mut self, links: &[Link]) -> Result<(), Error> {
        let width = self.logits.len() / self.rows;
        if let Linking::Selector(selector) = &*self.linking {
            for link in links {
                let state = &self.states[self.span(&self.states, link.row)];
                selector.rescore(
                    link.before,
                    state,
                    link.favoured,
                    &mut self.logits[link.row * width..][..width],
                );
            }
        }
        if let Some(plan) = &mut self.plan {
            self.batch.clear();
            // The graph has no KV cache, so any page will do.
            self.batch.begin_sequence(0, &[0]);
            for link in links {
                self.batch.push_token(link.before, 0, true);
            }
            let biases = plan.run(&self.batch)?;
            for (link, biases) in zip(links, biases.chunks(biases.len() / links.len())) {
                for (logit, bias) in zip(&mut self.logits[link.row * width..][..width], biases) {
                    *logit += bias;
                }
            }
        }
        Ok(())
    }

    fn span(&self, values: &[f32], row: usize) -> std::ops::Range<usize> {
        let width = values.len() / self.rows;
        row * width..(row + 1) * width
    }
}
