//! Pages of keys and values. Each log has a buffer for either, laid out as page, head, entry, channel.

use std::sync::Arc;

use hf2q_graph::{Error, KvType, LogId, LogShape, PAGE_ROWS, State, StateLayout};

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
        (shape.heads * PAGE_ROWS * self.dim(shape) * kv_type.bytes()) as u64
    }
}

pub fn max_pages(binding_bytes: u64, logs: &[LogShape], kv_type: KvType) -> usize {
    let page_bytes = logs.iter().flat_map(|&shape| Side::BOTH.map(|side| side.page_bytes(shape, kv_type)));
    page_bytes.max().map_or(usize::MAX, |largest| (binding_bytes / largest) as usize)
}

pub struct Logs {
    context: Arc<Context>,
    layout: StateLayout,
    buffers: Vec<[wgpu::Buffer; 2]>,
}

impl Logs {
    pub fn new(context: &Arc<Context>, layout: &StateLayout) -> Result<Self, Error> {
        let allocate = |&shape: &LogShape| {
            let [keys, values] = Side::BOTH.map(|side| {
                let bytes = side.page_bytes(shape, layout.kv_type).saturating_mul(layout.pages as u64);
                context.storage("a layer's keys or values", bytes)
            });
            Ok([keys?, values?])
        };
        let buffers = layout.logs.iter().map(allocate).collect::<Result<_, Error>>()?;
        Ok(Self { context: context.clone(), layout: layout.clone(), buffers })
    }

    pub fn is_on(&self, context: &Arc<Context>) -> bool {
        Arc::ptr_eq(&self.context, context)
    }

    pub fn buffer(&self, log: LogId, side: Side) -> &wgpu::Buffer {
        &self.buffers[log.0][side as usize]
    }
}

impl State for Logs {
    fn layout(&self) -> &StateLayout {
        &self.layout
    }
}
