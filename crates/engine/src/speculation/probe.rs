//! Traces one step of a drafter that reads the model's states, stage by stage.

use std::path::PathBuf;

use hf2q_formats::npy;
use hf2q_graph::{Tap, first_maximum};
use hf2q_models::drafters::{DraftStyle, Drafting, LINK_STATE, NEXT_STATE};

use super::head::Head;
use super::links::Link;
use super::plan::{kind, state_tap};
use crate::trace::{DRAFTER_LOGITS, LOGITS, Trace, TracedTensor};
use crate::{Compute, Error, Feed, Model, Runner, STEP_ROWS, Workload};
use crate::{MAX_BLOCK, Speculate, Speculation};

const FEATURES: Tap = Tap::Named("drafter_input_concat");
const MIXED: Tap = Tap::Named("drafter_fc_out");
/// The links of a chain that are traced by their logits alone, unless a block size is given.
const LINKS: usize = 3;

/// What a drafter's traced step starts from.
#[derive(Clone, Debug, Default)]
pub struct Probe {
    pub speculation: Speculation,
    /// The token after the prompt. By default, the model's likeliest.
    pub token: Option<u32>,
    /// An npy file that takes the place of the model's last state, for a chain.
    pub state: Option<PathBuf>,
}

fn stage(name: impl ToString, shape: &[usize], values: &[f32]) -> TracedTensor {
    TracedTensor { name: name.to_string(), shape: shape.to_vec(), values: values.to_vec() }
}

impl Probe {
    /// Runs the model on `tokens`, `chunk` a step, and then the drafter once.
    pub fn trace(
        &self,
        model: &Model,
        compute: &Compute,
        tokens: &[u32],
        chunk: usize,
    ) -> Result<Trace, Error> {
        let wanted = self.speculation.mode;
        let drafting = compute.drafting(model)?;
        let found = drafting.as_ref().map(kind);
        let drafting = match drafting {
            Some(drafting) if wanted == Speculate::Auto || found == Some(wanted) => drafting,
            _ => return Err(Error::NoDrafter { wanted, found }),
        };
        let taps = state_tap(&drafting).map_or(vec![FEATURES, MIXED], |tap| vec![tap]);
        let rows = tokens.len();
        let vocabulary = model.vocab_size();
        let workload =
            Workload { outputs: rows, length: Some(rows + MAX_BLOCK), taps, ..Workload::generation(1) };
        let mut runner = Runner::new(&model.with_graph(drafting.target.clone()), compute, &workload)?;
        let mut sequence = runner.pool().sequence();
        let mut logits = Vec::new();
        let mut tapped = [Vec::new(), Vec::new()];
        for tokens in tokens.chunks(chunk.clamp(1, STEP_ROWS)) {
            logits.extend(runner.step(&mut [Feed {
                sequence: &mut sequence,
                tokens,
                outputs: tokens.len(),
            }])?);
            for (values, &tap) in tapped.iter_mut().zip(&workload.taps) {
                values.extend(runner.tap(tap)?);
            }
        }
        sequence.reserve(MAX_BLOCK)?;
        let token = self.token.unwrap_or_else(|| first_maximum(&logits[logits.len() - vocabulary..]));
        let mut stages = vec![stage("target_logits", &[rows, vocabulary], &logits)];
        let taps: Vec<Tap> = drafting.draft.taps().iter().map(|(tap, _)| *tap).collect();
        let mut step =
            ProbedStep { head: Head::new(&drafting, &runner, &taps)?, drafting, sequence, token, taps };
        stages.extend(if step.is_block() {
            step.block(self, &tapped)?
        } else {
            step.chain(self, &tapped[0])?
        });
        Ok(Trace { stages })
    }
}

struct ProbedStep {
    head: Head,
    drafting: Drafting,
    sequence: hf2q_state::Sequence,
    token: u32,
    taps: Vec<Tap>,
}

impl ProbedStep {
    fn is_block(&self) -> bool {
        matches!(self.drafting.style, DraftStyle::Block(_))
    }

