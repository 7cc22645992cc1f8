//! Keys and values in pages, laid out so that both of attention's products need no sum across lanes.
//!
//! For each page and head, keys are `[16 entries][channel]` vectors with an entry in each lane, and
//! values are `[16 channels][entry]` vectors with a channel in each lane.

use std::sync::{PoisonError, RwLock, RwLockReadGuard};

use half::f16;
use hf2q_graph::{Batch, Error, KvType, LogId, LogShape, PAGE_ROWS, State, StateLayout};

use crate::Machine;
use crate::float_tile::Element;
use crate::memory::{Disjoint, Region};
use crate::simd::{Kernel, LANES, Simd, load_part};

pub struct Logs {
    layout: StateLayout,
    logs: Vec<RwLock<Log>>,
}

pub struct Log {
    pub shape: LogShape,
    pub kv_type: KvType,
    /// For each page and head, its keys and then its values.
    vectors: Region,
}

/// A type that keys and values are rounded to.
pub trait Stored: Element {
    fn store<S: Simd>(s: S, lanes: S::F32) -> [Self; LANES];
}

impl Stored for f32 {
    #[inline(always)]
    fn store<S: Simd>(s: S, lanes: S::F32) -> [Self; LANES] {
        s.store(lanes)
    }
}

impl Stored for f16 {
    #[inline(always)]
    fn store<S: Simd>(s: S, lanes: S::F32) -> [Self; LANES] {
        const LARGEST: f32 = f16::MAX.to_f32_const();
        bytemuck::cast(s.store_f16(s.min(s.splat(LARGEST), s.max(s.splat(-LARGEST), lanes))))
    }
}

impl Logs {
    pub fn new(layout: &StateLayout) -> Result<Self, Error> {
        let log = |&shape: &LogShape| {
            let page_bytes = shape.heads * head_vectors(shape) * LANES * layout.kv_type.bytes();
            let vectors = Region::new::<u8>(page_bytes.saturating_mul(layout.pages), "keys and values")?;
            Ok(RwLock::new(Log { shape, kv_type: layout.kv_type, vectors }))
        };
        Ok(Self { layout: layout.clone(), logs: layout.logs.iter().map(log).collect::<Result<_, Error>>()? })
    }

    pub fn read(&self, log: LogId) -> RwLockReadGuard<'_, Log> {
        self.logs[log.0].read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn append(&self, machine: &Machine, log: LogId, batch: &Batch, keys: &[f32], values: &[f32]) {
        let mut log = self.logs[log.0].write().unwrap_or_else(PoisonError::into_inner);
        match log.kv_type {
            KvType::F32 => log.append::<f32>(machine, batch, keys, values),
            KvType::F16 => log.append::<f16>(machine, batch, keys, values),
        }
    }
}

impl State for Logs {
    fn layout(&self) -> &StateLayout {
        &self.layout
    }
}

fn key_vectors(shape: LogShape) -> usize {
    PAGE_ROWS / LANES * shape.key_dim
}

fn head_vectors(shape: LogShape) -> usize {
    key_vectors(shape) + shape.value_dim.div_ceil(LANES) * PAGE_ROWS
}

impl Log {
    /// One head's keys and values in one page.
    #[inline(always)]
    pub fn page<E: Stored>(&self, page: u32, head: usize) -> (&[[E; LANES]], &[[E; LANES]]) {
        let vectors = head_vectors(self.shape);
        self.vectors.view()[(page as usize * self.shape.heads + head) * vectors..][..vectors]
            .split_at(key_vectors(self.shape))
    }

    fn append<E: Stored>(&mut self, machine: &Machine, batch: &Batch, keys: &[f32], values: &[f32]) {
        let (shape, vectors) = (self.shape, &Disjoint::new(self.vectors.view_mut::<[E; LANES]>()));
        machine.pool.for_each(shape.heads, &mut [(); crate::MAX_THREADS], |(), head| {
            machine.dispatch.run(AppendHead { shape, vectors, head, batch, keys, values });
        });
    }
}

struct AppendHead<'a, E> {
    shape: LogShape,
    vectors: &'a Disjoint<'a, [E; LANES]>,
    head: usize,
    batch: &'a Batch,
    keys: &'a [f32],
    values: &'a [f32],
}

impl<E: Stored> Kernel for AppendHead<'_, E> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let LogShape { heads, key_dim, value_dim, .. } = self.shape;
        for segment in self.batch.segments() {
            for row in segment.rows.clone() {
                let slot = self.batch.slot_of(segment, segment.index_of(row));
                let (page, entry) = (slot / PAGE_ROWS, slot % PAGE_ROWS);
                let len = head_vectors(self.shape);
                // SAFETY: one item writes each head, and heads do not overlap in any page.
                let target = unsafe { self.vectors.part((page * heads + self.head) * len, len) };
                let (keys, values) = target.split_at_mut(key_vectors(self.shape));

                let key = &self.keys[(row * heads + self.head) * key_dim..][..key_dim];
                let keys = &mut keys[entry / LANES * key_dim..][..key_dim];
                for (channels, vectors) in key.chunks(LANES).zip(keys.chunks_mut(LANES)) {
                    for (vector, channel) in vectors.iter_mut().zip(E::store(s, load_part(s, channels))) {
                        vector[entry % LANES] = channel;
                    }
                }
                let value = &self.values[(row * heads + self.head) * value_dim..][..value_dim];
                for (run, channels) in value.chunks(LANES).enumerate() {
                    values[run * PAGE_ROWS + entry] = E::store(s, load_part(s, channels));
                }
            }
        }
    }
}
