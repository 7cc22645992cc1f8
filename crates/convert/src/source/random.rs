//! Seeded weights for a model that has only a config, to measure speed with.
//!
//! Encoding billions of values would take minutes. So a small pool is encoded once for each kind of
//! tensor, and each tensor is patched together from random runs of it.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use hf2q_models::{Origin, TensorRole, Typical, WeightSpec};
use hf2q_quant::BlockType;

use super::{HeldTensor, WeightSource};
use crate::Result;
use crate::recipe::takes_float_type;

const POOL_VALUES: usize = 1 << 18;
/// Whole blocks of every type.
const RUN_VALUES: usize = 256;

/// SplitMix64, seeded by hashing. Unlike the standard hasher, it is the same in every release.
#[derive(Default)]
pub struct SplitMix(u64);

impl Hasher for SplitMix {
    fn write(&mut self, bytes: &[u8]) {
        for byte in bytes {
            self.0 = self.next() ^ u64::from(*byte);
        }
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

impl SplitMix {
    pub fn seeded(seed: impl Hash) -> SplitMix {
        let mut noise = SplitMix::default();
        seed.hash(&mut noise);
        noise
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// `count` values, in rows of `width`.
    pub fn values(&mut self, typical: Typical, width: usize, count: usize) -> Vec<f32> {
        match typical {
            Typical::Bell { mean, deviation } => {
                // Three uniform numbers from -1 to 1 add up to a bell of variance 1.
                let uniform = |bits: u64| f32::from(bits as i16) / 32_768.0;
                let bell = |bits: u64| uniform(bits) + uniform(bits >> 16) + uniform(bits >> 32);
                (0..count).map(|_| mean + deviation * bell(self.next())).collect()
            }
            Typical::Below(limit) => {
                let firsts = (0..count / width).map(|_| self.below(limit));
                firsts.flat_map(|first| (first..first + width).map(move |n| (n % limit) as f32)).collect()
            }
        }
    }

    fn below(&mut self, limit: usize) -> usize {
        (((self.next() >> 32) * limit as u64) >> 32) as usize
    }
}

/// Tensors that agree in these share a pool. The floats are held as their bits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PoolKey {
    mean: u32,
    deviation: u32,
    ty: BlockType,
}

#[derive(Default)]
pub struct RandomWeights(Mutex<HashMap<PoolKey, Arc<OnceLock<Vec<u8>>>>>);

/// Attention averages over tokens, and a bias is the same for all. At their usual sizes they would make
/// every row alike, and so send it to the same few experts.
fn typical(spec: &WeightSpec) -> Typical {
    match (spec.role, spec.typical()) {
        (TensorRole::AttnOut | TensorRole::Bias, Typical::Bell { mean, deviation }) => {
            Typical::Bell { mean, deviation: deviation / 32.0 }
        }
        (_, typical) => typical,
    }
}

impl WeightSource for RandomWeights {
    fn held(&self, spec: &WeightSpec, wanted: Option<BlockType>) -> Result<HeldTensor> {
        let unchanged = match spec.role {
            TensorRole::ExpertTable { .. } => BlockType::I32,
            _ if takes_float_type(spec) => BlockType::BF16,
            _ => BlockType::F32,
        };
        let is_pooled =
            matches!((&spec.origin, spec.typical()), (Origin::Checkpoint { .. }, Typical::Bell { .. }));
        Ok(HeldTensor::plain(wanted.unwrap_or(unchanged), is_pooled))
    }

    fn read(&self, spec: &WeightSpec, rows: Range<usize>, out: &mut [f32]) -> Result<()> {
        match &spec.origin {
            Origin::Computed(values) => {
                out.copy_from_slice(&values[rows.start * spec.width()..][..out.len()])
            }
            Origin::Checkpoint { .. } => {
                let mut noise = SplitMix::seeded((&spec.name, rows.start as u64));
                out.copy_from_slice(&noise.values(typical(spec), spec.width(), out.len()));
            }
        }
        Ok(())
    }

    fn read_blocks(
        &self,
        spec: &WeightSpec,
        rows: Range<usize>,
        ty: BlockType,
        out: &mut [u8],
    ) -> Result<()> {
        let bell @ Typical::Bell { mean, deviation } = typical(spec) else {
            unreachable!("only bells are pooled")
        };
        let key = PoolKey { mean: mean.to_bits(), deviation: deviation.to_bits(), ty };
        let pool = Arc::clone(self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_default());
        let pool = pool.get_or_init(|| {
            let mut pool = vec![0; ty.row_bytes(POOL_VALUES)];
            ty.encode(
                &SplitMix::seeded((key.deviation, ty.id())).values(bell, RUN_VALUES, POOL_VALUES),
                &mut pool,
            );
            pool
        });
        let mut noise = SplitMix::seeded((&spec.name, rows.start as u64));
        for run in out.chunks_mut(ty.row_bytes(RUN_VALUES)) {
            let block = noise.below((POOL_VALUES - RUN_VALUES) / ty.block_len());
            run.copy_from_slice(&pool[block * ty.block_bytes()..][..run.len()]);
        }
        Ok(())
    }
}
