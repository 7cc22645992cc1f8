//! What lasts between steps. A log has a buffer for its keys and one for its values, each laid out as
//! page, head, entry, channel. In q8 an entry's codes are followed by its peak. A fold has one buffer,
//! slot after slot.

use std::iter::zip;
use std::sync::Arc;

use hf2q_graph::{Error, FoldId, KvType, LogId, LogShape, Part, State, StateLayout};

use crate::context::Context;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Keys,
    Values,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Keys, Self::Values];

    pub fn dim(self, shape: LogShape) -> usize {
        match self {
            Self::Keys => shape.key_dim,
            Self::Values => shape.value_dim,
        }
    }

    fn page_bytes(self, shape: LogShape, kv_type: KvType) -> u64 {
        (shape.heads * shape.page_entries() * kv_type.head_bytes(self.dim(shape))) as u64
    }
}

pub fn max_pages(binding_bytes: u64, logs: &[LogShape], kv_type: KvType) -> usize {
    let growing = logs.iter().filter(|shape| shape.window.is_none());
    let page_bytes = growing.flat_map(|&shape| Side::BOTH.map(|side| side.page_bytes(shape, kv_type)));
    page_bytes.max().map_or(usize::MAX, |largest| (binding_bytes / largest) as usize)
}

pub struct Store {
    context: Arc<Context>,
    layout: StateLayout,
    logs: Vec<[wgpu::Buffer; 2]>,
    folds: Vec<wgpu::Buffer>,
}

impl Store {
    pub fn new(context: &Arc<Context>, layout: &StateLayout) -> Result<Self, Error> {
        let allocate = |&shape: &LogShape| {
            let [keys, values] = Side::BOTH.map(|side| {
                let bytes =
                    side.page_bytes(shape, layout.kv_type).saturating_mul(layout.pages_of(shape) as u64);
                context.storage("a layer's keys or values", bytes)
            });
            Ok([keys?, values?])
        };
        let logs = layout.logs.iter().map(allocate).collect::<Result<_, Error>>()?;
        let fold = |&values: &usize| {
            context.storage(
                "a layer's recurrent state",
                (4 * values as u64).saturating_mul(layout.fold_slots as u64),
            )
        };
        let folds = layout.folds.iter().map(fold).collect::<Result<_, _>>()?;
        Ok(Self { context: context.clone(), layout: layout.clone(), logs, folds })
    }

    pub fn is_on(&self, context: &Arc<Context>) -> bool {
        Arc::ptr_eq(&self.context, context)
    }

    pub fn log(&self, log: LogId, side: Side) -> &wgpu::Buffer {
        &self.logs[log.0][side as usize]
    }

    pub fn fold(&self, fold: FoldId) -> &wgpu::Buffer {
        &self.folds[fold.0]
    }

    /// Each buffer that has a share in the units of `part`, with the length of one share.
    fn planes(&self, part: Part) -> impl Iterator<Item = (&wgpu::Buffer, u64)> {
        let logs = zip(&self.logs, &self.layout.logs).filter(move |(_, shape)| shape.part() == part);
        let logs = logs.flat_map(|(buffers, &shape)| {
            zip(buffers, Side::BOTH.map(|side| side.page_bytes(shape, self.layout.kv_type)))
        });
        let folds = zip(&self.folds, &self.layout.folds).filter(move |_| part == Part::Fold);
        logs.chain(folds.map(|(buffer, &values)| (buffer, 4 * values as u64))).filter(|(_, share)| *share > 0)
    }

    /// Copies a unit's shares to `whole`, one after another, or back from there.
    fn transfer(&self, part: Part, unit: u32, whole: &wgpu::Buffer, is_outward: bool) {
        let (mut encoder, mut at) = (self.context.device.create_command_encoder(&Default::default()), 0);
        for (plane, share) in self.planes(part) {
            match (is_outward, u64::from(unit) * share) {
                (true, place) => encoder.copy_buffer_to_buffer(plane, place, whole, at, share),
                (false, place) => encoder.copy_buffer_to_buffer(whole, at, plane, place, share),
            }
            at += share;
        }
        self.context.queue.submit([encoder.finish()]);
    }
}

const UNIT: &str = "a part of the state";

impl State for Store {
    fn layout(&self) -> &StateLayout {
        &self.layout
    }

    fn arrangement(&self) -> &'static str {
        "gpu 1"
    }

    fn save(&self, part: Part, unit: u32) -> Result<Vec<u8>, Error> {
        let (context, bytes) = (&self.context, self.layout.unit_bytes(part));
        let whole = context.readable(UNIT, bytes)?;
        context.checked(UNIT, bytes, || {
            self.transfer(part, unit, &whole, true);
            Ok(context.map(&whole, || ())?[..bytes as usize].to_vec())
        })
    }

    fn load(&self, part: Part, unit: u32, mut bytes: &[u8]) -> Result<(), Error> {
        if bytes.len() as u64 != self.layout.unit_bytes(part) {
            return Err(Error::ForeignState);
        }
        self.context.checked(UNIT, bytes.len() as u64, || {
            for (plane, share) in self.planes(part) {
                let own;
                (own, bytes) = bytes.split_at(share as usize);
                self.context.queue.write_buffer(plane, u64::from(unit) * share, own);
            }
            // The staging memory comes back only after a submission.
            self.context.queue.submit([]);
            self.context.wait()
        })
    }

    /// A buffer cannot be copied within itself, so the unit goes by way of another.
    fn copy(&self, part: Part, from: u32, to: u32) -> Result<(), Error> {
        let bytes = self.layout.unit_bytes(part);
        let whole = self.context.buffer(UNIT, bytes, wgpu::BufferUsages::COPY_SRC)?;
        self.context.checked(UNIT, bytes, || {
            self.transfer(part, from, &whole, true);
            self.transfer(part, to, &whole, false);
            Ok(())
        })
    }
}
