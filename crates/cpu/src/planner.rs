//! Turns a graph into tasks. Matmuls of one input become one job, whose epilogue does the bias and the
//! activation, gating or residual sum that follow. A norm or activation just before it also rounds its input.
//! Fusing changes no bit of the result.

use std::sync::Arc;

use hf2q_graph::{Access, Activation, Error, Function, Graph, Op, Rope, ValueId, Weight};

use crate::attention::DecodedTerms;
use crate::matmul::{MAX_FUSED, Panels, Roundings, roundings};
use crate::simd::LANES;

pub enum Task {
    /// One node, as the graph has it. The `result` is its own, or that of a layer norm's bias.
    Node { id: ValueId, result: ValueId, prepared: Prepared },
    Matmul {
        input: MatmulSource,
        fused: Vec<PlannedMatmul>,
        /// By the task before it.
        is_rounded: bool,
    },
}

impl Task {
    /// What a profile calls it. Matmuls are told apart by their weights' types.
    pub fn name(&self, graph: &Graph) -> String {
        match self {
            Task::Node { id, .. } => {
                format!("{:?}", graph.node(*id).op).chars().take_while(char::is_ascii_alphabetic).collect()
            }
            Task::Matmul { input, fused, .. } => {
                let kind = if input.route.is_some() { "RoutedMatmul" } else { "Matmul" };
                let mut types: Vec<String> =
                    fused.iter().map(|matmul| matmul.weights.ty.to_string()).collect();
                types.sort();
                types.dedup();
                format!("{kind} {}", types.join(" and "))
            }
        }
    }
}

/// What a node needs beside its inputs.
#[derive(Default)]
pub struct Prepared {
    /// Its small weights in f32, in the order of its fields. A convolution's are transposed.
    pub constants: Vec<Vec<f32>>,
    /// An index into [`Tasks::ropes`].
    pub rope: usize,
    /// Those that the next task needs of its result.
    pub roundings: Roundings,
}

#[derive(Clone, Copy, PartialEq)]
pub struct MatmulSource {
    pub x: ValueId,
    pub route: Option<ValueId>,
    matrices: usize,
}

pub struct PlannedMatmul {
    pub weights: Arc<Panels>,
    /// With zeros to the end of the last panel.
    pub bias: Option<Vec<f32>>,
    pub epilogue: PlannedEpilogue,
    pub result: ValueId,
}

impl PlannedMatmul {
    pub fn matrices(&self) -> impl Iterator<Item = &Panels> {
        let up = if let PlannedEpilogue::Gate { up, .. } = &self.epilogue { Some(&**up) } else { None };
        [&*self.weights].into_iter().chain(up)
    }
}

pub enum PlannedEpilogue {
    Store,
    Add(ValueId),
    Activate(Activation),
    Gate { up: Arc<Panels>, activation: Activation },
}

pub struct Tasks {
    pub tasks: Vec<Task>,
    pub accesses: Vec<Access>,
    /// For each value, whether it is an `OutputRows` that nothing writes: its readers look through it.
    pub is_view: Vec<bool>,
    /// Each distinct rope once, so that a step computes its angles once.
    pub ropes: Vec<Arc<Rope>>,
}

/// `pack` is given a weight and the number of matrices in it.
pub fn plan(
    graph: &Graph,
    pack: impl Fn(&Weight, usize) -> Result<Arc<Panels>, Error>,
) -> Result<Tasks, Error> {
    let mut planner = Planner {
        graph,
        pack,
        read_counts: graph.read_counts(),
        is_planned: vec![false; graph.nodes().len()],
        planned: Tasks { tasks: Vec::new(), accesses: Vec::new(), is_view: views(graph), ropes: Vec::new() },
    };
    for id in (0..graph.nodes().len()).map(ValueId) {
        if !planner.is_planned[id.0] && !planner.planned.is_view[id.0] {
            planner.add(id)?;
        }
    }
    Ok(planner.planned)
}

