//! What lasts between steps. A KV cache has a buffer for its keys and one for its values, each laid out as
//! page, head, entry, channel. In q8 an entry's codes are followed by its peak. A recurrent state has one buffer,
//! slot after slot.

use std::iter::zip;
use std::sync::Arc;

use hf2q_graph::{Error, KvCacheId, KvCacheShape, KvType, RecurrentId, State, StateLayout, UnitKind};

use crate::device::context::Context;
use crate::device::readback::{self, Readback, Words};
use crate::kernels::task::KvSide;

pub fn max_pages(binding_bytes: u64, kv_caches: &[KvCacheShape], kv_type: KvType) -> usize {
    let growing = kv_caches.iter().filter(|shape| shape.window.is_none());
    let page_bytes = growing.flat_map(|&shape| KvSide::BOTH.map(|side| side.page_bytes(shape, kv_type)));
    page_bytes.max().map_or(usize::MAX, |largest| (binding_bytes / largest) as usize)
}

pub struct GpuState {
    context: Arc<Context>,
    layout: StateLayout,
    kv_caches: Vec<[wgpu::Buffer; 2]>,
    recurrent_states: Vec<wgpu::Buffer>,
}

impl GpuState {
    pub fn new(context: &Arc<Context>, layout: &StateLayout) -> Result<Self, Error> {
        let allocate = |&shape: &KvCacheShape| {
            let [keys, values] = KvSide::BOTH.map(|side| {
                let bytes =
                    side.page_bytes(shape, layout.kv_type).saturating_mul(layout.pages_of(shape) as u64);
                context.storage("a layer's keys or values", bytes)
            });
            Ok([keys?, values?])
        };
        let kv_caches = layout.kv_caches.iter().map(allocate).collect::<Result<_, Error>>()?;
        let state = |&values: &usize| {
            context.storage(
                "a layer's recurrent state",
                (4 * values as u64).saturating_mul(layout.recurrent_slots as u64),
            )
        };
        let recurrent_states = layout.recurrent_states.iter().map(state).collect::<Result<_, _>>()?;
        Ok(Self { context: context.clone(), layout: layout.clone(), kv_caches, recurrent_states })
    }

    pub fn is_on(&self, context: &Arc<Context>) -> bool {
        Arc::ptr_eq(&self.context, context)
    }

    pub fn kv_cache(&self, cache: KvCacheId, side: KvSide) -> &wgpu::Buffer {
        &self.kv_caches[cache.0][side as usize]
    }

    pub fn recurrent_state(&self, state: RecurrentId) -> &wgpu::Buffer {
        &self.recurrent_states[state.0]
    }

    /// Each buffer that has a share in the units of this kind, with the length of one share.
    fn planes(&self, kind: UnitKind) -> Vec<(&wgpu::Buffer, u64)> {
        let mut planes = Vec::new();
        for (buffers, &shape) in zip(&self.kv_caches, &self.layout.kv_caches) {
            if shape.unit_kind() == kind {
                planes.extend(zip(
                    buffers,
                    KvSide::BOTH.map(|side| side.page_bytes(shape, self.layout.kv_type)),
                ));
            }
        }
        if kind == UnitKind::Recurrent {
            let shares = self.layout.recurrent_states.iter().map(|&values| 4 * values as u64);
            planes.extend(zip(&self.recurrent_states, shares));
        }
        planes.retain(|(_, share)| *share > 0);
        planes
    }
}

const UNIT: &str = "a part of the state";

impl State for GpuState {
    fn layout(&self) -> &StateLayout {
        &self.layout
    }

    fn arrangement(&self) -> &'static str {
        "gpu 1"
    }

    fn save(&self, kind: UnitKind, unit: u32) -> Result<Vec<u8>, Error> {
        let words_of = |(plane, share): (&wgpu::Buffer, u64)| {
            let words = share as usize / 4;
            (plane.clone(), unit as usize * words..(unit as usize + 1) * words)
        };
        let parts: Vec<Words> = self.planes(kind).into_iter().map(words_of).collect();
        if parts.is_empty() {
            return Ok(Vec::new());
        }
        self.context.checked(UNIT, self.layout.unit_bytes(kind), || {
            let mut readback = Readback::default();
            readback.fetch(&self.context, None, &parts, || ())?;
            Ok(readback.parts(0..parts.len()).to_vec())
        })
    }

    fn load(&self, kind: UnitKind, unit: u32, mut bytes: &[u8]) -> Result<(), Error> {
        if bytes.len() as u64 != self.layout.unit_bytes(kind) {
            return Err(Error::ForeignState);
        }
        self.context.checked(UNIT, bytes.len() as u64, || {
            for (plane, share) in self.planes(kind) {
                let own = bytes.split_off(..share as usize).expect("the shares make up a unit");
                self.context.queue.write(plane, u64::from(unit) * share, own);
            }
            readback::confirm(&self.context)
        })
    }

    /// A buffer cannot be copied within itself, so the unit goes by way of another.
    fn copy(&self, kind: UnitKind, from: u32, to: u32) -> Result<(), Error> {
        let bytes = self.layout.unit_bytes(kind);
        let whole = self.context.buffer(UNIT, bytes, wgpu::BufferUsages::COPY_SRC)?;
        self.context.checked(UNIT, bytes, || {
            let mut encoder = self.context.queue.encoder();
            let mut at = 0;
            let planes = self.planes(kind);
            for &(plane, share) in &planes {
                encoder.copy_buffer_to_buffer(plane, u64::from(from) * share, &whole, at, share);
                at += share;
            }
            at = 0;
            for &(plane, share) in &planes {
                encoder.copy_buffer_to_buffer(&whole, at, plane, u64::from(to) * share, share);
                at += share;
            }
            self.context.queue.submit_copies(encoder);
            readback::confirm(&self.context)
        })
    }
}
