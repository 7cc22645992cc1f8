//! Keys and values in pages, laid out so that both of attention's matmuls need no sum across lanes.
//!
//! For each page and head, keys are `[16 entries][channel]` vectors with an entry in each lane, and
//! values are `[16 channels][entry]` vectors with a channel in each lane. A latent cache, whose
//! entries are read in any order, has each entry's vectors together.

use half::f16;
use hf2q_graph::{Batch, Error, KvCacheShape, KvType, PAGE_ROWS};

use crate::Machine;
use crate::float_tile::TileElement;
use crate::memory::{Disjoint, Region};
use crate::simd::{Kernel, LANES, Simd, load_part};

const LARGEST: f32 = f16::MAX.to_f32_const();

pub struct PagedCache {
    pub shape: KvCacheShape,
    pub kv_type: KvType,
    /// For each page and head, its keys and then its values.
    pub vectors: Region,
    /// What a code of 1 is worth in each of those, if they are codes.
    pub scales: Region,
}

/// A type that keys and values are rounded to.
pub trait KvElement: TileElement {
    /// Whether its numbers are codes, which count in a scale of their entry's own.
    const IS_CODE: bool = false;

    /// `gain` turns a value into a code.
    fn store<S: Simd>(s: S, lanes: S::F32, gain: f32) -> [Self; LANES];
}

#[inline(always)]
fn finite<S: Simd>(s: S, lanes: S::F32) -> S::F32 {
    s.min(s.splat(LARGEST), s.max(s.splat(-LARGEST), lanes))
}

impl KvElement for f32 {
    #[inline(always)]
    fn store<S: Simd>(s: S, lanes: S::F32, _gain: f32) -> [Self; LANES] {
        s.store(lanes)
    }
}

impl KvElement for f16 {
    #[inline(always)]
    fn store<S: Simd>(s: S, lanes: S::F32, _gain: f32) -> [Self; LANES] {
        bytemuck::cast(s.store_f16(finite(s, lanes)))
    }
}

impl KvElement for i8 {
    const IS_CODE: bool = true;

    #[inline(always)]
    fn store<S: Simd>(s: S, lanes: S::F32, gain: f32) -> [Self; LANES] {
        s.store_i8(s.round(s.mul(finite(s, lanes), s.splat(gain))))
    }
}

/// An entry of a latent cache.
pub struct LatentEntry<'a, E> {
    pub vectors: &'a [[E; LANES]],
    pub scale: f32,
}

pub fn key_vectors(shape: KvCacheShape) -> usize {
    PAGE_ROWS / LANES * shape.key_dim
}

pub fn head_vectors(shape: KvCacheShape) -> usize {
    key_vectors(shape) + shape.value_dim.div_ceil(LANES) * PAGE_ROWS
}

impl PagedCache {
    pub fn new(shape: KvCacheShape, kv_type: KvType, pages: usize) -> Result<Self, Error> {
        let (vectors, scales) = if shape.is_latent() {
            (shape.page_entries() * shape.key_dim.div_ceil(LANES), shape.page_entries())
        } else {
            (shape.heads * head_vectors(shape), shape.heads * 2 * PAGE_ROWS)
        };
        let (element_bytes, scale_bytes) = match kv_type {
            KvType::F32 => (4, 0),
            KvType::F16 => (2, 0),
            KvType::Q8 => (1, 4),
        };
        let region = |page: usize| Region::new::<u8>(page.saturating_mul(pages), "keys and values");
        Ok(Self {
            shape,
            kv_type,
            vectors: region(vectors * LANES * element_bytes)?,
            scales: region(scales * scale_bytes)?,
        })
    }

