//! The three places where a description's tensors can be: a checkpoint, a GGUF file, or nowhere yet.

use std::ops::Range;
use std::sync::Arc;

use hf2q_formats::checkpoint::Checkpoint;
use hf2q_formats::gguf::{self, TensorInfo};
use hf2q_graph::{Weight, WeightBytes};
use hf2q_quant::BlockType;

use crate::Error;
use crate::folded::{self, Foldings};
use crate::spec::{TensorRole, WeightSpec};

/// Where a description's tensors are looked up.
pub trait TensorStore {
    type Weight;

    /// Whether the store has a tensor that may be absent. `expected` is what the config says.
    fn has(&self, spec: &WeightSpec, expected: bool) -> bool;
    /// Checks a spec against its tensors.
    fn bind(&self, spec: &WeightSpec) -> Result<Self::Weight, Error>;
    fn names(&self) -> Vec<&str>;
    /// Some rows of a matrix, or some values of a vector.
    fn slice(&self, weight: &Self::Weight, rows: Range<usize>) -> Self::Weight;

    /// The names in this store that a spec claims.
    fn names_of(&self, spec: &WeightSpec) -> Vec<String> {
        spec.sources().into_iter().map(|source| source.name).collect()
    }

    fn is_gguf(&self) -> bool {
        false
    }

    /// Whether this is a checkpoint with a tensor of that name.
    fn has_source(&self, _name: &str) -> bool {
        false
    }

    /// The values of a small tensor, if this is a checkpoint that has it.
    fn source_values(&self, _name: &str) -> Result<Option<Vec<f32>>, Error> {
        Ok(None)
    }

    /// Whether a checkpoint has the spec's sources as blocks that each need a scale of their own beside them.
    fn has_scaled_blocks(&self, _spec: &WeightSpec) -> bool {
        false
    }

    /// Gives a matrix the factors that the store keeps beside it, if there are any.
    fn scaled(&self, weight: Self::Weight, _spec: &WeightSpec) -> Result<Self::Weight, Error> {
        Ok(weight)
    }

    /// The values of a computed tensor, if the store keeps them.
    fn values(&self, _spec: &WeightSpec) -> Result<Option<Vec<f32>>, Error> {
        Ok(None)
    }
}

fn missing(name: &str) -> Error {
    Error::MissingTensor { name: name.to_owned() }
}

/// Axes of 1 move no value, and writers differ in where they put them.
fn check_shape(name: &str, found: &[usize], expected: &[usize]) -> Result<(), Error> {
    let counts = |axis: &&usize| **axis != 1;
    if !found.iter().filter(counts).eq(expected.iter().filter(counts)) {
        return Err(Error::WrongShape {
            name: name.to_owned(),
            found: found.to_vec(),
            expected: expected.to_vec(),
        });
    }
    Ok(())
}

/// No tensors at all: there is whatever the config calls for.
pub struct ConfigAlone;

impl TensorStore for ConfigAlone {
    type Weight = ();

    fn slice(&self, (): &(), _rows: Range<usize>) {}

    fn has(&self, _spec: &WeightSpec, expected: bool) -> bool {
        expected
    }

    fn bind(&self, _spec: &WeightSpec) -> Result<(), Error> {
        Ok(())
    }

    fn names(&self) -> Vec<&str> {
        Vec::new()
    }

    fn names_of(&self, _spec: &WeightSpec) -> Vec<String> {
        Vec::new()
    }
}

impl TensorStore for Checkpoint {
    type Weight = ();

    fn slice(&self, (): &(), _rows: Range<usize>) {}

    fn has(&self, spec: &WeightSpec, _expected: bool) -> bool {
        let first = spec.assembly().and_then(|assembly| assembly.tensors().next());
        first.is_some_and(|(name, _)| self.tensors().contains_key(&name))
    }

    fn bind(&self, spec: &WeightSpec) -> Result<(), Error> {
        for (name, shape) in spec.assembly().into_iter().flat_map(|assembly| assembly.tensors()) {
            let tensor = self.tensors().get(&name).ok_or_else(|| missing(&name))?;
            if tensor.is_integer() && !matches!(spec.role, TensorRole::ExpertTable { .. }) {
                return Err(Error::WrongType { name, found: tensor.storage.to_string() });
            }
            check_shape(&name, &tensor.shape, shape)?;
        }
        Ok(())
    }

    fn names(&self) -> Vec<&str> {
        self.tensors().keys().map(String::as_str).collect()
    }

    fn has_source(&self, name: &str) -> bool {
        self.tensors().contains_key(name)
    }

    fn source_values(&self, name: &str) -> Result<Option<Vec<f32>>, Error> {
        let Some(tensor) = self.tensors().get(name) else { return Ok(None) };
        let mut values = vec![0.0; tensor.values()];
        tensor.read(0, &mut values)?;
        Ok(Some(values))
    }

