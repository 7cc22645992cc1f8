//! Groups the matmuls of one input into a task, and has their operand made.

use hf2q_graph::{Op, ValueId, Weight};
use hf2q_quant::BlockType;

use super::{Fuser, Reach};
use crate::kernels::task::{
    Epilogue, FusedTask, MatmulKind, Norm, Operand, OperandForm, Precision, Routed, Width,
};
use crate::weights::TILE_ROWS;

/// Each weight of a kernel takes a few bindings.
const MOST_WEIGHTS: usize = 4;
/// The operands that one task may make, as `epilogue.wgsl` has room for them.
const MOST_OPERANDS: usize = 3;
/// How many tasks back to look for the one that can make an operand.
const LOOK_BACK: usize = 24;
/// A matrix of floats with at most these outputs and at least these columns, such as a router's, is thin.
/// One of f32 takes the narrow kernel in all but a long step, since it has too few tiles to fill a GPU.
const THIN_OUTPUTS: usize = 256;
const THIN_COLUMNS: usize = 1024;

/// An operand that is in its buffer.
pub(super) struct HeldOperand {
    /// What its matmuls read: its `x`, or the norm of that.
    input: ValueId,
    operand: Operand,
    /// The last task that reads it.
    last_use: usize,
}

/// What the matmuls of one task have in common.
#[derive(Clone, Copy, PartialEq)]
struct MatmulClass {
    form: OperandForm,
    kind: MatmulKind,
    /// The rows of a routed matmul's weight.
    routed_rows: usize,
    /// That of the expert cache, if the weight is in one.
    bank: Option<usize>,
}

impl<'g> Fuser<'g> {
    /// The input and the parameters of a norm of whole rows that only matmuls read. They apply it themselves
    /// even if it is also stored for a tap, which therefore changes none of their bits.
    pub(super) fn absorbed_norm(&self, id: ValueId) -> Option<(ValueId, Norm)> {
        let Op::RmsNorm { x, gain, eps } = self.op(id) else { return None };
        let is_matmul = |&reader: &ValueId| match self.op(reader) {
            Op::Matmul { weight, .. } => weight.columns() == gain.columns(),
            Op::RoutedMatmul { weight, route, .. } => weight.columns() == gain.columns() && *route != id,
            _ => false,
        };
        let readers = &self.readers[id.0];
        if gain.rows() > 1 || readers.is_empty() || !readers.iter().all(is_matmul) {
            return None;
        }
        Some((*x, Norm { gain: gain.clone(), eps: *eps }))
    }

    /// The weight of a matmul that no task has taken yet, and its class.
    fn waiting_matmul(&self, id: ValueId) -> Option<(&'g Weight, MatmulClass)> {
        if self.task_of[id.0].is_some() {
            return None;
        }
        let (x, weight, routed) = match self.op(id) {
            Op::Matmul { x, weight } => (x, weight, None),
            Op::RoutedMatmul { x, route, weight, experts } => {
                let chosen = self.graph.node(*route).width / 2;
                (x, weight, Some(Routed { route: *route, chosen, experts: *experts }))
            }
            _ => return None,
        };
        let ty = weight.ty();
        let columns = weight.columns();
        let is_thin =
            ty.is_float() && routed.is_none() && weight.rows() <= THIN_OUTPUTS && columns >= THIN_COLUMNS;
        let width = self.mode.width(self.graph.node(id).rows);
        let is_tiled = if is_thin && ty == BlockType::F32 { width == Width::Long } else { self.is_wide(id) };
        let kind = match routed {
            Some(routed) => MatmulKind::Routed(routed),
            None if is_thin && !self.is_wide(id) => MatmulKind::Thin,
            None => MatmulKind::Dense,
        };
        let routed_rows = if routed.is_some() { weight.rows() } else { 0 };
        let precision = match is_tiled {
            true if self.abilities.matrix.is_some() && ty != BlockType::F32 => Precision::F16,
            false if self.abilities.int8_dots && !ty.is_float() => Precision::Int8,
            _ => Precision::F32,
        };
        // The slim kernel loads its matrices straight from the operand.
        let depth = if precision == Precision::F16 && width > Width::Medium { 32 } else { 16 };
        let runs = self.graph.node(*x).width / columns;
        // Float weights get them too, so that they share an operand with quantized ones.
        let has_sums = !is_tiled && !self.abilities.int8_dots;
        let form = OperandForm { precision, is_tiled, columns, depth, runs, has_sums };
        let bank = self.experts.place_of(weight).map(|(bank, _)| bank);
        Some((weight, MatmulClass { form, kind, routed_rows, bank }))
    }

