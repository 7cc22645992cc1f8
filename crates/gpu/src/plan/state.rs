//! What lasts between steps. A KV cache's keys, and apart from them its values, are laid out as
//! page, head, entry, channel. In q8 an entry's codes are followed by its peak. A recurrent state has one buffer,
//! slot after slot.
//!
//! wgpu fills a buffer with zeros when it is first bound, which makes all of it resident. So the buffers start small,
//! and double when a higher unit is named. The pool hands out the units that were never used last.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hf2q_graph::{Batch, Error, KvCacheId, KvCacheShape, KvType, RecurrentId, State, StateLayout, UnitKind};
use wgpu::Buffer;

use super::plane::Plane;
use crate::device::context::Context;
use crate::device::readback::{self, Readback, Words};
use crate::device::residency::ResidencySet;
use crate::kernels::kv_cache::KvSide;

/// The least that `pages_of` gives for the size of a page of any keys or values that grow with the context.
pub fn max_pages(kv_caches: &[KvCacheShape], kv_type: KvType, pages_of: impl Fn(u64) -> usize) -> usize {
    let growing = kv_caches.iter().filter(|shape| shape.window.is_none());
    let page_bytes = growing.flat_map(|&shape| KvSide::BOTH.map(|side| side.page_bytes(shape, kv_type)));
    page_bytes.map(pages_of).min().unwrap_or(usize::MAX)
}

pub struct GpuState {
    context: Arc<Context>,
    layout: StateLayout,
    buffers: Mutex<StateBuffers>,
}

/// Locked for the whole of a step, so that no other thread replaces a buffer that the step has bound.
pub struct StateBuffers {
    /// The keys and then the values of each KV cache, and then the recurrent states.
    planes: Vec<Plane>,
    first_recurrent: usize,
    /// The units of each kind that have room.
    units: [usize; 3],
    /// Changes whenever a buffer may have been replaced.
    generation: u64,
    resident: Option<Arc<dyn ResidencySet>>,
}

impl StateBuffers {
    pub fn kv_cache(&self, cache: KvCacheId, side: KvSide, piece: usize) -> &Buffer {
        self.planes[2 * cache.0 + side as usize].piece(piece)
    }

    pub fn recurrent_state(&self, state: RecurrentId) -> &Buffer {
        self.planes[self.first_recurrent + state.0].piece(0)
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    fn keep_resident(&mut self, context: &Context) {
        self.resident = context.keep_resident(self.planes.iter().flat_map(Plane::pieces));
    }

    /// Those that have a share in the units of this kind.
    fn planes_of(&self, kind: UnitKind) -> impl Iterator<Item = &Plane> {
        self.planes.iter().filter(move |plane| plane.kind == kind && plane.unit_bytes > 0)
    }
}

impl GpuState {
    /// It starts with room for `first_bytes` of each kind of unit.
    pub fn new(context: &Arc<Context>, layout: &StateLayout, first_bytes: u64) -> Result<Self, Error> {
        let units = UnitKind::ALL.map(|kind| {
            let fitting = first_bytes.checked_div(layout.unit_bytes(kind));
            fitting.map_or(usize::MAX, |units| units as usize).min(layout.units(kind))
        });
        let plane = |kind, unit_bytes| {
            Plane::new(context, kind, unit_bytes, units[kind as usize], layout.units(kind))
        };
        let mut planes = Vec::new();
        for &shape in &layout.kv_caches {
            for side in KvSide::BOTH {
                planes.push(plane(shape.unit_kind(), side.page_bytes(shape, layout.kv_type))?);
            }
        }
        let first_recurrent = planes.len();
        for &values in &layout.recurrent_states {
            planes.push(plane(UnitKind::Recurrent, 4 * values as u64)?);
        }
        let mut buffers = StateBuffers { planes, first_recurrent, units, generation: 0, resident: None };
        buffers.keep_resident(context);
        Ok(Self { context: context.clone(), layout: layout.clone(), buffers: Mutex::new(buffers) })
    }

    pub fn is_on(&self, context: &Arc<Context>) -> bool {
        Arc::ptr_eq(&self.context, context)
    }

    pub fn lock(&self) -> MutexGuard<'_, StateBuffers> {
        self.buffers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes room for every unit that a step names.
    pub fn reserve_for(&self, buffers: &mut StateBuffers, batch: &Batch) -> Result<(), Error> {
        for segment in batch.segments() {
            let window_pages = &batch.pages()[segment.window_pages.clone()];
            self.reserve(buffers, UnitKind::Page, batch.pages_of(segment))?;
            self.reserve(buffers, UnitKind::WindowPage, window_pages)?;
            self.reserve(buffers, UnitKind::Recurrent, &[segment.slots.from, segment.slots.to])?;
        }
        Ok(())
    }