    /// An entry of a latent cache, in the sequence that has these pages.
    #[inline(always)]
    pub fn entry<E: KvElement>(&self, pages: &[u32], entry: usize) -> LatentEntry<'_, E> {
        let slot = self.shape.slot(pages, entry);
        let vectors = self.shape.key_dim.div_ceil(LANES);
        let scale = if E::IS_CODE { self.scales.view()[slot] } else { 1.0 };
        LatentEntry { vectors: &self.vectors.view()[slot * vectors..][..vectors], scale }
    }

    /// The scales of a page of a latent cache, if its entries are codes and it has one for each row.
    #[inline(always)]
    pub fn latent_scales<E: KvElement>(&self, page: u32) -> Option<&[f32; PAGE_ROWS]> {
        if E::IS_CODE { Some(&self.scales.view()[page as usize]) } else { None }
    }

    /// One head's keys and values in one page.
    #[inline(always)]
    pub fn page<E: KvElement>(&self, page: u32, head: usize) -> (&[[E; LANES]], &[[E; LANES]]) {
        let vectors = head_vectors(self.shape);
        self.vectors.view()[(page as usize * self.shape.heads + head) * vectors..][..vectors]
            .split_at(key_vectors(self.shape))
    }

    /// The scales of those keys and of those values, if they are codes.
    #[inline(always)]
    pub fn page_scales<E: KvElement>(&self, page: u32, head: usize) -> Option<&[[f32; PAGE_ROWS]; 2]> {
        if E::IS_CODE { Some(&self.scales.view()[page as usize * self.shape.heads + head]) } else { None }
    }

    pub fn append(&mut self, machine: &Machine, batch: &Batch, keys: &[f32], values: &[f32]) {
        match self.kv_type {
            KvType::F32 => self.append_as::<f32>(machine, batch, keys, values),
            KvType::F16 => self.append_as::<f16>(machine, batch, keys, values),
            KvType::Q8 => self.append_as::<i8>(machine, batch, keys, values),
        }
    }

    fn append_as<E: KvElement>(&mut self, machine: &Machine, batch: &Batch, keys: &[f32], values: &[f32]) {
        let shape = self.shape;
        let vectors = &Disjoint::new(self.vectors.view_mut::<[E; LANES]>());
        let scales = &Disjoint::new(self.scales.view_mut());
        machine.pool.for_each(shape.heads, &mut [(); crate::MAX_THREADS], |(), head| {
            machine.dispatch.run(AppendHead { shape, vectors, scales, head, batch, keys, values });
        });
    }
}

struct AppendHead<'a, E> {
    shape: KvCacheShape,
    vectors: &'a Disjoint<'a, [E; LANES]>,
    scales: &'a Disjoint<'a, f32>,
    head: usize,
    batch: &'a Batch,
    keys: &'a [f32],
    values: &'a [f32],
}

impl<E: KvElement> AppendHead<'_, E> {
    /// Records the scale of this head's `channels` at `place`, and returns its gain.
    #[inline(always)]
    fn measure<S: Simd>(&self, s: S, channels: &[f32], place: usize) -> f32 {
        if !E::IS_CODE {
            return 1.0;
        }
        let mut peaks = s.splat(1e-30);
        for channels in channels.chunks(LANES) {
            let lanes = load_part(s, channels);
            peaks = s.max(s.max(lanes, s.sub(s.splat(0.0), lanes)), peaks);
        }
        let peak = s.max_lanes(peaks).min(LARGEST);
        // SAFETY: one item writes each head, and the place is among that head's.
        let scale = unsafe { self.scales.part(place, 1) };
        scale[0] = peak / 127.0;
        127.0 / peak
    }
}

impl<E: KvElement> Kernel for AppendHead<'_, E> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let KvCacheShape { heads, key_dim, value_dim, .. } = self.shape;
        for segment in self.batch.segments() {
            for row in segment.rows.clone() {
                let Some(entry) = self.shape.entry_of(segment.index_of(row)) else { continue };
                let slot = self.shape.slot(self.batch.pages_in(segment, self.shape), entry);
                let key = &self.keys[(row * heads + self.head) * key_dim..][..key_dim];
                if self.shape.is_latent() {
                    let len = key_dim.div_ceil(LANES);
                    let gain = self.measure(s, key, slot);
                    // SAFETY: a latent cache has one head, so this is the only item.
                    let target = unsafe { self.vectors.part(slot * len, len) };
                    for (vector, channels) in target.iter_mut().zip(key.chunks(LANES)) {
                        *vector = E::store(s, load_part(s, channels), gain);
                    }
                    continue;
                }
                let place = slot / PAGE_ROWS * heads + self.head;
                let entry = slot % PAGE_ROWS;
                let len = head_vectors(self.shape);
                // SAFETY: one item writes each head, and heads do not overlap in any page.
                let target = unsafe { self.vectors.part(place * len, len) };
                let (keys, values) = target.split_at_mut(key_vectors(self.shape));

                let gain = self.measure(s, key, 2 * place * PAGE_ROWS + entry);
                let keys = &mut keys[entry / LANES * key_dim..][..key_dim];
                for (channels, vectors) in key.chunks(LANES).zip(keys.chunks_mut(LANES)) {
                    for (vector, channel) in vectors.iter_mut().zip(E::store(s, load_part(s, channels), gain))
                    {
                        vector[entry % LANES] = channel;
                    }
                }
                let value = &self.values[(row * heads + self.head) * value_dim..][..value_dim];
                let gain = self.measure(s, value, (2 * place + 1) * PAGE_ROWS + entry);
                for (run, channels) in value.chunks(LANES).enumerate() {
                    values[run * PAGE_ROWS + entry] = E::store(s, load_part(s, channels), gain);
                }
            }
        }
    }
}