    fn block(
        &mut self,
        probe: &Probe,
        [features, mixed]: &[Vec<f32>; 2],
    ) -> Result<Vec<TracedTensor>, Error> {
        let (DraftStyle::Block(style), None) = (&self.drafting.style, &probe.state) else {
            return Err(Error::NoDrafter { wanted: Speculate::Mtp, found: Some(Speculate::DFlash) });
        };
        let length = self.sequence.len();
        let asked = probe.speculation.block.unwrap_or(MAX_BLOCK).clamp(2, MAX_BLOCK);
        let drafts = (asked - 1).min(style.most_drafts()).max(1);
        let hidden = mixed.len() / length;
        let layers = features.len() / mixed.len();
        let of_layer = |layer| features.chunks(hidden).skip(layer).step_by(layers).flatten().copied();
        let mut stages = vec![
            stage(
                "target_hidden_states",
                &[layers, length, hidden],
                &(0..layers).flat_map(of_layer).collect::<Vec<_>>(),
            ),
            stage(FEATURES, &[1, length, layers * hidden], features),
            stage(MIXED, &[1, length, hidden], mixed),
        ];
        self.head.push_block(&self.sequence, self.token, length as u32, drafts);
        let logits = self.head.plan.run(&self.head.batch)?;
        let logits = stage(DRAFTER_LOGITS, &[1, drafts, logits.len() / drafts], logits);
        for &tap in &self.taps {
            let name = if let Tap::Block(layer) = tap {
                format!("drafter_layer_{layer}_out")
            } else {
                tap.to_string()
            };
            let rows = if tap == LINK_STATE { drafts } else { self.head.batch.tokens().len() };
            let values = self.head.plan.tap(tap)?;
            stages.push(stage(name, &[1, rows, values.len() / rows], values));
        }
        stages.push(logits);
        stages.extend(self.links(drafts)?);
        Ok(stages)
    }

    /// The greedy drafts of a block whose rows are linked, and the scores of the tokens that each was chosen from.
    fn links(&mut self, drafts: usize) -> Result<Vec<TracedTensor>, Error> {
        let Head { plan, batch, links: Some(links), .. } = &mut self.head else { return Ok(Vec::new()) };
        links.run_blocks(plan.as_mut(), batch)?;
        let mut before = self.token;
        let mut scores = Vec::new();
        let mut chances = Vec::new();
        let mut tokens = Vec::new();
        for row in 0..drafts {
            let link = Link { row, before, favoured: &[] };
            chances.extend(links.confidence(&link));
            links.rescore(&[link])?;
            scores.extend(links.logits(row).iter().filter(|&&score| score != f32::NEG_INFINITY));
            // A row without a finite score has no maximum.
            before = first_maximum(links.logits(row)).min(links.logits(row).len() as u32 - 1);
            tokens.push(before as f32);
        }
        scores.resize(scores.len().next_multiple_of(drafts), f32::NAN);
        let named = [("drafter_scores", scores), ("drafter_confidence", chances), ("drafter_tokens", tokens)];
        let filled = named.into_iter().filter(|(_, values)| !values.is_empty());
        Ok(filled.map(|(name, values)| stage(name, &[1, drafts, values.len() / drafts], &values)).collect())
    }

    fn chain(&mut self, probe: &Probe, states: &[f32]) -> Result<Vec<TracedTensor>, Error> {
        let position = self.sequence.len() as u32;
        let width = states.len() / self.sequence.len();
        let mut state = states[states.len() - width..].to_vec();
        if let Some(path) = &probe.state {
            let (found, values) = npy::read(path)?;
            if values.len() != width {
                return Err(Error::DumpShape { path: path.clone(), found, wanted: vec![width] });
            }
            state = values;
        }
        let mut stages =
            vec![stage("input_position", &[4], &[position, position, position, 0].map(|at| at as f32))];
        let links = probe.speculation.block.map_or(LINKS, |block| block.clamp(2, MAX_BLOCK) - 1);
        let mut token = self.token;
        let mut chained = Vec::new();
        for nth in 0..links {
            self.head.batch.clear();
            self.head.push_link(&self.sequence, nth, token, position, &state);
            let logits = self.head.plan.run(&self.head.batch)?;
            token = first_maximum(logits);
            chained.extend_from_slice(logits);
            for &tap in self.taps.iter().filter(|&&tap| nth == 0 && tap != NEXT_STATE) {
                let values = self.head.plan.tap(tap)?;
                stages.push(stage(tap, &[1, values.len()], values));
            }
            state.copy_from_slice(self.head.plan.tap(NEXT_STATE)?);
        }
        let vocabulary = chained.len() / links;
        stages.extend([
            stage(LOGITS, &[1, vocabulary], &chained[..vocabulary]),
            stage("chain_logits", &[links, vocabulary], &chained),
        ]);
        Ok(stages)
    }
}