    fn reserve(&self, buffers: &mut StateBuffers, kind: UnitKind, named: &[u32]) -> Result<(), Error> {
        let held = buffers.units[kind as usize];
        let most = self.layout.units(kind);
        if held == most {
            return Ok(());
        }
        let needed = named.iter().max().map_or(0, |&highest| highest as usize + 1);
        if needed <= held {
            return Ok(());
        }
        let units = needed.max(2 * held).min(most);
        buffers.generation += 1;
        // The set would keep every old buffer until all had grown.
        buffers.resident = None;
        for plane in buffers.planes.iter_mut().filter(|plane| plane.kind == kind) {
            plane.grow(&self.context, units)?;
        }
        buffers.units[kind as usize] = units;
        buffers.keep_resident(&self.context);
        Ok(())
    }

    fn lock_with_room(&self, kind: UnitKind, named: &[u32]) -> Result<MutexGuard<'_, StateBuffers>, Error> {
        let mut buffers = self.lock();
        self.reserve(&mut buffers, kind, named)?;
        Ok(buffers)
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
        let buffers = self.lock_with_room(kind, &[unit])?;
        let words_of = |plane: &Plane| {
            let (buffer, offset) = plane.place(unit);
            (buffer.clone(), offset as usize / 4..(offset + plane.unit_bytes) as usize / 4)
        };
        let parts: Vec<Words> = buffers.planes_of(kind).map(words_of).collect();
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
        let buffers = self.lock_with_room(kind, &[unit])?;
        self.context.checked(UNIT, bytes.len() as u64, || {
            for plane in buffers.planes_of(kind) {
                let own = bytes.split_off(..plane.unit_bytes as usize).expect("the shares make up a unit");
                let (buffer, offset) = plane.place(unit);
                self.context.queue.write(buffer, offset, own);
            }
            readback::confirm(&self.context)
        })
    }

    /// A buffer cannot be copied within itself, so the unit goes by way of another.
    fn copy(&self, kind: UnitKind, from: u32, to: u32) -> Result<(), Error> {
        let buffers = self.lock_with_room(kind, &[from, to])?;
        let bytes = self.layout.unit_bytes(kind);
        let whole = self.context.buffer(UNIT, bytes, wgpu::BufferUsages::COPY_SRC)?;
        self.context.checked(UNIT, bytes, || {
            let mut encoder = self.context.queue.encoder();
            let mut at = 0;
            for plane in buffers.planes_of(kind) {
                let (source, offset) = plane.place(from);
                encoder.copy_buffer_to_buffer(source, offset, &whole, at, plane.unit_bytes);
                let (destination, offset) = plane.place(to);
                encoder.copy_buffer_to_buffer(&whole, at, destination, offset, plane.unit_bytes);
                at += plane.unit_bytes;
            }
            self.context.queue.submit_copies(encoder);
            readback::confirm(&self.context)
        })
    }
}

// Metal gives no report of what is allocated.
#[cfg(all(test, not(target_vendor = "apple")))]
mod tests {
    use hf2q_graph::check::{Random, Trial};
    use hf2q_graph::{Device, Graph, Mask, PAGE_ROWS, PlanLimits};

    use super::*;
    use crate::{Gpu, GpuOptions};

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn a_long_context_takes_memory_only_as_it_is_used() {
        const CONTEXT: usize = 131_072;
        let gpu = Gpu::open_with(true, GpuOptions::default()).unwrap();
        // 16 layers of 512 bytes for each token: 1 GiB for the whole context.
        let graph =
            Graph::build(|g| (0..16).fold(g.input(128), |x, _| x.attend(g.kv_cache(x, x), Mask::Causal)));
        let layout = StateLayout { pages: CONTEXT / PAGE_ROWS, ..Trial::layout(&graph, KvType::F16) };
        assert_eq!(layout.bytes(), 1 << 30);
        let allocated = || gpu.context.device.generate_allocator_report().unwrap().total_allocated_bytes;
        let state = gpu.state(&layout).unwrap();
        let limits = PlanLimits { rows: 4, outputs: 4, sequences: 1 };
        let [mut plan, mut idle_plan] = [0, 1].map(|_| gpu.plan(&graph, &state, limits).unwrap());
        let row = Random::new(5).values(128, 1.0);
        let batch_on = |page: usize| {
            let mut batch = Batch::default();
            batch.begin_sequence(0, &[page as u32]);
            batch.push_ready(&row, 0, true);
            batch
        };

        let want = idle_plan.run(&batch_on(0)).unwrap().to_vec();
        assert!(allocated() < 140 << 20, "{} bytes at first", allocated());
        // The idle plan's bind groups must not keep the first buffers.
        assert_eq!(plan.run(&batch_on(layout.pages / 8)).unwrap(), want);
        assert!((256 << 20..268 << 20).contains(&allocated()), "{} bytes after an eighth", allocated());
        assert_eq!(plan.run(&batch_on(layout.pages - 1)).unwrap(), want);
        assert_eq!(idle_plan.run(&batch_on(0)).unwrap(), want);
    }
}