/// Only row jobs can look through a view. A sum is not always one, since a matmul may take it over.
fn views(graph: &Graph) -> Vec<bool> {
    let mut is_view: Vec<bool> =
        graph.nodes().iter().map(|node| matches!(node.op, Op::OutputRows { .. })).collect();
    let whole_readers = graph.nodes().iter().filter(|node| {
        matmul(&node.op).is_some() || matches!(node.op, Op::Add { .. } | Op::OutputRows { .. })
    });
    for id in whole_readers.flat_map(|node| node.op.inputs()).chain(graph.kept()) {
        is_view[id.0] = false;
    }
    is_view
}

struct Planner<'a, Pack> {
    graph: &'a Graph,
    pack: Pack,
    read_counts: Vec<usize>,
    is_planned: Vec<bool>,
    planned: Tasks,
}

impl<'a, Pack: Fn(&Weight, usize) -> Result<Arc<Panels>, Error>> Planner<'a, Pack> {
    fn add(&mut self, id: ValueId) -> Result<(), Error> {
        let node = self.graph.node(id);
        if let Some((input, _)) = matmul(&node.op) {
            return self.add_matmuls(id, input);
        }
        let mut prepared = Prepared::default();
        match &node.op {
            Op::Embed { .. } | Op::Lookup { .. } => {}
            Op::Rope { rope, .. } => prepared.rope = self.rope_index(rope),
            Op::Attend { terms, .. } => prepared.constants = DecodedTerms::constants(terms),
            Op::Conv { taps, bias, .. } => {
                let values = taps.decode();
                let count = taps.columns();
                prepared
                    .constants
                    .extend((0..count).map(|tap| values[tap..].iter().step_by(count).copied().collect()));
                prepared.constants.push(bias.as_ref().map_or_else(|| vec![0.0; node.width], Weight::decode));
            }
            Op::Route { logits, routing, .. } => {
                let or_all = |weight: &Option<Weight>, value| {
                    weight
                        .as_ref()
                        .map_or_else(|| vec![value; self.graph.node(*logits).width], Weight::decode)
                };
                prepared.constants = vec![or_all(&routing.bias, 0.0), or_all(&routing.expert_scales, 1.0)];
            }
            op => prepared.constants.extend(op.weights().into_iter().map(Weight::decode)),
        }
        let mut result = id;
        if matches!(node.op, Op::LayerNorm { .. })
            && let Some((biased, bias)) = self.take_bias(id)
        {
            prepared.constants.push(bias);
            result = biased;
        }
        let writes = if matches!(node.op, Op::KvCache { .. }) { vec![] } else { vec![result] };
        self.planned.tasks.push(Task::Node { id, result, prepared });
        let behind =
            |id: ValueId| if self.planned.is_view[id.0] { self.graph.node(id).op.inputs() } else { vec![id] };
        let reads = node.op.inputs().into_iter().flat_map(behind).collect();
        self.planned.accesses.push(Access { reads, writes });
        Ok(())
    }

    /// If only a bias reads `id`, gives its value and its weight, which the caller must add.
    fn take_bias(&mut self, id: ValueId) -> Option<(ValueId, Vec<f32>)> {
        let reader = self.only_reader(id)?;
        let Op::Bias { bias, .. } = &self.graph.node(reader).op else { return None };
        self.is_planned[reader.0] = true;
        Some((reader, bias.decode()))
    }

    fn rope_index(&mut self, rope: &Arc<Rope>) -> usize {
        let ropes = &mut self.planned.ropes;
        if let Some(index) = ropes.iter().position(|known| known == rope) {
            return index;
        }
        ropes.push(rope.clone());
        ropes.len() - 1
    }