    /// Takes the matmul `first`, and others of `input` that can share its kernel.
    pub(super) fn matmuls(&mut self, first: ValueId, input: ValueId) {
        let (_, class) = self.waiting_matmul(first).expect("the first matmul is waiting");
        if let Some((routed, bank)) = class.kind.routed().zip(class.bank)
            && self.fetched.replace((routed, bank)) != Some((routed, bank))
        {
            self.tasks.push(FusedTask::Fetch(routed, bank));
        }
        if class.form.is_tiled
            && let Some(routed) = class.kind.routed()
        {
            let precision = class.form.precision;
            if self.grouped != Some((routed, precision)) {
                self.grouped = Some((routed, precision));
                self.tasks.push(FusedTask::Group(routed, precision));
            }
        }
        let operand = self.operand(input, class.form);

        self.loads = 0;
        let mut epilogues: Vec<Epilogue> = Vec::new();
        for id in self.readers[input.0].clone() {
            let weights: usize = epilogues.iter().map(|epilogue| epilogue.origins.len()).sum();
            let is_alike = self.waiting_matmul(id).is_some_and(|(_, own)| own == class);
            if weights == MOST_WEIGHTS || !is_alike || self.op(id).inputs()[0] != input {
                continue;
            }
            let width = self.graph.node(id).width;
            let reach = match class.kind {
                MatmulKind::Dense => Reach { neighbours: 2, cut: Some(width) },
                MatmulKind::Thin => Reach { neighbours: 2, cut: None },
                MatmulKind::Routed(Routed { chosen, .. }) => Reach {
                    neighbours: 1,
                    cut: Some(width / chosen).filter(|cut| cut.is_multiple_of(TILE_ROWS)),
                },
            };
            let twin = if weights + 2 <= MOST_WEIGHTS { self.take_twin(id) } else { None };
            epilogues.push(match twin {
                Some((up, gated)) => self.epilogue(vec![id, up], gated, reach),
                None => self.epilogue(vec![id], id, reach),
            });
        }
        self.tasks.push(FusedTask::Matmuls { operand, kind: class.kind, epilogues });
    }

    /// A matmul, and each node after it that only changes it value by value.
    fn adjusted(&self, matmul: ValueId) -> Vec<ValueId> {
        let next = |&id: &ValueId| {
            let adjusts = |&reader: &ValueId| match *self.op(reader) {
                Op::Map { x, .. }
                | Op::Bias { x, .. }
                | Op::ExpertScale { x, .. }
                | Op::ExpertBias { x, .. } => x == id,
                _ => false,
            };
            self.sole_reader(id).filter(adjusts)
        };
        std::iter::successors(Some(matmul), next).take(3).collect()
    }

    /// In a narrow kernel, takes `gate` with the like matmul that it gates. Returns that, and their result.
    fn take_twin(&mut self, gate: ValueId) -> Option<(ValueId, ValueId)> {
        let (weight, class) = self.waiting_matmul(gate)?;
        if class.form.is_tiled {
            return None;
        }
        let gates = self.adjusted(gate);
        let is_gate = |&id: &ValueId| matches!(self.op(id), Op::Gated { .. } | Op::ClampedSwiglu { .. });
        let gated = self.sole_reader(*gates.last()?).filter(is_gate)?;
        let input = self.op(gate).inputs()[0];
        let is_twin = |up: ValueId| {
            let Some((own_weight, own_class)) = self.waiting_matmul(up) else { return false };
            up != gate && own_weight.ty() == weight.ty() && own_class == class
        };
        let twins = self.readers[input.0].iter().filter(|&&up| is_twin(up));
        let ups = twins
            .map(|&up| self.adjusted(up))
            .find(|ups| self.sole_reader(ups[ups.len() - 1]) == Some(gated))?;
        for chain in [&gates, &ups] {
            for &id in chain.iter() {
                self.take(id);
            }
            for id in chain[1..].iter() {
                self.inlined[id.0] = true;
            }
            self.loads += chain.len() - 1;
        }
        Some((ups[0], gated))
    }

    /// Has `input` made into an operand for the next task: by the kernel that computes it, where that can be done.
    fn operand(&mut self, input: ValueId, form: OperandForm) -> Operand {
        if let Some(held) =
            self.operands.iter_mut().find(|held| held.input == input && held.operand.form == form)
        {
            held.last_use = self.tasks.len();
            return held.operand.clone();
        }
        let (x, norm) = match self.absorbed_norm(input) {
            Some((x, norm)) => (x, Some(norm)),
            None => (input, None),
        };
        let (task, epilogue) = match self.maker_of(x, form) {
            Some(maker) => maker,
            // A `Stage` task is added below.
            None if form.is_tiled => (self.tasks.len(), 0),
            None => {
                self.tasks.push(FusedTask::Map(Epilogue { cut: Some(form.columns), ..self.copy(x) }));
                (self.tasks.len() - 1, 0)
            }
        };

        let is_alike = |held: &HeldOperand| held.operand.form == form;
        let slot = match self.operands.iter().position(|held| is_alike(held) && held.last_use < task) {
            Some(free) => self.operands.remove(free).operand.slot,
            None => self.operands.iter().filter(|held| is_alike(held)).count(),
        };
        let operand = Operand { x, norm, form, slot };
        match self.tasks.get_mut(task) {
            Some(task) => task.epilogues_mut()[epilogue].operands.push(operand.clone()),
            None => self.tasks.push(FusedTask::Stage(operand.clone())),
        }
        self.operands.push(HeldOperand { input, operand: operand.clone(), last_use: self.tasks.len() });
        operand
    }

    /// The task and the epilogue that finish `x`, if they can also make this operand of it.
    fn maker_of(&self, x: ValueId, form: OperandForm) -> Option<(usize, usize)> {
        // A run of an operand is 16 neighbouring threads' values.
        let suits = |cut: usize| cut == form.columns || (cut | form.columns).is_multiple_of(16);
        if self.is_wide(x) {
            return None;
        }
        let mut recent = self.tasks.iter().enumerate().rev().take(LOOK_BACK);
        recent.find_map(|(nth, task)| {
            let epilogue = task
                .epilogues()
                .iter()
                .position(|epilogue| epilogue.value == x && epilogue.cut.is_some_and(suits))?;
            let made: usize = task.epilogues().iter().map(|epilogue| epilogue.operands.len()).sum();
            (made < MOST_OPERANDS).then_some((nth, epilogue))
        })
    }
}
