//! Keeps a mixture's experts in the host's memory, and those that recent tokens chose on the card. The GPU runs the
//! cache itself, between a router and its matmuls: `admit.wgsl` finds slots for the misses, and `fetch.wgsl` copies
//! them over the bus. The host is never waited for, and a result's bits do not depend on what the cache held.

mod layout;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Mutex, MutexGuard, PoisonError};

use hf2q_graph::Error;
use wgpu::Buffer;

pub use self::layout::{CacheLayout, MOST_EXPERTS, expert_bytes};
use super::{packed_bytes, repacked};
use crate::device::context::Context;

/// The words of a bank's index before each expert's slot: its first expert's id, and its clock.
pub const INDEX_HEAD: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CacheBuffer {
    /// All of one weight of a bank, in the host's memory.
    Home { bank: usize, weight: usize },
    /// That weight's part of every slot.
    Slots { pool: usize, weight: usize },
    /// After its head, the slot in which each of a bank's experts was last, and then each one's merit.
    Index { bank: usize },
    /// For each slot, the id of the expert in it, or zero, and that expert's merit.
    Tenants { pool: usize },
}

#[derive(Default)]
pub struct ExpertCache {
    pub layout: CacheLayout,
    buffers: Mutex<HashMap<CacheBuffer, Buffer>>,
    turn: Mutex<()>,
}

impl ExpertCache {
    pub fn new(layout: CacheLayout) -> Self {
        Self { layout, ..Self::default() }
    }

    /// Held while a step is submitted, so that no other plan evicts an expert between its fetch and its matmuls.
    pub fn turn(&self) -> Option<MutexGuard<'_, ()>> {
        (!self.layout.pools.is_empty()).then(|| self.turn.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Made by the first plan that binds it.
    pub fn buffer(&self, context: &Context, which: CacheBuffer) -> Result<Buffer, Error> {
        Ok(match self.buffers.lock().unwrap_or_else(PoisonError::into_inner).entry(which) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => entry.insert(self.make(context, which)?).clone(),
        })
    }

    fn make(&self, context: &Context, which: CacheBuffer) -> Result<Buffer, Error> {
        let CacheLayout { banks, pools, .. } = &self.layout;
        match which {
            CacheBuffer::Home { bank, weight } => {
                let weight = &banks[bank].weights[weight];
                let buffer = context.pinned(weight.name(), packed_bytes(weight, weight.rows()) as u64)?;
                repacked::write_piece(context, weight, 0..weight.rows(), &buffer)?;
                Ok(buffer)
            }
            CacheBuffer::Slots { pool, weight } => {
                let bank = &banks[pools[pool].banks[0]];
                let bytes = pools[pool].slots * expert_bytes(bank, &bank.weights[weight]);
                context.storage("the expert cache", bytes as u64)
            }
            CacheBuffer::Index { bank } => {
                let experts = banks[bank].experts;
                let mut words = vec![0; INDEX_HEAD + 2 * experts];
                // A pool's banks are alike, so no two of its experts have one id.
                words[0] = (1 + bank * experts) as u32;
                context.filled("the expert cache's index", &words)
            }
            CacheBuffer::Tenants { pool } => {
                context.storage("the expert cache's index", 8 * pools[pool].slots as u64)
            }
        }
    }
}
