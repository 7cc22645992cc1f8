//! A tensor spec: a GGUF tensor, what it is for, and where it comes from.

use std::ops::Range;

use crate::origin::{Assembly, Map, Origin, SourcePart, Transform, width_of};

/// What a tensor is for. A quantization recipe sees nothing else of the model.
/// The matrices of routed experts have the roles of a dense layer's, and three axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TensorRole {
    Embedding,
    /// An embedding whose rows are read from disk as they are needed.
    NgramTable,
    Output,
    AttnQ,
    AttnK,
    /// Values, alone or in one matrix with queries and keys.
    AttnV,
    AttnOut,
    /// A gate, alone or in one matrix with its up projection.
    FfnGate,
    FfnUp,
    FfnDown,
    SharedGate,
    SharedUp,
    SharedDown,
    /// Any other matrix that may be quantized.
    Matrix,
    /// A matrix that keeps 16 bits in a quantized file.
    Unquantized,
    /// A matrix that is f16 even in an f32 file, as llama.cpp writes it.
    Half,
    /// It weighs experts, and stays f32.
    Router,
    /// Any other matrix that stays f32.
    Precise,
    /// For each token, some numbers below `experts`. It is stored as i32.
    ExpertTable {
        experts: usize,
    },
    /// A gain or a scale, near 1.
    Norm,
    /// A vector near 0.
    Bias,
    /// Negative rates of decay.
    Decay,
    /// One end of the range to which values are clipped.
    Bound {
        upper: bool,
    },
    /// Numbers that follow from the config, and were not trained.
    Constant,
}

#[derive(Clone, Debug, PartialEq)]
pub struct WeightSpec {
    /// The name in a GGUF file.
    pub name: String,
    pub origin: Origin,
    /// Outermost axis first: a matrix is `[outputs, inputs]`.
    pub shape: Vec<usize>,
    pub role: TensorRole,
    /// The layer that holds it, if one does.
    pub layer: Option<usize>,
}

/// A tensor of the checkpoint that a spec reads.
#[derive(Clone, Debug, PartialEq)]
pub struct SourceTensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub typical: Typical,
}

/// The name of a tensor of the checkpoint, and some of its rows.
type SourceRows = (String, Vec<Range<usize>>);

/// Random values that keep activations finite, and spread tokens over the experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Typical {
    Bell {
        mean: f32,
        deviation: f32,
    },
    /// Whole numbers below this one, which differ within a row.
    Below(usize),
}

impl WeightSpec {
    /// The values in one row. A vector counts as a column, since transforms move its elements.
    pub fn width(&self) -> usize {
        width_of(&self.shape)
    }

    /// The number of rows, those of all experts together.
    pub fn height(&self) -> usize {
        self.shape.iter().product::<usize>() / self.width()
    }

    /// What the GGUF tensor might hold. A matrix keeps the size of its input.
    pub fn typical(&self) -> Typical {
        let (mean, deviation) = match (self.role, &self.shape[..]) {
            (TensorRole::ExpertTable { experts }, _) => return Typical::Below(experts),
            (TensorRole::Norm, _) => (1.0, 0.1),
            (TensorRole::Bound { upper }, _) => (if upper { 2.0 } else { -2.0 }, 0.1),
            (TensorRole::Decay, _) => (-0.5, 0.1),
            (_, [_, .., columns]) => (0.0, (*columns as f32).sqrt().recip()),
            _ => (0.0, 0.1),
        };
        Typical::Bell { mean, deviation }
    }

    /// The checkpoint's tensors that this spec reads. Two specs may read the same one.
    pub fn sources(&self) -> Vec<SourceTensor> {
        let Some(assembly) = self.assembly() else { return Vec::new() };
        let typical = match (self.typical(), assembly.map) {
            (Typical::Bell { mean, deviation }, Map::PlusOne) => {
                Typical::Bell { mean: mean - 1.0, deviation }
            }
            (Typical::Bell { mean, deviation }, Map::NegatedExp) => {
                Typical::Bell { mean: (-mean).ln(), deviation: deviation / -mean }
            }
            (typical, _) => typical,
        };
        assembly
            .tensors()
            .map(|(name, shape)| SourceTensor { name, shape: shape.to_vec(), typical })
            .collect()
    }

    /// Where its rows come from, in their order: runs of rows of the checkpoint's tensors. Also the order of its
    /// columns. `None` if a row has several sources or none, or its values change on the way.
    pub fn source_rows(&self) -> Option<(Vec<SourceRows>, Transform)> {
        let keeps_rows = |assembly: &&Assembly| !assembly.abreast && !assembly.is_flat;
        let assembly = self.assembly().filter(keeps_rows).filter(|assembly| assembly.map == Map::Keep)?;
        let spans = assembly.spans(0..self.height());
        let runs = spans.iter().map(|span| (span.tensor.clone(), span.runs().collect()));
        Some((runs.collect(), assembly.columns))
    }

