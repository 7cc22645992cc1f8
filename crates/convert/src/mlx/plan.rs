//! Each tensor's form, and its place in the safetensors files, before a byte is written.

use hf2q_formats::checkpoint::{Checkpoint, View};
use hf2q_formats::safetensors::SINGLE;
use hf2q_models::MlxTensor;
use hf2q_quant::BlockType;
use hf2q_quant::mlx::Affine;
use serde_json::{Map, Value as Json, json};

use super::recipe::MlxRecipe;

/// What mlx-lm puts in one file.
pub const SHARD_BYTES: u64 = 5 << 30;
/// What mlx-lm gives a router.
const ROUTER_BITS: usize = 8;
const ROUTER_GROUP: usize = 64;

pub struct FolderTensor {
    pub view: View,
    /// The type of the values, or of their scales and biases.
    pub float: BlockType,
    pub affine: Option<Affine>,
    pub shard: usize,
    /// Where each of its [`FolderTensor::arrays`] starts in its file.
    pub starts: Vec<u64>,
}

/// A tensor of a safetensors file.
pub struct ShardArray {
    pub name: String,
    dtype: String,
    shape: Vec<usize>,
    pub bytes: u64,
}

pub struct Shard {
    pub name: String,
    pub header: Vec<u8>,
    pub size: u64,
}

pub struct MlxPlan {
    pub tensors: Vec<FolderTensor>,
    pub shards: Vec<Shard>,
}

impl FolderTensor {
    /// As in mlx-lm, the config's float type is every tensor's. Without one, each keeps its own.
    pub fn new(
        tensor: MlxTensor,
        recipe: MlxRecipe,
        declared: Option<BlockType>,
        checkpoint: &Checkpoint,
    ) -> FolderTensor {
        let MlxTensor { view, is_matrix, is_router, is_precise } = tensor;
        let stored = checkpoint.tensors()[&view.parts[0].0].float_type();
        let fits = |ty: &Affine| {
            is_matrix && view.shape.last().is_some_and(|width| width.is_multiple_of(ty.group()))
        };
        let affine = match recipe {
            MlxRecipe::Float(_) => None,
            MlxRecipe::Quantized(ty) if !fits(&ty) => None,
            MlxRecipe::Quantized(ty) if is_router => {
                Affine::new(ROUTER_BITS, ROUTER_GROUP).filter(fits).or(Affine::new(ROUTER_BITS, ty.group()))
            }
            MlxRecipe::Quantized(ty) => Some(ty),
        };
        let wanted = match recipe {
            _ if is_precise => None,
            MlxRecipe::Float(ty) => Some(ty),
            MlxRecipe::Quantized(_) => declared,
        };
        let float = wanted.or(stored).or(checkpoint.half_type()).unwrap_or(BlockType::BF16);
        FolderTensor { view, float, affine, shard: 0, starts: Vec::new() }
    }

    pub fn form(&self) -> MlxRecipe {
        self.affine.map_or(MlxRecipe::Float(self.float), MlxRecipe::Quantized)
    }

    pub fn values(&self) -> usize {
        self.view.shape.iter().product()
    }

    /// The name of its layer.
    pub fn module(&self) -> &str {
        self.view.name.strip_suffix(".weight").unwrap_or(&self.view.name)
    }

    /// The values, or else the codes, the scales and the biases.
    pub fn arrays(&self) -> Vec<ShardArray> {
        let array = |name: String, dtype: String, element_bytes: usize, count: &dyn Fn(usize) -> usize| {
            let mut shape = self.view.shape.clone();
            if let Some(width) = shape.last_mut() {
                *width = count(*width);
            }
            ShardArray { name, dtype, shape, bytes: (count(self.values()) * element_bytes) as u64 }
        };
        let floats = |name, group: usize| {
            array(name, self.float.name().to_uppercase(), self.float.block_bytes(), &|n| n / group)
        };
        let Some(ty) = self.affine else { return vec![floats(self.view.name.clone(), 1)] };
        let codes = array(self.view.name.clone(), "U32".into(), size_of::<u32>(), &|n| n / 32 * ty.bits());
        let [scales, biases] =
            ["scales", "biases"].map(|kind| floats(format!("{}.{kind}", self.module()), ty.group()));
        vec![codes, scales, biases]
    }

    pub fn bytes(&self) -> u64 {
        self.arrays().iter().map(|array| array.bytes).sum()
    }
}

impl MlxPlan {
    /// A file holds at most `shard_bytes` of tensors, unless it holds only one.
    pub fn new(mut tensors: Vec<FolderTensor>, shard_bytes: u64) -> MlxPlan {
        let mut shard = 0;
        let mut filled = 0;
        for tensor in &mut tensors {
            if filled > 0 && filled + tensor.bytes() > shard_bytes {
                shard += 1;
                filled = 0;
            }
            tensor.shard = shard;
            filled += tensor.bytes();
        }
        let name = |index: usize| match shard + 1 {
            1 => SINGLE.to_owned(),
            count => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
        };
        let shards = tensors
            .chunk_by_mut(|a, b| a.shard == b.shard)
            .map(|own| place(name(own[0].shard), own))
            .collect();
        MlxPlan { tensors, shards }
    }

    /// The contents of `model.safetensors.index.json`.
    pub fn index(&self) -> Json {
        let home = |tensor: &FolderTensor| {
            let shard = &self.shards[tensor.shard].name;
            tensor.arrays().into_iter().map(move |array| (array.name, json!(shard)))
        };
        let size: u64 = self.tensors.iter().map(FolderTensor::bytes).sum();
        let parameters: usize = self.tensors.iter().map(FolderTensor::values).sum();
        let homes: Map<_, _> = self.tensors.iter().flat_map(home).collect();
        json!({ "metadata": { "total_size": size, "total_parameters": parameters }, "weight_map": homes })
    }
}

/// Lays out one file. The format allows no padding, so arrays of wider elements go first, to be aligned.
fn place(name: String, tensors: &mut [FolderTensor]) -> Shard {
    let mut arrays = Vec::new();
    for (index, tensor) in tensors.iter_mut().enumerate() {
        arrays.extend(tensor.arrays().into_iter().enumerate().map(|(own, array)| (index, own, array)));
        tensor.starts = vec![0; tensor.arrays().len()];
    }
    arrays.sort_by_key(|(.., array)| array.dtype.ends_with("16"));
    let mut entries = json!({ "__metadata__": { "format": "mlx" } });
    let mut end = 0;
    for (tensor, own, ShardArray { name, dtype, shape, bytes }) in arrays {
        entries[name] = json!({ "dtype": dtype, "shape": shape, "data_offsets": [end, end + bytes] });
        tensors[tensor].starts[own] = end;
        end += bytes;
    }
    let mut text = entries.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    let header = [&(text.len() as u64).to_le_bytes()[..], &text].concat();
    for start in tensors.iter_mut().flat_map(|tensor| &mut tensor.starts) {
        *start += header.len() as u64;
    }
    Shard { name, size: header.len() as u64 + end, header }
}
