//! Runs a graph's stages in turn, and carries values from each to the later ones through the host.

use std::collections::HashMap;
use std::time::Duration;

use hf2q_graph::{Batch, Drawn, Draws, Error, Graph, Plan, Stage, Tap, ValueId};

use super::CPU;

pub struct Relay {
    graph: Graph,
    stages: Vec<(Box<dyn Plan>, Stage)>,
    /// For each value that is not a tap, the last stage that takes it.
    last_uses: HashMap<ValueId, usize>,
    values: HashMap<ValueId, Vec<f32>>,
    spare: Vec<Vec<f32>>,
    batch: Batch,
}

type Times = Vec<(String, Duration)>;

impl Relay {
    pub fn new(graph: &Graph, stages: Vec<(Box<dyn Plan>, Stage)>) -> Self {
        let uses = stages
            .iter()
            .enumerate()
            .flat_map(|(nth, (_, stage))| stage.imports.iter().map(move |&id| (id, nth)));
        let last_uses = uses.filter(|(id, _)| graph.taps().iter().all(|(_, tapped)| tapped != id)).collect();
        Self {
            graph: graph.clone(),
            stages,
            last_uses,
            values: HashMap::new(),
            spare: Vec::new(),
            batch: Batch::default(),
        }
    }

    /// Takes each stage but the last through `run`, and returns the last with its batch.
    fn lead_up(
        &mut self,
        batch: &Batch,
        mut run: impl FnMut(&mut dyn Plan, &Stage, &Batch) -> Result<(), Error>,
    ) -> Result<(&mut dyn Plan, &Batch), Error> {
        self.batch.clone_from(batch);
        let last = self.stages.len() - 1;
        self.stages[last].0.end_turn();
        for (nth, (plan, stage)) in self.stages.iter_mut().enumerate() {
            if nth > 0 {
                stage.feed(&self.graph, &mut self.batch, |id| &self.values[&id]);
                let spent = stage.imports.iter().filter(|id| self.last_uses.get(id) == Some(&nth));
                self.spare.extend(spent.filter_map(|id| self.values.remove(id)));
            }
            if nth == last {
                return Ok((plan.as_mut(), &self.batch));
            }
            run(plan.as_mut(), stage, &self.batch)?;
            for &id in &stage.exports {
                let value = self.values.entry(id).or_insert_with(|| self.spare.pop().unwrap_or_default());
                value.clear();
                value.extend_from_slice(plan.tap(Tap::Value(id.0))?);
            }
            plan.end_turn();
        }
        unreachable!("a graph has a stage")
    }

    fn run_up(&mut self, batch: &Batch) -> Result<(&mut dyn Plan, &Batch), Error> {
        self.lead_up(batch, |plan, _, batch| plan.run(batch).map(drop))
    }
}

fn add_times(sums: &mut Times, times: Times, side: usize) {
    for (name, time) in times {
        let name = if side == CPU { format!("{name}, on the CPU") } else { name };
        match sums.iter_mut().find(|(own, _)| *own == name) {
            Some((_, sum)) => *sum += time,
            None => sums.push((name, time)),
        }
    }
}

impl Plan for Relay {
    fn run(&mut self, batch: &Batch) -> Result<&[f32], Error> {
        let (plan, batch) = self.run_up(batch)?;
        plan.run(batch)
    }

    fn run_drawing(&mut self, batch: &Batch, draws: Draws) -> Result<Drawn<'_>, Error> {
        let (plan, batch) = self.run_up(batch)?;
        plan.run_drawing(batch, draws)
    }

    fn profile(&mut self, batch: &Batch) -> Result<Times, Error> {
        let mut sums = Times::new();
        let last_side = self.stages[self.stages.len() - 1].1.side;
        let (plan, batch) = self.lead_up(batch, |plan, stage, batch| {
            plan.profile(batch).map(|times| add_times(&mut sums, times, stage.side))
        })?;
        add_times(&mut sums, plan.profile(batch)?, last_side);
        Ok(sums)
    }

    fn tap(&mut self, tap: Tap) -> Result<&[f32], Error> {
        let id = self.graph.tapped(tap).ok_or(Error::NoSuchTap(tap))?;
        match self.stages.last_mut() {
            Some((plan, stage)) if stage.exports.contains(&id) => plan.tap(Tap::Value(id.0)),
            _ => Ok(self.values.get(&id).map_or(&[], Vec::as_slice)),
        }
    }
}
