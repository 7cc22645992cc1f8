//! Keys and values in pages, laid out so that both of attention's products need no sum across lanes.
//!
//! For each page and head, keys are `[16 entries][channel]` vectors with an entry in each lane, and
//! values are `[16 channels][entry]` vectors with a channel in each lane. A latent log, whose
//! entries are read in any order, has each entry's vectors together.

use half::f16;
use hf2q_graph::{Batch, Error, KvType, LogShape, PAGE_ROWS};

use crate::Machine;
use crate::float_tile::Element;
use crate::memory::{Disjoint, Region};
use crate::simd::{Kernel, LANES, Simd, load_part};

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

fn key_vectors(shape: LogShape) -> usize {
    PAGE_ROWS / LANES * shape.key_dim
}

fn head_vectors(shape: LogShape) -> usize {
    key_vectors(shape) + shape.value_dim.div_ceil(LANES) * PAGE_ROWS
}

impl Log {
    pub fn new(shape: LogShape, kv_type: KvType, pages: usize) -> Result<Self, Error> {
        let page_vectors = match shape.is_latent() {
            true => shape.page_entries() * shape.key_dim.div_ceil(LANES),
            false => shape.heads * head_vectors(shape),
        };
        let bytes = (page_vectors * LANES * kv_type.bytes()).saturating_mul(pages);
        Ok(Self { shape, kv_type, vectors: Region::new::<u8>(bytes, "keys and values")? })
    }

    /// An entry of a latent log, in the sequence that has these pages.
    #[inline(always)]
    pub fn entry<E: Stored>(&self, pages: &[u32], entry: usize) -> &[[E; LANES]] {
        let vectors = self.shape.key_dim.div_ceil(LANES);
        &self.vectors.view()[self.shape.slot(pages, entry) * vectors..][..vectors]
    }

    /// One head's keys and values in one page.
    #[inline(always)]
    pub fn page<E: Stored>(&self, page: u32, head: usize) -> (&[[E; LANES]], &[[E; LANES]]) {
        let vectors = head_vectors(self.shape);
        self.vectors.view()[(page as usize * self.shape.heads + head) * vectors..][..vectors]
            .split_at(key_vectors(self.shape))
    }

    pub fn append(&mut self, machine: &Machine, batch: &Batch, keys: &[f32], values: &[f32]) {
        match self.kv_type {
            KvType::F32 => self.append_as::<f32>(machine, batch, keys, values),
            KvType::F16 => self.append_as::<f16>(machine, batch, keys, values),
        }
    }

    fn append_as<E: Stored>(&mut self, machine: &Machine, batch: &Batch, keys: &[f32], values: &[f32]) {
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
                let Some(entry) = self.shape.entry_of(segment.index_of(row)) else { continue };
                let slot = self.shape.slot(self.batch.pages_in(segment, self.shape), entry);
                let key = &self.keys[(row * heads + self.head) * key_dim..][..key_dim];
                if self.shape.is_latent() {
                    let len = key_dim.div_ceil(LANES);
                    // SAFETY: a latent log has one head, so this is the only item.
                    let target = unsafe { self.vectors.part(slot * len, len) };
                    for (vector, channels) in target.iter_mut().zip(key.chunks(LANES)) {
                        *vector = E::store(s, load_part(s, channels));
                    }
                    continue;
                }
                let (page, entry) = (slot / PAGE_ROWS, slot % PAGE_ROWS);
                let len = head_vectors(self.shape);
                // SAFETY: one item writes each head, and heads do not overlap in any page.
                let target = unsafe { self.vectors.part((page * heads + self.head) * len, len) };
                let (keys, values) = target.split_at_mut(key_vectors(self.shape));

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
