//! Finds how much divergence the coarse rounding of each tensor causes, with far fewer runs than tensors.
//!
//! A tensor in a block is coarsened alone, to see how far its own layer's output moves. Whole runs, each with
//! one kind of tensor or one band of layers coarsened, then give the divergence that such a movement leads to.
//! A tensor outside the blocks has a run of its own.

use std::collections::{BTreeMap, HashMap};

use hf2q_graph::Weight;
use hf2q_measure::eval::Tally;

use crate::layers::{Carried, Listener};
use crate::score::tally;
use crate::weight_rows::block_of;
use crate::{Result, TokenChunk, Tuner, longest};

const BANDS: usize = 8;

/// The coarse form of each of a layer's weights, by the identity of the weight.
pub type Coarse = HashMap<u64, Weight>;
/// A tensor in a layer. A tied embedding is in two.
pub type Use = (String, usize);

/// The tensors that a run has coarsened.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum ProbeRun {
    Kind(String),
    Band(usize),
    Alone(Use),
}

pub struct Probes<'a> {
    tuner: &'a Tuner,
    chunks: &'a [TokenChunk],
    base: Vec<Carried>,
    /// What the base has made of the current layer.
    next: Vec<Carried>,
    runs: BTreeMap<ProbeRun, Vec<Carried>>,
    divergences: BTreeMap<ProbeRun, f64>,
    movements: BTreeMap<Use, f64>,
}

/// The sum over rows of the squared change, as a share of the row. Norms make that what later layers see.
fn movement(chunk: &TokenChunk, own: &Carried, base: &Carried) -> f64 {
    let of_row = |(own, base): (&[f32], &[f32])| {
        let change: f32 = own.iter().zip(base).map(|(a, b)| (a - b) * (a - b)).sum();
        f64::from(change / base.iter().map(|x| x * x).sum::<f32>().max(f32::MIN_POSITIVE))
    };
    let of_value = |(own, base): (&Vec<f32>, &Vec<f32>)| {
        let width = own.len() / chunk.len();
        own.chunks(width).zip(base.chunks(width)).map(of_row).sum::<f64>()
    };
    own.values().zip(base.values()).map(of_value).sum()
}

impl<'a> Probes<'a> {
    pub fn new(tuner: &'a Tuner, chunks: &'a [TokenChunk]) -> Self {
        Self {
            tuner,
            chunks,
            base: vec![Carried::new(); chunks.len()],
            next: Vec::new(),
            runs: BTreeMap::new(),
            divergences: BTreeMap::new(),
            movements: BTreeMap::new(),
        }
    }

    fn runs_of(&self, name: &str, layer: usize) -> Vec<ProbeRun> {
        let head = self.tuner.layers.all.len() - 1;
        match block_of(name) {
            Some((_, kind)) if layer < head => {
                vec![ProbeRun::Kind(kind.to_owned()), ProbeRun::Band(layer * BANDS / head)]
            }
            _ => vec![ProbeRun::Alone((name.to_owned(), layer))],
        }
    }

    /// Runs a layer as it is. [`Probes::disturb`] follows.
    pub fn listen(&mut self, layer: usize, listener: Listener) -> Result<()> {
        let mut runner =
            self.tuner.layers.plan(layer, &*self.tuner.device, longest(self.chunks), |_| None)?;
        let each = self.chunks.iter().zip(&self.base);
        self.next =
            each.map(|(chunk, rows)| runner.run(chunk, rows, Some(&mut *listener))).collect::<Result<_>>()?;
        Ok(())
    }

    pub fn disturb(&mut self, layer: usize, coarse: &Coarse) -> Result<()> {
        let Tuner { layers, device, .. } = self.tuner;
        let chunks = self.chunks;
        let plan = |is_coarse: &dyn Fn(&str) -> bool| {
            let replacement = |weight: &Weight| {
                let rounded = coarse.get(&weight.identity())?;
                is_coarse(weight.name()).then(|| rounded.clone())
            };
            layers.plan(layer, &**device, longest(chunks), replacement)
        };
        // While these two live, no other plan has to pack a weight.
        let mut plain = plan(&|_| false)?;
        let _packed = plan(&|_| true)?;
        let names: BTreeMap<&str, Vec<ProbeRun>> =
            coarse.values().map(|weight| (weight.name(), self.runs_of(weight.name(), layer))).collect();
        for (name, runs) in &names {
            for run in runs.iter() {
                self.runs.entry(run.clone()).or_insert_with(|| self.base.clone());
            }
            if let [ProbeRun::Alone(_)] = runs[..] {
                continue;
            }
            let mut runner = plan(&|other| other == *name)?;
            let mut moved = 0.0;
            for ((chunk, rows), base) in chunks.iter().zip(&self.base).zip(&self.next) {
                moved += movement(chunk, &runner.run(chunk, rows, None)?, base);
            }
            self.movements.insert((name.to_string(), layer), moved);
        }
        let mut base_logits = Vec::new();
        if layer + 1 == layers.all.len() {
            for (chunk, rows) in chunks.iter().zip(&self.base) {
                base_logits.push(plain.logits(chunk, rows)?);
            }
        }
        for (run, carried) in &mut self.runs {
            let mut runner = plan(&|name| names[name].contains(run))?;
            let mut scores = Tally::default();
            for (nth, (chunk, rows)) in chunks.iter().zip(carried).enumerate() {
                match base_logits.get(nth) {
                    Some(base) => {
                        tally(chunk, chunk.len() / 8, [&runner.logits(chunk, rows)?, base], &mut scores)?
                    }
                    None => *rows = runner.run(chunk, rows, None)?,
                }
            }
            if let Some(found) = scores.report(chunks.len()).divergence {
                self.divergences.insert(run.clone(), found.kl_mean);
            }
        }
        self.base = std::mem::take(&mut self.next);
        Ok(())
    }

    /// Each use's share of the divergence: its movement, scaled by kind and by band until all runs add up.
    pub fn divergences(self) -> BTreeMap<Use, f64> {
        let mut shares = self.movements.clone();
        let runs: Vec<_> = shares.keys().map(|(name, layer)| self.runs_of(name, *layer)).collect();
        for _ in 0..32 {
            for (run, measured) in &self.divergences {
                let members = shares.values_mut().zip(&runs).filter(|(_, runs)| runs.contains(run));
                let members: Vec<_> = members.map(|(share, _)| share).collect();
                let sum = members.iter().map(|share| **share).sum::<f64>().max(1e-300);
                for share in members {
                    *share = *share / sum * measured;
                }
            }
        }
        for (run, measured) in self.divergences {
            if let ProbeRun::Alone(used) = run {
                shares.insert(used, measured);
            }
        }
        shares
    }
}