    fn has_scaled_blocks(&self, spec: &WeightSpec) -> bool {
        let is_scaled = |ty| matches!(ty, BlockType::NVFP4 | BlockType::F8E4M3);
        spec.stored(self).iter().any(|tensor| tensor.exact_type().is_some_and(is_scaled))
    }
}

pub struct GgufStore<'a>(&'a Arc<gguf::File>, Foldings);

impl<'a> GgufStore<'a> {
    pub fn new(file: &'a Arc<gguf::File>) -> Result<Self, Error> {
        Ok(Self(file, folded::read(file)?))
    }
}

impl TensorStore for GgufStore<'_> {
    type Weight = Weight;

    fn has(&self, spec: &WeightSpec, _expected: bool) -> bool {
        self.0.tensor(&spec.name).is_some()
    }

    fn bind(&self, spec: &WeightSpec) -> Result<Weight, Error> {
        let tensor = self.0.tensor(&spec.name).ok_or_else(|| missing(&spec.name))?;
        check_shape(&spec.name, &tensor.shape, &spec.shape)?;
        let columns = spec.shape.last().copied().unwrap_or(1);
        if let TensorRole::ExpertTable { experts } = spec.role {
            return expert_table(self.0, tensor, [spec.height(), columns], experts);
        }
        let ty = tensor.block_type()?;
        if !columns.is_multiple_of(ty.block_len()) {
            return Err(Error::unsupported(format!("rows of {columns} in {ty}, in `{}`", spec.name)));
        }
        let bytes = MappedTensor { file: Arc::clone(self.0), tensor: tensor.clone() };
        let weight = Weight::new(&spec.name, ty, [tensor.elements() / columns, columns], bytes);
        Ok(weight.with_folding(self.1.get(&spec.name).cloned()))
    }

    fn names(&self) -> Vec<&str> {
        self.0.tensors().iter().map(|tensor| tensor.name.as_str()).collect()
    }

    fn names_of(&self, spec: &WeightSpec) -> Vec<String> {
        // The other three are for engines that quantize inputs and caches as the publisher's does.
        let beside = ["scale", "input_scale", "k_scale", "v_scale"]
            .into_iter()
            .filter_map(|kind| spec.companion(kind));
        beside.chain([spec.name.clone()]).collect()
    }

    fn scaled(&self, weight: Weight, spec: &WeightSpec) -> Result<Weight, Error> {
        let Some(tensor) = spec.companion("scale").and_then(|name| self.0.tensor(&name)) else {
            return Ok(weight);
        };
        let count = if spec.shape.len() == 3 && tensor.elements() > 1 { spec.shape[0] } else { 1 };
        let factors = WeightSpec {
            name: tensor.name.clone(),
            shape: vec![count],
            role: TensorRole::Norm,
            ..spec.clone()
        };
        Ok(weight.with_factors(&self.bind(&factors)?.decode()))
    }

    fn is_gguf(&self) -> bool {
        true
    }

    fn slice(&self, weight: &Weight, rows: Range<usize>) -> Weight {
        if weight.rows() > 1 {
            return weight.slice(rows);
        }
        Weight::encode(weight.name(), BlockType::F32, [1, rows.len()], &weight.decode()[rows])
    }

    fn values(&self, spec: &WeightSpec) -> Result<Option<Vec<f32>>, Error> {
        self.has(spec, false).then(|| self.bind(spec).map(|weight| weight.decode())).transpose()
    }
}

/// A graph holds experts' numbers as floats. Kernels index by them, so each is checked here.
fn expert_table(
    file: &gguf::File,
    tensor: &TensorInfo,
    shape: [usize; 2],
    experts: usize,
) -> Result<Weight, Error> {
    let numbers = file.data(tensor).as_chunks().0.iter().map(|bytes| u32::from_le_bytes(*bytes));
    if tensor.ty.name() != "i32" || numbers.clone().any(|number| number as usize >= experts) {
        return Err(Error::BadExpertTable { name: tensor.name.clone(), experts });
    }
    Ok(Weight::encode(
        &tensor.name,
        BlockType::F32,
        shape,
        &numbers.map(|number| number as f32).collect::<Vec<_>>(),
    ))
}

struct MappedTensor {
    file: Arc<gguf::File>,
    tensor: TensorInfo,
}

impl WeightBytes for MappedTensor {
    fn bytes(&self) -> &[u8] {
        self.file.data(&self.tensor)
    }

    fn release(&self, range: Range<usize>) {
        self.file.release(&self.tensor, range);
    }

    fn read(&self, range: Range<usize>, target: &mut [u8]) -> std::io::Result<()> {
        self.file.read_once(&self.tensor, range, target)
    }

    fn read_ahead(&self, range: Range<usize>) {
        self.file.read_ahead(&self.tensor, range);
    }

    fn is_mapped(&self) -> bool {
        true
    }
}