    /// Plans the matmul `first`, together with later ones of the same input.
    fn add_matmuls(&mut self, first: ValueId, input: MatmulSource) -> Result<(), Error> {
        let mut fused = Vec::new();
        let mut access = Access { reads: self.graph.node(first).op.inputs(), writes: Vec::new() };
        for id in (first.0..self.graph.nodes().len()).map(ValueId) {
            let Some(weight) = self.unplanned_matmul(id, input) else { continue };
            let planned = self.plan_matmul(id, weight, input, first)?;
            if let PlannedEpilogue::Add(residual) = planned.epilogue {
                access.reads.push(residual);
            }
            access.writes.push(planned.result);
            self.is_planned[id.0] = true;
            self.is_planned[planned.result.0] = true;
            fused.push(planned);
            if fused.len() == MAX_FUSED {
                break;
            }
        }
        let mut is_rounded = false;
        if let Some(Task::Node { id, result, prepared }) = self.planned.tasks.last_mut()
            && *result == input.x
            && input.route.is_none()
            && matches!(
                self.graph.node(*id).op,
                Op::RmsNorm { .. }
                    | Op::LayerNorm { .. }
                    | Op::Gated { .. }
                    | Op::GatedMean { .. }
                    | Op::Rotate { .. }
            )
        {
            prepared.roundings = roundings(fused.iter().flat_map(PlannedMatmul::matrices));
            is_rounded = true;
        }
        self.planned.tasks.push(Task::Matmul { input, fused, is_rounded });
        self.planned.accesses.push(access);
        Ok(())
    }

    fn plan_matmul(
        &mut self,
        id: ValueId,
        weight: &Weight,
        input: MatmulSource,
        first: ValueId,
    ) -> Result<PlannedMatmul, Error> {
        let biased = if input.route.is_none() { self.take_bias(id) } else { None };
        let (id, bias) = match biased {
            Some((biased, mut bias)) => {
                bias.resize(bias.len().next_multiple_of(LANES), 0.0);
                (biased, Some(bias))
            }
            None => (id, None),
        };
        let planned = |weight, epilogue, result| {
            Ok(PlannedMatmul { weights: (self.pack)(weight, input.matrices)?, bias, epilogue, result })
        };
        let Some(reader) = self.only_reader(id) else { return planned(weight, PlannedEpilogue::Store, id) };
        let fusable =
            |id: ValueId| if self.read_counts[id.0] == 1 { self.unplanned_matmul(id, input) } else { None };
        match self.graph.node(reader).op {
            // The residual must exist before the job starts.
            Op::Add { a, b } if a.min(b) < first => planned(weight, PlannedEpilogue::Add(a.min(b)), reader),
            Op::Map { function: Function::Activate(activation), .. } => {
                planned(weight, PlannedEpilogue::Activate(activation), reader)
            }
            Op::Gated { gate, up, activation } => {
                let (Some(gate_weight), Some(up_weight)) = (fusable(gate), fusable(up)) else {
                    return planned(weight, PlannedEpilogue::Store, id);
                };
                let gated = planned(
                    gate_weight,
                    PlannedEpilogue::Gate { up: (self.pack)(up_weight, input.matrices)?, activation },
                    reader,
                );
                self.is_planned[gate.max(up).0] = true;
                gated
            }
            _ => planned(weight, PlannedEpilogue::Store, id),
        }
    }

    fn unplanned_matmul(&self, id: ValueId, input: MatmulSource) -> Option<&'a Weight> {
        let (own_input, weight) = matmul(&self.graph.node(id).op)?;
        (own_input == input && !self.is_planned[id.0]).then_some(weight)
    }

    fn only_reader(&self, id: ValueId) -> Option<ValueId> {
        if self.read_counts[id.0] != 1 {
            return None;
        }
        let mut later = (id.0..self.graph.nodes().len()).map(ValueId);
        later.find(|&reader| self.graph.node(reader).op.inputs().contains(&id))
    }
}

fn matmul(op: &Op) -> Option<(MatmulSource, &Weight)> {
    match *op {
        Op::Matmul { x, ref weight } => Some((MatmulSource { x, route: None, matrices: 1 }, weight)),
        Op::RoutedMatmul { x, route, ref weight, experts } => {
            Some((MatmulSource { x, route: Some(route), matrices: experts }, weight))
        }
        _ => None,
    }
}