    /// The GGUF name of a scale of this `kind`, if this is a matrix that may have one.
    pub(crate) fn companion(&self, kind: &str) -> Option<String> {
        let is_multiplied = self.shape.len() > 1
            && !matches!(
                self.role,
                TensorRole::Embedding
                    | TensorRole::NgramTable
                    | TensorRole::Router
                    | TensorRole::Precise
                    | TensorRole::ExpertTable { .. }
            );
        let stem = self.name.strip_suffix("weight")?;
        is_multiplied.then(|| format!("{stem}{kind}"))
    }

    pub(crate) fn assembly(&self) -> Option<&Assembly> {
        if let Origin::Checkpoint { assembly, .. } = &self.origin { Some(assembly) } else { None }
    }

    /// Puts the rows from `first` on in another order.
    pub(crate) fn reordered(self, first: usize, order: Transform) -> WeightSpec {
        self.edit(|assembly| {
            let Some(whole) = assembly.parts.pop() else { return };
            let kept = SourcePart { rows: 0..first, ..whole.clone() };
            let moved = SourcePart { rows: first..whole.rows.end, order, ..whole };
            assembly.parts.extend([kept, moved].into_iter().filter(|part| !part.rows.is_empty()));
        })
    }

    pub(crate) fn with_columns(self, order: Transform) -> WeightSpec {
        self.edit(|assembly| assembly.columns = order)
    }

    pub(crate) fn mapped(self, map: Map) -> WeightSpec {
        self.edit(|assembly| assembly.map = map)
    }

    /// The checkpoint has the same values under this shape.
    pub(crate) fn reshaped_from(self, shape: &[usize]) -> WeightSpec {
        self.edit(|assembly| assembly.parts.iter_mut().for_each(|part| part.shape = shape.to_vec()))
    }

    /// These matrices one below the other, or these vectors end to end, under a new name.
    pub(crate) fn joined(specs: &[WeightSpec], name: String) -> WeightSpec {
        let mut whole = WeightSpec { name, ..specs[0].clone() };
        whole.shape[0] = specs.iter().map(WeightSpec::height).sum();
        // Queries and keys that lie with values are quantized as those are.
        if specs.iter().any(|spec| spec.role == TensorRole::AttnV) {
            whole.role = TensorRole::AttnV;
        }
        let parts = specs.iter().filter_map(WeightSpec::assembly).flat_map(|assembly| assembly.parts.clone());
        whole.edit(|assembly| assembly.parts = parts.collect())
    }

    /// The bias of this matrix, whose values are in the order of its rows.
    pub(crate) fn bias(&self) -> WeightSpec {
        let rename = |name: &str| format!("{}bias", name.strip_suffix("weight").unwrap_or(name));
        let shape = vec![self.height()];
        let bias = WeightSpec {
            name: rename(&self.name),
            shape: shape.clone(),
            role: TensorRole::Bias,
            ..self.clone()
        };
        bias.edit(|assembly| {
            for part in &mut assembly.parts {
                part.tensor = rename(&part.tensor);
                part.shape = shape.clone();
            }
        })
    }

    /// Only these runs of rows, one below the other, of a source that has this `shape`.
    pub(crate) fn cut_from(
        self,
        shape: &[usize],
        runs: impl IntoIterator<Item = Range<usize>>,
    ) -> WeightSpec {
        self.edit(|assembly| {
            let whole = SourcePart::whole(assembly.parts[0].tensor.clone(), shape);
            assembly.parts = runs.into_iter().map(|rows| SourcePart { rows, ..whole.clone() }).collect();
        })
    }

    /// Each expert's matrix is these parts, one below the other.
    pub(crate) fn stacked_from(self, parts: Vec<SourcePart>) -> WeightSpec {
        let experts = self.shape[0];
        self.edit(|assembly| *assembly = Assembly { experts, ..Assembly::of(parts) })
    }

    /// For the experts' matrices or biases, whose source has twice as many outputs. They take the `nth` of each pair.
    pub(crate) fn every_other_output(self, nth: usize) -> WeightSpec {
        let is_flat = self.shape.len() == 2;
        let outputs = self.shape[0] * self.shape[1];
        self.edit(|assembly| {
            assembly.is_flat = is_flat;
            let part = &mut assembly.parts[0];
            part.shape[1] *= 2;
            part.rows = nth..nth + outputs;
            part.order = Transform::EveryOther;
        })
    }

    /// The matrix is these parts, one beside the other.
    pub(crate) fn abreast(self, parts: Vec<SourcePart>) -> WeightSpec {
        self.edit(|assembly| *assembly = Assembly { abreast: true, ..Assembly::of(parts) })
    }

    pub(crate) fn edit(mut self, change: impl FnOnce(&mut Assembly)) -> WeightSpec {
        if let Origin::Checkpoint { name, assembly } = &mut self.origin {
            change(assembly);
            *name = assembly.parts[0].tensor_of(0);
        }
        self
    }
}
