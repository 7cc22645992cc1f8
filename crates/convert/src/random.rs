//! Seeded weights for a model that has only a config, to measure speed with.
//!
//! Encoding billions of values would take minutes. So a small pool is encoded once for each kind of
//! tensor, and each tensor is patched together from random runs of it.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};

use hf2q_models::{Role, Row};
use hf2q_quant::{BlockType, Isa};

use crate::Result;
use crate::pipeline::{Piece, Source};
use crate::plan::{Plan, Planned};

const POOL_VALUES: usize = 1 << 18;
/// Whole blocks of every type.
const RUN_VALUES: usize = 256;

/// SplitMix64, seeded by hashing. Unlike the standard hasher, it is the same in every release.
#[derive(Default)]
pub struct Noise(u64);

impl Hasher for Noise {
    fn write(&mut self, bytes: &[u8]) {
        for byte in bytes {
            self.0 = self.next() ^ u64::from(*byte);
        }
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

impl Noise {
    pub fn seeded(seed: impl Hash) -> Noise {
        let mut noise = Noise::default();
        seed.hash(&mut noise);
        noise
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    /// Values for a tensor like `row`. A matrix keeps the size of its input, so activations stay finite.
    pub fn values(&mut self, row: &Row, count: usize) -> Vec<f32> {
        let (mean, deviation) = match (row.role, &row.shape[..]) {
            (Role::Norm, _) => (1.0, 0.1),
            (_, [_, .., columns]) => (0.0, (*columns as f32).sqrt().recip()),
            _ => (0.0, 0.1),
        };
        // Three uniform numbers from -1 to 1 add up to a bell of variance 1.
        let uniform = |bits: u64| f32::from(bits as i16) / 32_768.0;
        let bell = |bits: u64| uniform(bits) + uniform(bits >> 16) + uniform(bits >> 32);
        (0..count).map(|_| mean + deviation * bell(self.next())).collect()
    }
}

/// Tensors that agree in these share a pool: being a norm, the row's width, and the type.
type Kind = (bool, usize, BlockType);

fn kind(tensor: &Planned) -> Kind {
    (tensor.row.role == Role::Norm, tensor.width(), tensor.ty)
}

pub struct RandomWeights(HashMap<Kind, Vec<u8>>);

impl RandomWeights {
    pub fn new(plan: &Plan) -> RandomWeights {
        let mut pools = HashMap::new();
        for tensor @ Planned { row, ty } in &plan.tensors {
            pools.entry(kind(tensor)).or_insert_with(|| {
                let mut pool = vec![0; ty.row_bytes(POOL_VALUES)];
                ty.encode(&Noise::seeded(&row.name).values(row, POOL_VALUES), &mut pool);
                pool
            });
        }
        RandomWeights(pools)
    }
}

impl Source for RandomWeights {
    fn encode(&self, piece: &Piece, source: &str, _isa: Option<Isa>, out: &mut [u8]) -> Result<()> {
        let (pool, ty) = (&self.0[&kind(piece.tensor)], piece.tensor.ty);
        let starts = ((POOL_VALUES - RUN_VALUES) / ty.block_len()) as u64;
        let mut noise = Noise::seeded((source, piece.rows.start as u64));
        for run in out.chunks_mut(ty.row_bytes(RUN_VALUES)) {
            let block = (((noise.next() >> 32) * starts) >> 32) as usize;
            run.copy_from_slice(&pool[block * ty.block_bytes()..][..run.len()]);
        }
        Ok(())
    }
}
