//! What lasts between steps. A log has a buffer for its keys and one for its values, each laid out as
//! page, head, entry, channel. A fold has one, slot after slot.

use std::sync::Arc;

use hf2q_graph::{Error, FoldId, KvType, LogId, LogShape, State, StateLayout};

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
        (shape.heads * shape.page_entries() * self.dim(shape) * kv_type.bytes()) as u64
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
}

impl State for Store {
    fn layout(&self) -> &StateLayout {
        &self.layout
    }
}
